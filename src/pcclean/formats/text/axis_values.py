"""Find the coordinate columns by their values, for files that do not name them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pcclean.formats.precision import is_integer_in_range
from pcclean.formats.text.columns import are_colors, are_normals

_MIN_ROW_COUNT = 12
"""Fewer rows are too often sorted by chance."""
_MAX_GRID_INDEX = 50_000
_MAX_HEIGHT = 30_000
"""Above any terrain, in meters or feet."""
_MIN_TIMESTAMP = 1e8
"""Above any map coordinate in meters or feet."""
_EARTH_RADIUS_RANGE = (6.3e6, 6.4e6)


@dataclass(frozen=True, eq=False)
class ColumnSample:
    values: np.ndarray
    """Values (n,) from rows throughout the file, in file order, with NaN for the missing ones."""
    decimals: int | None = None
    """The number of decimals, if all cells have the same."""

    @property
    def finite(self) -> np.ndarray:
        values: np.ndarray = self.values[np.isfinite(self.values)]
        return values

    @property
    def magnitude(self) -> float:
        return float(np.median(np.abs(self.finite))) if len(self.finite) else 0.0

    @property
    def is_integer(self) -> bool:
        """Whether the values are integers. A constant that is written with decimals may be a flat coordinate."""
        is_flat = self.decimals != 0 and len(np.unique(self.finite)) == 1
        return not is_flat and is_integer_in_range(self.finite, -np.inf, np.inf)

    @property
    def is_sorted(self) -> bool:
        return len(self.finite) >= _MIN_ROW_COUNT and bool((np.diff(self.finite) >= 0).all())

    @property
    def is_unique(self) -> bool:
        return len(np.unique(self.finite)) == len(self.finite) > 1


def list_position_offsets(columns: Sequence[ColumnSample]) -> list[int]:
    """Return the index in `columns` at which x, y and z start, or two indices if both readings are plausible.

    Point numbers, grid indices, labels and times may precede the coordinates.
    """
    offset, last_offset = 0, _find_last_offset(columns)
    while offset < last_offset:
        remaining = columns[offset:]
        if skip_count := _count_leading_non_coordinates(remaining, last_offset - offset):
            offset += skip_count
        elif _are_evident_coordinates(remaining):
            break
        else:
            return [offset, last_offset]
    return [offset]


def _find_last_offset(columns: Sequence[ColumnSample]) -> int:
    """Return the last start of three fractional columns that only integer or sorted columns precede, or 0."""
    leading_count = next((i for i, column in enumerate(columns) if not (column.is_integer or column.is_sorted)), 0)
    for offset in range(min(leading_count, len(columns) - 3), 0, -1):
        is_fractional = not any(column.is_integer for column in columns[offset : offset + 3])
        if is_fractional and not any(_is_attribute_triple(columns, start) for start in range(3, offset + 3)):
            return offset
    return 0


def _is_attribute_triple(columns: Sequence[ColumnSample], start: int) -> bool:
    triple = [column.values for column in columns[start : start + 3]]
    return len(triple) == 3 and (are_normals(triple) or are_colors(triple))


def _count_leading_non_coordinates(columns: Sequence[ColumnSample], max_count: int) -> int:
    """Return how many of the first `columns`, at most `max_count`, are evidently not x or y."""
    first, second, third, fourth = columns[:4]
    # x and y have one format, so a first column in another format is neither.
    if first.is_integer != second.is_integer or (first.is_integer and first.is_unique and first.is_sorted):
        return 1
    if first.is_integer:
        return 2 if max_count == 2 and _are_grid_indices(columns[:2], columns[2:5]) else 0
    has_own_format = first.decimals != second.decimals and second.decimals == third.decimals is not None
    is_timestamp = first.magnitude > _MIN_TIMESTAMP > second.magnitude
    radius = float(np.hypot.reduce([first.magnitude, second.magnitude, third.magnitude]))
    is_geocentric = _EARTH_RADIUS_RANGE[0] < radius < _EARTH_RADIUS_RANGE[1]
    precedes_map_coordinates = min(second.magnitude, third.magnitude) > _MAX_HEIGHT > fourth.magnitude
    return int(has_own_format or is_timestamp or (precedes_map_coordinates and not is_geocentric))


def _are_grid_indices(indices: Sequence[ColumnSample], positions: Sequence[ColumnSample]) -> bool:
    """Return whether `indices` are a row and a column whose steps each move `positions`, unlike a raster's x and y."""
    if not all(is_integer_in_range(index.finite, 0, _MAX_GRID_INDEX) for index in indices):
        return False
    samples = np.stack([column.values for column in (*indices, *positions)])
    samples = samples[:, np.isfinite(samples).all(axis=0)]
    if samples.shape[1] < _MIN_ROW_COUNT:
        return False
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.nan_to_num(np.corrcoef(samples))[:2, 2:]
    return bool((np.abs(correlations).max(axis=1) > 0.7).all())


def _are_evident_coordinates(columns: Sequence[ColumnSample]) -> bool:
    """Return whether the first three of `columns` are a position, although x is sorted or an integer."""
    x, y, z, fourth = columns[:4]
    is_map_position = min(x.magnitude, y.magnitude) > _MAX_HEIGHT
    if x.is_integer:
        return is_map_position and not z.is_integer and z.magnitude < _MAX_HEIGHT
    is_raster = all(2 * len(np.unique(column.finite)) <= len(column.finite) for column in (x, y))
    return is_map_position or is_raster or y.is_sorted or fourth.decimals != z.decimals
