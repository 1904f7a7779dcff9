"""Detect shape that a coarser surface has missed, by a test that does not depend on the selector's training."""

import torch
from torch import Tensor

from pcclean.geometry.vectors import ramp_values
from pcclean.inference.cascade.features import compute_energy
from pcclean.inference.cascade.hierarchy import Hierarchy

_EXCESS_RATIOS = 2.5, 3.3
"""Noise gives about 1.85, if it is white or correlated over a few spacings."""
_NOISE_CORRELATIONS = 0.17, 0.135
"""White noise gives 0.11. Smoother noise, as in depth cameras, varies too much for this test."""


def detect_relief(hierarchy: Hierarchy, residuals: Tensor, mean_residuals: Tensor) -> Tensor:
    """Return a weight (N, 1) that is 1 where the `residuals` (N, 3) of level 0 are too smooth to be noise.

    The fraction of their energy that survives averaging is compared with that of their high-frequency part,
    `residuals - mean_residuals`, which is almost only noise.
    """
    spacing = hierarchy.spacings[0].float()[:, None]
    signals = residuals / spacing, (residuals - mean_residuals) / spacing
    pooled = hierarchy.pool(torch.cat([*signals, *map(compute_energy, signals)], 1), 0)
    energies = torch.cat([compute_energy(pooled[:, :3]), compute_energy(pooled[:, 3:6]), pooled[:, 6:]], 1)
    regional = hierarchy.pool(energies, 1, 2)
    wide = hierarchy.interpolate(hierarchy.pool(regional, 3), 3)
    correlations = regional[:, :1] / (regional[:, 2:3] + 1e-12)
    noise_correlations = (wide[:, 1:2] + 1e-12) / (wide[:, 3:] + 1e-12)
    weights = ramp_values(correlations / noise_correlations, _EXCESS_RATIOS) * ramp_values(
        noise_correlations, _NOISE_CORRELATIONS
    )
    # Interpolation dilutes the weight of a single region.
    return (2 * hierarchy.interpolate(weights, 0, 3)).clamp_(max=1)
