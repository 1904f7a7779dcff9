"""Nearest-neighbor and top-k queries on a cloud of any size, with a bounded number of chunks in memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from pcclean.cloud import PointCloud, as_cloud
from pcclean.config import DEFAULT_TILING, TilingConfig, validate_coordinate_range
from pcclean.geometry.knn import KnnIndex
from pcclean.geometry.mesh import Mesh
from pcclean.geometry.morton import deduplicate_points, find_unique_indices
from pcclean.parallel import map_in_parallel
from pcclean.storage.chunked import ChunkedArray, StoredCloud
from pcclean.storage.temporary import TemporaryStore
from pcclean.tiling.store import CloudSample, TileStore

_SAMPLE_SLICE_COUNT = 128
_POINTS_PER_SAMPLE_SLICE = 8192
_POINTS_PER_TASK = 1 << 15
_MAX_CACHED_TREES = 8
_ROW_FIELD = "row_index"

CloudLike = PointCloud | StoredCloud | ArrayLike
PointFunction = Callable[[np.ndarray], np.ndarray]
"""Maps points (N, 3) to one value each (N,)."""


class _Chunk(NamedTuple):
    points: np.ndarray
    """Unique positions (N, 3) in Morton order."""
    row_indices: np.ndarray
    """For each position, the index of a row of the cloud that has it (N,)."""


_TreeLoader = Callable[[int], tuple[KnnIndex[np.ndarray], np.ndarray]]
"""Maps a chunk index to the chunk's k-d tree and row indices."""


