"""Run the cascade: choose the levels, and the regions of each level in which a network is worth its time."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pcclean.config import DenoiseConfig
from pcclean.geometry.sampling import GROUP_STRIDE
from pcclean.geometry.vectors import ramp_values
from pcclean.inference.cascade.features import WINDOW_LEVELS, compute_energy, project_onto_normals
from pcclean.inference.cascade.hierarchy import Hierarchy, SurfaceEstimate
from pcclean.inference.cascade.refine import refine_points
from pcclean.inference.cascade.relief import detect_relief
from pcclean.inference.cascade.steps import REGION_LEVELS, LevelStep, blend_estimates
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.networks.level_selector import load_level_selector
from pcclean.networks.pd_refiner.model import PDRefiner
from pcclean.networks.weights import load_network

_BUMP_WIDTH = 3.5
"""In spacings of a level: the width up to which its network removes bumps as noise."""
_MAX_LEVEL, _MAX_FORCED_LEVEL = 3, 6
_MIN_LEVEL_POINTS = 80
MIN_CONTEXT_COVERAGE, _MIN_COVERAGE, _FULL_COVERAGE = 0.1, 0.2, 0.5
"""Values of the interpolated region mask. Between the first two, points are only context for the network."""
_ERROR_FLOOR = 0.015
"""In spacings of the input. Reducing an error that is already below this gains little."""
_SMALL_CLOUD_POINTS, _LARGE_CLOUD_POINTS = 60_000, 160_000
_RELIEF_MEAN_WEIGHT, _RELIEF_GAIN = 1.1, 0.1
"""Where relief is detected, at least this much of the mean residual is kept, and a network gets this extra gain."""
_HEAVY_NOISE_GAIN = 0.2
"""The extra gain under heavy noise, where even a small relative gain is a large distance."""
_MIN_OUTLYING_ENERGY = 9.0
"""With `noise_scale`, a point keeps a residual whose square exceeds its neighbors' mean by this factor."""
_DEFAULT_MIN_GAIN, FAST_MIN_GAIN = 0.2, 0.5
"""In a large cloud, a network runs where it is expected to lower the logarithm of the error by this much."""
_FULL_NETWORK_GAINS = 0.1, 0.2
"""In a small cloud, the full network's weight rises over these gains. Below, what it keeps is correlated noise."""
_FULL_NETWORK_FRACTION = 0.02
"""Of a large cloud: the regions with the highest gain, which also get the full network."""
_MIN_FULL_NETWORK_GAIN = 0.7


def estimate_surface(
    cloud: NormalizedPoints, network: PDRefiner, executor: PatchExecutor, config: DenoiseConfig, tile_point_count: int
) -> SurfaceEstimate:
    """Denoise `cloud`, with `network` at the finest level. `tile_point_count` sets the time that a point gets."""
    points, spacing = cloud.points, cloud.spacing
    min_gain = FAST_MIN_GAIN if config.fast else _DEFAULT_MIN_GAIN
    size = np.interp(math.log(tile_point_count), np.log([_SMALL_CLOUD_POINTS / 2, _LARGE_CLOUD_POINTS]), (0, 1))
    cascade = Cascade(cloud, executor, config.noise_scale, min_gain * float(size) - 0.01)
    refiner_count = network.config.fast_refiners if config.fast else None
    step = cascade.run_coarse_levels()
    executor = executor.with_progress_range(0.3, 1)
    if step is None:
        return refine_points(points, spacing, 0, network, executor, refiner_count)
    filtered, gains = cascade.filter_level(step)
    is_full = not network.config.interpolation_neighbor_count
    if tile_point_count <= _SMALL_CLOUD_POINTS:
        refined = refine_points(points, spacing, 0, network, executor, refiner_count)
        # The full network also evens the points out, which is worth keeping whichever level gives their heights.
        slides = _remove_normal_components((refined.points - points).float(), refined.normals)
        filtered = replace(filtered, points=filtered.points + _remove_normal_components(slides, filtered.normals))
        factors = ramp_values(cascade.interpolate_regions(0, gains), _FULL_NETWORK_GAINS)
        return cascade.blend_level(step, filtered, refined, torch.ones_like(factors), factors if is_full else None)
    coverage = cascade.interpolate_regions(0, gains > cascade.min_gain)
    if not is_full or config.fast:
        refined = cascade.refine_regions(0, filtered, coverage, network, executor, refiner_count)
        return cascade.blend_level(step, filtered, refined, coverage, torch.ones_like(coverage) if is_full else None)
    refined = cascade.refine_regions(0, filtered, coverage, cascade.network, executor.with_progress_range(0, 0.8))
    result = cascade.blend_level(step, filtered, refined, coverage)
    min_gain = max(_MIN_FULL_NETWORK_GAIN, float(gains.quantile(1 - _FULL_NETWORK_FRACTION)))
    coverage = cascade.interpolate_regions(0, gains > min_gain)
    if not coverage.any():
        return result
    refined = cascade.refine_regions(0, result, coverage, network, executor.with_progress_range(0.8, 1))
    # Points that moved along the surface in only some regions would show their outlines.
    displacements = project_onto_normals((refined.points - result.points).float(), refined.normals)
    refined = replace(refined, points=result.points + displacements)
    return blend_estimates(result, refined, torch.ones_like(coverage), taper_coverage(coverage))


