"""The surface that OUNet reconstructs: a quadric per input point, and the leaves of the decoded octrees."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pcclean.config import MIN_POINTS
from pcclean.geometry.knn import KnnIndex, query_knn, query_nearest
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.patches import Patch
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.inference.upsample.leaves import Leaves
from pcclean.inference.upsample.support import SurfaceSupport
from pcclean.networks.layers import make_chunk_slices
from pcclean.networks.ounet.model import MAX_SPACING_RATIO, OUNet
from pcclean.networks.ounet.quadrics import QUADRICS_PER_QUERY, Quadrics
from pcclean.networks.ounet.unet import MAX_DEPTH
from pcclean.outcome import PointClass

_MAX_INITIAL_CELLS, _MAX_QUERY_CELLS = 0.5, 0.7
"""From a point to the leaf that it keeps, and to any leaf. The projection is trained only on the leaves' disks."""
_MAX_PROJECTION_CELLS = 3.0
"""A point projected farther from its leaf has reached another surface, as from a post onto the ground."""
_MIN_NEIGHBORS, _NEIGHBOR_RADIUS = 8, 3.5
"""A surface point must have this many neighbors within this radius, in spacings."""
_OCTREE_HALO_WIDTH = 5.0
"""In spacings. An octree also contains the points of other spacing bands and patches within this distance."""


