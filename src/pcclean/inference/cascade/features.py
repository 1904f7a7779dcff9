"""The level selector's inputs: how the residuals to a coarser surface are distributed over spatial frequencies.

Noise has most of its energy at high frequencies, and shape that the coarser surface has missed at low ones.
"""

from itertools import pairwise

import torch
from torch import Tensor

from pcclean.geometry.sampling import GROUP_STRIDE
from pcclean.inference.cascade.hierarchy import Hierarchy, Projection, SurfaceEstimate
from pcclean.outcome import PointClass

WINDOW_LEVELS = 4
"""A hierarchy needs this many levels above any that is described."""
_WINDOW_OFFSETS = (1, 2, 4, 6)
"""Statistics are averaged over windows this many levels up, or as far as the hierarchy goes."""
_MIN_ENERGY = 1e-6
_RELATIVE_GAIN, _MOMENT_GAIN = 2.5, 12.0
_MAX_FEATURE = 5.0
"""Exactly regular data gives extreme ratios, for which the selector is not trained."""


def describe_projection(
    hierarchy: Hierarchy, level: int, projection: Projection, coarse: SurfaceEstimate, alignment: Tensor
) -> tuple[Tensor, Tensor]:
    """Return features (M, C) for the M centroids above `level`, and the mean residual (M, 3) around each."""
    residuals, spacing = projection.residuals, hierarchy.spacings[level].float()[:, None]
    energy = compute_energy(residuals / spacing)
    pooled = hierarchy.pool(torch.cat([residuals, energy, energy.sqrt(), projection.statistics], 1), level)
    means, energy, magnitude, statistics = pooled.split([3, 1, 1, 2], 1)
    means, spacing = means.contiguous(), spacing[::GROUP_STRIDE]
    coarse_displacements = (coarse.points - hierarchy.points[level + 1]).float()
    energies = [energy, magnitude.square(), statistics]
    energies.append(compute_energy(coarse_displacements / spacing))
    others = [coarse.class_probabilities[:, PointClass.SURFACE, None] * 2 - 1, alignment * 4 - 1]
    features = _describe_windows(hierarchy, level, means / spacing, energies, others)
    return torch.cat([features, features.new_full((len(features), 1), min(level, 2) - 1)], 1), means


def describe_refinement(
    hierarchy: Hierarchy, level: int, filtered: SurfaceEstimate, refined: SurfaceEstimate, is_full_network: bool
) -> tuple[Tensor, Tensor]:
    """Return features (M, C) of a network's `refined` estimate of `level`, and its mean displacements (M, 3)."""
    spacing = hierarchy.spacings[level].float()[:, None]
    differences, displacements = (
        project_onto_normals((refined.points - points).float(), refined.normals) / spacing
        for points in (filtered.points, hierarchy.points[level])
    )
    is_surface = refined.class_probabilities[:, PointClass.SURFACE, None]
    columns = [displacements, compute_energy(displacements), compute_energy(differences), is_surface]
    means, energies, is_surface = hierarchy.pool(torch.cat(columns, 1), level).split([3, 2, 1], 1)
    means = means.contiguous()
    mean_differences = compute_energy(hierarchy.pool(differences, level))
    features = _describe_windows(hierarchy, level, means, [energies, mean_differences], [is_surface * 2 - 1])
    flag = features.new_full((len(features), 1), float(is_full_network))
    return torch.cat([features, flag], 1), means * spacing[::GROUP_STRIDE]


def compute_energy(vectors: Tensor) -> Tensor:
    """Return the squared lengths (N, 1) of `vectors` (N, 3)."""
    return vectors.square() @ vectors.new_ones(3, 1)


def project_onto_normals(vectors: Tensor, normals: Tensor) -> Tensor:
    """Return the components (N, 3) of `vectors` along the unit `normals`."""
    return normals * ((vectors * normals) @ vectors.new_ones(3, 1))


def compress_energy(energy: Tensor) -> Tensor:
    return (energy + _MIN_ENERGY).log_().mul_(0.3).add_(1.5)


def _describe_windows(
    hierarchy: Hierarchy, level: int, means: Tensor, energies: list[Tensor], others: list[Tensor]
) -> Tensor:
    """Return `others`, `energies` and the band energies of `means`, averaged over several sizes of window.

    The first energy of the second window is absolute. Every other energy is relative to it.
    """
    wider = hierarchy.pool(means, level + 1)
    wide_band = hierarchy.interpolate(wider, level + 1)
    widest_band = hierarchy.interpolate(hierarchy.pool(wider, level + 2), level + 1, 2)
    bands = torch.cat([compute_energy(band) for band in (means - wide_band, means, wide_band, widest_band)], 1)
    # The first and fourth moments tell relief, whose height is bounded, from correlated noise, which is Gaussian.
    small = torch.cat([*others, *energies, bands, bands[:, 1:3].sqrt(), bands[:, 1:3].square().clamp(max=1e6)], 1)
    levels = [min(level + offset, len(hierarchy.points) - 1) for offset in _WINDOW_OFFSETS]
    windows = [small]
    for finer, coarser in pairwise(levels):
        windows.append(hierarchy.pool(windows[-1], finer, coarser - finer).clone())
    count = len(others)
    for window in windows:
        window[:, -4:-2].square_()
        window[:, -2:].sqrt_()
        window[:, count:] = compress_energy(window[:, count:])
        window[:, -4:].sub_(window[:, -7:-5].repeat(1, 2)).mul_(_MOMENT_GAIN)
    features = windows[-1]
    for window, (finer, coarser) in zip(reversed(windows[:-1]), reversed(list(pairwise(levels))), strict=True):
        features = torch.cat([window, hierarchy.interpolate(features, finer, coarser - finer)], 1)
    features = features.view(len(small), len(levels), -1)
    reference = features[:, 1, count].clone()
    features[:, :, count:-4].sub_(reference[:, None, None]).mul_(_RELATIVE_GAIN)
    features[:, 1, count] = reference
    return features.flatten(1).nan_to_num_().clamp_(-_MAX_FEATURE, _MAX_FEATURE)
