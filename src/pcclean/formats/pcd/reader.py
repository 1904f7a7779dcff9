"""Read a PCD file into a cloud."""

import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace

import lzf
import numpy as np
from pypcd4 import Encoding, MetaData

from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.field_names import SOURCE_TEXT_PREFIX
from pcclean.formats import WarningCallback
from pcclean.formats.ascii.cells import parse_canonical_cells, parse_cells
from pcclean.formats.ascii.lines import open_declared_rows, read_header_bytes, split_lines
from pcclean.formats.ascii.parser import ColumnType, cast_integer_column, get_column_type, parse_table
from pcclean.formats.ascii.source_text import make_source_records
from pcclean.formats.binary import (
    ByteSource,
    iter_record_chunks,
    make_count_error,
    make_record_dtype,
    require_end,
    to_native_byte_order,
)
from pcclean.formats.conversion import make_unique_name
from pcclean.formats.pcd.colors import decode_float_colors, unpack_colors
from pcclean.formats.pcd.header import (
    AXIS_FIELDS,
    CHANNEL_SHIFTS,
    PACKED_COLOR_FIELDS,
    PADDING_FIELD,
    PcdHeader,
    find_field,
    parse_header,
)
from pcclean.formats.precision import (
    count_exact_decimals,
    is_float32_lossless_as_text,
)
from pcclean.storage.chunked import ChunkedArray, StoredCloud, StoredCloudBuilder

_DATA_LINE = re.compile(rb"^[ \t]*DATA[ \t]+\w+[ \t]*(\r?\n|\Z)", re.MULTILINE | re.IGNORECASE)
# Three bytes of LZF expand to at most 264.
_MAX_COMPRESSION_RATIO = 88


def read(source: ByteSource, builder: StoredCloudBuilder, format: str | None, warn: WarningCallback) -> StoredCloud:
    header_bytes = read_header_bytes(source, _DATA_LINE, "DATA")
    header_lines = [line.strip() for line in split_lines(header_bytes)[0]]
    metadata, names, dtypes = parse_header(header_lines)
    field_indices: dict[str, int] = {}
    for index, name in enumerate(names):
        if name != PADDING_FIELD:
            field_indices[make_unique_name(name, field_indices)] = index
    axis_names = tuple(find_field(field_indices, [axis]) or "" for axis in AXIS_FIELDS)
    if not all(name and metadata.count[field_indices[name]] == 1 for name in axis_names):
        raise FormatError("not a point cloud: FIELDS must include the scalars x, y and z")
    declared_dtypes = {name: dtypes[index] for name, index in field_indices.items()}
    color_name = find_field(field_indices, PACKED_COLOR_FIELDS)
    if color_name and (
        metadata.count[field_indices[color_name]] != 1
        or declared_dtypes[color_name].itemsize != 4
        or CHANNEL_SHIFTS.keys() & field_indices.keys()
    ):
        color_name = None

    is_ascii = metadata.data == Encoding.ASCII
    float_color_name = color_name if is_ascii and color_name and declared_dtypes[color_name].kind == "f" else None
    if is_ascii:
        color_index = field_indices[float_color_name] if float_color_name else None
        with open_declared_rows(source, len(header_bytes), [metadata.points], "points") as reader:
            blocks = reader.iter_blocks(metadata.points)
            chunks = (_parse_rows(*block, metadata, names, dtypes, color_index) for block in blocks)
            builder.extend(_to_cloud(chunk, field_indices, axis_names) for chunk in chunks)
    else:
        binary_chunks = _iter_binary_chunks(source, len(header_bytes), metadata, dtypes)
        builder.extend(_to_cloud(chunk, field_indices, axis_names) for chunk in binary_chunks)
    cloud = builder.build()
    columns, has_integer_colors = dict(cloud.fields), False
    if is_ascii:
        for name in columns.keys() - {float_color_name}:
            columns[name] = _cast_float_field(columns[name], declared_dtypes[name])
    if float_color_name:
        columns[float_color_name], records, has_integer_colors = decode_float_colors(columns[float_color_name])
        columns[SOURCE_TEXT_PREFIX + float_color_name] = records
    fields, color_padding_byte = unpack_colors(columns, color_name) if color_name else (columns, 0)
    is_organized = metadata.height > 1
    # PCL writes the identity for a cloud whose viewpoint is unknown.
    has_viewpoint = is_organized or metadata.viewpoint != PcdHeader.viewpoint
    header = PcdHeader(
        format="pcd",
        is_float32=all(declared_dtypes[name] == np.float32 for name in axis_names),
        is_organized=is_organized,
        viewpoints=np.array([metadata.viewpoint[:3]], np.float64) if has_viewpoint else None,
        dtypes=declared_dtypes,
        axis_names=axis_names,
        encoding=metadata.data,
        height=max(metadata.height, 1),
        viewpoint=metadata.viewpoint,
        comments=tuple(line for line in header_lines if line.startswith("#")),
        color_padding_byte=color_padding_byte,
        has_integer_colors=has_integer_colors,
        decimals=tuple(count_exact_decimals(values) if is_ascii else None for values in cloud.axes),
    )
    return replace(cloud, fields=fields, header=header)


