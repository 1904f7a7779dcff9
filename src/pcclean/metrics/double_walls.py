"""Detect two parallel layers of points where one surface is expected, as left by misregistered passes."""

from dataclasses import dataclass

import numpy as np

from pcclean.field_names import NORMAL_FIELDS, resolve_field_group
from pcclean.geometry.knn import query_knn
from pcclean.geometry.pca import compute_principal_axes
from pcclean.metrics.chunked_index import ChunkedIndex, gather_rows

_MAX_PATCHES = 400
_PATCH_SIZE = 192
_MIN_POINTS = 8 * _PATCH_SIZE
_MAX_SCALES = 3
_SUBSAMPLING_FACTOR = 6
_MIN_LAYER_FRACTION = 0.2
_MIN_SEPARATION = 4.5
"""The gap over the deviation within the layers. One layer of Gaussian noise gives 2.7, and of uniform 3.5."""
_MAX_SEPARATION = 1000
"""Beyond this the layers have no noise, so they are quantization levels or synthetic."""
_MAX_LATERAL_OFFSET = 0.5
"""The distance between the layers' centroids along the surface, over the patch radius. It is larger at a step."""
_MIN_ASPECT_RATIO = 0.5
_MIN_LAYER_SPREAD = 0.4
"""A layer's deviation along its narrower axis, over the patch radius. It is smaller for a scan line."""
_MAX_GAP_TO_RADIUS = 0.7
_MAX_CURVATURE = 0.05
"""In inverse patch radii. The two sides of a rounded part are not a wall."""
_MIN_MIXING = 0.5
"""The fraction of points whose nearest along the surface is in the other layer, over that of independent layers.

It is lower for the adjacent rings of a rotating lidar, whose lasers have different range offsets.
"""
_MIN_PATCH_COUNT = 4
_MIN_PATCH_FRACTION = 0.03


@dataclass(frozen=True, eq=False)
class DoubleWall:
    fraction: float
    """The fraction of the sampled patches that have two layers."""
    gap: float
    """The median distance between the layers."""
    position: np.ndarray
    """A point (3,) of the most distinct patch, in the index's frame."""
    row_index: int
    """The row of that point."""


