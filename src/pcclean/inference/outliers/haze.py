"""Find haze, fog and clouds: components too large to be clusters, which float above ground that they do not hide."""

from dataclasses import dataclass

import numpy as np

from pcclean.geometry.knn import KnnIndex
from pcclean.geometry.pca import compute_principal_axes
from pcclean.inference.outliers.graph import TINY, average_by_label, count_by_label

_MIN_NODE_COUNT = 20
_MIN_ROUGHNESS_RATIO = 2.5
"""Over the roughness of the cloud's smoother surfaces, which is the sensor's noise and so applies to any roof too."""
_MIN_GAP, _MIN_OPAQUE_GAP = 12.0, 25.0
"""In standard deviations of the thickness. A canopy is lower, or has more returns than the ground beneath it."""
_MAX_TRANSLUCENT_RATIO = 0.5
_MIN_ASPECT_RATIO, _MAX_ELONGATION, _MIN_BLOB_GAP = 2.5, 5.0, 8.0
"""A rounder component may be a tree crown, and a longer one a power line, unless it is this many RMS radii high."""
_MAX_MAHALANOBIS_DISTANCE = 5.0


@dataclass(frozen=True, eq=False)
class HazeLayer:
    center: np.ndarray
    whitening: np.ndarray
    """The matrix (3, 3) that maps offsets from `center` to standard deviations along the principal axes."""
    ratio: float
    """The height above the ground over the largest one that something real could have."""

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return the mask (N,) of `points` (N, 3) in the layer, including its sparse fringe."""
        return np.linalg.norm((points - self.center) @ self.whitening, axis=1) < _MAX_MAHALANOBIS_DISTANCE


def find_haze_layers(
    nodes: np.ndarray,
    radii: np.ndarray,
    roughness: np.ndarray,
    is_flat: np.ndarray,
    labels: np.ndarray,
    is_support: np.ndarray,
) -> list[HazeLayer]:
    """Return the layers among the components `labels` (M,) of `nodes` (M, 3). The other arrays are (M,) too."""
    sizes = count_by_label(labels)
    max_roughness = _MIN_ROUGHNESS_RATIO * np.quantile(roughness[is_support], 0.25)
    is_rough = average_by_label(roughness > max_roughness, labels) > 0.5
    # Over a forest, haze is no rougher than what lies beneath it.
    is_diffuse = is_rough | ((average_by_label(is_flat, labels) < 0.5) & (sizes < sizes.max()))
    if is_diffuse[is_support].all():
        is_diffuse &= sizes < sizes.max()
    ground = nodes[is_support & ~is_diffuse]
    diffuse_labels = np.unique(labels[is_diffuse & (sizes >= _MIN_NODE_COUNT)])
    if not len(ground) or not len(diffuse_labels):
        return []
    ground_index, ground_radii = KnnIndex(ground[:, :2]), radii[is_support & ~is_diffuse]
    layers = []
    for label in diffuse_labels:
        members = nodes[labels == label]
        distances, columns = ground_index.query_knn(members[:, :2], 8)
        if np.mean(distances[:, 0] < ground_radii[columns[:, 0]]) < 0.5:
            continue
        variances, axes = compute_principal_axes(members)
        deviations = np.sqrt(variances).clip(TINY)
        thickness = max(deviations[0], members[:, 2].std())
        is_translucent = len(members) < _MAX_TRANSLUCENT_RATIO * len(np.unique(columns))
        if not (is_translucent or is_rough[labels == label][0]):
            continue
        allowed_gap = thickness * (_MIN_GAP if is_translucent else _MIN_OPAQUE_GAP)
        if not _MIN_ASPECT_RATIO * thickness < deviations[1] > deviations[2] / _MAX_ELONGATION:
            allowed_gap = max(allowed_gap, _MIN_BLOB_GAP * np.sqrt(variances.sum()))
        gap = np.median(members[:, 2] - ground[:, 2][columns].max(1))
        if gap > allowed_gap:
            layers.append(HazeLayer(members.mean(0), axes / deviations, float(gap / allowed_gap)))
    return layers
