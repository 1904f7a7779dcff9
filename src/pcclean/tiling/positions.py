"""Tiles of bare positions. Without halos, fields or results, they cost a third as much to build as a `TileStore`."""

import math
from collections.abc import Iterator

import numpy as np

from pcclean.config import TilingConfig, validate_coordinate_range
from pcclean.geometry.morton import find_unique_indices
from pcclean.parallel import Mapper
from pcclean.storage.chunked import ChunkedArray, StoredCloud, rechunk_cloud
from pcclean.storage.temporary import DiskList, TemporaryStore
from pcclean.tiling.partition import KdPartition

_MIN_SAMPLE_SIZE = 20_000
_SAMPLE_POINTS_PER_TILE = 200
_MAX_TILE_OVERFLOW = 1.5


class PositionTiles:
    """The finite rows of `positions` (N, 3), in tiles that are kept in `temporary_store`.

    Duplicates may be omitted, so that millions of them do not inflate their tile.
    """

    def __init__(
        self, positions: ChunkedArray, temporary_store: TemporaryStore, tiling: TilingConfig, mapper: Mapper
    ) -> None:
        self._map = mapper
        self._cloud, self._temporary_store, self._tile_size = StoredCloud(positions), temporary_store, tiling.tile_size
        self.sample, self.valid_count = self._draw_sample()
        """Random finite points, and the number of all finite points."""
        is_single_tile = self.valid_count <= tiling.single_tile_size
        self.partition = KdPartition(
            self.sample, 1 if is_single_tile else math.ceil(self.valid_count / self._tile_size)
        )
        self._points = [DiskList[np.ndarray](temporary_store) for _ in range(len(self))]
        self._row_indices = [DiskList[np.ndarray](temporary_store) for _ in range(len(self))]
        point_counts = np.zeros(len(self), np.int64)
        for assignments in mapper(self._assign_to_tiles, self._iter_finite_points()):
            for tile_index, points, row_indices in assignments:
                point_counts[tile_index] += len(points)
                # The partition balances unique points, so only duplicates can overfill a tile.
                is_overfull = not is_single_tile and point_counts[tile_index] > _MAX_TILE_OVERFLOW * self._tile_size
                rows = find_unique_indices(points)[0] if is_overfull else slice(None)
                self._points[tile_index].append(points[rows])
                self._row_indices[tile_index].append(row_indices[rows])

    def __len__(self) -> int:
        return len(self.partition.boxes)

    def load_points(self, tile_index: int) -> np.ndarray:
        return np.concatenate([np.empty((0, 3)), *self._points[tile_index]])

    def count_unique_points(self) -> int:
        return sum(self._map(lambda index: len(find_unique_indices(self.load_points(index))[0]), range(len(self))))

    def iter_row_masks(self, tile_masks: DiskList[np.ndarray]) -> Iterator[np.ndarray]:
        """Convert a mask of each tile's points to a mask of each consecutive chunk of `tiling.tile_size` rows."""
        chunk_starts = range(0, len(self._cloud), self._tile_size)
        chunk_indices = [DiskList[np.ndarray](self._temporary_store) for _ in chunk_starts]
        for slices, tile_mask in zip(self._row_indices, tile_masks, strict=True):
            start = 0
            for row_indices in slices:
                selected = row_indices.compress(tile_mask[start : start + len(row_indices)])
                chunk_indices[row_indices[0] // self._tile_size].append(selected % self._tile_size)
                start += len(row_indices)
        for start, index_arrays in zip(chunk_starts, chunk_indices, strict=True):
            mask = np.zeros(min(self._tile_size, len(self._cloud) - start), bool)
            for indices in index_arrays:
                mask[indices] = True
            yield mask

    def _iter_finite_points(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the finite points of each chunk, and their row indices in the cloud."""
        for chunk_index, chunk in enumerate(rechunk_cloud(self._cloud, self._tile_size)):
            indices = np.flatnonzero(chunk.valid)
            points = chunk.positions if len(indices) == len(chunk) else chunk.positions.take(indices, 0)
            yield points, chunk_index * self._tile_size + indices

    def _assign_to_tiles(self, chunk: tuple[np.ndarray, np.ndarray]) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Split the points and row indices in `chunk` by tile, and return them with the index of their tile."""
        points, row_indices = chunk
        matches = self.partition.query_boxes(points, np.zeros(len(points)))
        return [(tile_index, points.take(indices, 0), row_indices.take(indices)) for tile_index, indices in matches]

    def _draw_sample(self) -> tuple[np.ndarray, int]:
        fraction = max(_MIN_SAMPLE_SIZE / max(len(self._cloud), 1), _SAMPLE_POINTS_PER_TILE / self._tile_size)
        rng, samples, valid_count = np.random.default_rng(0), [np.empty((0, 3))], 0
        for points, _ in self._iter_finite_points():
            validate_coordinate_range(points)
            samples.append(points[rng.choice(len(points), math.ceil(len(points) * min(fraction, 1)), replace=False)])
            valid_count += len(points)
        return np.concatenate(samples), valid_count
