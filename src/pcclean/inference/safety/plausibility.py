"""Judge a network's displacements against the noise measured where the same cloud is clearly a surface."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pcclean.geometry.vectors import ramp_values
from pcclean.inference.safety.layers import compute_layer_asymmetry
from pcclean.inference.safety.regions import Regions

type _Ramp = tuple[float, float]
"""The value up to which a test passes in full, and the value from which it fails."""

_DEVIATION_PER_MEAN_DISTANCE = math.sqrt(math.pi / 2)
"""For Gaussian noise. The mean distance is less sensitive to spikes than the RMS."""
_CLEAR_THICKNESS: _Ramp = 0.15, 0.25
"""Thickness over width of a region that is clearly a surface."""
_MIN_REFERENCE_FRACTION, _MIN_REFERENCE_COUNT = 0.05, 8
"""With fewer clear regions than this, the thinnest regions supply the reference noise."""
_EXACT_THICKNESS, _MAX_EXACT_NOISE = 1e-3, 0.02
"""A cloud is noise-free if most regions are this thin and its displacements are below this, in spacings."""
_MIN_HEAVY_NOISE, _MAX_MISLABELED_FRACTION = 1.0, 0.04
"""At this reference noise, in spacings, the networks label up to this fraction of a surface as non-surface."""

_NOISE_RATIO: _Ramp = 5.0, 8.0
"""A region's noise over the reference noise. Range, incidence and material account for a factor of a few."""
_QUIET_NOISE_RATIO: _Ramp = 1.75, 2.5
"""The same ratio for a region that is accepted although its surroundings are in doubt."""
_POINT_RATIO: _Ramp = 9.0, 13.0
"""A point's displacement over its region's noise."""
_VOLUME_THICKNESS: _Ramp = 0.4, 0.5
_UNEXPLAINED_NOISE_RATIO: _Ramp = 0.04, 0.06
"""Displacements over plane residuals. Below this, the network found no surface, even if its label says so."""
_SHEET_THICKNESS: _Ramp = 0.22, 0.3
_MIN_SHEET_FRACTION = 0.05
_SHEET_UNIFORMITY = 0.75
"""Mean absolute over RMS displacement: 0.71 for Laplace noise, 0.80 for Gaussian, and 0.87 for a filled layer."""
_SHEET_UNIFORMITY_DEVIATION: _Ramp = 0.08, 0.11

_REJECTED_FRACTION: _Ramp = 0.12, 0.25
"""The fraction of non-surface and implausible points nearby that puts a region in doubt."""
_ADJACENT_REJECTED_FRACTION: _Ramp = 0.35, 0.5
_RAY_ALIGNMENT: _Ramp = 0.75, 0.85
_ASYMMETRY: _Ramp = 4.0, 5.0
_STRICT_ASYMMETRY: _Ramp = 2.4, 3.1
_STRICT_REJECTED_FRACTION: _Ramp = 0.02, 0.06
"""A cloud with no clear region, and with this fraction of its points rejected, gets the strict limit."""

_SLIDE_NOISE: _Ramp = 0.15, 0.3
"""In spacings. Only noise above this disturbs the sampling enough for a tangential displacement to restore it."""
_MIN_SLIDE_LIMIT, _MAX_SLIDE_LIMIT = 1.5, 6.0
"""In units of the noise."""


@dataclass(frozen=True)
class Plausibility:
    weights: Tensor
    """(N,) the fraction of each displacement to apply: 0 where it is implausible or in doubt."""
    noise: Tensor
    """(N,) the standard deviation of the displacements along the normals around each point."""


