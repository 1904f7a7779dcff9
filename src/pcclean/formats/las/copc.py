"""Write COPC 1.0: a LAZ file in which each compressed chunk is one node of an octree. lazrs compresses the chunks."""

import io
import struct
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import BinaryIO

import laspy
import lazrs
import numpy as np
from laspy.header import LAS_HEADERS_SIZE

from pcclean.formats.las.compression import open_compressor_thread
from pcclean.formats.las.container import make_laspy_header
from pcclean.formats.las.header import COPC_HIERARCHY_KEY, COPC_INFO_KEY, LASZIP_KEY, LasHeader, Vlr
from pcclean.storage.chunked import ChunkedArray, get_chunk_row_count
from pcclean.storage.temporary import DiskList, TemporaryStore

GRID_SIZE = 128
"""A node that has children keeps one point in each of its GRID_SIZE³ cells."""
MAX_LEAF_POINTS = 100_000
_MAX_LEVEL = 30
# The center, half size and spacing of the root; the offset and size of the hierarchy; the range of GPS times.
_INFO_STRUCT = struct.Struct("<5d2Q2d88x")
# A node's key, and the offset, size and point count of its chunk.
_ENTRY_STRUCT = struct.Struct("<4iQ2i")

type _NodeKey = tuple[int, int, int, int]
"""The level, and the index on each axis at that level."""


