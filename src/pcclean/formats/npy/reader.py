"""Read an `.npy` file into a cloud."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from tokenize import TokenError

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.formats import WarningCallback
from pcclean.formats.binary import (
    ByteSource,
    iter_record_chunks,
    read_records,
    require_end,
    require_records,
    to_native_byte_order,
)
from pcclean.formats.column_option import ColumnOption, parse_columns
from pcclean.formats.conversion import is_scalar, make_unique_name
from pcclean.formats.matrix import name_matrix_columns, split_matrix
from pcclean.formats.npy.header import NpyHeader
from pcclean.formats.text.axis_names import Axes, apply_column_option, find_named_axes
from pcclean.formats.text.columns import infer_column_names
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder, get_chunk_row_count

_MAX_COLUMN_COUNT = 128
_MAX_TRANSPOSED_COLUMN_COUNT = 16
_POSITION_FIELDS = ("xyz", "position", "positions", "pos", "point", "points", "coord", "coords")


def read(
    source: ByteSource,
    builder: StoredCloudBuilder,
    format: str | None,
    warn: WarningCallback,
    columns: ColumnOption | None = None,
) -> StoredCloud:
    entries = None if columns is None else parse_columns(columns)
    shape, is_fortran_order, dtype, offset = _read_array_header(source)
    header = NpyHeader(format="npy", dtype=dtype, column_names=(), axes=(), is_fortran_order=is_fortran_order)
    if dtype.names:
        cloud = _read_structured(source, offset, builder, header, shape, entries)
    else:
        cloud = _read_plain(source, offset, builder, header, shape, entries)
    require_end(source, offset + math.prod(shape) * dtype.itemsize, len(source), len(cloud), "points")
    return cloud


def _read_array_header(source: ByteSource) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Return the shape, whether the order is Fortran's, the dtype and the byte offset of the data."""
    stream = source.get_stream_at(0)
    try:
        version = np.lib.format.read_magic(stream)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise FormatError(f"NPY version {version[0]}.{version[1]} is not supported")
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
        if version == (3, 0) and dtype.names:
            # Version 3 differs from version 2 only in encoding field names as UTF-8.
            dtype.names = tuple(name.encode("latin1").decode() for name in dtype.names)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise FormatError(f"invalid header: {str(error).splitlines()[0][:120]}") from error
    if dtype.hasobject:
        raise FormatError("the array holds pickled Python objects, which are unsafe to load: save a numeric array")
    if min(shape, default=0) < 0:
        raise FormatError(f"invalid header: the shape {shape} is negative")
    return shape, is_fortran_order, dtype, stream.tell()


def _read_plain(
    source: ByteSource,
    offset: int,
    builder: StoredCloudBuilder,
    header: NpyHeader,
    shape: tuple[int, ...],
    entries: Sequence[str] | None,
) -> StoredCloud:
    if len(shape) == 2 and 3 <= shape[0] <= _MAX_TRANSPOSED_COLUMN_COUNT and shape[1] > _MAX_COLUMN_COUNT:
        header, shape = replace(header, is_transposed=True), shape[::-1]
    if header.dtype.kind not in "iuf" or len(shape) not in (2, 3) or not 3 <= shape[-1] <= _MAX_COLUMN_COUNT:
        raise FormatError(
            f"not a point cloud: expected numbers of shape (N, 3 + k) or (H, W, 3 + k), got {header.dtype} {shape}"
        )
    axes, names = name_matrix_columns([""] * shape[-1], entries)
    chunks = _iter_matrix_chunks(source, offset, header, math.prod(shape[:-1]), shape[-1])
    builder.extend(split_matrix(matrix, names, axes.indices) for matrix in chunks)
    cloud = builder.build()
    columns = cloud.fields | {names[index]: values for index, values in zip(axes.indices, cloud.axes, strict=True)}
    inferred_names = infer_column_names([columns[name] for name in names], axes.indices, is_pts=False)
    renames = {
        name: make_unique_name(inferred_name, set(names) - {name}) if name == f"column_{number}" else name
        for number, (name, inferred_name) in enumerate(zip(names, inferred_names, strict=True), 1)
    }
    header = _complete_header(header, tuple(renames.values()), axes, shape[:-1], header.dtype)
    return replace(cloud, fields={renames[name]: values for name, values in cloud.fields.items()}, header=header)


def _iter_matrix_chunks(
    source: ByteSource, offset: int, header: NpyHeader, row_count: int, column_count: int
) -> Iterator[np.ndarray]:
    """Yield the array as at least one chunk (n, `column_count`)."""
    dtype = header.dtype
    if not header.is_column_major:
        row_dtype = np.dtype([("values", dtype, (column_count,))])
        yield from (rows["values"] for rows in iter_record_chunks(source, offset, row_dtype, row_count, "points"))
        return
    require_records(len(source) - offset, dtype.itemsize * column_count, row_count, "points")
    chunk_rows = get_chunk_row_count(dtype.itemsize * column_count)
    for start in range(0, row_count or 1, chunk_rows):
        offsets = (offset + (column * row_count + start) * dtype.itemsize for column in range(column_count))
        count = min(chunk_rows, row_count - start)
        yield np.stack([read_records(source, column_offset, dtype, count, "points") for column_offset in offsets]).T


def _read_structured(
    source: ByteSource,
    offset: int,
    builder: StoredCloudBuilder,
    header: NpyHeader,
    shape: tuple[int, ...],
    entries: Sequence[str] | None,
) -> StoredCloud:
    names, schema = header.dtype.names or (), np.empty(0, header.dtype)
    if len(shape) not in (1, 2) or any(schema[name].ndim > 2 for name in names):
        raise FormatError(f"not a point cloud: expected records of shape (N,) or (H, W) with flat fields, got {shape}")
    axes = _find_position_fields(schema, entries)
    axis_names = [names[index] for index in axes.indices]
    builder.extend(
        PointCloud(
            np.column_stack([rows[name] for name in axis_names]),
            {name: to_native_byte_order(rows[name]) for name in names if name not in axis_names},
        )
        for rows in iter_record_chunks(source, offset, header.dtype, math.prod(shape), "points")
    )
    position_dtype = np.result_type(*(schema[name] for name in axis_names))
    return builder.build(_complete_header(header, names, axes, shape, position_dtype))


def _find_position_fields(schema: np.ndarray, entries: Sequence[str] | None) -> Axes:
    names = schema.dtype.names or ()
    axes = apply_column_option(entries, names)[0] if entries else find_named_axes(names)
    if axes and len(axes.indices) == 3 and all(is_scalar(schema[names[index]]) for index in axes.indices):
        return axes
    for index, name in enumerate(() if entries else names):
        if name.lower() in _POSITION_FIELDS and schema[name].shape == (0, 3) and schema[name].dtype.kind in "iuf":
            return Axes([index])
    raise FormatError(f"no numeric fields x, y and z among {', '.join(names)}: select three with --columns")


def _complete_header(
    header: NpyHeader, names: tuple[str, ...], axes: Axes, point_shape: tuple[int, ...], position_dtype: np.dtype
) -> NpyHeader:
    return replace(
        header,
        column_names=names,
        axes=tuple(axes.indices),
        geographic_evidence=axes.geographic_evidence,
        grid_shape=point_shape if len(point_shape) == 2 else (),
        is_organized=len(point_shape) == 2,
        is_float32=position_dtype.kind == "f" and position_dtype.itemsize == 4,
    )
