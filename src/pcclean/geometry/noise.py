"""Reference-free estimation of a cloud's noise level."""

import numpy as np
from scipy.special import chdtri

from pcclean.geometry.knn import query_knn
from pcclean.geometry.pca import compute_principal_axes

_MAX_QUERY_POINTS = 1000
_PATCH_SIZES = (12, 16, 24, 36, 54, 80, 120, 180, 270, 400)
_QUADRIC_TERMS = 6
_QUANTILE = 0.2
"""Edges, thin structures and foliage only increase the residual, so a low quantile is the better estimate."""
_MAX_THICKNESS_RATIO = 0.55
"""Residual over radius. A thicker patch is a ball inside the noise layer, and underestimates the noise."""
_MIN_ASPECT_RATIO = 0.4
"""Width over length. A narrower patch is a single scan line, which some surface always fits."""


def estimate_noise(points: np.ndarray) -> float | None:
    """Return the standard deviation of unique finite `points` (N, 3) normal to their surface; None if N < 12.

    It is the residual of quadrics fitted to the smallest planar patches, since larger patches contain more shape.
    """
    patch_sizes = [size for size in _PATCH_SIZES if size <= len(points)]
    if not patch_sizes:
        return None
    queries = points[np.random.default_rng(0).choice(len(points), min(_MAX_QUERY_POINTS, len(points)), replace=False)]
    offsets = points[query_knn(points, queries, patch_sizes[-1])[1]] - queries[:, None]
    spans_scan_lines = False
    for patch_size in patch_sizes:
        deviations, radii, aspect_ratios = _fit_quadrics(offsets[:, :patch_size])
        # Under Gaussian noise the residual has a chi distribution, which converts its quantile to a deviation.
        degrees_of_freedom = patch_size - _QUADRIC_TERMS
        deviations /= np.sqrt(chdtri(degrees_of_freedom, 1 - _QUANTILE) / degrees_of_freedom)
        spans_scan_lines = spans_scan_lines or bool(np.quantile(aspect_ratios, _QUANTILE) > _MIN_ASPECT_RATIO)
        if spans_scan_lines and np.quantile(deviations / radii, _QUANTILE) < _MAX_THICKNESS_RATIO:
            break
    return float(np.quantile(deviations, _QUANTILE))


def _fit_quadrics(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the RMS quadric residual, RMS tangential radius and width over length (P,) of `patches` (P, K, 3)."""
    patch_size = patches.shape[1]
    patches = patches - patches.mean(axis=1, keepdims=True)
    variances, axes = compute_principal_axes(patches)
    radii = np.sqrt(variances[:, 1:].mean(axis=1))
    height, u, v = (patches @ axes / radii[:, None, None]).transpose(2, 0, 1)
    terms = np.stack([np.ones_like(u), u, v, u * u, u * v, v * v], axis=2)
    # The ridge term keeps the system solvable for collinear points.
    coefficients = np.linalg.solve(terms.mT @ terms + 1e-9 * np.eye(_QUADRIC_TERMS), terms.mT @ height[..., None])
    residuals = height - (terms @ coefficients)[..., 0]
    deviations = radii * np.sqrt((residuals**2).sum(axis=1) / (patch_size - _QUADRIC_TERMS))
    variance_ratios = variances[:, 1] / variances[:, 2]
    return deviations, radii, np.sqrt(variance_ratios)
