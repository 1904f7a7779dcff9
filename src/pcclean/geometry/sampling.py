"""Strided, farthest-point and Poisson disk subsampling."""

import numpy as np

from pcclean.geometry.backend import Array
from pcclean.geometry.knn import KDTree, query_knn

GROUP_STRIDE = 4
_GROUP_SIZE = 6


def group_points(points: Array) -> Array:
    """Return the indices (N / 4, 6) of the points nearest to every fourth of `points` (N, 3), in Morton order.

    The groups overlap, so that nearly every point contributes to a centroid.
    """
    return query_knn(points, points[::GROUP_STRIDE], _GROUP_SIZE)[1]


def sample_farthest_points(positions: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the indices (sample_count,) of a farthest-point sample, starting farthest from the centroid."""
    coordinates = np.ascontiguousarray(positions.T)
    squared_distances = np.square(coordinates - coordinates.mean(1, keepdims=True)).sum(0)
    indices = np.empty(sample_count, np.int64)
    for step in range(sample_count):
        indices[step] = squared_distances.argmax()
        offsets = coordinates - coordinates[:, indices[step], None]
        to_latest = np.square(offsets).sum(0)
        squared_distances = np.minimum(squared_distances, to_latest) if step else to_latest
    return indices


def select_poisson_disk(positions: np.ndarray, radius: float, expected_count: int) -> np.ndarray:
    """Return the indices of a nearly maximal subset of `positions` (N, 3) with pairwise distances >= `radius`.

    `positions` must be in random order. `expected_count`, the approximate result size, sets the first batch size.
    """
    selected = np.empty(0, np.int64)
    start, batch_size = 0, max(1, expected_count // 2)
    while start < len(positions):
        candidates = np.arange(start, min(start + batch_size, len(positions)))
        if len(selected):
            distances = KDTree(positions[selected]).query(positions[candidates], distance_upper_bound=radius)[0]
            candidates = candidates[np.isinf(distances)]
        if len(candidates):
            distances, neighbor_indices = query_knn(positions[candidates], positions[candidates], 5)
            conflicts = (distances < radius) & (neighbor_indices < np.arange(len(candidates))[:, None])
            selected = np.concatenate([selected, candidates[~conflicts.any(1)]])
        start, batch_size = start + batch_size, batch_size * 3 // 2 + 1
    return selected