def compute_plausibility(
    points: Tensor, spacing: Tensor, displacements: Tensor, normals: Tensor, is_non_surface: Tensor
) -> Plausibility:
    """Judge the `displacements` (N, 3) of `points` (N, 3), which are in Morton order and have the local `spacing` (N,).

    `normals` (N, 3) are unit vectors, or zero for a point that must stay. Points in `is_non_surface` (N,) put their
    surroundings in doubt.
    """
    regions, has_normal = Regions(points), normals.any(1)
    (thickness, residuals), region_spacing = regions.fit_planes(), regions.sample(spacing).float()
    heights = -(displacements * normals).sum(1).float()
    statistics = _RegionStatistics(regions, heights, has_normal, is_non_surface)
    reference = _measure_reference(statistics, thickness, residuals, region_spacing)
    is_heavy = reference.noise > _MIN_HEAVY_NOISE * reference.spacing
    if is_heavy and 0 < is_non_surface.sum() < _MAX_MISLABELED_FRACTION * len(points):
        statistics = _RegionStatistics(regions, heights, has_normal, is_non_surface & ~has_normal)

    ratios = statistics.noise / reference.noise
    # Noise grows with the range, and so does the spacing.
    weights = _pass_below(ratios / (region_spacing / reference.spacing).clamp(min=1), _NOISE_RATIO)
    weights *= 1 - _find_unexplained_volumes(regions, statistics, thickness, residuals)
    quiet_weights = _pass_below(ratios, _QUIET_NOISE_RATIO)
    clear_weights = quiet_weights * _pass_below(thickness, _CLEAR_THICKNESS)

    is_settled = (reference.clarity * quiet_weights).maximum(regions.smooth(clear_weights)) > 0.7
    indices = (regions.unpool(~is_settled) & statistics.is_measured).nonzero()[:, 0]
    asymmetry = torch.zeros_like(heights)
    asymmetry[indices] = compute_layer_asymmetry(points[indices], spacing[indices], heights[indices], normals[indices])
    asymmetry = regions.pool(asymmetry) / statistics.measured_fractions.clamp(min=1e-6)
    # The test takes the points for independent samples of a layer, which those of one ray are not.
    asymmetry *= _pass_below(regions.smooth_over_blocks(regions.measure_alignment(normals)), _RAY_ALIGNMENT)
    weights = weights.maximum(_find_noisy_sheets(regions, statistics, region_spacing, asymmetry))
    weights = _reject_doubtful_regions(regions, statistics, reference, weights, asymmetry).maximum(clear_weights)

    noise = regions.unpool(statistics.noise)
    point_weights = _pass_below(heights.abs() / noise.clamp(min=reference.noise), _POINT_RATIO) * statistics.is_measured
    return Plausibility(regions.unpool(weights) * point_weights, noise)


def limit_displacements(displacements: Tensor, normals: Tensor, spacing: Tensor, plausibility: Plausibility) -> Tensor:
    """Return the plausible part of `displacements` (N, 3), with their tangential components bounded by the noise."""
    normal_components = (displacements * normals).sum(1, keepdim=True) * normals
    slides, noise = displacements - normal_components, plausibility.noise
    factors = _MAX_SLIDE_LIMIT + (_MIN_SLIDE_LIMIT - _MAX_SLIDE_LIMIT) * _pass_below(noise / spacing, _SLIDE_NOISE)
    fractions = (factors * noise / slides.norm(dim=1).clamp(min=1e-300)).clamp(max=1)
    return normal_components.addcmul_(slides, fractions[:, None]).mul_(plausibility.weights[:, None])


class _RegionStatistics:
    """Means (R,) over the points of each region. Only surface points with a normal are measured."""

    def __init__(self, regions: Regions, heights: Tensor, has_normal: Tensor, is_non_surface: Tensor) -> None:
        self.is_measured = has_normal & ~is_non_surface
        distances = heights.abs() * self.is_measured
        means = regions.pool(torch.stack([distances, distances.square(), self.is_measured, is_non_surface], 1))
        self.measured_fractions, self.non_surface_fractions = means[:, 2], means[:, 3]
        mean_distances, _, measured_fractions, non_surface_fractions = regions.smooth(means).t()
        self.noise = _DEVIATION_PER_MEAN_DISTANCE * mean_distances / measured_fractions.clamp(min=1e-6)
        self.is_surface = (self.measured_fractions > 0) & (non_surface_fractions < _REJECTED_FRACTION[1])
        mean_distances, mean_squares, measured_fractions, _ = regions.smooth_over_blocks(means).t()
        self.block_noise = _DEVIATION_PER_MEAN_DISTANCE * mean_distances / measured_fractions
        self.uniformity = mean_distances / (mean_squares * measured_fractions).sqrt()


@dataclass(frozen=True)
class _Reference:
    """Medians over the regions that are most clearly a surface. The defaults admit no displacement."""

    noise: float = 1e-30
    spacing: float = math.inf
    clarity: float = 1.0
    """1 if those regions are clearly a surface, and 0 if they are only the thinnest of a thick cloud."""


