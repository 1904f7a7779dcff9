"""Rescale intensity for formats that fix its range."""

import numpy as np

from pcclean.cloud import Header
from pcclean.formats.precision import get_finite_range, is_integer_in_range
from pcclean.storage.chunked import ChunkedArray

PTS_INTENSITY_RANGE = (-2048, 2047)


def infer_intensity_range(values: ChunkedArray, header: Header | None) -> tuple[float, float]:
    """Return the range that `header` declares, else the narrowest conventional one that holds `values`, else theirs."""
    if header and header.intensity_limits:
        return header.intensity_limits
    low, high = get_finite_range(values)
    # Negative fractions are not from PTS, but for example a reflectance in decibels.
    is_pts = low < 0 and all(is_integer_in_range(chunk[np.isfinite(chunk)], *PTS_INTENSITY_RANGE) for chunk in values)
    ranges = [(0, 1)] * (values.dtype.kind == "f") + [(0, 255), (0, 4095), (0, 65535)] + [PTS_INTENSITY_RANGE] * is_pts
    return next(((start, stop) for start, stop in ranges if start <= low and high <= stop), (low, max(high, low + 1)))


def rescale_intensity(values: ChunkedArray, source: tuple[float, float], target: tuple[float, float]) -> ChunkedArray:
    """Map `values` (N,) linearly from the range `source` to `target`. A missing value becomes the minimum."""
    return values.map(lambda chunk: np.nan_to_num(np.interp(chunk, source, target), nan=target[0]))
