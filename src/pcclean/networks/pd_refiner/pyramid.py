"""Multi-scale neighborhoods: the points, and successively coarser centroids of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pcclean.geometry.vectors import dot, gather_vectors, normalize_vectors
from pcclean.networks.knn import query_batched_knn
from pcclean.networks.layers import average_features, scatter_mean, unflatten_batch

SUBSAMPLING_FACTOR = 4
_POOL_SIZE = 6
_SCATTER_CENTROID_COUNT = 3


@dataclass(frozen=True)
class Neighborhood:
    indices: Tensor
    """(K, M) indices of each point's neighbors among the nodes of one level, nearest first."""
    radius: Tensor
    """(M,) smoothed RMS neighbor distance: the length unit of the network inputs."""

    def __getitem__(self, chunk: slice) -> Neighborhood:
        return Neighborhood(self.indices[:, chunk], self.radius[chunk])


class Pyramid:
    """Level 0 is the points, in Morton order. Each higher level has a quarter as many nodes: centroids of the last.

    Twelve nodes of level 2 cover about 200 points, the support that heavy noise needs, at the cost of twelve.
    """

    base_level = 0
    """The level whose M nodes have features and neighborhoods, and are displaced."""

    def __init__(self, points: Tensor, batch_size: int, neighbor_counts: tuple[int, ...]) -> None:
        """Index `points` (3, M), `batch_size` clouds of equal size. `neighbor_counts` start at the base level."""
        self.batch_size, self.base_points = batch_size, points
        self._neighbor_counts = neighbor_counts
        self._pool_indices: list[Tensor] = []
        self.levels: list[Neighborhood] = []
        self.input_positions = [points]
        """The node positions at each level, before any displacement."""
        for _ in neighbor_counts[1:]:
            finer = unflatten_batch(self.input_positions[-1], batch_size)
            self._pool_indices.append(query_batched_knn(finer, finer[:, ::SUBSAMPLING_FACTOR], _POOL_SIZE))
            self.input_positions.append(gather_vectors(self.input_positions[-1], self._pool_indices[-1]).mean(1))
        for relative_level in range(len(neighbor_counts)):
            self.levels.append(self._query_neighborhood(self.input_positions, relative_level))

    @property
    def top_level(self) -> int:
        return len(self.levels) - 1

    def refresh_neighbors(self, points: Tensor) -> None:
        """Repeat the base level's kNN query on the displaced `points`. Coarser levels are wide enough to stay valid."""
        self.levels[self.base_level] = self._query_neighborhood([points], 0)

    def pool_features(self, features: Tensor, level: int) -> Tensor:
        """Return the base level's `features` (M, C), pooled to `level`."""
        for indices in self._pool_indices[: level - self.base_level]:
            features = average_features(features, indices)
        return features

    def pool_positions(self, positions: Tensor, level: int) -> list[Tensor]:
        """Return the base level's `positions` (3, M), pooled to each level up to `level`."""
        return self._pool_vectors(positions, level - self.base_level)

    def pool_normals(self, normals: Tensor, level: int) -> list[Tensor]:
        """Return the base level's unoriented `normals` (3, M), pooled to each level up to `level`."""
        pooled = [normals]
        for indices in self._pool_indices[: level - self.base_level]:
            members = gather_vectors(pooled[-1], indices)
            pooled.append(normalize_vectors((members * dot(members, members[:, :1])).sum(1)))
        return pooled

    def _pool_vectors(self, vectors: Tensor, level_count: int) -> list[Tensor]:
        pooled = [vectors]
        for indices in self._pool_indices[:level_count]:
            pooled.append(gather_vectors(pooled[-1], indices).mean(1))
        return pooled

    @torch.no_grad()
    def _query_neighborhood(self, positions: list[Tensor], relative_level: int) -> Neighborhood:
        """Find the base nodes' neighbors in `positions[relative_level]`. `positions` starts at the base level."""
        nodes = positions[relative_level]
        reference = unflatten_batch(nodes, self.batch_size)
        queries = unflatten_batch(positions[relative_level > 1], self.batch_size) if relative_level else reference
        indices = query_batched_knn(reference, queries, self._neighbor_counts[relative_level])
        if relative_level > 1:
            # Points with the same nearest centroid share a neighborhood this wide, for a quarter of the queries.
            indices = indices.index_select(1, self.levels[1].indices[0])
        return _build_neighborhood(positions[0], nodes, indices, self.levels[0].indices if relative_level else indices)


