"""Select the coordinate columns of a text file, and reject it if another selection is as plausible."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pcclean.errors import FormatError
from pcclean.formats import WarningCallback
from pcclean.formats.ascii.parser import ColumnType, ParseDialect
from pcclean.formats.text.axis_names import Axes, exclude_non_coordinates, find_named_axes, list_axis_triples
from pcclean.formats.text.axis_values import ColumnSample, list_position_offsets


def select_axis_columns(
    names: list[str],
    columns: list[list[str]],
    column_types: list[ColumnType],
    dialect: ParseDialect,
    warn: WarningCallback,
) -> Axes:
    """Return the columns of x, y and z, from their `names` or else from the sampled cells in `columns`."""
    numeric = [index for index, column_type in enumerate(column_types) if column_type is not ColumnType.STRING]
    if named_axes := find_named_axes(names):
        return _complete_named_axes(named_axes, names, numeric, warn)
    if len(numeric) < 3:
        return Axes([0, 1, 2])
    candidates = exclude_non_coordinates(numeric, names)
    if len(candidates) < 3:
        raise FormatError(f"no columns are named x, y and z among {', '.join(names)}: select three with --columns")
    offsets = list_position_offsets([_parse_sample(columns[index], dialect) for index in candidates])
    if len(offsets) > 1:
        raise _make_ambiguity_error([candidates[offset : offset + 3] for offset in offsets])
    offset = offsets[0]
    # Survey files start each row with a point number, even if a coordinate is constant or always whole.
    is_float = [column_types[index] is ColumnType.FLOAT for index in candidates[1:4]]
    if not offset and is_float == [True] * 3 and is_id_column(columns[candidates[0]]):
        offset = 1
    # A mostly non-numeric column between coordinates is an error, so the next column must not replace it.
    axes = [index for index in range(candidates[offset], len(columns)) if any(columns[index])]
    axes = [index for index in axes if index in candidates or index not in numeric][:3]
    if any(names):
        warn(f"no columns are named x, y and z, so {', '.join(names[index] for index in axes)} are used as coordinates")
    elif offset:
        warn(f"columns {_format_numbers(axes)} are read as x, y and z: select others with --columns")
    return Axes(axes)


def is_id_column(cells: list[str]) -> bool:
    """Return whether `cells` could be point numbers: integers that are increasing, or at least unique."""
    ids = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 20]
    if len(ids) < max(2, 0.8 * len(cells)):
        return False
    return all(a < b for a, b in pairwise(ids)) or len(set(ids)) == len(ids) > 10


def _complete_named_axes(axes: Axes, names: list[str], numeric: list[int], warn: WarningCallback) -> Axes:
    """Add z to `axes` if it has no name, and report other columns that are named like a position."""
    if len(axes.indices) == 2:
        heights = [index for index in exclude_non_coordinates(numeric, names) if index > max(axes.indices)]
        if not heights:
            raise FormatError(
                f"not a 3D point cloud: no height column among {', '.join(names)}: select three with --columns"
            )
        warn(f"no column is named z or elevation, so {names[heights[0]] or 'the one after x and y'} is used as z")
        return Axes([*axes.indices, heights[0]], axes.geographic_evidence)
    if others := [triple for triple in list_axis_triples(names) if not set(triple) & set(axes.indices)]:
        selected, other = (", ".join(names[index] for index in triple) for triple in (axes.indices, others[0]))
        warn(f"{selected} are used as coordinates, and {other} are left unchanged: select others with --columns")
    return axes


def _parse_sample(cells: list[str], dialect: ParseDialect) -> ColumnSample:
    values = np.array([dialect.parse_number(cell) for cell in cells], np.float64)
    return ColumnSample(values, dialect.count_common_decimals(cells))


def _make_ambiguity_error(readings: Sequence[list[int]]) -> FormatError:
    options = " or ".join(f"--columns {_format_numbers(indices)}" for indices in readings)
    return FormatError(f"it is ambiguous which columns hold x, y and z: select them with {options}")


def _format_numbers(indices: Sequence[int]) -> str:
    return ",".join(str(index + 1) for index in indices)
