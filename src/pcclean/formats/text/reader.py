"""Read delimited text into a cloud whose header records the file's layout."""

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO, cast

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.field_names import SOURCE_TEXT_PREFIX
from pcclean.formats import DataLossWarning, WarningCallback
from pcclean.formats.ascii.lines import LineBlock, LineReader
from pcclean.formats.ascii.parser import ColumnType, quote_excerpt
from pcclean.formats.ascii.source_text import make_source_records
from pcclean.formats.binary import ByteSource, make_count_error, open_source
from pcclean.formats.column_option import ColumnOption, parse_columns
from pcclean.formats.conversion import make_unique_name
from pcclean.formats.precision import can_cast_exactly, count_exact_decimals, select_field_decimals
from pcclean.formats.text.axis_names import parse_units
from pcclean.formats.text.columns import infer_column_names
from pcclean.formats.text.header import ColumnFormat, LineType, NonDataLine, TextHeader
from pcclean.formats.text.rows import parse_block
from pcclean.formats.text.sniffer import TextLayout, open_line_reader, parse_point_count, sniff_layout
from pcclean.storage.chunked import ChunkedArray, StoredCloud, StoredCloudBuilder

_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x19\x1b-\x1f]")
_UTF16_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass
class _ColumnsChanged(Exception):
    """A column turned out to hold strings, or text that formatting would change, so earlier rows are parsed again."""

    column_types: list[ColumnType]
    verbatim_indices: set[int]


def read(
    source: ByteSource,
    builder: StoredCloudBuilder,
    format: str | None,
    warn: WarningCallback,
    columns: ColumnOption | None = None,
) -> StoredCloud:
    column_entries = () if columns is None else parse_columns(columns)
    encoding = _UTF16_ENCODINGS.get(source[:2])
    if encoding is None:
        return _read_utf8(source, builder, format, column_entries, "utf-8", warn)
    if len(source) % 2:
        raise FormatError("invalid UTF-16 text: the last character is truncated")
    transcoded = cast(BinaryIO, codecs.EncodedFile(source.get_stream_at(0), "utf-8", encoding))
    try:
        with open_source(transcoded, in_memory=False) as utf8_source:
            return _read_utf8(utf8_source, builder, format, column_entries, encoding, warn)
    except UnicodeDecodeError as error:
        raise FormatError(f"invalid UTF-16 text: {error.reason}") from error


def _read_utf8(
    source: ByteSource,
    builder: StoredCloudBuilder,
    format: str | None,
    column_entries: Sequence[str],
    file_encoding: str,
    warn: WarningCallback,
) -> StoredCloud:
    head = source[:65536]
    if _CONTROL_BYTE.search(head):
        raise FormatError("the file contains binary data of no known point cloud format")
    layout = sniff_layout(source, column_entries, warn)
    verbatim_indices: set[int] = set()
    while True:
        try:
            non_data_lines, newline = _read_rows(source, builder, layout, verbatim_indices)
            break
        except _ColumnsChanged as change:
            builder.clear()
            layout, verbatim_indices = replace(layout, column_types=change.column_types), change.verbatim_indices
    cloud = builder.build()
    count_lines = [line for line in non_data_lines if line.line_type is LineType.POINT_COUNT]
    _validate_point_counts(count_lines, len(cloud), layout)
    if summaries := [line.text for line in non_data_lines if line.line_type is LineType.SUMMARY]:
        others = f" and {len(summaries) - 1} more" if len(summaries) > 1 else ""
        warn(DataLossWarning(f"summary rows are not points and are skipped: {quote_excerpt(summaries[0])}{others}"))

    fields, column_formats = _name_columns(layout, cloud, is_pts=format == "pts" or bool(count_lines))
    horizontal_unit, vertical_unit = parse_units(layout.axes, layout.names)
    header = TextHeader(
        format=format or ("csv" if layout.parse_dialect.separator in (",", ";") else "pts" if count_lines else "xyz"),
        geographic_evidence=layout.axes.geographic_evidence,
        horizontal_unit=horizontal_unit,
        vertical_unit=vertical_unit,
        dialect=replace(layout.write_dialect, newline=newline),
        has_bom=head.startswith(codecs.BOM_UTF8),
        encoding=file_encoding,
        column_formats=column_formats,
        non_data_lines=tuple(line for line in non_data_lines if line.line_type is not LineType.SUMMARY),
    )
    return replace(cloud, fields=fields, header=header)


