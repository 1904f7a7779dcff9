"""Sample an exact number of evenly distributed points on OUNet's surface."""

import math
from functools import partial

import torch
from torch import Tensor

from pcclean.geometry.knn import KnnIndex, query_knn, query_nearest
from pcclean.geometry.morton import argsort_morton
from pcclean.geometry.vectors import dot, gather_vectors
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.patches import Patch, partition_into_patches
from pcclean.inference.upsample.leaves import Leaves
from pcclean.inference.upsample.subdivision import EDGES_PER_POINT, subdivide_points
from pcclean.inference.upsample.surface import Surface
from pcclean.networks.ounet.model import sample_leaf_disks
from pcclean.outcome import PointClass

_MIN_PATCH_LEAVES = 256
_HALO_WIDTH = 4.0
"""In output spacings, in addition to the width of a leaf."""
_MIN_ANCHOR_SEPARATION, _MAX_ANCHOR_DISTANCE = 0.9, 3.0
"""In output spacings: from an anchor to its nearest input neighbor, and to the sample that it replaces."""
_MIN_SUBDIVISION_RATIO, _MIN_SUBDIVISION_POINTS = 11.5, 256
"""Below this ratio, too many base points (a quarter of the output) are anchors for the others to distribute evenly.

The ratio is not an integer, at which rounding would decide differently for each tile.
"""
_TRIANGULATION_NEIGHBORS = 12
"""This many nearest neighbors include the other vertices of a point's Delaunay triangles."""
_RANDOM_DENSITY_VARIATION = 4.5
"""Times the squared dispersion of nearest-neighbor distances: the sampling noise in the smoothed log density."""
_MAX_RELATIVE_WEIGHT = 4.0
"""Limits an isolated point's output to that of this many points, the maximum in a uniformly random sample."""
_REPULSION_STEPS, _REPULSION_STEP_SIZE = 6, 0.5
_REPULSION_NEIGHBORS, _REPULSION_KNN_EPS = 8, 1.0
"""The farthest neighbors contribute little force, so an approximate search suffices."""
_REPULSION_RADIUS = 1.2
"""In spacings. The points of a hexagonal lattice are 1.07 spacings apart."""


def sample_surface(
    surface: Surface,
    point_count: int,
    executor: PatchExecutor,
    is_core: Tensor | None = None,
    *,
    is_anchor: Tensor | None = None,
    is_uniform: bool = False,
) -> Tensor:
    """Return points (point_count, 3) on `surface` whose density `is_uniform`, or follows the input's smoothly.

    They cover the surface around the input points in `is_core` (N,), of which at least one must be a surface point.
    Only input points in `is_anchor` (N,) may be among them.
    """
    source_count = int((surface.point_classes == PointClass.SURFACE if is_core is None else is_core).sum())
    use_subdivision = point_count >= max(_MIN_SUBDIVISION_RATIO * source_count, _MIN_SUBDIVISION_POINTS)
    group_size = 1 + EDGES_PER_POINT if use_subdivision else 1
    base_count = math.ceil(point_count / group_size)
    sampler = _LeafSampler(surface, base_count, group_size, is_core, is_anchor, is_uniform)
    output = surface.centers.new_empty(base_count, group_size, 3)
    patches = sampler.make_patches(executor.get_patch_size(base_count, executor.config.output_patch_size))
    for _, (sample_indices, points) in executor.map(sampler.sample_patch, patches):
        output.index_copy_(0, sample_indices, points)
    return output.view(-1, 3)[:point_count]


