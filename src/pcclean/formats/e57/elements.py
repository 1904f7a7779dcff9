"""A copy of an E57 element tree that outlives its file. A Structure is a dict, and a String is a str."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pye57 import libe57

from pcclean.storage.temporary import DiskList, TemporaryStore

type Element = Number | Vector | Blob | Table | Structure | str
type Structure = dict[str, Any]

_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Number:
    """A numeric element, or the type of a point field. `value` and the bounds are unscaled."""

    kind: Literal["integer", "scaled", "single", "double"]
    value: float = 0
    minimum: float = -np.inf
    maximum: float = np.inf
    scale: float = 1.0
    offset: float = 0.0

    @property
    def is_integer(self) -> bool:
        return self.kind in ("integer", "scaled")

    @property
    def scaled_value(self) -> float:
        return self.value * self.scale + self.offset


@dataclass(frozen=True)
class Vector:
    children: list[Any]
    is_heterogeneous: bool = True


@dataclass(frozen=True)
class Table:
    """A CompressedVector without its records."""

    prototype: Structure


class Blob:
    """The bytes of an image, which stay on disk if they are many."""

    def __init__(self, blocks: Iterable[bytes], store: TemporaryStore | None = None) -> None:
        self.blocks, self.byte_count = DiskList[bytes](store or TemporaryStore()), 0
        for block in blocks:
            self.blocks.append(block)
            self.byte_count += len(block)

    def __reduce__(self) -> tuple[type[Blob], tuple[list[bytes]]]:
        return Blob, (list(self.blocks),)


@contextmanager
def open_image_file(path: str, mode: str) -> Iterator[Any]:
    """Open a libE57Format file. If the block raises, the file is abandoned without being completed."""
    file = libe57.ImageFile(path, mode)
    try:
        yield file
    except BaseException:
        file.cancel()
        raise
    file.close()


def read_element(node: Any, store: TemporaryStore) -> Any:
    """Return a copy of the library's `node` and its descendants, with the bytes of blobs in `store`."""
    match node:
        case libe57.StringNode():
            return node.value()
        case libe57.IntegerNode():
            return Number("integer", node.value(), node.minimum(), node.maximum())
        case libe57.ScaledIntegerNode():
            return Number("scaled", node.rawValue(), node.minimum(), node.maximum(), node.scale(), node.offset())
        case libe57.FloatNode():
            is_single = node.precision() == libe57.E57_SINGLE
            return Number("single" if is_single else "double", node.value(), node.minimum(), node.maximum())
        case libe57.BlobNode():
            return Blob(_read_blocks(node), store)
        case libe57.CompressedVectorNode():
            return Table(read_element(libe57.StructureNode(node.prototype()), store))
    children = [node[index] for index in range(node.childCount())]
    if isinstance(node, libe57.VectorNode):
        return Vector([read_element(child, store) for child in children], node.allowHeteroChildren())
    return {child.elementName(): read_element(child, store) for child in children}


def write_element(file: Any, element: Element, attach: Callable[[Any], object]) -> Any:
    """Create the node for `element` in `file`, call `attach` with it, and then fill it. A Table is left empty."""
    attach(node := _make_node(file, element))
    if isinstance(element, dict):
        write_children(file, node, element)
    elif isinstance(element, Vector):
        for child in element.children:
            write_element(file, child, node.append)
    elif isinstance(element, Blob):
        offset = 0
        for block in element.blocks:
            node.write(np.frombuffer(block, np.uint8).copy(), offset, len(block))
            offset += len(block)
    return node


def write_children(file: Any, node: Any, structure: Structure) -> None:
    for name, child in structure.items():
        write_element(file, child, lambda child_node: node.set(name, child_node))  # noqa: B023


def contains_table(element: Element) -> bool:
    children = (
        element.values() if isinstance(element, dict) else element.children if isinstance(element, Vector) else ()
    )
    return isinstance(element, Table) or any(map(contains_table, children))


def _make_node(file: Any, element: Element) -> Any:
    match element:
        case str():
            return libe57.StringNode(file, element)
        case Number("integer"):
            return libe57.IntegerNode(file, int(element.value), int(element.minimum), int(element.maximum))
        case Number("scaled"):
            integers = map(int, (element.value, element.minimum, element.maximum))
            return libe57.ScaledIntegerNode(file, *integers, element.scale, element.offset)
        case Number():
            precision, limit = (libe57.E57_DOUBLE, libe57.E57_DOUBLE_MAX)
            if element.kind == "single":
                precision, limit = libe57.E57_SINGLE, libe57.E57_FLOAT_MAX
            return libe57.FloatNode(
                file, element.value, precision, max(element.minimum, -limit), min(element.maximum, limit)
            )
        case Blob():
            return libe57.BlobNode(file, element.byte_count)
        case Table():
            prototype = write_element(file, element.prototype, lambda node: None)
            return libe57.CompressedVectorNode(file, prototype, libe57.VectorNode(file, True))
        case Vector():
            # The library compares the children of a homogeneous vector when they are attached, before they are filled.
            has_containers = any(isinstance(child, dict | Vector) for child in element.children)
            return libe57.VectorNode(file, element.is_heterogeneous or has_containers)
    return libe57.StructureNode(file)


def _read_blocks(node: Any) -> Iterator[bytes]:
    for offset in range(0, node.byteCount(), _BLOCK_BYTES):
        block = np.empty(min(_BLOCK_BYTES, node.byteCount() - offset), np.uint8)
        node.read(block, offset, len(block))
        yield block.tobytes()