def _read_rows(
    source: ByteSource, builder: StoredCloudBuilder, layout: TextLayout, verbatim_indices: set[int]
) -> tuple[list[NonDataLine], str]:
    """Add the rows to `builder`, with fields named by column index. Return the non-data lines and the newline."""
    non_data_lines, axes = list(layout.preamble), layout.axes.indices

    def remove_summary_lines(lines: list[str], line_numbers: Sequence[int]) -> LineBlock:
        if not layout.summary_lines or layout.summary_lines.isdisjoint(lines):
            return lines, line_numbers
        non_data_lines.extend(NonDataLine(0, line, LineType.SUMMARY) for line in lines if line in layout.summary_lines)
        indices = [index for index, line in enumerate(lines) if line not in layout.summary_lines]
        return [lines[index] for index in indices], [line_numbers[index] for index in indices]

    def iter_chunks(reader: LineReader) -> Iterator[PointCloud]:
        row_count, kept_indices = 0, verbatim_indices
        for lines in reader.iter_blocks():
            if layout.column_types[-1] is not ColumnType.STRING and not layout.summary_lines:
                reader.require_complete_last_row(reader.consumed_count - layout.data_start, layout.parse_dialect)
            block = parse_block(*remove_summary_lines(*lines), layout, kept_indices)
            table, column_types = block.table, block.table.resolve_column_types(layout.column_types)
            if column_types != layout.column_types or (row_count and block.source_cells.keys() != kept_indices):
                raise _ColumnsChanged(column_types, set(block.source_cells))
            kept_indices = set(block.source_cells)
            parsed = (layout.parse_non_data_line(row_count + index, line) for index, line in table.non_data_lines)
            non_data_lines.extend(filter(None, parsed))
            row_count += len(table.columns[0])
            fields = {str(index): values for index, values in enumerate(table.columns) if index not in axes}
            for index, cells in block.source_cells.items():
                fields[f"{SOURCE_TEXT_PREFIX}{index}"] = make_source_records(table.columns[index], cells)
            yield PointCloud(np.column_stack([table.columns[index] for index in axes]), fields)

    with open_line_reader(source) as reader:
        reader.read_lines(layout.data_start)
        builder.extend(iter_chunks(reader))
        return non_data_lines, reader.newline


def _name_columns(
    layout: TextLayout, cloud: StoredCloud, is_pts: bool
) -> tuple[dict[str, ChunkedArray], tuple[ColumnFormat, ...]]:
    """Return the named fields and the format of each column. Unnamed empty columns are padding, and are dropped."""
    axes = layout.axes.indices
    columns = [cloud.axes[axes.index(i)] if i in axes else cloud.fields[str(i)] for i in range(len(layout.names))]
    indices = [
        index
        for index, values in enumerate(columns)
        if layout.names[index] or values.dtype.kind != "U" or any((chunk != "").any() for chunk in values)
    ]
    inferred_names = infer_column_names([columns[i] for i in indices], [indices.index(i) for i in axes], is_pts)
    fields: dict[str, ChunkedArray] = {}
    source_text, column_formats = {}, []
    for index, inferred_name in zip(indices, inferred_names, strict=True):
        values, label = columns[index], layout.names[index] or inferred_name
        decimals = select_field_decimals(values, layout.decimals[index])
        column = ColumnFormat(label, decimals=decimals, is_quoted=index in layout.quoted_indices)
        if index in axes:
            decimals = count_exact_decimals(values) if decimals is None else decimals
            column_formats.append(
                replace(column, axis=axes.index(index), decimals=decimals, has_fixed_decimals=layout.has_ambiguous_mark)
            )
            continue
        name = make_unique_name("index" if index == layout.index_column else label, fields)
        fits_int32 = values.dtype.kind == "i" and can_cast_exactly(values, np.dtype(np.int32))
        fields[name] = values.astype(np.int32) if fits_int32 else values
        if (records := cloud.fields.get(f"{SOURCE_TEXT_PREFIX}{index}")) is not None:
            source_text[SOURCE_TEXT_PREFIX + name] = records
        column_formats.append(replace(column, name=name, label=label, missing_token=layout.missing_tokens[index]))
    return fields | source_text, tuple(column_formats)


def _validate_point_counts(count_lines: list[NonDataLine], row_count: int, layout: TextLayout) -> None:
    """Raise unless each of `count_lines` matches the number of rows up to the next, as in a multi-scan PTS file."""
    stops = [*(line.row_index for line in count_lines[1:]), row_count]
    for line, stop in zip(count_lines, stops, strict=False):
        declared_count = parse_point_count(line.text, layout.parse_dialect)
        if declared_count is not None and declared_count != stop - line.row_index:
            raise make_count_error(declared_count, stop - line.row_index, "points in its count line")