class _LeafSampler:
    """Generates base points, indexed leaf by leaf. Indices >= `base_count` are in the tile's halo, and only repel.

    With `group_size` > 1, each base point also yields the midpoints of edges to its neighbors.
    """

    def __init__(
        self,
        surface: Surface,
        base_count: int,
        group_size: int,
        is_core: Tensor | None,
        is_anchor: Tensor | None,
        is_uniform: bool,
    ) -> None:
        leaves = surface.leaves
        assert leaves
        self._surface, self._leaves, self._is_core = surface, leaves, is_core
        self._base_count, self._group_size = base_count, group_size
        input_count, surface_indices = (
            len(surface.point_classes),
            (surface.point_classes == PointClass.SURFACE).nonzero()[:, 0],
        )
        centers = surface.centers[surface_indices]
        distances, neighbor_indices = query_knn(centers, centers, 12)
        self._input_separations = distances.new_zeros(input_count).index_copy_(0, surface_indices, distances[:, 1])
        if is_anchor is not None:
            self._input_separations *= is_anchor
        source_areas = torch.ones_like(leaves.areas, dtype=torch.float64)
        if not is_uniform:
            source_areas = estimate_area_per_point(
                leaves, input_count, surface_indices, neighbor_indices.t().contiguous(), distances[:, 1]
            )[leaves.source_indices]
        weights = leaves.areas / source_areas
        # Leaves are in octree order, which is spatially coherent.
        active = torch.arange(len(weights), device=weights.device)
        outside = active[:0]
        if is_core is not None:
            # The fragments of leaves on the tile boundary are not in that order.
            active = argsort_morton(leaves.points)
            is_core_leaf = leaves.select_by_source(is_core, surface.centers)[active]
            active, outside = active[is_core_leaf], active[~is_core_leaf]
        counts, weight_per_point = apportion_counts(weights[active], base_count), weights[active].sum() / base_count
        self._output_spacing = (source_areas * weight_per_point).sqrt()
        halo_units = self._output_spacing + leaves.cell_sizes / _HALO_WIDTH
        if len(outside):
            core_distances = query_nearest(leaves.points[active], leaves.points[outside])[0]
            halo = outside[core_distances < _HALO_WIDTH * halo_units[outside]]
            if halo_count := min(round(float(weights[halo].sum() / weight_per_point)), base_count):
                active = torch.cat([active, halo])
                counts = torch.cat([counts, apportion_counts(weights[halo], halo_count)])
        self._leaf_indices, self._counts, self._end_offsets = active, counts, counts.cumsum(0)
        self._positions, self._halo_units = leaves.points.index_select(0, active), halo_units[active]

    def make_patches(self, points_per_patch: int) -> list[Patch]:
        """Partition the leaves into patches of about `points_per_patch` base points."""
        patch_size = max(_MIN_PATCH_LEAVES, points_per_patch * len(self._leaf_indices) // int(self._end_offsets[-1]))
        return partition_into_patches(self._positions, self._halo_units, patch_size, _HALO_WIDTH)

    def sample_patch(self, patch: Patch) -> tuple[Tensor, Tensor]:
        """Return the indices (n,) of the base points in the core of `patch`, and their output (n, group_size, 3)."""
        counts, leaf_indices = self._counts[patch.indices], self._leaf_indices[patch.indices]
        sample_leaves = torch.repeat_interleave(counts)
        offsets = (self._end_offsets[patch.indices] - counts.cumsum(0))[sample_leaves]
        sample_indices = offsets + torch.arange(len(sample_leaves), device=counts.device)
        core_indices = (patch.is_core[sample_leaves] & (sample_indices < self._base_count)).nonzero()[:, 0]
        if not len(core_indices):
            return core_indices, self._positions.new_empty(0, self._group_size, 3)
        origin, unit = patch.compute_local_frame(self._positions, self._halo_units)
        points, normals, spacing = self._initialize_points(leaf_indices, sample_leaves, sample_indices, origin, unit)
        points, is_movable = self._insert_anchors(points, spacing, leaf_indices, sample_indices, origin, unit)
        repel_points = partial(apply_repulsion, normals=normals, spacing=spacing, is_movable=is_movable)
        points = repel_points(points, neighbor_indices=find_neighbors(points, _REPULSION_NEIGHBORS, _REPULSION_KNN_EPS))

        def project_points(queries: Tensor, base_indices: Tensor | slice) -> tuple[Tensor, Tensor]:
            positions, surface_normals = self._surface.project_points(
                queries.t().contiguous().double() * unit + origin, leaf_indices[sample_leaves[base_indices]]
            )
            return ((positions - origin) / unit).float().t().contiguous(), surface_normals.t().contiguous()

        if self._group_size == 1:
            output = project_points(points.index_select(1, core_indices), core_indices)[0][..., None]
        else:
            neighbor_indices = find_neighbors(points, _TRIANGULATION_NEIGHBORS)
            points = repel_points(points, neighbor_indices=neighbor_indices[:_REPULSION_NEIGHBORS])
            output = subdivide_points(points, spacing, neighbor_indices, core_indices, project_points)
        return sample_indices[core_indices], output.permute(1, 2, 0).contiguous().double().mul_(unit).add_(origin)

    def _initialize_points(
        self, leaf_indices: Tensor, sample_leaves: Tensor, sample_indices: Tensor, origin: Tensor, unit: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a patch-frame point (3, M), normal (3, M) and spacing (M,) per `leaf_indices[sample_leaves]`."""
        leaves, leaf_spacing = self._leaves, self._output_spacing[leaf_indices].float()
        centers = ((leaves.points[leaf_indices] - origin) / unit).float()
        columns = torch.column_stack([centers, leaves.normals[leaf_indices], leaves.areas[leaf_indices], leaf_spacing])
        origins, normals, (areas, spacing) = columns.t().contiguous().index_select(1, sample_leaves).split(3)
        return sample_leaf_disks(origins, normals, areas / unit**2, sample_indices), normals, spacing / unit

    def _insert_anchors(
        self, points: Tensor, spacing: Tensor, leaf_indices: Tensor, sample_indices: Tensor, origin: Tensor, unit: float
    ) -> tuple[Tensor, Tensor]:
        """Substitute denoised input points (anchors) for the nearest `points` (3, M); also return the movable mask.

        Input points are the most accurate samples of the surface. Those closer together than the output spacing are
        omitted, because their clusters would persist.
        """
        source_indices = self._leaves.source_indices[leaf_indices].unique()
        anchors = ((self._surface.centers[source_indices] - origin) / unit).float()
        distances, nearest_indices = query_nearest(points.t(), anchors)
        local_spacing = spacing[nearest_indices]
        is_eligible = self._input_separations[source_indices] / unit > _MIN_ANCHOR_SEPARATION * local_spacing
        is_eligible &= distances < _MAX_ANCHOR_DISTANCE * local_spacing
        if self._is_core is not None:
            is_eligible &= self._is_core[source_indices] == (sample_indices[nearest_indices] < self._base_count)
        candidates = torch.where(is_eligible, torch.arange(len(anchors), device=anchors.device), -1)
        anchor_indices = torch.full_like(sample_indices, -1).scatter_reduce_(0, nearest_indices, candidates, "amax")
        is_movable = anchor_indices < 0
        return torch.where(is_movable, points, anchors.t()[:, anchor_indices]), is_movable


def apportion_counts(weights: Tensor, total_count: int) -> Tensor:
    """Return integer counts (N,) that sum to `total_count`, each within 1 of proportional to `weights` (N,)."""
    cumulative_weights = weights.double().cumsum(0)
    end_offsets = (cumulative_weights / cumulative_weights[-1] * total_count).round().long()
    return end_offsets.diff(prepend=end_offsets.new_zeros(1))


def estimate_area_per_point(
    leaves: Leaves, input_count: int, surface_indices: Tensor, neighbor_indices: Tensor, nearest_distances: Tensor
) -> Tensor:
    """Return the surface area (input_count,) per input point, smoothed over a few hundred points.

    `neighbor_indices` (K, S) and `nearest_distances` (S,) are the kNN graph of the points at `surface_indices` (S,).
    """

    def smooth_values(values: Tensor, iteration_count: int) -> Tensor:
        for _ in range(iteration_count):
            values = values.index_select(0, neighbor_indices.view(-1)).view_as(neighbor_indices).mean(0)
        return values

    areas = leaves.source_indices.bincount(leaves.areas.double(), input_count)
    smoothed_areas = smooth_values(areas[surface_indices], 2)
    # Further smoothing is in log space, or a sparse region would dominate an adjacent dense one.
    log_areas = smooth_values((smoothed_areas + 0.05 * areas[surface_indices] + 1e-12).log(), 8)
    log_areas -= log_areas.median()
    # Distances distinguish an even sample from a random one; areas cannot, because they are quantized to leaves.
    dispersion = (nearest_distances / (smooth_values(nearest_distances, 1) + 1e-12) - 1).abs().median()
    noise_level = _RANDOM_DENSITY_VARIATION * dispersion**2 + 1e-3
    denoised_areas = smoothed_areas.median() * (log_areas * (1 - (-(log_areas / noise_level).square()).exp())).exp()
    areas[surface_indices] = torch.maximum(denoised_areas, areas[surface_indices] / _MAX_RELATIVE_WEIGHT)
    return areas * (leaves.areas / areas[leaves.source_indices]).sum() / len(surface_indices)


def find_neighbors(points: Tensor, k: int, eps: float = 0.0) -> Tensor:
    """Return the indices (k, M) of the nearest neighbors of `points` (3, M), excluding each point itself."""
    positions = points.t().contiguous()
    return KnnIndex(positions, eps).query_knn(positions, k + 1)[1].t()[1:].contiguous()


def apply_repulsion(
    points: Tensor, normals: Tensor, spacing: Tensor, is_movable: Tensor, neighbor_indices: Tensor
) -> Tensor:
    """Return `points` (3, M) with those in `is_movable` repelled tangentially from `neighbor_indices` (K, M)."""
    step_sizes = _REPULSION_STEP_SIZE * is_movable
    radii = gather_vectors(spacing[None], neighbor_indices)[0].clamp_(max=spacing).mul_(_REPULSION_RADIUS)
    for _ in range(_REPULSION_STEPS):
        offsets = gather_vectors(points, neighbor_indices).sub_(points[:, None])
        overlaps = dot(offsets, offsets).add_(1e-12).rsqrt_().mul_(radii).sub_(1).relu_()
        steps = offsets.mul_(overlaps).sum(1).mul_(step_sizes)
        points = (points - steps).addcmul_(dot(steps, normals), normals)
    return points
