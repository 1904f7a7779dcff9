"""The leaves of OUNet's output octrees, as oriented surface elements."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pcclean.geometry.knn import query_knn, query_nearest
from pcclean.networks.ounet.model import sample_leaf_disks

_MIN_AREA_FRACTION = 0.15
"""Of the squared cell size. A leaf with less area is a sliver."""
_CALIBRATION_NEIGHBORS, _AREA_FACTORS = 16, (0.9, 1.7)
"""A lower factor means that the disk contains both faces of a thin part."""
_MAX_FRAGMENTS_PER_LEAF = 1024
_MAX_SOURCE_DISTANCE = 4.0
"""In cells. The tip of a surface that crosses a tile boundary stays with the tile that contains its points."""


@dataclass(frozen=True)
class Leaves:
    """Per-leaf tensors (L, ...)."""

    points: Tensor
    normals: Tensor
    areas: Tensor
    cell_sizes: Tensor
    source_indices: Tensor
    """The index of each leaf's nearest input point."""
    features: Tensor

    @staticmethod
    def concatenate(batches: list[Leaves]) -> Leaves:
        return Leaves(*map(torch.cat, zip(*(vars(batch).values() for batch in batches), strict=True)))

    def take(self, indices: Tensor) -> Leaves:
        return Leaves(*(column.index_select(0, indices) for column in vars(self).values()))

    def apply_mask(self, mask: Tensor) -> Leaves:
        return self if mask.all() else self.take(mask.nonzero()[:, 0])

    def calibrate_areas(self) -> Leaves:
        """Scale the areas so that each neighborhood's sum is the area of the disk that it covers.

        The predicted areas are too small where a plane lies on the boundary between two layers of cells.
        """
        distances, neighbor_indices = query_knn(self.points, self.points, _CALIBRATION_NEIGHBORS + 1)
        # Leaves lie on a grid, which would bias a plain sum. This kernel integrates to a third of the disk's area.
        radii = distances[:, -1]
        kernel = (1 - (distances / (radii[:, None] + 1e-30)).square()).square()
        factors = math.pi / 3 * radii.square() / ((self.areas[neighbor_indices] * kernel).sum(1) + 1e-30)
        # The median ignores the partly empty disks at the surface's boundary.
        return replace(
            self, areas=self.areas * factors[neighbor_indices].median(1).values.clamp(*_AREA_FACTORS).float()
        )

    def select_by_source(self, mask: Tensor, points: Tensor) -> Tensor:
        """Return the mask (L,) of leaves whose source is in `mask` (N,); if none is, those nearest `points[mask]`."""
        is_selected = mask[self.source_indices]
        if not is_selected.any():
            is_selected[query_nearest(self.points, points[mask])[1]] = True
        return is_selected

    def compute_coverage_mask(self, points: Tensor) -> Tensor:
        """Return the mask (N,) of `points` (N, 3) that are near a leaf other than a sliver."""
        candidates = (self.areas > _MIN_AREA_FRACTION * self.cell_sizes**2).nonzero()[:, 0]
        if not len(candidates):
            return points.new_zeros(len(points), dtype=torch.bool)
        distances, indices = query_nearest(self.points.index_select(0, candidates), points)
        return distances < 1.2 * self.cell_sizes[candidates[indices]]


def split_leaves_at_tile_boundary(
    bounds: Tensor, leaves: Leaves, centers: Tensor, is_core: Tensor, is_halo: Tensor, ratio: float
) -> Leaves:
    """Assign the `leaves` inside the tile `bounds` (2, 3) to core points, and the others to halo points.

    `is_core` and `is_halo` (N,) are masks of `centers` (N, 3). A leaf on the boundary keeps its index, but its area is
    divided among appended fragments, each worth less than one output point at the upsampling `ratio`.
    """
    fragment_count = min(max(1, math.ceil(ratio)), _MAX_FRAGMENTS_PER_LEAF)
    is_on_boundary = _compute_signed_distances(bounds, leaves.points).abs() < (leaves.areas / math.pi).sqrt()
    fragments = leaves.take(is_on_boundary.nonzero()[:, 0].repeat_interleave(fragment_count))
    positions = sample_leaf_disks(fragments.points.t(), fragments.normals.t(), fragments.areas).t()
    fragments = replace(fragments, points=positions, areas=fragments.areas / fragment_count)
    result = Leaves.concatenate([replace(leaves, areas=leaves.areas * ~is_on_boundary), fragments])

    is_inside = _compute_signed_distances(bounds, result.points) < 0
    for leaf_mask, point_mask in ((is_inside, is_core), (~is_inside, is_halo)):
        misassigned = (leaf_mask & ~point_mask[result.source_indices]).nonzero()[:, 0]
        candidates = point_mask.nonzero()[:, 0]
        if len(misassigned) and len(candidates):
            distances, indices = query_nearest(centers[candidates], result.points[misassigned])
            is_near = distances < _MAX_SOURCE_DISTANCE * result.cell_sizes[misassigned]
            result.source_indices[misassigned[is_near]] = candidates[indices[is_near]]
    # A few core points just inside the boundary may have lost all their area, but still require output points.
    return result if result.areas[is_core[result.source_indices]].any() else leaves


def _compute_signed_distances(bounds: Tensor, points: Tensor) -> Tensor:
    """Return the Chebyshev distance (N,) of `points` (N, 3) from the box `bounds` (2, 3); negative inside."""
    return torch.maximum(bounds[0] - points, points - bounds[1]).amax(1)
