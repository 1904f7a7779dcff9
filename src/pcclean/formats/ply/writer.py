"""Encode a cloud as PLY, preserving the declarations and other elements of its input file."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from pcclean.field_names import get_computed_field_names
from pcclean.formats import WarningCallback
from pcclean.formats.ascii.formatter import Column, WriteDialect, format_rows
from pcclean.formats.binary import pack_records
from pcclean.formats.conversion import flatten_fields, make_unique_name, rename_fields, select_storable_fields
from pcclean.formats.ply.header import Element, PlyHeader, Property, get_type_name
from pcclean.formats.precision import (
    can_cast_exactly,
    select_field_decimals,
    select_position_decimals,
    select_position_dtype,
)
from pcclean.storage.chunked import (
    ArrayOrChunked,
    ChunkedArray,
    StoredCloud,
    as_chunked_array,
    iter_row_chunks,
    split_columns,
)

_DEFAULT_HEADER = PlyHeader(format="ply", elements=(Element("vertex", 0, ()),))


def encode(cloud: StoredCloud, format: str, warn: WarningCallback) -> Iterator[bytes]:
    header = cloud.header if isinstance(cloud.header, PlyHeader) else _DEFAULT_HEADER
    elements = list(header.elements)
    elements[header.vertex_element_index], vertex_columns = _build_vertex_element(cloud, header, warn)
    header = replace(header, elements=tuple(elements))
    yield header.to_bytes()
    for element in elements:
        if element.row_count and element.properties:
            columns = vertex_columns if element is header.vertex_element else element.columns
            yield from _encode_rows(element, columns, header)


def _build_vertex_element(
    cloud: StoredCloud, header: PlyHeader, warn: WarningCallback
) -> tuple[Element, dict[str, ChunkedArray]]:
    """Return the vertex element that declares the positions and fields of `cloud`, and its columns."""
    declared = {prop.name: prop for prop in header.vertex_element.properties}
    list_names = [name for name, prop in declared.items() if prop.is_list]
    fields = flatten_fields(select_storable_fields(cloud.fields, "iufO", "ply", warn), list_names)
    fields = _convert_64_bit_integers(fields, declared, warn)
    fields = rename_fields(fields, r"\s" if declared else r"[^!-~]", header.axis_names, warn)
    computed_names = get_computed_field_names(fields) if cloud.tolerance else ()
    columns = dict(zip(header.axis_names, cloud.axes, strict=True)) | fields
    properties = _declare_positions(cloud, header, declared, warn)
    for name, values in fields.items():
        properties[name] = _declare_field(name, values, declared.get(name), name in computed_names)
    ordered = tuple(properties[name] for name in declared | properties if name in properties)
    return replace(header.vertex_element, row_count=len(cloud), properties=ordered), columns


def _declare_positions(
    cloud: StoredCloud, header: PlyHeader, declared: dict[str, Property], warn: WarningCallback
) -> dict[str, Property]:
    if not declared:
        is_float32 = cloud.header is not None and cloud.header.is_float32
        dtype = select_position_dtype(cloud, np.dtype(np.float32 if is_float32 else np.float64), warn)
        return {name: Property(name, get_type_name(dtype)) for name in header.axis_names}
    requested_dtype = np.result_type(*(declared[name].dtype for name in header.axis_names))
    dtype = select_position_dtype(cloud, requested_dtype, warn, is_text=header.is_ascii)
    properties = {}
    for axis, name in enumerate(header.axis_names):
        prop = declared[name]
        if dtype != requested_dtype or (prop.dtype != dtype and not can_cast_exactly(cloud.axes[axis], prop.dtype)):
            prop = replace(prop, type_name=get_type_name(dtype))
        if header.is_ascii:
            prop = replace(prop, decimals=select_position_decimals(cloud, axis, prop.decimals, was_text=True))
        properties[name] = prop
    return properties


def _declare_field(name: str, values: ChunkedArray, original: Property | None, is_computed: bool) -> Property:
    """Return the property for `values`, reusing the `original` declaration if it still applies."""
    if values.ndim == 2 or values.dtype.kind == "O":
        if original and original.is_list:
            return original
        is_int32 = all(can_cast_exactly(np.concatenate([*chunk]), np.dtype(np.int32)) for chunk in values if len(chunk))
        return Property(name, "int" if is_int32 else "double", "uint")
    if original and not original.is_list and original.dtype == values.dtype:
        return replace(original, decimals=select_field_decimals(values, original.decimals, computed=is_computed))
    return Property(name, get_type_name(values.dtype))


def _convert_64_bit_integers(
    fields: dict[str, ChunkedArray], declared: dict[str, Property], warn: WarningCallback
) -> dict[str, ChunkedArray]:
    """Narrow or split 64-bit integer `fields`, which standard PLY lacks, unless the input file declared them."""
    result = {}
    for name, values in fields.items():
        is_64_bit_integer = values.dtype.kind in "iu" and values.dtype.itemsize == 8
        if not is_64_bit_integer or (name in declared and declared[name].dtype == values.dtype):
            result[name] = values
        elif dtype := next((code for code in ("i4", "u4", "f8") if can_cast_exactly(values, np.dtype(code))), None):
            result[name] = values.astype(dtype)
        else:
            high_name, low_name = make_unique_name(f"{name}_high", fields), make_unique_name(f"{name}_low", fields)
            result[high_name] = values.map(lambda chunk: chunk >> 32).astype(f"{values.dtype.kind}4")
            result[low_name] = values.astype(np.uint32)
            warn(f"PLY has no 64-bit integers: {name} is written in two halves, {high_name} and {low_name}")
    return result


def _encode_rows(element: Element, columns: Mapping[str, ArrayOrChunked], header: PlyHeader) -> Iterator[bytes]:
    arrays = [as_chunked_array(columns[prop.name]) for prop in element.properties]
    if not header.is_ascii and any(values.dtype == object for values in arrays):
        return (_pack_ragged_rows(element, chunk, header) for chunk in iter_row_chunks(arrays))
    layout: list[tuple[ChunkedArray, np.dtype, int | None]] = []
    for prop, values in zip(element.properties, arrays, strict=True):
        if values.ndim == 2 and prop.length_dtype:
            lengths = values.map(lambda chunk: np.broadcast_to(chunk.shape[1], len(chunk)))
            layout.append((lengths, prop.length_dtype, None))
        layout.append((values, prop.dtype, prop.decimals))
    if not header.is_ascii:
        dtypes = [dtype.newbyteorder(header.byte_order) for _, dtype, _ in layout]
        return pack_records([values for values, _, _ in layout], dtypes)
    text_columns = [Column(column, decimals) for values, _, decimals in layout for column in split_columns(values)]
    return format_rows(text_columns, WriteDialect(newline=header.newline))


def _pack_ragged_rows(element: Element, chunk: list[np.ndarray], header: PlyHeader) -> bytes:
    """Pack binary rows with variable-length lists. plyfile does not byte-swap their scalars in big-endian files."""
    layout: list[tuple[np.ndarray, np.dtype, np.ndarray]] = []
    ones = np.ones(len(chunk[0]), int)
    for prop, values in zip(element.properties, chunk, strict=True):
        if prop.length_dtype:
            lengths = np.fromiter(map(len, values), int)
            layout += [(lengths, prop.length_dtype, ones), (np.concatenate([*values]), prop.dtype, lengths)]
        else:
            layout.append((values, prop.dtype, ones))
    # The bytes are generated in property order, then stably sorted by row index.
    data = [values.astype(dtype.newbyteorder(header.byte_order)).view(np.uint8) for values, dtype, _ in layout]
    row_indices = [np.repeat(np.arange(len(ones)), counts * dtype.itemsize) for _, dtype, counts in layout]
    return np.concatenate(data)[np.argsort(np.concatenate(row_indices), kind="stable")].tobytes()