def count_coarse_levels(point_count: int, max_level: int = _MAX_LEVEL) -> int:
    return max(0, min(max_level, int(math.log(point_count / _MIN_LEVEL_POINTS, GROUP_STRIDE))))


def compute_noise_scales(cloud: NormalizedPoints, levels: Tensor) -> Tensor:
    """Return the width (N,), in the file's units, of the bumps that an estimate from `levels` (N,) has removed."""
    return cloud.spacing.float() * levels.exp2() * (_BUMP_WIDTH * cloud.unit)


class Cascade:
    """The levels of `cloud`. A network runs where it is expected to lower the log error by `min_gain`."""

    def __init__(
        self, cloud: NormalizedPoints, executor: PatchExecutor, noise_scale: float | None, min_gain: float
    ) -> None:
        points, spacing = cloud.points, cloud.spacing
        self._executor, self.min_gain = executor, min_gain
        self._bump_width = None if noise_scale is None else noise_scale / cloud.unit
        max_level = _MAX_LEVEL
        if self._bump_width is not None:
            max_level = min(math.ceil(self._compute_forced_levels(spacing).max()), _MAX_FORCED_LEVEL)
        self._top_level = count_coarse_levels(len(points), max_level)
        self._hierarchy = Hierarchy(points, spacing, self._top_level + WINDOW_LEVELS if self._top_level else 1)
        network = load_network("pd-refiner", None, executor.device.type, fast=True)
        assert isinstance(network, PDRefiner)
        self.network, self._selector = network, load_level_selector(executor.device)

    def run_coarse_levels(self) -> LevelStep | None:
        """Return the last step, from level 1 to the points, or None if they are too few for a coarser level."""
        hierarchy, top = self._hierarchy, self._top_level
        if not top:
            return None
        executor = self._executor.with_progress_range(0, 0.3 / GROUP_STRIDE ** (top - 1))
        estimate = refine_points(hierarchy.points[top], hierarchy.spacings[top], top, self.network, executor)
        for level in reversed(range(1, top)):
            step = LevelStep.from_coarse(hierarchy, level, estimate)
            filtered, gains = self.filter_level(step)
            # A level has a quarter of the points of the one below, so it costs a quarter as much.
            coverage = self.interpolate_regions(level, gains > self.min_gain / GROUP_STRIDE**level)
            executor = self._executor.with_progress_range(*(0.3 / GROUP_STRIDE ** (level - i) for i in (0, 1)))
            refined = self.refine_regions(level, filtered, coverage, self.network, executor)
            estimate = self.blend_level(step, filtered, refined, coverage)
        return LevelStep.from_coarse(hierarchy, 0, estimate)

    def filter_level(self, step: LevelStep) -> tuple[SurfaceEstimate, Tensor]:
        """Return the estimate of a level without its network, and each region's expected gain (R, 1) from that."""
        hierarchy, level = self._hierarchy, step.level
        own_weights, mean_weights = step.predict_filter_weights(self._selector)
        if self._bump_width is None:
            errors = self._selector.predict_errors(step.features) + _ERROR_FLOOR / 2**level
            gains = (errors[:, :1] / errors[:, 1:]).log_()
            if not level:
                relief = detect_relief(hierarchy, step.projection.residuals, step.mean_residuals)
                mean_weights = mean_weights.maximum(_RELIEF_MEAN_WEIGHT * relief)
                gains += _RELIEF_GAIN * relief[::GROUP_STRIDE] + _HEAVY_NOISE_GAIN * step.heavy_noise
        else:
            energy = compute_energy(step.projection.residuals)
            is_outlying = energy > _MIN_OUTLYING_ENERGY * hierarchy.interpolate(
                hierarchy.pool(energy, level, 3), level, 3
            )
            own_weights, mean_weights = own_weights * is_outlying, torch.zeros_like(mean_weights)
            gains = self._compute_forced_weights(level)[::GROUP_STRIDE].sign() * 2 - 1
        gains = hierarchy.pool(gains, level + 1, REGION_LEVELS - 1)
        if not level and self._bump_width is None:
            gains.masked_fill_(step.ray_regions, -1)
        return step.filter_residuals(own_weights, mean_weights), gains

    def interpolate_regions(self, level: int, values: Tensor) -> Tensor:
        """Return the smooth values (N, 1) at the points of `level` for the mask or `values` (R, 1) of its regions."""
        return self._hierarchy.interpolate(values.float(), level, REGION_LEVELS)

    def average_regions(self, values: Tensor) -> Tensor:
        """Return the mean (R, C) of the points' `values` (N, C) in each region of level 0."""
        return self._hierarchy.pool(values, 0, REGION_LEVELS)

    def refine_regions(
        self,
        level: int,
        base: SurfaceEstimate,
        coverage: Tensor,
        network: PDRefiner,
        executor: PatchExecutor,
        refiner_count: int | None = None,
    ) -> SurfaceEstimate:
        """Return `base` with the estimate of `network` at the points that `coverage` selects."""
        indices = (coverage[:, 0] > MIN_CONTEXT_COVERAGE).nonzero()[:, 0]
        if not len(indices):
            return base
        points, spacing = self._hierarchy.points[level][indices], self._hierarchy.spacings[level][indices]
        refined = refine_points(points, spacing, level, network, executor, refiner_count)
        columns = zip(vars(base).values(), vars(refined).values(), strict=True)
        return SurfaceEstimate(*(column.index_copy(0, indices, values) for column, values in columns))

    def blend_level(
        self,
        step: LevelStep,
        filtered: SurfaceEstimate,
        refined: SurfaceEstimate,
        coverage: Tensor,
        full_network_factors: Tensor | None = None,
    ) -> SurfaceEstimate:
        """Blend by the selector's weights, times `full_network_factors` (N, 1) if `refined` is a full network's."""
        if refined is filtered:
            return filtered
        restored, weights = step.assess_refinement(self._selector, filtered, refined, full_network_factors is not None)
        if full_network_factors is not None:
            # Under heavy noise, the full network's own coarse scales follow a curved shape better than the levels.
            is_heavy = step.heavy_scatter
            restored = replace(restored, points=restored.points.lerp(refined.points, is_heavy.double()))
            weights = (weights * full_network_factors).maximum(is_heavy)
        if self._bump_width is not None:
            weights = self._compute_forced_weights(step.level)
        # The rays of accumulated frames look like vegetation to a network, but not at the coarser level.
        probabilities = refined.class_probabilities.lerp(filtered.class_probabilities, step.ray_weights)
        refined = replace(restored, class_probabilities=probabilities)
        return blend_estimates(filtered, refined, weights, taper_coverage(coverage))

    def _compute_forced_levels(self, spacing: Tensor) -> Tensor:
        """Return the fractional level (N,) whose network removes bumps of the width that the user gave."""
        assert self._bump_width is not None
        return (self._bump_width / (_BUMP_WIDTH * spacing)).clamp(min=1).log2().float()

    def _compute_forced_weights(self, level: int) -> Tensor:
        """Return the weight (N, 1) of the network of `level`: 1 where it is no finer than the forced level."""
        forced_levels = self._compute_forced_levels(self._hierarchy.spacings[level] / 2**level)
        return (level + 1 - forced_levels).clamp(0, 1)[:, None]


def taper_coverage(coverage: Tensor) -> Tensor:
    """Return the weight (N, 1) of a network that ran on `coverage` (N, 1): 0 at the points that were only context."""
    return ramp_values(coverage, (_MIN_COVERAGE, _FULL_COVERAGE))


def _remove_normal_components(vectors: Tensor, normals: Tensor) -> Tensor:
    return vectors - project_onto_normals(vectors, normals)
