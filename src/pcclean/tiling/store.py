"""Route per-point columns from a cloud's rows into tiles, and per-point results from the tiles back to the rows."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pcclean.cloud import PointCloud, select_rows
from pcclean.config import DEFAULT_TILING, validate_coordinate_range
from pcclean.formats.conversion import is_scalar
from pcclean.geometry.hashing import count_unique_hashes, hash_positions
from pcclean.geometry.morton import UniquePoints, find_unique_indices
from pcclean.outcome import Columns
from pcclean.parallel import Mapper
from pcclean.storage.chunked import StoredCloud, concatenate_clouds, rechunk_cloud
from pcclean.storage.temporary import DiskList, TemporaryStore
from pcclean.tiling.fields import PROTECTIVE_FIELDS
from pcclean.tiling.halo import HaloEstimator, MinHaloWidth
from pcclean.tiling.partition import Box, KdPartition

_SAMPLE_SIZE = 250_000
_MAX_STRIP_POINTS = 500_000
"""Per tile. Only neighbors that overlap it, rather than adjoin it, have more points in its halo."""
_NO_MIN_HALO_WIDTH = MinHaloWidth()

Selector = Callable[[PointCloud], np.ndarray]
"""Maps a chunk to the mask of the points that go into tiles, all of which must be finite."""


class CloudSample:
    """The first pass over `cloud`: it counts the points, checks their range and draws a random sample.

    The cloud is read in chunks of `chunk_size` rows, whatever its source. If `chunk_size` is None, it is loaded into
    memory as one chunk, and a `TileStore` makes it one tile.
    """

    def __init__(self, cloud: StoredCloud, select: Selector, chunk_size: int | None = DEFAULT_TILING.tile_size) -> None:
        self.cloud = cloud if chunk_size else StoredCloud.from_cloud(cloud.materialize())
        self.select, self._chunk_size = select, chunk_size
        self.valid_count = self.selected_count = 0
        self.excluded_counts: list[int] = []
        """For each chunk, the number of finite points that are not selected."""
        rng, samples, selected_masks = np.random.default_rng(0), [], []
        for chunk in self.iter_chunks():
            valid, selected = chunk.valid, select(chunk)
            validate_coordinate_range(chunk.positions.compress(selected, axis=0))
            self.valid_count += int(np.count_nonzero(valid))
            self.selected_count += int(np.count_nonzero(selected))
            self.excluded_counts.append(int(np.count_nonzero(valid & ~selected)))
            sampled = valid & (rng.random(len(chunk)) < _SAMPLE_SIZE / max(len(cloud), 1))
            samples.append(chunk.positions.compress(sampled, axis=0))
            selected_masks.append(selected[sampled])
        self.points = PointCloud(np.concatenate(samples), header=cloud.header)
        """The sample of the finite points."""
        self.selected_mask = np.concatenate(selected_masks)
        """Which of `points` are selected."""

    @property
    def is_single_tile(self) -> bool:
        return self._chunk_size is None

    def iter_chunks(self) -> Iterator[PointCloud]:
        """Yield the cloud's chunks. An empty cloud has one empty chunk."""
        return self.split_into_chunks(self.cloud)

    def split_into_chunks(self, cloud: StoredCloud) -> Iterator[PointCloud]:
        """Yield the rows of `cloud`, which has as many as the sampled cloud, in the same chunks."""
        if self._chunk_size and len(cloud):
            return rechunk_cloud(cloud, self._chunk_size)
        return iter([cloud.materialize()])


@dataclass(frozen=True)
class Tile:
    cloud: PointCloud
    core_count: int
    """The number of leading rows that lie in `box`. The other rows are the halo."""
    box: Box
    total_point_count: int = 0
    """The number of unique points of the whole cloud or mosaic, or 0 if it is unknown."""

    @cached_property
    def unique(self) -> UniquePoints:
        return UniquePoints.from_positions(self.cloud.positions)

    def drop_halo(self, columns: Columns) -> Columns:
        """Return the core rows of `columns`, which have one row per row of the tile."""
        return {name: values[: self.core_count] for name, values in columns.items()}


@dataclass(frozen=True)
class Strip:
    """Points of an adjacent cloud, each of which is in the halo of whatever lies within its element of `radii`."""

    cloud: PointCloud
    radii: np.ndarray


def balance_tile_size(point_count: int, max_tile_size: float) -> float:
    """Return a size that gives one tile or an even number, which keeps two threads busy until the end."""
    if point_count <= max_tile_size:
        return max_tile_size
    return point_count / (2 * math.ceil(point_count / max_tile_size / 2) - 0.5)