class ChunkedIndex:
    """A spatial index of a cloud's unique finite points, in disjoint chunks with a bounding box each.

    Duplicates are indexed once, because a k-d tree cannot split them and a depth camera's zeros can be millions.

    Attributes:
        valid_count: The number of rows with finite coordinates.
        unique_count: The number of unique positions among them.
        sample: Unique points (S, 3) for local statistics. For a tiled cloud these are evenly spaced slices of the
            Morton order, which are complete neighborhoods; otherwise they are all points.
    """

    def __init__(
        self,
        cloud: CloudLike,
        thread_count: int | None = None,
        *,
        tiling: TilingConfig = DEFAULT_TILING,
        max_in_memory_rows: int = 2_000_000,
    ) -> None:
        """Index `cloud` as one chunk in memory or, above `max_in_memory_rows`, as tiles in a temporary file."""
        self.cloud = as_stored(cloud)
        self._map = partial(map_in_parallel, jobs=thread_count)
        self._store = TemporaryStore()
        self._tiles: TileStore | None = None
        self._chunk_loaders: list[Callable[[], _Chunk]] = []
        self._boxes = np.empty((0, 2, 3))
        self.valid_count = self.unique_count = 0
        self.sample = np.empty((0, 3))
        if len(self.cloud) <= max_in_memory_rows:
            self._build_in_memory()
        else:
            self._build_tiled(tiling.tile_size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._store.close()

    @property
    def is_in_memory(self) -> bool:
        return self._tiles is None

    @cached_property
    def bounds(self) -> np.ndarray:
        """The minimum and maximum corner (2, 3). Requires `valid_count` > 0."""
        return compute_bounds(self._boxes.reshape(-1, 3))

    def iter_points(self) -> Iterator[np.ndarray]:
        """Yield the unique points (N, 3) of each chunk."""
        return (load_chunk().points for load_chunk in self._chunk_loaders)

    def map_rows(self, function: PointFunction) -> Iterator[np.ndarray]:
        """Yield `function`'s value for every finite row, in chunks. It is called concurrently, on unique points."""
        tiles = self._tiles
        if tiles is None:
            for points in self.iter_points():
                tasks = np.array_split(points, len(points) // _POINTS_PER_TASK + 1)
                yield np.concatenate([*self._map(function, tasks)])[self._inverse_indices]
            return

        def map_tile(tile_index: int) -> np.ndarray:
            points, inverse_indices = deduplicate_points(tiles.load_tile(tile_index).cloud.positions)
            return function(points)[inverse_indices] if len(points) else np.empty(0)

        for tile_index, values in enumerate(self._map(map_tile, range(len(tiles)))):
            tiles.store_results(tile_index, {"value": values})
        yield from (columns["value"] for _, _, columns in tiles.iter_results() if len(columns["value"]))

    def make_distance_function(self) -> PointFunction:
        """Return a thread-safe function from queries (Q, 3) to the distances (Q,) to their nearest points."""
        if len(self._chunk_loaders) == 1:  # Build the tree here, or every thread would build its own.
            tree = KnnIndex(next(self.iter_points()))
            return lambda queries: tree.query_nearest(queries)[0]
        # Consecutive tiles of queries visit mostly the same chunks, so the trees are cached between calls.
        load_tree = self._make_tree_loader()
        return lambda queries: self._search(load_tree, queries, exclude_coincident=False)[0]

    def query_nearest(self, queries: np.ndarray, *, exclude_coincident: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the distance (Q,) and row index (Q,) of the nearest point to each of `queries` (Q, 3).

        `exclude_coincident` ignores a point at the query's own position. Both results are 0 if there is no neighbor.
        """
        queries, inverse_indices = deduplicate_points(queries)
        distances, row_indices = self._search(self._make_tree_loader(), queries, exclude_coincident)
        return np.nan_to_num(distances, posinf=0)[inverse_indices], row_indices[inverse_indices]

    def compute_face_distances(self, mesh: Mesh) -> np.ndarray:
        """Return the distance (F,) from each face of `mesh` to its nearest point."""
        if self.is_in_memory:
            return mesh.compute_face_distances(self.sample, self._map)
        upper_bounds = self.make_distance_function()(mesh.triangles.mean(axis=1))
        min_corners, max_corners = mesh.triangles.min(axis=1).T, mesh.triangles.max(axis=1).T

        def search_chunk(chunk_index: int) -> tuple[np.ndarray, np.ndarray]:
            lower_bounds = _compute_box_distances(self._boxes[chunk_index], min_corners, max_corners)
            face_indices = np.flatnonzero(lower_bounds < upper_bounds)
            if not len(face_indices):
                return face_indices, np.empty(0)
            points = self._chunk_loaders[chunk_index]().points
            return face_indices, Mesh(mesh.vertices, mesh.faces[face_indices]).compute_face_distances(points)

        distances = upper_bounds.copy()
        for face_indices, chunk_distances in self._map(search_chunk, range(len(self._boxes))):
            previous_distances = distances[face_indices]
            min_distances = np.minimum(previous_distances, chunk_distances)
            distances[face_indices] = min_distances
        return distances

    def _build_in_memory(self) -> None:
        points = load_valid_points(self.cloud)
        if not len(points):
            return
        validate_coordinate_range(points)
        unique_indices, inverse_indices = find_unique_indices(points)
        index_dtype = np.min_scalar_type(len(self.cloud))
        self._inverse_indices = inverse_indices.astype(index_dtype)
        row_indices = np.concatenate([indices.astype(index_dtype) for indices, _ in iter_valid_chunks(self.cloud)])
        chunk = _Chunk(points.take(unique_indices, 0), row_indices[unique_indices])
        self._add_chunk(chunk.points, lambda: chunk)
        self.valid_count, self.sample = len(points), chunk.points

    def _build_tiled(self, tile_size: int) -> None:
        cloud_sample = CloudSample(_replace_fields_with_row_indices(self.cloud), attrgetter("valid"), tile_size)
        self._tiles = tiles = TileStore(
            cloud_sample, self._store, tile_size, field_names=[_ROW_FIELD], mapper=self._map
        )
        period, samples = max(1, tiles.point_count // _SAMPLE_SLICE_COUNT), [self.sample]
        for tile in filter(len, self._map(tiles.load_unique_points, range(len(tiles)))):
            points = tile.positions
            samples.append(points[(self.unique_count + np.arange(len(points))) % period < _POINTS_PER_SAMPLE_SLICE])
            offset = self._store.put(_Chunk(points, tile.fields[_ROW_FIELD]))
            self._add_chunk(points, partial(self._store.get, offset))
        self.valid_count, self.sample = cloud_sample.valid_count, np.concatenate(samples)

    def _add_chunk(self, points: np.ndarray, load_chunk: Callable[[], _Chunk]) -> None:
        self._boxes = np.concatenate([self._boxes, [compute_bounds(points)]])
        self._chunk_loaders.append(load_chunk)
        self.unique_count += len(points)

    def _make_tree_loader(self) -> _TreeLoader:
        @lru_cache(_MAX_CACHED_TREES)
        def load_tree(chunk_index: int) -> tuple[KnnIndex[np.ndarray], np.ndarray]:
            chunk = self._chunk_loaders[chunk_index]()
            return KnnIndex(chunk.points), chunk.row_indices

        return load_tree

    def _search(
        self, load_tree: _TreeLoader, queries: np.ndarray, exclude_coincident: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest distances (Q,), which are infinite where there is no neighbor, and row indices (Q,)."""
        distances, row_indices = np.full(len(queries), np.inf), np.zeros(len(queries), np.int64)
        for chunk_index, query_indices in self._iter_candidates(queries, distances):
            tree, chunk_row_indices = load_tree(chunk_index)
            knn_distances, knn_indices = tree.query_knn(queries.take(query_indices, 0), 1 + exclude_coincident)
            nearest_distances, nearest_indices = knn_distances[:, 0], knn_indices[:, 0]
            if exclude_coincident:
                is_coincident = nearest_distances == 0
                nearest_distances[is_coincident] = knn_distances[is_coincident, 1]
                nearest_indices[is_coincident] = knn_indices[is_coincident, 1]
                nearest_distances[nearest_distances == 0] = np.inf  # The chunk has a single point.
            is_closer = nearest_distances < distances[query_indices]
            updated_indices = query_indices[is_closer]
            distances[updated_indices] = nearest_distances[is_closer]
            row_indices[updated_indices] = chunk_row_indices[nearest_indices[is_closer]]
        return distances, row_indices

    def _iter_candidates(self, queries: np.ndarray, distances: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield chunk indices, each with the indices of the queries that are closer to its box than `distances`.

        The caller lowers `distances` (Q,) in place between iterations, which prunes the remaining chunks.
        """
        if not len(queries):
            return
        coordinates = queries.T.copy()
        chunk_distances = _compute_box_distances(compute_bounds(queries), self._boxes[:, 0].T, self._boxes[:, 1].T)
        # The first pass visits the chunks that contain the queries, which prunes most others in the second.
        for is_inside_pass in (True, False):
            for chunk_index in chunk_distances.argsort().tolist():
                if chunk_distances[chunk_index] > (0 if is_inside_pass else distances.max()):
                    break
                lower_bounds = _compute_box_distances(self._boxes[chunk_index], coordinates, coordinates)
                query_indices = np.flatnonzero((lower_bounds < distances) & ((lower_bounds == 0) == is_inside_pass))
                if len(query_indices):
                    yield chunk_index, query_indices


def open_chunked_index(
    cloud: CloudLike | ChunkedIndex, thread_count: int | None = None
) -> AbstractContextManager[ChunkedIndex]:
    """Return a context manager for an index of `cloud`. Indexing is slow, so an index is reused and left open."""
    return nullcontext(cloud) if isinstance(cloud, ChunkedIndex) else ChunkedIndex(cloud, thread_count)


def as_stored(cloud: CloudLike) -> StoredCloud:
    """Return `cloud` as a StoredCloud, without copying it."""
    return cloud if isinstance(cloud, StoredCloud) else StoredCloud.from_cloud(as_cloud(cloud))


def iter_valid_chunks(cloud: StoredCloud) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the row indices (N,) in `cloud` and positions (N, 3) of the finite points of each chunk that has any."""
    offset = 0
    for positions in cloud.positions:
        indices = np.flatnonzero(PointCloud(positions).valid)
        if len(indices):
            yield offset + indices, positions.take(indices, 0)
        offset += len(positions)


def load_valid_points(cloud: StoredCloud) -> np.ndarray:
    """Return all finite positions (N, 3) of `cloud`, which must fit in memory."""
    return np.concatenate([np.empty((0, 3)), *(positions for _, positions in iter_valid_chunks(cloud))])


def gather_rows(chunks: Iterable[np.ndarray], row_indices: np.ndarray) -> np.ndarray:
    """Return `np.concatenate(chunks)[row_indices]` with one chunk in memory at a time. `chunks` must not be empty."""
    order, gathered, offset = row_indices.argsort(), [], 0
    sorted_indices = row_indices[order]
    for chunk in chunks:
        start, stop = sorted_indices.searchsorted([offset, offset + len(chunk)])
        gathered.append(chunk[sorted_indices[start:stop] - offset])
        offset += len(chunk)
    return np.concatenate(gathered)[order.argsort()]


def select_top_k(cloud: StoredCloud, compute_scores: PointFunction, k: int) -> np.ndarray:
    """Return the row indices of at most `k` finite points, lowest score first. An infinite score excludes a point."""
    row_indices, scores = np.empty(0, np.int64), np.empty(0)
    for chunk_row_indices, positions in iter_valid_chunks(cloud):
        chunk_scores = compute_scores(positions)
        is_candidate = chunk_scores < (scores[-1] if 0 < k == len(scores) else np.inf)
        if len(chunk_scores) > k:  # Partitioning is much faster than sorting the whole chunk.
            is_candidate &= chunk_scores <= np.partition(chunk_scores, k)[k]
        row_indices = np.append(row_indices, chunk_row_indices[is_candidate])
        scores = np.append(scores, chunk_scores[is_candidate])
        top_indices = scores.argsort(kind="stable")[:k]
        row_indices, scores = row_indices[top_indices], scores[top_indices]
    return row_indices


def compute_bounds(points: np.ndarray) -> np.ndarray:
    """Return the minimum and maximum corner (2, 3) of `points` (N, 3)."""
    # Reducing each column separately is several times faster than `points.min(axis=0)`.
    return np.array([(column.min(), column.max()) for column in points.T]).T


def _compute_box_distances(box: np.ndarray, min_corners: np.ndarray, max_corners: np.ndarray) -> np.ndarray:
    """Return the distances (N,) from `box` (2, 3) to the boxes with `min_corners` and `max_corners` (3, N)."""
    box_min, box_max = box[:, :, None]
    axis_distances = np.maximum(box_min - max_corners, min_corners - box_max).clip(0)
    return np.sqrt(np.einsum("dn,dn->n", axis_distances, axis_distances))


def _replace_fields_with_row_indices(cloud: StoredCloud) -> StoredCloud:
    """Return a view of `cloud` whose only field is the index of each row."""
    dtype = np.min_scalar_type(len(cloud))

    def iter_row_indices() -> Iterator[np.ndarray]:
        offset = 0
        for positions in cloud.positions:
            yield np.arange(offset, offset + len(positions), dtype=dtype)
            offset += len(positions)

    return StoredCloud(cloud.positions, {_ROW_FIELD: ChunkedArray(iter_row_indices, np.empty(0, dtype), len(cloud))})
