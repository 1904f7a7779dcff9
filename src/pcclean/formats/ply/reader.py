"""Read a PLY file into a cloud, with all other elements in its header.

numpy reads rows with a fixed layout in bulk. plyfile reads rows with variable-length lists one by one.
"""

import io
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import plyfile

from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.formats import WarningCallback
from pcclean.formats.ascii.formatter import encode_text
from pcclean.formats.ascii.lines import LineReader, open_declared_rows
from pcclean.formats.ascii.parser import (
    WHITESPACE_DIALECT,
    ColumnType,
    cast_integer_column,
    get_column_type,
    parse_table,
)
from pcclean.formats.binary import (
    ByteSource,
    iter_record_chunks,
    make_record_dtype,
    read_records,
    require_end,
    require_records,
    to_native_byte_order,
)
from pcclean.formats.ply.header import PACKED_POSITION, Element, PlyHeader, Property, read_header
from pcclean.formats.ply.references import to_object_array
from pcclean.formats.ply.splats import iter_decoded_splats
from pcclean.formats.precision import count_exact_decimals, is_float32_lossless_as_text, select_field_decimals
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder

_SAMPLE_ROW_COUNT = 100
# A longer list is faster to parse row by row than as one column per item.
_MAX_BULK_LIST_LENGTH = 64


def read(source: ByteSource, builder: StoredCloudBuilder, format: str | None, warn: WarningCallback) -> StoredCloud:
    header, offset = read_header(source)
    if PACKED_POSITION in header.axis_names:
        return _read_compressed_splats(header, source, offset, builder, warn)
    elements = (_read_ascii_elements if header.is_ascii else _read_binary_elements)(header, source, offset, builder)
    cloud, index = builder.build(), header.vertex_element_index
    if header.is_ascii:
        cloud, elements[index] = _resolve_float_types(cloud, elements[index], header.axis_names, warn)
    is_float32 = all(prop.dtype == np.float32 for prop in elements[index].properties if prop.name in header.axis_names)
    return replace(cloud, header=replace(header, elements=tuple(elements), is_float32=is_float32))


def _read_compressed_splats(
    header: PlyHeader, source: ByteSource, offset: int, builder: StoredCloudBuilder, warn: WarningCallback
) -> StoredCloud:
    """Return the decoded splats, with the header of a plain splat file."""
    if header.is_ascii:
        raise FormatError("compressed Gaussian splats must be a binary PLY file")
    elements = []
    for declaration in header.elements:
        element, offset = _read_binary_element(declaration, header, source, offset)
        elements.append(element)
    require_end(source, offset, len(source), elements[-1].row_count, f"{elements[-1].name} rows")
    builder.extend(iter_decoded_splats(elements))
    cloud = builder.build()
    warn("compressed Gaussian splats are decoded, and will be written uncompressed")
    vertices = Element("vertex", len(cloud), tuple(Property(name, "float") for name in (*"xyz", *cloud.fields)))
    plain_header = replace(header, elements=(vertices,), vertex_element_index=0, axis_names=tuple("xyz"))
    return replace(cloud, header=replace(plain_header, is_float32=True))


def _to_cloud(columns: dict[str, np.ndarray], header: PlyHeader) -> PointCloud:
    positions = np.stack([columns[name] for name in header.axis_names], axis=1, dtype=np.float64)
    fields = {name: to_native_byte_order(values) for name, values in columns.items() if name not in header.axis_names}
    return PointCloud(positions, fields)


def _read_binary_elements(
    header: PlyHeader, source: ByteSource, offset: int, builder: StoredCloudBuilder
) -> list[Element]:
    """Return the elements of `header` with their columns. The vertex rows go to `builder` instead."""
    elements = []
    for element in header.elements:
        if element is not header.vertex_element:
            element, offset = _read_binary_element(element, header, source, offset)
        elif element.has_lists:
            vertices, offset = _read_binary_element(element, header, source, offset)
            builder.extend([_to_cloud(vertices.columns, header)])
        else:
            dtype = np.dtype([(prop.name, prop.dtype.newbyteorder(header.byte_order)) for prop in element.properties])
            for rows in iter_record_chunks(source, offset, dtype, element.row_count, f"{element.name} rows"):
                builder.append(_to_cloud({prop.name: rows[prop.name] for prop in element.properties}, header))
            offset += element.row_count * dtype.itemsize
        elements.append(element)
    require_end(source, offset, len(source), elements[-1].row_count, f"{elements[-1].name} rows")
    return elements