class TileStore:
    """The selected points of a cloud, with the fields `field_names`, in tiles of at most about `tile_size` points.

    Tiles are kept in `temporary_store`. A chunk with many duplicates stores each of them once, so that they do not
    inflate their tile. A single-tile sample stays in memory, with its rows in order.
    """

    def __init__(
        self,
        sample: CloudSample,
        temporary_store: TemporaryStore,
        tile_size: float,
        *,
        field_names: Collection[str] = (),
        mapper: Mapper = map,
    ) -> None:
        self._sample, self._temporary_store = sample, temporary_store
        self._map: Mapper = map if sample.is_single_tile else mapper
        source_fields = sample.cloud.get_schema().fields
        self._schema = PointCloud(np.empty((0, 3)), {name: source_fields[name] for name in field_names})
        tile_count = 1 if sample.is_single_tile else max(1, math.ceil(sample.selected_count / tile_size))
        self.partition = KdPartition(sample.points.positions.compress(sample.selected_mask, 0), tile_count)
        self._boxes = list(self.partition.boxes)
        self._cores: list[_List[PointCloud]] = [self._create_list() for _ in range(len(self))]
        self._halos: list[_List[PointCloud]] = [self._create_list() for _ in range(len(self))]
        self._inverse_indices: _List[np.ndarray] = self._create_list()
        """For each chunk, the index of each selected row among the chunk's stored points, in tile order."""
        assignments = self._map(self._assign_to_tiles, sample.iter_chunks())
        self._counts = np.array([self._store_assignment(*assignment) for assignment in assignments])
        """The number of stored points, (chunks, tiles)."""
        self.point_count = int(self._counts.sum())
        self.total_point_count = 0
        """Passed on to every `Tile`."""
        self._results: list[_List[Columns]] = []
        self._result_schema: Columns = {}

    def __len__(self) -> int:
        return len(self.partition.boxes)

    def load_unique_points(self, tile_index: int) -> PointCloud:
        """Return the unique core points of tile `tile_index`, in Morton order."""
        core = self._concatenate([*self._cores[tile_index]])
        return select_rows(core, find_unique_indices(core.positions)[0])

    def add_halos(self, min_width: MinHaloWidth = _NO_MIN_HALO_WIDTH, strips: Iterable[Strip] = ()) -> np.ndarray:
        """Give every tile its halo, from the other tiles and `strips`. Return each one's number of unique points."""
        # Also a single tile's strips are on disk, because an overlapping neighbor may be of any size.
        tile_strips = [DiskList[Strip](self._temporary_store) for _ in range(len(self))]
        strip_counts = np.zeros(len(self), np.int64)
        for strip in strips:
            for tile_index, indices in self.partition.query_boxes(strip.cloud.positions, strip.radii):
                tile_strips[tile_index].append(Strip(select_rows(strip.cloud, indices), strip.radii[indices]))
                strip_counts[tile_index] += len(indices)

        def collect_halo_points(tile_index: int) -> tuple[int, dict[int, PointCloud]]:
            core = self._concatenate([*self._cores[tile_index]])
            estimator = HaloEstimator(core.positions, min_width)
            halos = self._match_other_tiles(tile_index, core, estimator) if len(core) and len(self) > 1 else {}
            if len(core) and strip_counts[tile_index]:
                stride = math.ceil(strip_counts[tile_index] / _MAX_STRIP_POINTS)
                nearby = [_select_near_core(strip, stride, core, estimator) for strip in tile_strips[tile_index]]
                halos[tile_index] = concatenate_clouds(nearby)
                self._boxes[tile_index] = self._boxes[tile_index].close_toward(
                    core.positions, halos[tile_index].positions
                )
            return estimator.unique_count, halos

        unique_counts = np.zeros(len(self), np.int64)
        for tile_index, (unique_count, halos) in enumerate(self._map(collect_halo_points, range(len(self)))):
            unique_counts[tile_index] = unique_count
            for other_index, points in halos.items():
                self._halos[other_index].append(points)
        return unique_counts

    def load_tile(self, tile_index: int) -> Tile:
        cloud = self._concatenate([*self._cores[tile_index], *self._halos[tile_index]])
        cloud = replace(cloud, header=self._sample.cloud.header)
        return Tile(cloud, int(self._counts[:, tile_index].sum()), self._boxes[tile_index], self.total_point_count)

    def store_results(self, tile_index: int, columns: Columns) -> None:
        """Store `columns`, which have one row per core row of tile `tile_index`.

        Tiles must be stored in order, with the same column names. Tile 0 discards any earlier results.
        """
        if tile_index == 0:
            self._results = [self._create_list() for _ in self._counts]
            self._result_schema = {name: values[:0].copy() for name, values in columns.items()}
        counts = self._counts[:, tile_index]
        for chunk_results, count, stop in zip(self._results, counts, counts.cumsum(), strict=True):
            if count:
                chunk_results.append({name: values[stop - count : stop] for name, values in columns.items()})

    def iter_results(self) -> Iterator[tuple[PointCloud, np.ndarray, Columns]]:
        """Yield each chunk, the mask of its selected rows, and the stored result columns for those rows."""
        chunks = self._sample.iter_chunks()
        for chunk, inverse_indices, stored in zip(chunks, self._inverse_indices, self._results, strict=True):
            slices = [self._result_schema, *stored]
            columns = {
                name: np.concatenate([columns[name] for columns in slices]).take(inverse_indices, 0)
                for name in self._result_schema
            }
            yield chunk, self._sample.select(chunk), columns

    def _create_list[Item](self) -> _List[Item]:
        return [] if self._sample.is_single_tile else DiskList(self._temporary_store)

    def _concatenate(self, clouds: list[PointCloud]) -> PointCloud:
        return concatenate_clouds(clouds or [self._schema])

    def _assign_to_tiles(self, chunk: PointCloud) -> tuple[dict[int, PointCloud], np.ndarray]:
        """Return the points of `chunk` keyed by tile index, and each selected row's index among them."""
        indices = np.flatnonzero(self._sample.select(chunk))
        source = PointCloud(chunk.positions, {name: chunk.fields[name] for name in self._schema.fields})
        if self._sample.is_single_tile:
            return {0: source if len(indices) == len(source) else select_rows(source, indices)}, np.arange(len(indices))
        points, inverse_indices = chunk.positions.take(indices, 0), np.arange(len(indices))
        if count_unique_hashes(hash_positions(points))[1]:
            protective_columns = [source.fields[name][indices] for name in PROTECTIVE_FIELDS if name in source.fields]
            unique_indices, inverse_indices = _find_unique_rows(points, protective_columns)
            points, indices = points.take(unique_indices, 0), indices[unique_indices]
        tile_points, ranks, offset = {}, np.empty(len(indices), np.int32), 0
        for tile_index, members in self.partition.query_boxes(points, np.zeros(len(indices))):
            tile_points[tile_index] = select_rows(source, indices[members])
            ranks[members] = offset + np.arange(len(members))
            offset += len(members)
        return tile_points, ranks[inverse_indices]

    def _store_assignment(self, tile_points: dict[int, PointCloud], inverse_indices: np.ndarray) -> np.ndarray:
        """Store one chunk's result from `_assign_to_tiles`, and return its point count for each tile."""
        counts = np.zeros(len(self), np.int32)
        for tile_index, points in tile_points.items():
            self._cores[tile_index].append(points)
            counts[tile_index] = len(points)
        self._inverse_indices.append(inverse_indices)
        return counts

    def _match_other_tiles(self, tile_index: int, core: PointCloud, estimator: HaloEstimator) -> dict[int, PointCloud]:
        """Return the points of `core`, that of tile `tile_index`, that are in each other tile's halo."""
        radii = estimator.compute_radii(-self.partition.boxes[tile_index].compute_distances(core.positions))
        indices = estimator.indices[radii[estimator.indices] > 0]
        matches = self.partition.query_boxes(core.positions.take(indices, 0), radii[indices])
        return {other: select_rows(core, indices[members]) for other, members in matches if other != tile_index}