@dataclass(frozen=True)
class _Octree:
    """The cube that contains all points, and the scales and offsets of their integer coordinates."""

    corner: np.ndarray
    size: float
    header: LasHeader

    def iter_nodes(
        self, key: _NodeKey, chunks: Iterable[np.ndarray], point_count: int, record_bytes: int
    ) -> Iterator[tuple[_NodeKey, np.ndarray]]:
        """Yield the key and records of the node `key` and of its descendants, whose records are `chunks`."""
        level, node_size = key[0], self.size / 2 ** key[0]
        # A node that is smaller than the quantization step has only duplicates.
        if point_count <= MAX_LEAF_POINTS or level == _MAX_LEVEL or node_size < min(map(abs, self.header.scales)):
            yield key, np.concatenate(list(chunks))
            return
        is_large = point_count > get_chunk_row_count(record_bytes)
        with TemporaryStore(spooled=False) if is_large else nullcontext() as store:
            children: list[DiskList[np.ndarray] | list[np.ndarray]] = [
                DiskList[np.ndarray](store) if store else [] for _ in range(8)
            ]
            child_counts, own_chunks = [0] * 8, []
            for own_records, child_records in self._split_chunks(key, chunks):
                own_chunks.append(own_records)
                for octant, records in enumerate(child_records):
                    if len(records):
                        children[octant].append(records)
                        child_counts[octant] += len(records)
            yield key, np.concatenate(own_chunks)
            own_chunks.clear()
            for octant, child_count in enumerate(child_counts):
                if child_count:
                    x, y, z = (2 * index + (octant >> axis & 1) for axis, index in enumerate(key[1:]))
                    yield from self.iter_nodes((level + 1, x, y, z), children[octant], child_count, record_bytes)
                children[octant] = []

    def _split_chunks(
        self, key: _NodeKey, chunks: Iterable[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """For each chunk, yield the records that are the first in their cell, and the others of each octant."""
        first_rows = np.full(GRID_SIZE**3, np.iinfo(np.int64).max)
        cells_per_unit, start = GRID_SIZE * 2 ** key[0] / self.size, 0
        for records in chunks:
            # Every point format starts with the three int32 coordinates.
            quantized = records.view(np.uint8).reshape(len(records), -1)[:, :12].view("<i4")
            cells, octants = np.zeros(len(records), np.int32), np.zeros(len(records), np.uint8)
            for axis in range(3):
                distances = quantized[:, axis] * self.header.scales[axis] + (
                    self.header.offsets[axis] - self.corner[axis]
                )
                indices = (
                    (distances * cells_per_unit - key[1 + axis] * GRID_SIZE).astype(np.int32).clip(0, GRID_SIZE - 1)
                )
                cells += indices * GRID_SIZE**axis
                octants |= (indices >= GRID_SIZE // 2).view(np.uint8) << axis
            rows = np.arange(start, start := start + len(records))
            np.minimum.at(first_rows, cells, rows)
            is_first = first_rows[cells] == rows
            octants[is_first] = 8
            yield records[is_first], [records[octants == octant] for octant in range(8)]


def write_copc(
    stream: BinaryIO,
    header: LasHeader,
    point_format: laspy.PointFormat,
    points: Iterable[laspy.PackedPointRecord],
    quantized: list[ChunkedArray],
) -> tuple[LasHeader, laspy.LasHeader]:
    """Write all but the EVLRs to `stream`. Return `header` with the records of COPC, and the written header block.

    `quantized` are the integer coordinates of `points`, from which the octree's bounds are computed first.
    """
    octree, point_count = _make_octree(header, quantized), len(quantized[0])
    laz_vlr = lazrs.LazVlr.new_for_compression(point_format.id, point_format.num_extra_bytes, True)
    info_vlr = Vlr(*COPC_INFO_KEY, b"COPC info", bytes(_INFO_STRUCT.size))
    header = replace(header, vlrs=(info_vlr, Vlr(*LASZIP_KEY, b"LASzip", laz_vlr.record_data()), *header.vlrs))
    laspy_header = make_laspy_header(header, point_format)
    laspy_header.are_points_compressed = True
    laspy_header.partial_reset()
    laspy_header.write_to(stream)
    points_start = stream.tell()
    time_ranges: list[float] = []

    def update_statistics(chunk: laspy.PackedPointRecord) -> np.ndarray:
        laspy_header.grow(chunk)
        if len(times := chunk["gps_time"][np.isfinite(chunk["gps_time"])]):
            time_ranges.extend((times.min(), times.max()))
        return chunk.array.view(f"V{point_format.size}")

    nodes = octree.iter_nodes((0, 0, 0, 0), map(update_statistics, points), point_count, point_format.size)
    keys = _compress_nodes(stream, laz_vlr, nodes if point_count else ())
    points_end = stream.seek(0, io.SEEK_END)
    stream.seek(points_start)
    hierarchy = _encode_hierarchy(keys, lazrs.read_chunk_table(stream, laz_vlr), points_start + 8)

    if not point_count:
        laspy_header.mins = laspy_header.maxs = np.zeros(3)
    stream.seek(0)
    laspy_header.write_to(stream)
    stream.seek(LAS_HEADERS_SIZE["1.4"])
    info = _INFO_STRUCT.pack(
        *(octree.corner + octree.size / 2),
        octree.size / 2,
        octree.size / GRID_SIZE,
        points_end + Vlr.get_header_struct(is_extended=True).size,
        len(hierarchy),
        min(time_ranges, default=0.0),
        max(time_ranges, default=0.0),
    )
    stream.write(replace(info_vlr, data=info).encode())
    hierarchy_vlr = Vlr(*COPC_HIERARCHY_KEY, b"EPT hierarchy", hierarchy, is_extended=True)
    return replace(header, vlrs=(hierarchy_vlr, *header.vlrs)), laspy_header


def _make_octree(header: LasHeader, quantized: list[ChunkedArray]) -> _Octree:
    if not len(quantized[0]):
        return _Octree(np.zeros(3), 1.0, header)
    extremes = [list(chain(*((chunk.min(), chunk.max()) for chunk in axis if len(chunk)))) for axis in quantized]
    positions = np.array(extremes).T * header.scales + header.offsets
    # An irrational margin keeps points off the boundaries of nodes, where rounding would decide a reader's query.
    margins = np.abs(header.scales) / np.pi
    corner = positions.min(axis=0) - margins
    return _Octree(corner, float((positions.max(axis=0) + margins - corner).max()), header)


def _compress_nodes(
    stream: BinaryIO, laz_vlr: lazrs.LazVlr, nodes: Iterable[tuple[_NodeKey, np.ndarray]]
) -> list[_NodeKey]:
    """Write each of `nodes` as one chunk, then the chunk table. Return their keys in that order."""
    keys: list[_NodeKey] = []
    with open_compressor_thread() as call:
        compressor = call(lazrs.ParLasZipCompressor, stream, laz_vlr)
        call(compressor.reserve_offset_to_chunk_table)
        batch, batch_point_count = [], 0
        for key, records in nodes:
            keys.append(key)
            batch.append(records.view(np.uint8))
            batch_point_count += len(records)
            if batch_point_count >= get_chunk_row_count(records.itemsize):
                call(compressor.compress_chunks, batch)
                batch, batch_point_count = [], 0
        call(compressor.compress_chunks, batch)
        call(compressor.done)
    return keys


def _encode_hierarchy(keys: list[_NodeKey], chunk_table: list[tuple[int, int]], offset: int) -> bytes:
    """Return the single hierarchy page for the nodes `keys`, whose chunks start at `offset`."""
    entries = []
    for key, (point_count, byte_count) in zip(keys, chunk_table, strict=False):
        entries.append(_ENTRY_STRUCT.pack(*key, offset, byte_count, point_count))
        offset += byte_count
    # An empty cloud has a root without points.
    return b"".join(entries) or bytes(_ENTRY_STRUCT.size)
