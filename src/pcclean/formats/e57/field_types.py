"""Select the E57 type of a column: the source's if that represents it, else a wider one."""

from dataclasses import replace

import numpy as np

from pcclean.formats.e57.elements import Number
from pcclean.formats.precision import all_chunks_satisfy, compute_float32_error, get_finite_range
from pcclean.storage.chunked import ChunkedArray

_MAX_EXACT_INTEGER = 2**53


def select_field_type(
    values: ChunkedArray, source_type: Number | None, max_step: float = 0.0, eps: float = 0.0
) -> Number:
    """Return `source_type`, refined and with wider bounds as far as `values` need, or a type for their dtype.

    Values are rounded to steps of at most `max_step`. A value within `eps` of a representable one counts as exact.
    """
    if values.dtype.kind in "iu" and (source_type is None or source_type.kind == "integer"):
        extremes = [int(bound) for chunk in values if len(chunk) for bound in (chunk.min(), chunk.max())] or [0]
        bounds = (min(extremes), max(extremes))
        # A type of zero bits is valid, but some readers fail on it.
        return _widen_bounds(
            source_type or Number("integer", bounds[0], bounds[0], bounds[0] + (bounds[0] < 2**62)), *bounds
        )
    field_type = source_type or Number("single" if values.dtype == np.float32 else "double")
    low, high = get_finite_range(values)
    if low > high:
        low = high = field_type.scaled_value
    if field_type.is_integer:
        if scaled_type := _select_scaled_type(values, field_type, low, high, max_step, eps):
            return scaled_type
        field_type = Number("double")
    if field_type.kind == "single":
        if compute_float32_error(values) <= max(eps, max_step / 20):
            return _widen_bounds(field_type, float(np.float32(low)), float(np.float32(high)))
        field_type = Number("double")
    return _widen_bounds(field_type, low, high)


def encode_values(values: np.ndarray, field_type: Number) -> np.ndarray:
    """Return `values` as the unscaled numbers that `field_type` stores."""
    if field_type.kind == "single":
        return values.astype(np.float32)
    if not field_type.is_integer or (field_type.kind == "integer" and values.dtype.kind in "iu"):
        return values
    return np.rint((values.astype(np.float64) - field_type.offset) / field_type.scale)


def _select_scaled_type(
    values: ChunkedArray, field_type: Number, low: float, high: float, max_step: float, eps: float
) -> Number | None:
    """Return `field_type` with a scale that represents `values`, or None if they need a float."""
    if not field_type.scale or not all_chunks_satisfy(values, lambda chunk: bool(np.isfinite(chunk).all())):
        return None

    def is_on_grid(chunk: np.ndarray) -> bool:
        error = np.abs(encode_values(chunk, field_type) * field_type.scale + field_type.offset - chunk).max()
        return bool(error <= max(eps, 1e-6 * abs(field_type.scale)))

    if abs(field_type.scale) > max_step and not all_chunks_satisfy(values, is_on_grid):
        if not max_step:
            return None
        scale = field_type.scale
        while abs(scale) > max_step / 4:
            scale = float(f"{scale / 10:.15g}")
        field_type = Number("scaled", 0, 0, 0, scale, field_type.offset)
    bounds = sorted((bound - field_type.offset) / field_type.scale for bound in (low, high))
    return _widen_bounds(field_type, *map(round, bounds)) if max(map(abs, bounds)) < _MAX_EXACT_INTEGER else None


def _widen_bounds(field_type: Number, low: float, high: float) -> Number:
    return replace(field_type, minimum=min(field_type.minimum, low), maximum=max(field_type.maximum, high))