def _find_unique_rows(points: np.ndarray, columns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Like `find_unique_indices`, but `points` (N, 3) that differ in a scalar one of `columns` are distinct."""
    unique_indices, inverse_indices = find_unique_indices(points)
    for values in filter(is_scalar, columns):
        if not np.array_equal(values[unique_indices][inverse_indices], values):
            keys = inverse_indices * len(points) + np.unique_inverse(values).inverse_indices
            _, unique_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
    return unique_indices, inverse_indices


def _select_near_core(strip: Strip, stride: int, core: PointCloud, estimator: HaloEstimator) -> PointCloud:
    """Return those of every `stride`th point of `strip` that are near a point of `core`, with the fields of `core`.

    A field that the strip lacks, or has with another dtype or shape, is copied from the nearest point of `core`.
    """
    cloud = select_rows(strip.cloud, slice(None, None, stride))
    distances, nearest_indices = estimator.index.query_nearest(cloud.positions)
    is_near = distances < strip.radii[::stride]
    cloud, nearest = select_rows(cloud, is_near), select_rows(core, estimator.indices[nearest_indices[is_near]])
    own_fields = {
        name: cloud.fields[name]
        for name, values in nearest.fields.items()
        if name in cloud.fields and (cloud.fields[name].dtype, cloud.fields[name].shape) == (values.dtype, values.shape)
    }
    return PointCloud(cloud.positions, nearest.fields | own_fields)


type _List[Item] = list[Item] | DiskList[Item]