def _read_binary_element(element: Element, header: PlyHeader, source: ByteSource, offset: int) -> tuple[Element, int]:
    """Return `element` with its columns in memory, and the offset after its last row."""
    if not element.properties:
        return element, offset
    label = f"{element.name} rows"
    # A row with empty lists has the minimum size, which bounds the row count before any allocation.
    min_row_bytes = sum((prop.length_dtype or prop.dtype).itemsize for prop in element.properties)
    require_records(len(source) - offset, min_row_bytes, element.row_count, label)
    layout: list[tuple[np.dtype, tuple[int, ...]]] = []
    for prop in element.properties:
        shape: tuple[int, ...] = ()
        if prop.length_dtype:
            length_dtype = prop.length_dtype.newbyteorder(header.byte_order)
            list_offset = offset + make_record_dtype(layout).itemsize
            length = int(read_records(source, list_offset, length_dtype, 1, label)[0]) if element.row_count else 0
            if not 0 <= length * prop.dtype.itemsize <= len(source) - list_offset:
                raise FormatError(f"truncated or corrupt file: the first {prop.name} list has {length} items")
            layout.append((length_dtype, ()))
            shape = (length,)
        layout.append((prop.dtype.newbyteorder(header.byte_order), shape))
    row_dtype = make_record_dtype(layout)
    if offset + row_dtype.itemsize * element.row_count <= len(source):
        rows = read_records(source, offset, row_dtype, element.row_count, label)
        arrays = (rows[name] for name in row_dtype.names or ())
        columns = {}
        for prop in element.properties:
            lengths = next(arrays) if prop.is_list else None
            columns[prop.name] = to_native_byte_order(next(arrays))
            if lengths is not None and (lengths != columns[prop.name].shape[1]).any():
                break
        else:
            return replace(element, columns=columns), offset + rows.nbytes
    element, byte_count = _read_ragged_element(element, header, source[offset:], None)
    return element, offset + byte_count


def _read_ascii_elements(
    header: PlyHeader, source: ByteSource, offset: int, builder: StoredCloudBuilder
) -> list[Element]:
    """Return the elements as `_read_binary_elements` does. Floats are parsed as float64, so that no digit is lost."""
    row_counts = [element.row_count if element.properties else 0 for element in header.elements]
    elements = []
    with open_declared_rows(source, offset, row_counts, "rows") as reader:
        for element in header.elements:
            if element is header.vertex_element:
                element = _read_ascii_vertices(header, reader, builder)
            elif element.properties:
                element = _parse_element(element, header, *reader.read_lines(element.row_count))
            elements.append(element)
    return elements


def _read_ascii_vertices(header: PlyHeader, reader: LineReader, builder: StoredCloudBuilder) -> Element:
    """Add the vertex rows to `builder`, and return the vertex element with the decimals of its first rows."""
    element = header.vertex_element
    if element.has_lists:
        element = _parse_element(element, header, *reader.read_lines(element.row_count))
        builder.extend([_to_cloud(element.columns, header)])
        return replace(element, columns={})
    sample = _parse_element(element, header, *reader.peek_lines(min(element.row_count, _SAMPLE_ROW_COUNT)))
    blocks = reader.iter_blocks(element.row_count)
    builder.extend(_to_cloud(_parse_element(element, header, *block).columns, header) for block in blocks)
    return replace(element, properties=sample.properties)


def _parse_element(element: Element, header: PlyHeader, lines: Sequence[str], line_numbers: Sequence[int]) -> Element:
    """Parse `lines` in groups of equal token count, so that mixed triangles and quads are still parsed in bulk."""
    token_counts = np.fromiter((len(line.split()) for line in lines), int) if element.has_lists else np.empty(0)
    unique_counts = np.unique(token_counts)
    if len(unique_counts) < 2:
        return _parse_uniform_rows(element, header, lines, line_numbers)
    group_indices = [np.flatnonzero(token_counts == count).tolist() for count in unique_counts]
    groups = [
        _parse_uniform_rows(element, header, [lines[i] for i in indices], [line_numbers[i] for i in indices])
        for indices in group_indices
    ]
    inverse_indices = np.argsort(np.concatenate(group_indices))
    columns = {}
    for prop in element.properties:
        chunks = [group.columns[prop.name] for group in groups]
        if prop.is_list:
            chunks = [to_object_array([*chunk]) for chunk in chunks]
        columns[prop.name] = np.concatenate(chunks)[inverse_indices]
    return replace(element, row_count=len(lines), columns=columns)


def _parse_uniform_rows(
    element: Element, header: PlyHeader, lines: Sequence[str], line_numbers: Sequence[int]
) -> Element:
    """Parse `lines` of equal token count: in bulk if their list lengths are equal too, and otherwise with plyfile."""
    element = replace(element, row_count=len(lines))
    return (
        _parse_fixed_layout(element, lines, line_numbers)
        or _read_ragged_element(element, header, encode_text("\n".join(lines)), line_numbers)[0]
    )


