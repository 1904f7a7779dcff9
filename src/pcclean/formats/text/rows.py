"""Parse a block of a text file's lines, and keep the text of numbers that formatting would not reproduce."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from pcclean.errors import FormatError
from pcclean.formats.ascii.cells import parse_canonical_cells, parse_cells
from pcclean.formats.ascii.parser import ColumnType, Table, parse_table
from pcclean.formats.text.sniffer import TextLayout

_NUMERIC_FIELD_TYPES = (ColumnType.FLOAT, ColumnType.INTEGER, ColumnType.LABEL)


@dataclass(frozen=True)
class ParsedBlock:
    table: Table
    source_cells: dict[int, np.ndarray]
    """The cells, as bytes, of each numeric column whose text must be kept, by column index."""


def parse_block(
    lines: Sequence[str], line_numbers: Sequence[int], layout: TextLayout, verbatim_indices: Collection[int]
) -> ParsedBlock:
    """Parse `lines`. The cells of `verbatim_indices` are kept, and those of any other column that needs it."""
    dialect, column_types = layout.parse_dialect, layout.column_types

    def parse_as(types: Sequence[ColumnType]) -> Table:
        return parse_table(lines, line_numbers, types, dialect, layout.is_non_data)

    indices = [index for index, column_type in enumerate(column_types) if column_type in _NUMERIC_FIELD_TYPES]
    # Fixed-point x and y parse faster from bytes. z stays numeric, so a line of empty cells is not taken for a row.
    axis_indices = [index for index in layout.axes.indices[:2] if layout.decimals[index] is not None]
    indices += axis_indices
    try:
        table = parse_as(
            [ColumnType.BYTES if i in indices else column_type for i, column_type in enumerate(column_types)]
        )
    except FormatError:
        # An earlier line may have an invalid number, which is the error to report.
        parse_as(column_types)
        raise
    source_cells, typed_table = {}, None
    for index in indices:
        cells, decimals, values = table.columns[index], layout.decimals[index], None
        missing_token = "nan" if index in axis_indices else layout.missing_tokens[index]
        if decimals is not None and index not in verbatim_indices:
            values = parse_canonical_cells(cells, decimals, dialect.decimal_mark, missing_token)
        if values is None:
            if index not in axis_indices:
                source_cells[index] = cells
            is_integer = column_types[index] in (ColumnType.INTEGER, ColumnType.LABEL)
            values = parse_cells(cells, np.int64 if is_integer else np.float64, dialect.decimal_mark, missing_token)
        if values is None:
            typed_table = typed_table or parse_as(column_types)
            values = typed_table.columns[index]
        table.columns[index] = values.astype(np.float64, copy=False) if index in axis_indices else values
    return ParsedBlock(table, {i: cells for i, cells in source_cells.items() if table.columns[i].dtype.kind != "U"})