class Surface:
    """The leaves near the points of `PointClass.SURFACE`, and the network's results for every point.

    These are `point_classes` (N,), denoised `centers` (N, 3) and unoriented `normals` (N, 3).
    """

    def __init__(self, cloud: NormalizedPoints, network: OUNet, executor: PatchExecutor) -> None:
        self._network, self._support = network, SurfaceSupport(cloud)
        self._geometric_classes = torch.where(self._support.is_non_surface, PointClass.NON_SURFACE, PointClass.SURFACE)
        self.point_classes = torch.full_like(self._geometric_classes, PointClass.NON_SURFACE)
        self.centers = cloud.points.clone()
        self.normals, self._shapes, self._keys = (
            torch.zeros(len(cloud), width, device=executor.device) for width in (3, 12, network.config.key_width)
        )
        columns = self.point_classes, self.centers, self.normals, self._shapes, self._keys
        leaves, patches = [], executor.make_patches(cloud.points, cloud.spacing, cloud.index)
        for patch, result in executor.map(lambda patch: self._reconstruct_patch(cloud, patch), patches):
            if result is None:
                continue
            patch_columns, patch_leaves = result
            core_indices = patch.indices[patch.is_core]
            for column, values in zip(columns, patch_columns, strict=True):
                column.index_copy_(0, core_indices, values)
            leaves += patch_leaves
        self.leaves = self._support.drop_unsupported(Leaves.concatenate(leaves), self.centers) if leaves else None
        is_surface = (
            query_knn(self.centers, self.centers, _MIN_NEIGHBORS + 1)[0][:, -1] <= _NEIGHBOR_RADIUS * cloud.spacing
        )
        if self.leaves:
            is_surface &= self.leaves.compute_coverage_mask(self.centers)
        self.restrict(is_surface)

    def restrict(self, mask: Tensor) -> None:
        """Make the points outside `mask` (N,) non-surface, and drop their leaves and quadrics."""
        is_surface = self._support.drop_islands(mask & (self.point_classes == PointClass.SURFACE))
        if self.leaves and is_surface[self.leaves.source_indices].any():
            self.leaves = self.leaves.apply_mask(is_surface[self.leaves.source_indices])
            origins, shapes = self.centers[is_surface], self._shapes[is_surface]
            self._leaf_index, self._quadric_index = KnnIndex(self.leaves.points), KnnIndex(origins)
            self._quadrics = Quadrics(origins.t().contiguous(), shapes.t().contiguous(), self._keys[is_surface])
        else:
            self.leaves, is_surface = None, torch.zeros_like(is_surface)
        self.point_classes = self.point_classes.where(is_surface, self.point_classes.clamp(min=PointClass.NON_SURFACE))

    def project_points(self, points: Tensor, initial_leaves: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the projections (M, 3) of nearby `points` (M, 3) onto the surface, and its normals (M, 3) there.

        `initial_leaves` (M,) are the leaves in which the points were sampled. Points beyond the surface's boundary are
        clamped to it. A failed projection has a zero normal.
        """
        assert self.leaves
        leaf_indices = self._assign_leaves(points, initial_leaves)
        leaf_points, cell_sizes = self.leaves.points.index_select(0, leaf_indices), self.leaves.cell_sizes[leaf_indices]
        excess_fractions = (1 - _MAX_QUERY_CELLS * cell_sizes / ((points - leaf_points).norm(dim=1) + 1e-30)).relu()
        points = points.lerp(leaf_points, excess_fractions[:, None])
        unique_leaves, inverse_indices = leaf_indices.unique_consecutive(return_inverse=True)
        if len(points) > 2 * len(unique_leaves):
            # At this density, the points of a leaf share their nearest quadrics.
            quadric_indices = self._quadric_index.query_knn(self.leaves.points[unique_leaves], QUADRICS_PER_QUERY)[1]
            quadric_indices = quadric_indices.index_select(0, inverse_indices)
        else:
            quadric_indices = self._quadric_index.query_knn(points, QUADRICS_PER_QUERY)[1]
        projections, normals = torch.empty_like(points), torch.empty_like(points, dtype=torch.float32)
        for chunk in make_chunk_slices(len(points), points.device):
            queries, indices = points[chunk].t().contiguous(), quadric_indices[chunk].t().contiguous()
            features = self.leaves.features.index_select(0, leaf_indices[chunk])
            result = self._network.project(queries, self._quadrics, indices, features)
            projections[chunk], normals[chunk] = map(torch.t, result)
        has_failed = ((projections - leaf_points).norm(dim=1) > _MAX_PROJECTION_CELLS * cell_sizes)[:, None]
        return torch.where(has_failed, leaf_points.lerp(points, 0.3), projections), normals * ~has_failed

    def _assign_leaves(self, points: Tensor, initial_leaves: Tensor | None) -> Tensor:
        """Return each point's index in `initial_leaves` if it is still near that leaf, else the nearest."""
        assert self.leaves
        if initial_leaves is None:
            return self._leaf_index.query_nearest(points)[1]
        distances = (points - self.leaves.points.index_select(0, initial_leaves)).norm(dim=1)
        outside = (distances > _MAX_INITIAL_CELLS * self.leaves.cell_sizes[initial_leaves]).nonzero()[:, 0]
        return initial_leaves.index_copy(0, outside, self._leaf_index.query_nearest(points[outside])[1])

    def _reconstruct_patch(self, cloud: NormalizedPoints, patch: Patch) -> tuple[list[Tensor], list[Leaves]] | None:
        """Return the per-point results for the core of `patch`, and its leaves; None if it is tiny."""
        if len(patch.indices) < MIN_POINTS:
            return None
        points, origin, unit = patch.normalize_points(cloud.points, cloud.spacing)
        quadrics, states = self._network.fit(points[None])
        classes = torch.maximum(self._geometric_classes[patch.indices], states[-1].class_logits.max(0).indices)
        normals = states[-1].normals.t()
        del states
        is_core_surface = patch.is_core & (classes == PointClass.SURFACE)
        extents, leaves = quadrics.origins.abs().amax(0), []
        for spacing, in_band in _iter_spacing_bands(cloud.spacing[patch.indices] / unit, is_core_surface):
            cell_size = spacing / self._network.config.cells_per_spacing
            in_octree = (
                in_band if in_band.all() else query_nearest(points[in_band], points)[0] < _OCTREE_HALO_WIDTH * spacing
            )
            in_range = extents / cell_size < 2 ** (MAX_DEPTH - 1) - self._network.unet.padding_cells - 1
            if not (in_band & in_range).any():
                continue
            band_leaves = self._decode_leaves(
                _scale_quadrics(quadrics, 1 / cell_size), in_octree & in_range, in_band & in_range
            )
            scale = cell_size * unit
            leaves.append(
                replace(
                    band_leaves,
                    points=band_leaves.points * scale + origin,
                    areas=band_leaves.areas * scale**2,
                    cell_sizes=band_leaves.cell_sizes * scale,
                    source_indices=patch.indices[band_leaves.source_indices],
                )
            )
        quadrics, core_indices = _scale_quadrics(quadrics, unit), patch.is_core.nonzero()[:, 0]
        columns = classes, quadrics.origins.t() + origin, normals, quadrics.parameters.t(), quadrics.keys
        return [column[core_indices] for column in columns], leaves

    def _decode_leaves(self, quadrics: Quadrics, in_octree: Tensor, is_source: Tensor) -> Leaves:
        """Run the U-Net on the `quadrics` in `in_octree`. Return the leaves nearest to `is_source`, in cell units."""
        unet, indices = self._network.unet, in_octree.nonzero()[:, 0]
        output = unet(quadrics, 1, indices, unet.compute_depth(float(quadrics.origins[:, indices].abs().max())))
        selected = (output.leaf_mask & is_source[output.point_indices]).nonzero()[:, 0]
        points, source_indices, areas = (
            output.points[:, selected],
            output.point_indices[selected],
            output.areas[selected],
        )
        normals = quadrics.compute_offsets(points, source_indices[None]).normals[:, 0].t().contiguous()
        features, cell_sizes = output.features.index_select(0, selected), torch.ones_like(areas)
        return Leaves(points.t().contiguous().double(), normals, areas, cell_sizes, source_indices, features)


def _iter_spacing_bands(spacing: Tensor, mask: Tensor) -> Iterator[tuple[float, Tensor]]:
    """Yield each spacing that needs a separate octree, with its subset of `mask` (n,). An even cloud has one band."""
    exponents = spacing.log() / math.log(MAX_SPACING_RATIO)
    bands = exponents.round().where(exponents.abs() >= 0.7, 0)
    for band in bands[mask].unique().tolist():
        yield MAX_SPACING_RATIO**band, mask & (bands == band)


def _scale_quadrics(quadrics: Quadrics, factor: float) -> Quadrics:
    shapes = torch.cat([quadrics.parameters[:1] * factor, quadrics.parameters[1:]])
    return Quadrics(quadrics.origins * factor, shapes, quadrics.keys)