def _measure_reference(
    statistics: _RegionStatistics, thickness: Tensor, residuals: Tensor, spacing: Tensor
) -> _Reference:
    # Plane residuals miss correlated noise, and displacements miss the noise that a network left alone.
    noise = statistics.noise.maximum(residuals * _pass_below(thickness, _CLEAR_THICKNESS))
    thickness, noise, spacing = (values[statistics.is_surface] for values in (thickness, noise, spacing))
    if not len(thickness):
        return _Reference()
    rank = min(len(thickness), max(_MIN_REFERENCE_COUNT, int(_MIN_REFERENCE_FRACTION * len(thickness))))
    is_clear = thickness <= thickness.kthvalue(rank).values.clamp(min=_CLEAR_THICKNESS[0])
    clear_noise, clear_spacing = float(noise[is_clear].median()), float(spacing[is_clear].median())
    if not clear_noise or (thickness.median() < _EXACT_THICKNESS and clear_noise < _MAX_EXACT_NOISE * clear_spacing):
        return _Reference()
    return _Reference(clear_noise, clear_spacing, float(_pass_below(thickness[is_clear].median(), _CLEAR_THICKNESS)))


def _find_unexplained_volumes(
    regions: Regions, statistics: _RegionStatistics, thickness: Tensor, residuals: Tensor
) -> Tensor:
    """Return a weight (R,) that is 1 in a thick part of the cloud which the displacements leave as thick as it is."""
    mean_thickness, mean_residuals = regions.smooth_over_blocks(torch.stack([thickness, residuals], 1)).t()
    is_unexplained = _pass_below(statistics.block_noise / mean_residuals, _UNEXPLAINED_NOISE_RATIO)
    return is_unexplained * (1 - _pass_below(mean_thickness, _VOLUME_THICKNESS))


def _find_noisy_sheets(regions: Regions, statistics: _RegionStatistics, spacing: Tensor, asymmetry: Tensor) -> Tensor:
    """Return a weight (R,) that is 1 on a wide sheet with even, bell-shaped noise, in a cloud without vegetation.

    Such a sheet is a surface however quiet the reference is, as in a merge of scans from different sensors.
    """
    weights = _pass_below(regions.compute_block_thickness(), _SHEET_THICKNESS)
    weights *= _pass_below((statistics.uniformity - _SHEET_UNIFORMITY).abs(), _SHEET_UNIFORMITY_DEVIATION)
    weights *= _pass_below(statistics.non_surface_fractions.mean(), _STRICT_REJECTED_FRACTION)
    weights *= _pass_below(asymmetry, _STRICT_ASYMMETRY)
    weights *= _pass_below(statistics.noise / statistics.block_noise, _QUIET_NOISE_RATIO)
    weights *= statistics.noise > _MAX_EXACT_NOISE * spacing
    # The blocks at a sheet's edge are mixed, so its interior serves them as a reference.
    sums = torch.stack([weights, weights * statistics.noise], 1)
    fractions, noise_sums = regions.smooth_over_blocks(regions.smooth_over_blocks(sums)).t()
    edge_weights = _pass_below(statistics.noise * fractions / noise_sums, _QUIET_NOISE_RATIO)
    return weights.maximum(edge_weights * (fractions > _MIN_SHEET_FRACTION))


def _reject_doubtful_regions(
    regions: Regions, statistics: _RegionStatistics, reference: _Reference, weights: Tensor, asymmetry: Tensor
) -> Tensor:
    """Return `weights` (R,), lowered in layers of vegetation and near points that are non-surface or rejected."""
    weights = weights * _pass_below(asymmetry, _ASYMMETRY)
    rejected_fractions = statistics.non_surface_fractions + statistics.measured_fractions * (1 - weights)
    weights *= _pass_below(regions.smooth_over_blocks(rejected_fractions), _REJECTED_FRACTION)
    # At the fringe of a small haze, the blocks reach to the open ground.
    weights *= _pass_below(regions.smooth(rejected_fractions), _ADJACENT_REJECTED_FRACTION)
    strictness = (1 - reference.clarity) * (1 - _pass_below(rejected_fractions.mean(), _STRICT_REJECTED_FRACTION))
    return weights.lerp(weights * _pass_below(asymmetry, _STRICT_ASYMMETRY), strictness)


def _pass_below(values: Tensor, ramp: _Ramp) -> Tensor:
    """Return 1 for `values` below `ramp`, 0 above it or for NaN, and a linear transition within it."""
    return ramp_values(values, ramp[::-1]).nan_to_num()
