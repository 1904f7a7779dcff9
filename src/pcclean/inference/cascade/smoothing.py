"""Prepare a cloud for OUNet, which sees only noise at the scale of the spacing, with the cascade's coarse levels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pcclean.geometry.vectors import ramp_values
from pcclean.inference.cascade.run import FAST_MIN_GAIN, Cascade, taper_coverage
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.outcome import PointClass

_MIN_POINTS = 16_000
"""In a smaller cloud the coarse levels merge thin walls, and no fine estimate is there to show it."""
_MAX_HEAVY_FRACTION = 0.5
"""OUNet handles heavy noise itself, and takes what remains of it beside a smoothed region for vegetation."""
_COARSE_LEVELS = 0.5, 1.0
"""A point whose estimate is from a finer level than the first stays as it is."""
_MIN_SMOOTHED_FRACTION = 0.8
"""Of a region's points. With more, the coarse surface is the final one."""


@dataclass(frozen=True)
class SmoothedCloud:
    cloud: NormalizedPoints
    levels: Tensor
    """(N,) the level of each point's position, which is 0 if it did not move."""
    normals: Tensor
    """(N, 3) of the coarse surface."""
    coverage: Tensor
    """(N, 1) a smooth mask of the regions in which finer shape or noise may remain."""

    @staticmethod
    def create_unchanged(cloud: NormalizedPoints) -> SmoothedCloud:
        zeros = torch.zeros_like(cloud.points, dtype=torch.float32)
        return SmoothedCloud(cloud, zeros[:, 0], zeros, torch.ones_like(zeros[:, :1]))


def remove_coarse_noise(cloud: NormalizedPoints, executor: PatchExecutor, noise_scale: float | None) -> SmoothedCloud:
    """Move `cloud` onto a coarse level's surface wherever no finer shape is expected."""
    if noise_scale is None and len(cloud) < _MIN_POINTS:
        return SmoothedCloud.create_unchanged(cloud)
    cascade = Cascade(cloud, executor, noise_scale, FAST_MIN_GAIN)
    step = cascade.run_coarse_levels()
    if step is None or (noise_scale is None and step.heavy_scatter.mean() > _MAX_HEAVY_FRACTION):
        return SmoothedCloud.create_unchanged(cloud)
    estimate, gains = cascade.filter_level(step)
    weights = 1 - taper_coverage(cascade.interpolate_regions(0, gains > cascade.min_gain))
    weights *= ramp_values(estimate.levels[:, None], _COARSE_LEVELS)
    weights *= estimate.class_probabilities[:, PointClass.SURFACE, None] > 0.5
    return SmoothedCloud(
        cloud.with_points(cloud.points.lerp(estimate.points, weights.double())),
        estimate.levels * weights[:, 0],
        estimate.normals,
        cascade.interpolate_regions(0, cascade.average_regions(weights) < _MIN_SMOOTHED_FRACTION),
    )
