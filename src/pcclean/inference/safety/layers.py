"""Tell a layer of vegetation from heavy noise. Noise is symmetric, whereas vegetation ends sharply at the ground."""

import torch
from torch import Tensor

from pcclean.geometry.knn import KnnIndex
from pcclean.geometry.morton import argsort_morton

_COLUMN_SIZE, _TAIL_SIZE = 16, 3
_PLANE_NEIGHBOR_COUNT = 6
_MIN_NORMAL_Z, _MAX_RELIEF = 0.75, 2.0
"""A column is evidence only if its surface is this level, and its heights deviate by at most this many spacings."""
_WINDOW_STRIDE, _WINDOW_SIZE = 16, 256
_CONTRAST_DEVIATIONS = 0.66, 0.38
"""Of a column's two contrasts under symmetric noise, including their correlation between adjacent columns."""


def compute_layer_asymmetry(points: Tensor, spacing: Tensor, heights: Tensor, normals: Tensor) -> Tensor:
    """Return a score (N,), in standard errors, for how much the bottom of the layer of `points` differs from its top.

    `heights` (N,) are the signed distances of `points` (N, 3) along the `normals` (N, 3) of their estimated surface.
    The points are divided into vertical columns, whose ends are compared in roughness and in sharpness.
    """
    column_count = len(points) // _COLUMN_SIZE
    if column_count <= _PLANE_NEIGHBOR_COUNT:
        return torch.zeros_like(heights)
    footprints = points * points.new_tensor([1, 1, 0])
    order = argsort_morton(footprints)
    columns = order[: column_count * _COLUMN_SIZE].view(column_count, _COLUMN_SIZE)
    centers = footprints[columns[:, _COLUMN_SIZE // 2]]
    sorted_heights, ranks = (heights * normals[:, 2].sign())[columns].sort(1)
    reliefs = (points[:, 2] - heights * normals[:, 2])[columns].std(1) - sorted_heights.abs().mean(1)
    is_level = (normals[:, 2].abs()[columns].mean(1) > _MIN_NORMAL_Z) & (reliefs < _MAX_RELIEF * spacing[columns[:, 0]])

    index = KnnIndex(centers)
    neighbor_indices = index.query_knn(centers, _PLANE_NEIGHBOR_COUNT + 1)[1][:, 1:]
    ends = columns.gather(1, ranks[:, [0, -1]]).t()
    roughness = [_compute_plane_residuals(points[indices], neighbor_indices).float() for indices in ends]
    tails = sorted_heights[:, _TAIL_SIZE] - sorted_heights[:, 0], sorted_heights[:, -1] - sorted_heights[:, ~_TAIL_SIZE]
    contrasts = torch.stack([(top - bottom) / (top + bottom) for bottom, top in (roughness, tails)], 1).nan_to_num()
    contrasts *= is_level[:, None] / contrasts.new_tensor(_CONTRAST_DEVIATIONS)

    window_centers = centers[::_WINDOW_STRIDE]
    windows = index.query_knn(window_centers, min(_WINDOW_SIZE, column_count))[1]
    scores = contrasts[windows].sum(1).norm(dim=1) / is_level[windows].sum(1).clamp(min=1).sqrt()
    column_scores = scores[KnnIndex(window_centers).query_knn(centers, 3)[1]].mean(1)
    column_indices = (torch.arange(len(points), device=points.device) // _COLUMN_SIZE).clamp(max=column_count - 1)
    return torch.empty_like(heights).index_copy_(0, order, column_scores[column_indices])


def _compute_plane_residuals(points: Tensor, neighbor_indices: Tensor) -> Tensor:
    """Return the vertical distance (M,) of each of `points` (M, 3) from the least-squares plane of its neighbors."""
    offsets = points[neighbor_indices] - points[:, None]
    means = offsets.mean(1)
    x, y, z = (offsets - means[:, None]).unbind(2)
    xx, xy, yy, xz, yz = ((left * right).sum(1) for left, right in ((x, x), (x, y), (y, y), (x, z), (y, z)))
    determinants = xx * yy - xy * xy + 1e-9 * (xx + yy) ** 2
    slope_x, slope_y = (xz * yy - yz * xy) / determinants, (yz * xx - xz * xy) / determinants
    return (means[:, 2] - slope_x * means[:, 0] - slope_y * means[:, 1]).abs()