def detect_double_wall(index: ChunkedIndex) -> DoubleWall | None:
    """Return the double wall in `index`, if any. Layers whose stored normals are opposite are a thin object."""
    points, rng = index.sample, np.random.default_rng(0)
    if len(points) < _MIN_POINTS:
        return None
    queries = points[rng.choice(len(points), min(_MAX_PATCHES, len(points) // 24), replace=False)]
    gaps, separations = np.zeros((2, len(queries)))
    for _ in range(_MAX_SCALES):
        patches = points[query_knn(points, queries, _PATCH_SIZE)[1]]
        scale_gaps, scale_separations, is_upper = _split_layers(patches - queries[:, None])
        indices = np.flatnonzero(scale_separations > separations)
        indices = indices[~_have_opposite_normals(index, patches[indices], is_upper[indices])]
        gaps[indices], separations[indices] = scale_gaps[indices], scale_separations[indices]
        # Patches of a sparser subset are wider, and so span a wider gap.
        points = points[rng.random(len(points)) * _SUBSAMPLING_FACTOR < 1]
        if len(points) < _MIN_POINTS:
            break
    patch_count = int(np.count_nonzero(separations))
    if patch_count < max(_MIN_PATCH_COUNT, _MIN_PATCH_FRACTION * len(queries)):
        return None
    position = queries[separations.argmax()]
    row_index = int(index.query_nearest(position[None])[1][0])
    return DoubleWall(patch_count / len(queries), float(np.median(gaps[separations > 0])), position, row_index)


def _split_layers(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split `patches` (P, K, 3) along their normals into two layers.

    Return the gaps (P,), the separations (P,), which are 0 unless the layers are distinct, and the upper layer (P, K).
    """
    patches = patches - patches.mean(axis=1, keepdims=True)
    variances, axes = compute_principal_axes(patches)
    radii = np.sqrt(variances[:, 1:].mean(axis=1))
    heights, u, v = (patches @ axes / radii[:, None, None]).transpose(2, 0, 1)
    is_upper = heights > 0
    for _ in range(4):  # Fit two parallel quadrics, and assign each point to the nearer one.
        terms = np.stack([is_upper - 0.5, np.ones_like(u), u, v, u * u, u * v, v * v], axis=2)
        coefficients = np.linalg.solve(terms.mT @ terms + 1e-9 * np.eye(7), terms.mT @ heights[..., None])
        offsets = heights - (terms[..., 1:] @ coefficients[:, 1:])[..., 0]
        is_upper = offsets > 0
    gaps = np.abs(coefficients[:, 0, 0])
    separations = gaps / (np.abs(offsets) - gaps[:, None] / 2).std(axis=1).clip(1e-12)

    is_double = (separations > _MIN_SEPARATION) & (separations < _MAX_SEPARATION) & (gaps < _MAX_GAP_TO_RADIUS)
    is_double &= np.abs(coefficients[:, 4:, 0]).max(axis=1) < _MAX_CURVATURE
    is_double &= variances[:, 1] > _MIN_ASPECT_RATIO**2 * variances[:, 2]
    lateral, centroids = np.stack([u, v], axis=2), []
    for is_in_layer in (is_upper, ~is_upper):
        weights = (is_in_layer / is_in_layer.sum(axis=1, keepdims=True).clip(1))[..., None]
        centroids.append((weights * lateral).sum(axis=1))
        centered = lateral - centroids[-1][:, None]
        min_variances = np.linalg.eigvalsh((weights * centered).mT @ centered)[:, 0]
        is_double &= (is_in_layer.mean(axis=1) >= _MIN_LAYER_FRACTION) & (min_variances > _MIN_LAYER_SPREAD**2)
    is_double &= np.linalg.norm(centroids[0] - centroids[1], axis=1) < _MAX_LATERAL_OFFSET
    is_double &= gaps * radii > 1.5 * _estimate_quantization_steps(patches, axes[..., 0])
    for patch_index in np.flatnonzero(is_double):
        is_double[patch_index] = _compute_mixing(lateral[patch_index], is_upper[patch_index]) > _MIN_MIXING
    return gaps * radii, np.where(is_double, separations, 0), is_upper


def _compute_mixing(lateral: np.ndarray, is_upper: np.ndarray) -> float:
    """Return the statistic of `_MIN_MIXING` for the positions `lateral` (K, 2) and their layers `is_upper` (K,)."""
    u, v = lateral.T
    distances = (u - u[:, None]) ** 2 + (v - v[:, None]) ** 2
    np.fill_diagonal(distances, np.inf)
    return float((is_upper != is_upper[distances.argmin(axis=1)]).mean() / (2 * is_upper.var()))


def _estimate_quantization_steps(patches: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the smallest nonzero step (P,) of `patches` (P, K, 3) along the axis nearest to their `normals` (P, 3)."""
    coordinates = np.take_along_axis(patches, np.abs(normals).argmax(axis=1)[:, None, None], axis=2)[..., 0]
    steps = np.diff(np.sort(coordinates, axis=1), axis=1)
    return np.where(steps > 0, steps, np.inf).min(axis=1)


def _have_opposite_normals(index: ChunkedIndex, patches: np.ndarray, is_upper: np.ndarray) -> np.ndarray:
    """Return whether the stored normals of the two layers of each of `patches` (P, K, 3) are opposite (P,)."""
    names = resolve_field_group(NORMAL_FIELDS, index.cloud.fields)
    if not names or not len(patches):
        return np.zeros(len(patches), bool)
    row_indices = index.query_nearest(patches.reshape(-1, 3))[1]
    normals = np.stack([gather_rows(index.cloud.fields[name], row_indices) for name in names], axis=1)
    normals = np.nan_to_num(normals.astype(float), posinf=0, neginf=0).reshape(patches.shape)
    upper, lower = ((normals * mask[..., None]).sum(axis=1) for mask in (is_upper, ~is_upper))
    return np.einsum("pd,pd->p", upper, lower) < 0
