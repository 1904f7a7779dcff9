"""Bring the colors and intensities of all scans to one range, so that they can be compared and interpolated."""

from dataclasses import replace

import numpy as np

from pcclean.formats import WarningCallback
from pcclean.formats.e57.elements import Number
from pcclean.formats.e57.header import COLORS, Limits, Scan, map_range
from pcclean.formats.precision import can_cast_exactly
from pcclean.storage.chunked import ChunkedArray

LIMIT_STRUCTURES = dict.fromkeys(COLORS, "colorLimits") | {"intensity": "intensityLimits"}
_CONVENTIONAL_MAXIMA = (1, 255, 65535)


def get_conventional_limits(data_range: Limits) -> Limits:
    """Return the first of the usual ranges that contains `data_range`, or else that range."""
    low, high = data_range
    return next(((0, limit) for limit in _CONVENTIONAL_MAXIMA if low >= 0 and high <= limit), (low, max(high, low + 1)))


def unify_limits(
    name: str, scans: list[Scan], data_ranges: list[dict[str, Limits]], warn: WarningCallback
) -> tuple[Limits | None, list[Scan]]:
    """Return the common limits of the field `name`, if any are declared, and `scans` with those that differ."""
    declared = {
        index: _get_declared_limits(scan, name, data_ranges[index][name], warn)
        for index, scan in enumerate(scans)
        if name in data_ranges[index]
    }
    if not any(declared.values()):
        return None, scans
    limits = {index: bounds or get_conventional_limits(data_ranges[index][name]) for index, bounds in declared.items()}
    common = max(limits.values(), key=lambda bounds: bounds[1] - bounds[0])
    return common, [
        replace(scan, limits=scan.limits | {name: limits[index]}) if limits.get(index, common) != common else scan
        for index, scan in enumerate(scans)
    ]


def map_to_common_limits(
    name: str, values: ChunkedArray, scan_indices: ChunkedArray, scans: list[Scan], common: Limits
) -> ChunkedArray:
    """Return `values` mapped from each scan's limits to `common`. Integers stay integers, without loss."""
    sources = np.array([scan.limits.get(name, common) for scan in scans], np.float64)
    is_integer = all(scan.prototype[name].kind == "integer" for scan in scans if name in scan.prototype)
    mapped = values.map(
        lambda chunk, index: map_range(chunk, (sources[index, 0], sources[index, 1]), common), scan_indices
    )
    if not is_integer:
        return mapped
    # The placeholders of invalid values may be outside the limits.
    rounded = mapped.map(np.rint)
    return rounded.astype(next((dtype for dtype in ("u1", "u2") if can_cast_exactly(rounded, np.dtype(dtype))), "i8"))


def _get_declared_limits(scan: Scan, name: str, data_range: Limits, warn: WarningCallback) -> Limits | None:
    """Return the limits of the field `name` in `scan`, or None if it has none that contain `data_range`."""
    structure = scan.elements.get(LIMIT_STRUCTURES[name], {})
    bounds = [structure.get(name + suffix) for suffix in ("Minimum", "Maximum")]
    if not all(isinstance(bound, Number) for bound in bounds):
        field_type = scan.prototype[name]
        # Without limits, an integer type of 8 to 16 bits gives the range.
        has_bit_depth = field_type.minimum == 0 and field_type.maximum in [2**bits - 1 for bits in range(8, 17)]
        return (0, field_type.maximum) if field_type.kind == "integer" and has_bit_depth else None
    low, high = (bound.scaled_value for bound in bounds)
    if not 0 < high - low < 1e30:
        return None
    # Limits are often written with fewer digits than the values have.
    eps = 1e-6 * max(abs(low), abs(high))
    if data_range[0] < low - eps or data_range[1] > high + eps:
        warn(f"{name} exceeds the limits that its scan declares, {low:g} to {high:g}, so they are ignored")
        return None
    return low, high
