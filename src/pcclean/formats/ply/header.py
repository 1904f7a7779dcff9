"""The PLY header and its parser, which accepts common violations of the specification that plyfile rejects."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from pcclean.cloud import Header
from pcclean.errors import FormatError
from pcclean.formats.ascii.formatter import encode_text
from pcclean.formats.ascii.lines import read_header_bytes, split_lines
from pcclean.formats.ascii.parser import quote_excerpt
from pcclean.formats.binary import ByteSource
from pcclean.formats.ply.references import has_vertex_indices, remap_vertex_indices

_TYPE_CODES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPE_CODES |= {"float": "f4", "double": "f8", "int64": "i8", "uint64": "u8"}
_DTYPES: dict[str, np.dtype] = {
    alias: np.dtype(code) for name, code in _TYPE_CODES.items() for alias in (name, code, np.dtype(code).name)
}
_DTYPES["bool"] = _DTYPES["b1"] = np.dtype("u1")
_ByteOrder = Literal["=", "<", ">"]
_BYTE_ORDERS: dict[str, _ByteOrder] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
PACKED_POSITION = "packed_position"
"""The property that replaces x, y and z in compressed Gaussian splats."""
_GRID_SIZE_LINE = re.compile(r"obj_info\s+num_(cols|rows)\b", re.IGNORECASE)
_END_HEADER_LINE = re.compile(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r|\Z)", re.IGNORECASE)


@dataclass(frozen=True)
class Property:
    name: str
    type_name: str
    """The type exactly as written in the file."""
    length_type_name: str | None = None
    """The type of the length prefix of a list property; None for a scalar."""
    decimals: int | None = None

    @property
    def is_list(self) -> bool:
        return self.length_type_name is not None

    @property
    def dtype(self) -> np.dtype:
        return _DTYPES[self.type_name.lower()]

    @property
    def length_dtype(self) -> np.dtype | None:
        return _DTYPES[self.length_type_name.lower()] if self.length_type_name else None

    def format_declaration(self) -> str:
        return f"property {f'list {self.length_type_name} ' if self.is_list else ''}{self.type_name} {self.name}"


@dataclass(frozen=True, eq=False)
class Element:
    name: str
    row_count: int
    properties: tuple[Property, ...]
    comments: tuple[str, ...] = ()
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    """A list property is an array (N, length) if all lengths are equal, and an object array (N,) otherwise."""

    @property
    def has_lists(self) -> bool:
        return any(prop.is_list for prop in self.properties)


@dataclass(frozen=True, eq=False, kw_only=True)
class PlyHeader(Header):
    elements: tuple[Element, ...]
    vertex_element_index: int = 0
    """The element that holds the points. Its data is in the cloud, so its `columns` is empty."""
    axis_names: tuple[str, ...] = ("x", "y", "z")
    encoding: str = "binary_little_endian"
    newline: str = "\n"
    comments: tuple[str, ...] = ()

    @property
    def is_ascii(self) -> bool:
        return self.encoding == "ascii"

    @property
    def byte_order(self) -> _ByteOrder:
        return _BYTE_ORDERS[self.encoding]

    @property
    def vertex_element(self) -> Element:
        return self.elements[self.vertex_element_index]

    def to_bytes(self) -> bytes:
        lines = ["ply", f"format {self.encoding} 1.0", *self.comments]
        for element in self.elements:
            lines += [f"element {element.name} {element.row_count}", *element.comments]
            lines += [prop.format_declaration() for prop in element.properties]
        return encode_text(self.newline.join([*lines, "end_header", ""]))

    def with_rows(self, indices: np.ndarray, point_count: int) -> Self:
        index_map = np.full(point_count, -1)
        index_map[indices] = np.arange(len(indices))
        elements, warnings = [], list(self.pending_warnings)
        for element in self.elements:
            if has_vertex_indices(element.columns):
                columns = remap_vertex_indices(element.name, element.columns, index_map)
                row_count = len(next(iter(columns.values())))
                if dropped_count := element.row_count - row_count:
                    warnings.append(f"{dropped_count} {element.name} rows are dropped with their points")
                element = replace(element, row_count=row_count, columns=columns)
            elements.append(_resize_viewport(element, len(indices)))
        # A range grid keeps its cells. Without one, the grid is the vertices themselves.
        has_range_grid = any(element.name == "range_grid" for element in elements)
        header = self if has_range_grid else self._without_grid_size()
        return replace(header, elements=tuple(elements), pending_warnings=tuple(warnings))

    def without_rows(self, dropped_indices: np.ndarray, point_count: int) -> Self:
        if not len(dropped_indices):
            return self
        if any(has_vertex_indices(element.columns) for element in self.elements):
            return self.with_rows(np.delete(np.arange(point_count), dropped_indices), point_count)
        return self.with_new_points(point_count - len(dropped_indices))

    def with_new_points(self, point_count: int) -> Self:
        stale = [element for element in self.elements if element.row_count and has_vertex_indices(element.columns)]
        warnings = [
            f"{element.row_count} {element.name} rows are dropped: they reference the original points"
            for element in stale
        ]
        index_shift = sum(element in stale for element in self.elements[: self.vertex_element_index])
        return replace(
            self._without_grid_size(),
            elements=tuple(_resize_viewport(element, point_count) for element in self.elements if element not in stale),
            vertex_element_index=self.vertex_element_index - index_shift,
            pending_warnings=(*self.pending_warnings, *warnings),
        )

    def _without_grid_size(self) -> Self:
        """Remove the width and height of the grid, from which PCL sizes its buffer."""
        comments = tuple(comment for comment in self.comments if not _GRID_SIZE_LINE.match(comment))
        return replace(self, comments=comments, is_organized=False)

    def list_format_specific_metadata(self) -> list[str]:
        others = [element for element in self.elements if element is not self.vertex_element and element.row_count]
        has_comments = bool(self.comments) or any(element.comments for element in self.elements)
        return [f"{element.row_count} {element.name} rows" for element in others] + ["the comments"] * has_comments


def get_type_name(dtype: np.dtype) -> str:
    return next(name for name, code in _TYPE_CODES.items() if np.dtype(code) == dtype)


def read_header(source: ByteSource) -> tuple[PlyHeader, int]:
    """Return the header of `source`, with empty `columns`, and the byte offset of the first row."""
    header_bytes = read_header_bytes(source, _END_HEADER_LINE, "end_header")
    lines, newline = split_lines(header_bytes)
    encoding, comments = "", []
    elements: list[Element] = []
    for line_number, line in enumerate(lines, 1):
        tokens = line.split()
        keyword = tokens[0].lower() if tokens else ""
        if keyword in ("", "ply", "end_header"):
            continue
        if keyword == "format" and len(tokens) > 1 and tokens[1].lower() in _BYTE_ORDERS:
            encoding = tokens[1].lower()
        elif keyword == "element" and len(tokens) == 3 and re.fullmatch("[0-9]{1,18}", tokens[2]):
            elements.append(Element(tokens[1], int(tokens[2]), ()))
        elif keyword == "property" and elements and (prop := _parse_property(tokens[1:])):
            if any(prop.name == other.name for other in elements[-1].properties):
                raise FormatError(f"line {line_number}: the property {prop.name} is declared twice")
            elements[-1] = replace(elements[-1], properties=(*elements[-1].properties, prop))
        elif keyword in ("format", "element", "property"):
            raise FormatError(f"line {line_number}: {quote_excerpt(line)} is not a valid PLY {keyword}")
        else:
            # Old versions of Blender omit the comment keyword.
            comment = line.lstrip() if keyword in ("comment", "obj_info") else f"comment {line}"
            if elements and keyword == "comment":
                elements[-1] = replace(elements[-1], comments=(*elements[-1].comments, comment))
            else:
                comments.append(comment)
    if not encoding:
        raise FormatError("invalid header: missing format line")
    index, axis_names = _find_vertex_element(elements)
    header = PlyHeader(
        format="ply",
        elements=tuple(elements),
        vertex_element_index=index,
        axis_names=axis_names,
        encoding=encoding,
        newline=newline,
        comments=tuple(comments),
    )
    return header, len(header_bytes)


def _parse_property(tokens: list[str]) -> Property | None:
    if len(tokens) >= 4 and tokens[0].lower() == "list" and {tokens[1].lower(), tokens[2].lower()} <= _DTYPES.keys():
        return Property("_".join(tokens[3:]), tokens[2], tokens[1]) if _DTYPES[tokens[1].lower()].kind != "f" else None
    return Property("_".join(tokens[1:]), tokens[0]) if len(tokens) >= 2 and tokens[0].lower() in _DTYPES else None


def _find_vertex_element(elements: list[Element]) -> tuple[int, tuple[str, ...]]:
    """Return the index of the element with coordinates, preferring one named vertex, and the coordinate names."""
    for index, element in sorted(enumerate(elements), key=lambda entry: entry[1].name != "vertex"):
        scalar_names = {prop.name for prop in element.properties if not prop.is_list}
        if PACKED_POSITION in scalar_names:
            return index, (PACKED_POSITION,)
        for axis_names in ("xyz", "XYZ"):
            if set(axis_names) <= scalar_names:
                return index, tuple(axis_names)
    raise FormatError("not a point cloud: no element has the properties x, y and z")


def _resize_viewport(element: Element, point_count: int) -> Element:
    """Set a camera element's viewport to `point_count` x 1, because PCL reads the cloud's width and height from it."""
    if element.name != "camera" or not {"viewportx", "viewporty"} <= element.columns.keys():
        return element
    viewport = {"viewportx": np.full(element.row_count, point_count), "viewporty": np.ones(element.row_count, int)}
    return replace(element, columns=element.columns | viewport)