def _parse_fixed_layout(element: Element, lines: Sequence[str], line_numbers: Sequence[int]) -> Element | None:
    """Parse `lines` with the list lengths of the first line, or return None if those do not apply to every line."""
    token_ranges = _find_token_ranges(element, lines)
    if token_ranges is None:
        return None
    layout = list(zip(element.properties, token_ranges, strict=True))
    column_types = []
    for prop, indices in layout:
        column_types += [ColumnType.FLOAT] * prop.is_list + [get_column_type(prop.dtype)] * len(indices)
    arrays = parse_table(lines, line_numbers, column_types).columns
    if any((arrays[indices.start - 1] != len(indices)).any() for prop, indices in layout if prop.is_list):
        return None
    sample = [WHITESPACE_DIALECT.split_cells(line) for line in lines[:_SAMPLE_ROW_COUNT]]
    properties, columns = [], {}
    for prop, indices in layout:
        if prop.is_list:
            values = np.column_stack([arrays[index] for index in indices]) if indices else np.empty((len(lines), 0))
        else:
            values = arrays[indices.start]
        if prop.dtype.kind != "f":
            values = cast_integer_column(values, prop.dtype, prop.name, line_numbers)
        decimals = WHITESPACE_DIALECT.count_common_decimals([cells[index] for cells in sample for index in indices])
        properties.append(replace(prop, decimals=select_field_decimals(values, decimals)))
        columns[prop.name] = values
    return replace(element, properties=tuple(properties), columns=columns)


def _find_token_ranges(element: Element, lines: Sequence[str]) -> list[range] | None:
    """Return the token indices of each property in the first line, or None if a list length is invalid or too large."""
    tokens = lines[0].split() if lines else []
    token_ranges, start = [], 0
    for prop in element.properties:
        length = 0 if prop.is_list else 1
        if prop.is_list and lines:
            if start >= len(tokens) or not tokens[start].isdecimal() or float(tokens[start]) > _MAX_BULK_LIST_LENGTH:
                return None
            length = int(tokens[start])
        start += prop.is_list
        token_ranges.append(range(start, start + length))
        start += length
    return token_ranges


def _resolve_float_types(
    cloud: StoredCloud, element: Element, axis_names: tuple[str, ...], warn: WarningCallback
) -> tuple[StoredCloud, Element]:
    """Cast the ASCII fields declared as float to float32, and redeclare as double any that would lose digits."""
    columns = dict(zip(axis_names, cloud.axes, strict=True)) | cloud.fields
    float_names = [prop.name for prop in element.properties if prop.dtype == np.float32 and not prop.is_list]
    promoted = [name for name in float_names if not is_float32_lossless_as_text(columns[name])]
    if set(promoted) & set(axis_names):
        promoted = [name for name in float_names if name in promoted or name in axis_names]
    if promoted:
        warn(f"{', '.join(promoted)}: read as double, because the declared type float would lose digits")
    fields = {
        name: values.astype(np.float32) if name in float_names and name not in promoted else values
        for name, values in cloud.fields.items()
    }
    properties = []
    for prop in element.properties:
        decimals = select_field_decimals(columns[prop.name], prop.decimals)
        if prop.name in axis_names and decimals is None:
            decimals = count_exact_decimals(columns[prop.name])
        type_name = "double" if prop.name in promoted else prop.type_name
        properties.append(replace(prop, type_name=type_name, decimals=decimals))
    return replace(cloud, fields=fields), replace(element, properties=tuple(properties))


def _read_ragged_element(
    element: Element, header: PlyHeader, data: bytes, line_numbers: Sequence[int] | None
) -> tuple[Element, int]:
    """Read `element` from `data` with plyfile. Return it and, for a binary file, the number of bytes consumed."""
    header_bytes = _make_plyfile_header(element, header).to_bytes()
    stream = io.BytesIO(header_bytes + data)
    try:
        with warnings.catch_warnings(action="ignore"):  # plyfile warns about empty lists.
            rows = plyfile.PlyData.read(stream, mmap=False).elements[0].data
    except plyfile.PlyElementParseError as error:
        index = error.row or 0
        location = f"line {line_numbers[index]}" if line_numbers else f"truncated or corrupt file at row {index + 1}"
        raise FormatError(f"{location}: {error.message} in the element {element.name}") from error
    except (plyfile.PlyParseError, ValueError, OverflowError) as error:
        raise FormatError(f"the element {element.name} cannot be read: {error}") from error
    columns = {}
    for index, prop in enumerate(element.properties):
        values = rows[f"p{index}"]
        columns[prop.name] = values.copy() if values.dtype == object else to_native_byte_order(values)
    return replace(element, columns=columns), 0 if header.is_ascii else stream.tell() - len(header_bytes)


def _make_plyfile_header(element: Element, header: PlyHeader) -> PlyHeader:
    """Return a header that declares only `element`, with names and types that plyfile accepts."""
    properties = tuple(
        Property(
            f"p{index}",
            "double" if header.is_ascii and prop.dtype.kind == "f" else prop.dtype.name,
            prop.length_dtype.name if prop.length_dtype else None,
        )
        for index, prop in enumerate(element.properties)
    )
    return PlyHeader(format="ply", encoding=header.encoding, elements=(Element("rows", element.row_count, properties),))
