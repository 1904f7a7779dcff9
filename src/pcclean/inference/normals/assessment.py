"""Decide whether a tile's input normals are worse than those of the denoised surface."""

import numpy as np

from pcclean.geometry.knn import query_knn
from pcclean.geometry.pca import align_normals, compute_principal_axes, normalize_rows

_SAMPLE_SIZE, _MIN_SAMPLE_SIZE = 600, 16
_NEIGHBOR_COUNTS = (6, 10, 15, 22, 32, 50, 100)
"""The neighborhoods from which another program may have estimated the input normals."""
_NOISE_CORRELATIONS = (0.27, 0.35)
"""Exact normals of detailed shapes correlate with the removed noise by up to 0.25, and plane fits by 0.3 to 0.7."""
_DISPLACEMENTS = (0.015, 0.035)
"""The median, in spacings. Less displacement is the network's own error rather than noise that tilted the normals."""
_MAX_PLANAR_ANGLE, _MIN_PLANAR_FRACTION = 3.0, 0.3
_PLANAR_ERRORS = (8.0, 12.0)
"""In degrees: the median deviation of the input normals where the denoised surface is planar."""


def compute_replacement_weight(
    original: np.ndarray, denoised: np.ndarray, input_normals: np.ndarray, surface_normals: np.ndarray
) -> float:
    """Return 0 to keep the `input_normals`, 1 to replace them with the `surface_normals`, or a weight between.

    All arrays are (N, 3), and normals are unit vectors or zero. Disagreement alone does not show which normal is
    wrong, so input normals are replaced only if they tilt with the removed noise, or are wrong even on planes.
    """
    indices = np.flatnonzero((original != denoised).any(1) & input_normals.any(1) & surface_normals.any(1))
    if len(indices) < _MIN_SAMPLE_SIZE:
        return 0.0
    indices = np.random.default_rng(0).choice(indices, min(_SAMPLE_SIZE, len(indices)), replace=False)
    distances, neighbor_indices = query_knn(original, original[indices], _NEIGHBOR_COUNTS[-1])
    surface_normals = surface_normals[indices]
    input_normals = align_normals(input_normals[indices], surface_normals)

    correlations = []
    for k in _NEIGHBOR_COUNTS:
        noisy_fits, denoised_fits = (
            align_normals(compute_principal_axes(points[neighbor_indices[:, :k]])[1][:, :, 0], surface_normals)
            for points in (original, denoised)
        )
        input_tilts, noise_tilts = (normalize_rows(normals - denoised_fits) for normals in (input_normals, noisy_fits))
        correlations.append(np.vecdot(input_tilts, noise_tilts).mean())
    spacing = distances[:, -1] * np.sqrt(np.pi / _NEIGHBOR_COUNTS[-1]) + 1e-300
    offsets = denoised[indices] - original[indices]
    heights = np.vecdot(offsets, surface_normals)
    displacement = np.median(abs(heights) / spacing)
    weight = np.interp(max(correlations), _NOISE_CORRELATIONS, (0, 1)) * np.interp(displacement, _DISPLACEMENTS, (0, 1))

    is_planar = _compute_angles(denoised_fits, surface_normals) < _MAX_PLANAR_ANGLE
    if is_planar.mean() >= _MIN_PLANAR_FRACTION:
        planar_error = np.median(_compute_angles(input_normals, surface_normals)[is_planar])
        weight = max(weight, np.interp(planar_error, _PLANAR_ERRORS, (0, 1)))
    return float(weight)


def _compute_angles(normals: np.ndarray, other_normals: np.ndarray) -> np.ndarray:
    """Return the angles (N,) in degrees between aligned unit vectors (N, 3)."""
    cosines = np.vecdot(normals, other_normals).clip(max=1)
    angles = np.arccos(cosines)
    return np.degrees(angles)
