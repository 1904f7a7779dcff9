"""Encode a cloud as `.npy`, in the layout of its input array."""

import io
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pcclean.field_names import COLOR_FIELDS, NORMAL_FIELDS
from pcclean.formats import WarningCallback
from pcclean.formats.binary import pack_records
from pcclean.formats.conversion import flatten_fields, rename_fields, select_storable_fields
from pcclean.formats.npy.header import NpyHeader
from pcclean.formats.precision import can_cast_exactly, select_position_dtype
from pcclean.storage.chunked import ChunkedArray, StoredCloud

_CONVENTIONAL_ORDER = (*COLOR_FIELDS, *NORMAL_FIELDS, "intensity")


def encode(cloud: StoredCloud, format: str, warn: WarningCallback) -> Iterator[bytes]:
    header = cloud.header
    if not isinstance(header, NpyHeader):
        dtype = np.dtype(np.float32 if header and header.is_float32 else np.float64)
        header = NpyHeader(format="npy", dtype=dtype, column_names=("x", "y", "z"), axes=(0, 1, 2))
    if math.prod(header.grid_shape) != len(cloud):
        header = replace(header, grid_shape=())
    axis_names = [header.column_names[index] for index in header.axes]
    if header.dtype.names:
        fields = _select_record_fields(cloud.fields, warn)
    else:
        fields = flatten_fields(select_storable_fields(cloud.fields, "iuf", "npy", warn))
    fields = rename_fields(fields, r"[^\0-\xff]", axis_names, warn)
    columns = dict(zip(axis_names, cloud.axes if len(axis_names) == 3 else [cloud.positions], strict=True)) | fields
    columns = {
        name: columns[name] for name in (*header.column_names, *_CONVENTIONAL_ORDER, *columns) if name in columns
    }
    requested = [header.dtype[name].base if header.dtype.names else header.dtype for name in axis_names]
    position_dtype = select_position_dtype(cloud, np.result_type(*requested), warn)
    if header.dtype.names:
        yield from _encode_structured(columns, dict.fromkeys(axis_names, position_dtype), header)
        return
    for dtype in (position_dtype, np.dtype(np.float64)):
        if all(can_cast_exactly(values, dtype) for values in fields.values()):
            if tuple(columns) != header.column_names:
                warn(f"a plain NPY array has no column names: the columns are {', '.join(columns)}")
            yield from _encode_plain(list(columns.values()), dtype.newbyteorder(header.dtype.byteorder), header)
            return
    warn("the array is written as a structured array, because float64 cannot represent its 64-bit integers")
    yield from _encode_structured(columns, dict.fromkeys(axis_names, position_dtype), header)


def _select_record_fields(fields: dict[str, ChunkedArray], warn: WarningCallback) -> dict[str, ChunkedArray]:
    """Return the `fields` that a record can hold without pickling, each in its own dtype."""
    objects = {name: values for name, values in fields.items() if values.dtype.hasobject}
    others = {name: values for name, values in fields.items() if name not in objects}
    return others | select_storable_fields(objects, "U", "npy", warn)


def _encode_plain(columns: list[ChunkedArray], dtype: np.dtype, header: NpyHeader) -> Iterator[bytes]:
    shape = (*(header.grid_shape or [len(columns[0])]), len(columns))
    yield _encode_array_header(dtype, shape[::-1] if header.is_transposed else shape, header.is_fortran_order)
    for group in [[values] for values in columns] if header.is_column_major else [columns]:
        yield from pack_records(group, [dtype] * len(group))


def _encode_structured(
    columns: dict[str, ChunkedArray], position_dtypes: dict[str, np.dtype], header: NpyHeader
) -> Iterator[bytes]:
    dtypes = {name: position_dtypes.get(name, values.dtype) for name, values in columns.items()}
    record_dtype = np.dtype([(name, dtypes[name], values.shape[1:]) for name, values in columns.items()])
    shape = header.grid_shape or (len(next(iter(columns.values()))),)
    yield _encode_array_header(record_dtype, shape, header.is_fortran_order)
    yield from pack_records(list(columns.values()), list(dtypes.values()))


def _encode_array_header(dtype: np.dtype, shape: tuple[int, ...], is_fortran_order: bool) -> bytes:
    stream = io.BytesIO()
    entries = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": is_fortran_order, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, entries)
    return stream.getvalue()
