"""Find plates that are thinner than the spacing, whose two faces a network would take for noise around one."""

import numpy as np

from pcclean.geometry.knn import query_knn, query_nearest
from pcclean.geometry.pca import compute_principal_axes

_PATCH_STRIDE, _PATCH_SIZE, _FIT_ITERATIONS = 12, 48, 3
_MIN_GAP, _MAX_GAP = 0.03, 0.5
"""In patch radii, each of which is about 2.8 spacings of one face."""
_MIN_GAP_OVER_NOISE = 7.0
"""Split by sign, one layer of Gaussian noise has a gap of about 3.5 times the remaining deviation."""
_MIN_FACE_FRACTION, _MAX_FACE_OFFSET = 0.25, 0.35
"""Both faces must cover the patch. At a step, their centroids are about 0.85 radii apart."""
_VOTING_PATCHES = 6
_MAX_FACE_DISTANCE = 0.35
"""In gaps. A point farther than this from both faces is on neither, as on the plate's rim."""


def find_face_offsets(points: np.ndarray) -> np.ndarray:
    """Return the offset (N, 3) from the middle of a thin plate to the face of each of `points` (N, 3); 0 if on none.

    `points` must be unique and in Morton order.
    """
    face_offsets, centers = np.zeros_like(points), points[::_PATCH_STRIDE]
    if len(points) < _PATCH_SIZE * _VOTING_PATCHES:
        return face_offsets
    distances, neighbor_indices = query_knn(points, centers, _PATCH_SIZE)
    radii, patches = distances[:, -1], points[neighbor_indices]
    axes = compute_principal_axes(patches)[1]
    local_points = (patches - centers[:, None]) @ axes / radii[:, None, None]
    coefficients, gaps, is_plate = _fit_parallel_faces(local_points)
    is_plate &= is_plate[query_knn(centers, centers, _VOTING_PATCHES)[1]].mean(1) >= 0.5
    if not is_plate.any():
        return face_offsets

    distances, patch_indices = query_nearest(centers[is_plate], points)
    patch_indices = np.flatnonzero(is_plate)[patch_indices]
    indices = np.flatnonzero(distances < radii[patch_indices])
    patch_indices = patch_indices[indices]
    offsets = (points[indices] - centers[patch_indices]) / radii[patch_indices, None]
    local_points = np.einsum("nd,nde->ne", offsets, axes[patch_indices])
    middle_heights = np.vecdot(_compute_quadric_terms(local_points), coefficients[patch_indices])
    heights = (local_points[:, 0] - middle_heights) / gaps[patch_indices]
    signs = np.sign(heights) * (np.abs(np.abs(heights) - 0.5) < _MAX_FACE_DISTANCE)
    face_offsets[indices] = axes[patch_indices, :, 0] * (signs * (gaps * radii)[patch_indices] / 2)[:, None]
    return face_offsets


def _fit_parallel_faces(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit two parallel quadrics to `patches` (P, K, 3), whose first coordinate is the height.

    Return the coefficients (P, 6) of the quadric between them, their gap (P,), and whether they are a plate's faces.
    """
    heights, terms = patches[..., :1], _compute_quadric_terms(patches)
    # The ridge term keeps the system solvable for collinear points.
    projection = np.linalg.solve(terms.mT @ terms + 1e-6 * np.eye(6), terms.mT)
    coefficients = projection @ heights
    gaps: np.ndarray = np.zeros((len(patches), 1, 1))
    residuals = heights - terms @ coefficients
    for _ in range(_FIT_ITERATIONS):
        sides = np.sign(heights - terms @ coefficients) / 2
        side_residuals = sides - terms @ (projection @ sides)
        gaps = (side_residuals.mT @ residuals) / (side_residuals.mT @ side_residuals + 1e-9)
        coefficients = projection @ (heights - gaps * sides)
    noise, gaps = (residuals - gaps * side_residuals).std((1, 2)), gaps[:, 0, 0]
    is_top = sides > 0
    top_fractions = is_top.mean(1).clip(1e-9, 1 - 1e-9)
    offsets = (patches[..., 1:] * (is_top - top_fractions[:, None])).mean(1) / (top_fractions * (1 - top_fractions))
    is_plate = (gaps > _MIN_GAP) & (gaps < _MAX_GAP) & (gaps > _MIN_GAP_OVER_NOISE * noise)
    is_plate &= np.abs(top_fractions[:, 0] - 0.5) < 0.5 - _MIN_FACE_FRACTION
    return coefficients[..., 0], gaps, is_plate & (np.linalg.norm(offsets, axis=1) < _MAX_FACE_OFFSET)


def _compute_quadric_terms(points: np.ndarray) -> np.ndarray:
    """Return the monomials (..., 6) of the two tangential coordinates of `points` (..., 3)."""
    u, v = points[..., 1], points[..., 2]
    return np.stack([np.ones_like(u), u, v, u * u, u * v, v * v], -1)