class SubsampledPyramid(Pyramid):
    """The same levels, with the level 1 centroids as the base. Level 0 points are neighbors but are not displaced."""

    base_level = 1

    def __init__(
        self, points: Tensor, batch_size: int, neighbor_counts: tuple[int, ...], centroids_per_point: int
    ) -> None:
        clouds = unflatten_batch(points, batch_size)
        indices = query_batched_knn(clouds, clouds[:, ::SUBSAMPLING_FACTOR], neighbor_counts[0])
        self.member_indices = indices[:_POOL_SIZE]
        """The indices of the points that each centroid averages."""
        centroids = gather_vectors(points, self.member_indices).mean(1)
        super().__init__(centroids, batch_size, neighbor_counts[1:])
        self.levels.insert(0, _build_neighborhood(centroids, points, indices, self.levels[0].indices))
        self.centroid_indices = query_batched_knn(unflatten_batch(centroids, batch_size), clouds, centroids_per_point)
        """(centroids_per_point, B * N) each point's nearest centroids. It takes features and normal from the first."""
        # The centroids are biased toward the points that seeded them. These means weight every point equally.
        centroid_count = centroids.shape[1]
        members = torch.cat([*[points] * _SCATTER_CENTROID_COUNT, centroids], 1).t()
        point_groups = self.centroid_indices[:_SCATTER_CENTROID_COUNT].flatten()
        group_indices = torch.cat([point_groups, torch.arange(centroid_count, device=points.device)])
        means = scatter_mean(members, group_indices, centroid_count).t().contiguous()
        self.input_positions = [points, *self._pool_vectors(means, self.top_level)]

    def pool_features(self, features: Tensor, level: int) -> Tensor:
        return super().pool_features(features, level) if level else features.index_select(0, self.centroid_indices[0])

    def pool_positions(self, positions: Tensor, level: int) -> list[Tensor]:
        return [self.input_positions[0], *super().pool_positions(positions, level)]

    def pool_normals(self, normals: Tensor, level: int) -> list[Tensor]:
        return [normals.index_select(1, self.centroid_indices[0]), *super().pool_normals(normals, level)]


class FullResolutionPyramid(Pyramid):
    """A subsampled pyramid with all displaced points as the base. Only level 0 needs a new kNN query."""

    def __init__(self, subsampled: SubsampledPyramid, points: Tensor, neighbor_count: int) -> None:
        self.batch_size, self.input_positions = subsampled.batch_size, subsampled.input_positions
        self.base_points = self.input_positions[0]
        self._neighbor_counts = (neighbor_count,)
        self._pool_indices = [subsampled.member_indices, *subsampled._pool_indices]
        level0, nearest_centroids = self._query_neighborhood([points], 0), subsampled.centroid_indices[0]
        level1 = _build_neighborhood(points, self.input_positions[1], subsampled.centroid_indices, level0.indices)
        self.levels = [level0, level1] + [
            Neighborhood(level.indices.index_select(1, nearest_centroids), level.radius[nearest_centroids])
            for level in subsampled.levels[2:]
        ]


def _build_neighborhood(points: Tensor, nodes: Tensor, indices: Tensor, smoothing_indices: Tensor) -> Neighborhood:
    """Pair `indices` (K, M) into `nodes` with their radius around `points`, smoothed over `smoothing_indices`."""
    mean_squared = gather_vectors(nodes, indices).sub_(points[:, None]).square_().sum((0, 1)) / len(indices)
    smoothed = gather_vectors(mean_squared[None], smoothing_indices)[0].mean(0)
    # The point's own term bounds an outlier's offsets to a few radii; the smoothed term reduces the variance.
    return Neighborhood(indices, (0.25 * mean_squared + 0.75 * smoothed + 1e-12).sqrt())
