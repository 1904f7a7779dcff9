"""Separate the two faces of thin parts, where the input normals tell them apart."""

import torch
from torch import Tensor

from pcclean.inference.safety.regions import Regions

_MIN_OPPOSING_COSINE = 0.6
_MIN_FACE_POINTS = 3
_MIN_SEPARATION = 1.0
"""The mean t-statistic of the gap between the faces. It is near 0 where the signs of the normals are arbitrary."""
_MIN_CONTEXT_COSINE = 0.2
"""It is positive, so that two opposing faces are never both context for one direction."""


def split_opposing_faces(points: Tensor, normals: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return masks (N,) of members and of targets, for subsets of `points` (N, 3) that contain no thin part twice.

    `points` are in Morton order, and `normals` (N, 3) are unit vectors or zero. Points of thin parts are grouped by
    the signed axis nearest to their normal. The first subset has all points as members, and the rest as targets.
    """
    is_point = torch.ones(len(points), dtype=torch.bool, device=points.device)
    if not ((normals[1:] * normals[:-1]).sum(1) < -_MIN_OPPOSING_COSINE).any():
        return [(is_point, is_point)]
    regions = Regions(points)
    is_thin = _find_thin_parts(regions, points, normals)
    faces = [(is_point, ~is_thin)]
    cosines = torch.cat([normals, -normals], 1)
    max_cosines, directions = cosines.max(1)
    for direction in directions[is_thin].unique().tolist():
        is_target = is_thin & (directions == direction) & (max_cosines > 0)
        is_near = regions.unpool(regions.smooth_over_blocks(regions.pool(is_target.float())) > 0)
        faces.append((is_target | (is_near & (cosines[:, direction] > _MIN_CONTEXT_COSINE)), is_target))
    return faces


def _find_thin_parts(regions: Regions, points: Tensor, normals: Tensor) -> Tensor:
    """Return the mask (N,) of points around which opposing normals belong to two separate layers."""
    member_normals = regions.gather(normals)
    cosines = (member_normals * regions.sample(normals)[:, None]).sum(2)
    is_front, is_back = cosines > _MIN_OPPOSING_COSINE, cosines < -_MIN_OPPOSING_COSINE
    front_counts, back_counts = is_front.sum(1), is_back.sum(1)
    is_two_sided = front_counts.minimum(back_counts) >= _MIN_FACE_POINTS

    axes = (member_normals * (is_front.double() - is_back.double())[..., None]).sum(1, keepdim=True)
    heights = ((regions.gather(points) - regions.sample(points)[:, None]) * axes).sum(2)
    front_means, back_means = (heights * is_front).sum(1) / front_counts, (heights * is_back).sum(1) / back_counts
    residuals = (heights - front_means[:, None]) * is_front + (heights - back_means[:, None]) * is_back
    variances = residuals.square().sum(1) / (front_counts + back_counts - 2) * (1 / front_counts + 1 / back_counts)
    statistics = ((front_means - back_means) / variances.sqrt()).nan_to_num().clamp(-4, 4) * is_two_sided

    # The sign is that of the gap: positive for a solid part, and negative for a slot.
    totals = regions.smooth_over_blocks(torch.stack([statistics, is_two_sided], 1))
    is_thin = is_two_sided & (totals[:, 0].abs() > _MIN_SEPARATION * totals[:, 1])
    return regions.unpool(regions.smooth(regions.smooth(is_thin.float())) > 0)
