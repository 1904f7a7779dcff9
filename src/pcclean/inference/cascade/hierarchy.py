"""A cloud at successively coarser levels, and the transfer of values and surfaces between them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pcclean.geometry.knn import query_knn
from pcclean.geometry.sampling import GROUP_STRIDE, group_points
from pcclean.geometry.vectors import dot, gather_vectors, normalize_vectors
from pcclean.networks.layers import average_features, map_chunks

_PARENT_COUNT = 4
_MAX_SPACING_RATIO = 1e12
_MAX_OFFSET = 50.0
"""In spacings. It keeps float32 arithmetic finite for far outliers."""


@dataclass(frozen=True)
class SurfaceEstimate:
    """Points on the estimated surface, one for each input point."""

    points: Tensor
    """(N, 3) float64."""
    normals: Tensor
    """(N, 3) unoriented unit normals."""
    class_probabilities: Tensor
    """(N, 3) for each `PointClass`."""
    levels: Tensor
    """(N,) the fractional level that the estimate comes from; 0 is the resolution of the input."""


@dataclass(frozen=True)
class Projection:
    """The relation of a level's points to the surface of the next coarser level, in that level's spacings."""

    residuals: Tensor
    """(N, 3) from the surface to each point, in the cloud's units."""
    normals: Tensor
    """(N, 3) of the surface."""
    statistics: Tensor
    """(N, 2) the spread of the parents' normals, and the squared tangential distance to the parents."""


class Hierarchy:
    """Level 0 is the points; each further level holds a quarter as many centroids of the level below."""

    def __init__(self, points: Tensor, spacing: Tensor, level_count: int) -> None:
        """`points` (N, 3) are in Morton order, and `spacing` (N,) is their local spacing."""
        self.points, self.spacings = [points], [spacing.clamp(1 / _MAX_SPACING_RATIO, _MAX_SPACING_RATIO)]
        self._group_indices: list[Tensor] = []
        self._parent_indices: dict[int, Tensor] = {}
        for _ in range(level_count - 1):
            self._group_indices.append(group_points(self.points[-1]).t())
            self.points.append(average_features(self.points[-1], self._group_indices[-1]))
            self.spacings.append(self.spacings[-1][::GROUP_STRIDE] * GROUP_STRIDE**0.5)

    def pool(self, values: Tensor, level: int, step_count: int = 1) -> Tensor:
        """Average `values` (N, C) of `level` over the groups of the level that is `step_count` coarser."""
        for indices in self._group_indices[level : level + step_count]:
            values = average_features(values, indices)
        return values

    def interpolate(self, values: Tensor, level: int, step_count: int = 1) -> Tensor:
        """Average `values` (M, C) of the level that is `step_count` coarser over the parents of each of `level`."""
        for finer in reversed(range(level, level + step_count)):
            values = average_features(values, self.get_parent_indices(finer))
        return values

    def get_parent_indices(self, level: int) -> Tensor:
        """Return the nearest centroids (4, N) of the next coarser level, as denoised if `project` has seen them."""
        if level not in self._parent_indices:
            self._find_parents(level, self.points[level + 1])
        return self._parent_indices[level]

    def measure_alignment(self, level: int, normals: Tensor) -> Tensor:
        """Return the fraction (M, 1) of the scatter in each group of `level` that is along its normal (M, 3)."""
        members = gather_vectors(self.points[level].t().contiguous(), self._group_indices[level][[0, -2, -1]])
        chords = members[:, 1:] - members[:, :1]
        return (
            (dot(chords, normals.t()[:, None].double()).square() / (dot(chords, chords) + 1e-300))
            .mean(0)
            .float()[:, None]
        )

    def project(self, level: int, surface: SurfaceEstimate) -> Projection:
        """Project the points of `level` onto `surface`, which was estimated at the next coarser level."""
        points, parent_indices = self.points[level], self._find_parents(level, surface.points)
        centers, normals = surface.points.t().contiguous(), surface.normals.t().contiguous()
        units = self.spacings[level].float() * GROUP_STRIDE**0.5

        def project_chunk(chunk: slice) -> list[Tensor]:
            indices = parent_indices[:, chunk].contiguous()
            offsets = gather_vectors(centers, indices).sub_(points[chunk].t().contiguous()[:, None]).float()
            offsets = offsets.div_(units[chunk]).clamp_(-_MAX_OFFSET, _MAX_OFFSET)
            steps, normal, statistics = _project_onto_spheres(offsets, gather_vectors(normals, indices))
            return [(steps * -units[chunk]).t(), normal.t(), statistics.t()]

        return Projection(*(table.contiguous() for table in map_chunks(project_chunk, len(points), points.device)))

    def _find_parents(self, level: int, centroids: Tensor) -> Tensor:
        self._parent_indices[level] = query_knn(centroids, self.points[level], _PARENT_COUNT)[1].t()
        return self._parent_indices[level]


def _project_onto_spheres(offsets: Tensor, normals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the step (3, M) to the surface, its normal, and `Projection.statistics`, given the parents (3, K, M)."""
    heights = dot(offsets, normals)
    squared_distances = dot(offsets, offsets).addcmul_(heights, heights, value=-1)
    weights = (-2 * squared_distances).softmax(0)
    normal = normalize_vectors((normals * (weights * dot(normals, normals[:, :1]))).sum(1))
    cosines = dot(normals, normal[:, None])
    # On a sphere, the surface lies midway between a parent's tangent plane and the parallel to the point's own.
    steps = heights * cosines + 0.5 * (dot(offsets, normal[:, None]) - heights * cosines) * cosines.square()
    statistics = torch.stack([1 - cosines.square().mean(0), squared_distances.mean(0)]).relu_()
    return normal * dot(weights, steps), normal, statistics
