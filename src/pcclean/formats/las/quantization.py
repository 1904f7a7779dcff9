"""Select the scales and offsets with which LAS stores positions as int32, without loss or overflow."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from pcclean.errors import FormatError
from pcclean.formats import WarningCallback
from pcclean.formats.las.header import LasHeader
from pcclean.formats.precision import all_chunks_satisfy, get_finite_range
from pcclean.storage.chunked import ChunkedArray, StoredCloud

_INT32_MAX = 2**31 - 1
# The maximum extent, in multiples of the scale, when the offset is a round number near the midpoint.
_MAX_EXTENT_STEPS = 2 * _INT32_MAX - 2e6
_MIN_SCALE = 1e-12


def quantize_positions(
    cloud: StoredCloud, header: LasHeader, warn: WarningCallback
) -> tuple[LasHeader, list[ChunkedArray]]:
    """Return `header` with the scales and offsets to write, and the int32 coordinates on each axis.

    The source's scales and offsets are kept unless they are coarser than `cloud.tolerance` or would overflow.
    """
    if not len(cloud):
        return header, [values.astype(np.int32) for values in cloud.axes]
    is_new = not header.block
    scales, offsets, quantized, lossy_scale = [], [], [], 0.0
    for values, scale, offset, tolerance in zip(
        cloud.axes, header.scales, header.offsets, cloud.axis_tolerances, strict=True
    ):
        low, high = get_finite_range(values)
        if max(-low, high) > 1e100:
            raise FormatError(f"LAS does not support coordinates as large as {max(-low, high):g}")
        if is_new or not _fits_int32(low, high, scale, offset):
            while high - low > _MAX_EXTENT_STEPS * abs(scale) or max(-low, high) > 1e15 * abs(scale):
                scale *= 10
            offset = _center_offset(low, high, scale, 0.0 if is_new else offset)
        target_scale = tolerance / 50 if is_new else tolerance
        while abs(scale) > target_scale and not _is_on_grid(values, max(-low, high), scale, offset):
            finer_scale = float(f"{scale / 10:.15g}")
            if high - low > _MAX_EXTENT_STEPS * abs(finer_scale) or abs(finer_scale) < max(
                _MIN_SCALE, 1e-15 * max(-low, high)
            ):
                lossy_scale = max(lossy_scale, abs(scale) if abs(scale) > tolerance else 0)
                break
            # Once the scale has to change, refine it with a safety margin below the tolerance.
            scale, target_scale = finer_scale, min(target_scale, tolerance / 4)
            offset = offset if _fits_int32(low, high, scale, offset) else _center_offset(low, high, scale, offset)
        scales.append(scale)
        offsets.append(offset)
        quantized.append(values.map(partial(_quantize, scale=scale, offset=offset)).astype(np.int32))
    if not is_new and tuple(scales) != header.scales:
        old, new = _format_axis_values(header.scales), _format_axis_values(scales)
        warn(f"the scale changes from {old} to {new} to represent the new positions")
    if not is_new and tuple(offsets) != header.offsets:
        old, new = _format_axis_values(header.offsets), _format_axis_values(offsets)
        warn(f"the offset changes from {old} to {new} to keep the points in range")
    if lossy_scale:
        warn(f"positions are rounded to {lossy_scale:g}, the finest scale at which LAS spans this cloud")
    return replace(header, scales=tuple(scales), offsets=tuple(offsets)), quantized


def _fits_int32(low: float, high: float, scale: float, offset: float) -> bool:
    return all(-_INT32_MAX - 1 <= round((bound - offset) / scale) <= _INT32_MAX for bound in (low, high))


def _center_offset(low: float, high: float, scale: float, offset: float) -> float:
    """Return an offset near the midpoint that differs from `offset` by a multiple of `scale`, preserving the grid."""
    stride = abs(scale) * 1e6
    return offset + stride * round(((low + high) / 2 - offset) / stride)


def _quantize(values: np.ndarray, scale: float, offset: float) -> np.ndarray:
    return np.rint((values - offset) / scale)


def _is_on_grid(values: ChunkedArray, max_magnitude: float, scale: float, offset: float) -> bool:
    """Return whether `values` are already on the grid of `scale` and `offset`, to float64 precision."""
    eps = 4 * math.ulp(max(abs(offset), max_magnitude))
    return all_chunks_satisfy(
        values, lambda chunk: np.abs(_quantize(chunk, scale, offset) * scale + offset - chunk).max() <= eps
    )


def _format_axis_values(values: tuple[float, ...] | list[float]) -> str:
    return ", ".join(f"{value + 0:.12g}" for value in (values[:1] if len(set(values)) == 1 else values))
