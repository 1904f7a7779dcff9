"""Encode a cloud as text, in its original layout if that is compatible with the output format."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from pcclean.field_names import get_computed_field_names
from pcclean.formats import DataLossWarning, WarningCallback
from pcclean.formats.ascii.formatter import Column, WriteDialect, encode_text, format_rows
from pcclean.formats.ascii.source_text import split_source_text
from pcclean.formats.conversion import flatten_fields, rename_fields, select_storable_fields
from pcclean.formats.precision import select_field_decimals, select_position_decimals
from pcclean.formats.text.columns import infer_column_names
from pcclean.formats.text.header import ColumnFormat, LineType, NonDataLine, TextHeader
from pcclean.formats.text.pts import convert_to_pts_fields
from pcclean.storage.chunked import ChunkedArray, StoredCloud


def encode(cloud: StoredCloud, format: str, warn: WarningCallback) -> Iterator[bytes]:
    cloud, source_text = split_source_text(cloud)
    input_header = cloud.header if isinstance(cloud.header, TextHeader) else None
    is_same_layout = input_header is not None and input_header.is_compatible_with(format)
    fields = convert_to_pts_fields(cloud, warn) if format == "pts" and not is_same_layout else cloud.fields
    fields = flatten_fields(select_storable_fields(fields, "iufU", format, warn))
    if input_header and is_same_layout:
        header = input_header
    else:
        fields = rename_fields(fields, r"[\r\n]" if format == "csv" else r"\s", "xyzXYZ", warn)
        header = _make_default_header(fields, format, input_header, warn)
        if format == "pts" or (input_header and input_header.dialect.decimal_mark != "."):
            source_text = {}
    column_formats = [column for column in header.column_formats if column.axis is not None or column.name in fields]
    declared_names = {column.name for column in column_formats if column.axis is None}
    column_formats += [ColumnFormat(name) for name in fields if name not in declared_names]

    computed_names = get_computed_field_names(fields) if cloud.tolerance else ()
    columns = []
    for column in column_formats:
        if column.axis is None:
            values, records = fields[column.name], source_text.get(column.name)
            decimals = select_field_decimals(values, column.decimals, computed=column.name in computed_names)
        else:
            values, records = cloud.axes[column.axis], None
            decimals = select_position_decimals(cloud, column.axis, column.decimals, was_text=input_header is not None)
            decimals = column.decimals if column.has_fixed_decimals else decimals
        columns.append(Column(values, decimals, column.missing_token, records, column.is_quoted))
    header = _update_column_names(header, column_formats, columns, format, warn)
    rows = format_rows(columns, header.dialect, _encode_non_data_lines(header, len(cloud)))
    for block in chain([BOM_UTF8 if header.has_bom else b""], rows):
        yield block if header.encoding == "utf-8" else block.decode(errors="replace").encode(header.encoding)


def _make_default_header(
    fields: dict[str, ChunkedArray], format: str, input_header: TextHeader | None, warn: WarningCallback
) -> TextHeader:
    """Return the layout that readers of `format` expect."""
    input_columns = input_header.column_formats if input_header else ()
    decimals = {column.name if column.axis is None else column.axis: column.decimals for column in input_columns}
    column_formats = [ColumnFormat(name, axis, decimals.get(axis)) for axis, name in enumerate("xyz")]
    column_formats += [ColumnFormat(name, None, decimals.get(name)) for name in fields]
    if input_header and (omitted := input_header.list_format_specific_metadata()):
        warn(DataLossWarning(f"{', '.join(omitted)} are omitted from the {format.upper()} layout"))
    first_line_type = {"pts": LineType.POINT_COUNT, "csv": LineType.COLUMN_NAMES}.get(format)
    return TextHeader(
        format=format,
        dialect=WriteDialect("," if format == "csv" else " "),
        column_formats=tuple(column_formats),
        non_data_lines=(NonDataLine(0, "", first_line_type),) if first_line_type else (),
        is_generated=True,
    )


def _update_column_names(
    header: TextHeader, column_formats: list[ColumnFormat], columns: list[Column], format: str, warn: WarningCallback
) -> TextHeader:
    """Return `header` with a COLUMN_NAMES line that matches `column_formats`, if it had one or now needs one."""
    names, lines = [column.name for column in column_formats], list(header.non_data_lines)
    has_points = len(columns[0].values) > 0
    # An empty file would look like a failed export.
    is_empty = not (lines or has_points)
    if not is_empty and not header.is_generated and names == [column.name for column in header.column_formats]:
        return header
    text = header.dialect.separator.join(
        header.dialect.format_cell(column.label or column.name) for column in column_formats
    )
    if header.has_line(LineType.COLUMN_NAMES):
        lines = [
            replace(line, text=line.prefix + text) if line.line_type is LineType.COLUMN_NAMES else line
            for line in lines
        ]
        return replace(header, non_data_lines=tuple(lines))
    axes = [[column.axis for column in column_formats].index(axis) for axis in range(3)]
    inferred_names = infer_column_names([column.values for column in columns], axes, format == "pts")
    if inferred_names == names and has_points:
        return header
    if format == "pts":
        if inferred_names != names and not header.is_generated:
            warn(f"PTS has no column names, and other programs expect 3, 4 or 7 columns: these are {', '.join(names)}")
        return header
    # The names are a comment, so that programs that expect only numbers still read the file.
    prefix = "" if format == "csv" else "# "
    index = sum(line.row_index == 0 and line.line_type is LineType.COMMENT for line in lines)
    lines.insert(index, NonDataLine(0, prefix + text, LineType.COLUMN_NAMES, prefix))
    return replace(header, non_data_lines=tuple(lines))


def _encode_non_data_lines(header: TextHeader, point_count: int) -> Iterator[tuple[int, bytes]]:
    """Yield the row index and bytes of each non-data line, with point counts recomputed."""
    scan_starts = [line.row_index for line in header.non_data_lines if line.line_type is LineType.POINT_COUNT]
    scan_stops = iter([*scan_starts[1:], point_count])
    for line in header.non_data_lines:
        row_index, text = min(line.row_index, point_count), line.text
        if line.line_type is LineType.POINT_COUNT:
            text = str(min(next(scan_stops), point_count) - row_index)
        yield row_index, encode_text(text + header.dialect.newline)