def _to_cloud(chunk: list[np.ndarray], field_indices: dict[str, int], axis_names: Sequence[str]) -> PointCloud:
    """Convert `chunk`, which has one array (N, COUNT) per declared field, to a cloud."""
    positions = np.hstack([chunk[field_indices[name]] for name in axis_names], dtype=np.float64)
    fields = {
        name: to_native_byte_order(chunk[index][:, 0] if chunk[index].shape[1] == 1 else chunk[index])
        for name, index in field_indices.items()
        if name not in axis_names
    }
    return PointCloud(positions, fields)


def _iter_binary_chunks(
    source: ByteSource, offset: int, metadata: MetaData, dtypes: list[np.dtype]
) -> Iterator[list[np.ndarray]]:
    row_dtype = make_record_dtype(
        [(dtype.newbyteorder("<"), (count,)) for dtype, count in zip(dtypes, metadata.count, strict=True)]
    )
    if metadata.data != Encoding.BINARY and metadata.points:
        yield _decompress_fields(source, offset, row_dtype, metadata.points)
        return
    for rows in iter_record_chunks(source, offset, row_dtype, metadata.points, "points"):
        yield [rows[name] for name in row_dtype.names or ()]
    require_end(source, offset + row_dtype.itemsize * metadata.points, len(source), metadata.points, "points")


def _decompress_fields(source: ByteSource, offset: int, row_dtype: np.dtype, point_count: int) -> list[np.ndarray]:
    """Decompress all rows at once, because they are a single LZF block."""
    start, expected_size = offset + 8, row_dtype.itemsize * point_count
    compressed_size, size = struct.unpack("<II", source[offset:start]) if start <= len(source) else (0, 0)
    if start + compressed_size > len(source):
        raise FormatError("truncated file: the compressed point data is incomplete")
    if size != expected_size:
        raise make_count_error(point_count, size // row_dtype.itemsize, "points")
    max_size = min(size, _MAX_COMPRESSION_RATIO * compressed_size)
    try:
        data = lzf.decompress(source[start : start + compressed_size], max_size)
    except ValueError:
        data = None
    if data is None or len(data) != size:
        raise FormatError("corrupt file: the point data cannot be decompressed")
    # The layout is column-major: all values of one field precede those of the next.
    return [
        np.frombuffer(data, dtype, point_count, field_offset * point_count)
        for dtype, field_offset, *_ in (row_dtype.fields or {}).values()
    ]


def _parse_rows(
    lines: list[str],
    line_numbers: Sequence[int],
    metadata: MetaData,
    names: list[str],
    dtypes: list[np.dtype],
    color_index: int | None,
) -> list[np.ndarray]:
    """Return one array (N, COUNT) per field. The field `color_index` has records of its values and text."""
    column_types = [
        get_column_type(dtype) for dtype, count in zip(dtypes, metadata.count, strict=True) for _ in range(count)
    ]
    color_column = None if color_index is None else sum(metadata.count[:color_index])
    cell_types = [ColumnType.BYTES if i == color_column else column_type for i, column_type in enumerate(column_types)]
    columns = parse_table(lines, line_numbers, cell_types).columns
    if color_column is not None:
        colors = parse_canonical_cells(columns[color_column], 0, ".", "nan")
        if colors is None:
            colors = parse_cells(columns[color_column], np.float64, ".", "nan")
        if colors is None:
            colors = parse_table(lines, line_numbers, column_types).columns[color_column]
        columns[color_column] = make_source_records(colors, columns[color_column])
    remaining, chunk = iter(columns), []
    for name, dtype, count in zip(names, dtypes, metadata.count, strict=True):
        values = np.column_stack([next(remaining) for _ in range(count)])
        chunk.append(values if dtype.kind == "f" else cast_integer_column(values, dtype, name, line_numbers))
    return chunk


def _cast_float_field(values: ChunkedArray, dtype: np.dtype) -> ChunkedArray:
    """Cast `values` parsed from text to the declared float `dtype`, unless that loses digits."""
    return values.astype(dtype) if dtype.kind == "f" and is_float32_lossless_as_text(values) else values
