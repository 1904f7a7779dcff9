"""A scan as its sensor saw it: a range in each direction, with neighbors by angle instead of by distance."""

from dataclasses import dataclass

import numpy as np

from pcclean.geometry.knn import KnnIndex, query_knn
from pcclean.inference.outliers.graph import NEIGHBOR_COUNT, TINY

_MIN_SCAN_POINTS = 1000
_WINDOW_COUNT, _WINDOW_SIZE = 32, 128
_MIN_RANGE_SPREAD, _MAX_SPREAD_RATIO = 0.03, 0.6
_SAMPLE_SIZE = 2000
_NEAR_COUNT = 4
_MAX_FORESHORTENING = 3.0
"""A median above this means several returns per direction: accumulated frames, or another sensor's position."""
_MIN_SPARSITY = 1.5


def is_sensor_at_origin(points: np.ndarray) -> bool:
    """Return whether the `points` (N, 3), in Morton order, are spaced far more evenly by angle than by distance.

    That holds for a frame in its sensor's coordinates, as depth cameras and rotating lidars write it.
    """
    if len(points) < _MIN_SCAN_POINTS:
        return False
    starts = np.linspace(0, len(points) - _WINDOW_SIZE, min(_WINDOW_COUNT, len(points) // _WINDOW_SIZE), dtype=int)
    sample = points[(starts[:, None] + np.arange(_WINDOW_SIZE)).ravel()]
    ranges = np.linalg.norm(sample, axis=1).clip(TINY)
    # At one range, as on a sphere around the origin, only the outliers would tell angle from distance.
    if np.ptp(np.log(np.quantile(ranges, (0.2, 0.8)))) < _MIN_RANGE_SPREAD:
        return False

    def measure_spread(positions: np.ndarray) -> float:
        """Return the mean deviation of the logarithm of each window's spacing."""
        radii = query_knn(positions, positions, _NEAR_COUNT + 1)[0][:, -1].reshape(-1, _WINDOW_SIZE)
        log_radii = np.log(np.quantile(radii, 0.25, axis=1).clip(TINY))
        return float(np.abs(log_radii - np.median(log_radii)).mean())

    return measure_spread(sample / ranges[:, None]) < _MAX_SPREAD_RATIO * measure_spread(sample)


@dataclass(frozen=True, eq=False)
class RangeImage:
    """The N points of one scan, and the neighborhoods of the C candidates that are sparse for their range."""

    points: np.ndarray
    """(N, 3), relative to the sensor."""
    ranges: np.ndarray
    direction_index: KnnIndex[np.ndarray]
    pitch: float
    """The median distance to the nearest neighbors over the range, which is about the angle between two beams."""
    candidates: np.ndarray
    """Indices (C,) of the points with a sparsity above `_MIN_SPARSITY`."""
    sparsity: np.ndarray
    """The distance (C,) to the nearest neighbors over the one expected at that range."""
    neighbor_indices: np.ndarray
    """The nearest neighbors (C, K) by distance."""

    def query_directions(self, indices: np.ndarray, neighbor_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the angles and indices (Q, `neighbor_count`) of the beams adjacent to the points at `indices` (Q,)."""
        directions = self.points[indices] / self.ranges[indices, None]
        angles, neighbors = self.direction_index.query_knn(directions, neighbor_count + 1)
        return angles[:, 1:], neighbors[:, 1:]


def build_range_image(points: np.ndarray) -> RangeImage | None:
    """Return the image of the unique `points` (N, 3), which are in Morton order and relative to the sensor.

    The result is None if they are too few, or if they do not form a single view from there.
    """
    if len(points) < _MIN_SCAN_POINTS:
        return None
    ranges = np.linalg.norm(points, axis=1).clip(TINY)
    directions = points / ranges[:, None]
    index, direction_index = KnnIndex(points), KnnIndex(directions)

    def measure_angles(indices: np.ndarray) -> np.ndarray:
        return _average_near_distances(direction_index.query_knn(directions[indices], _NEAR_COUNT + 1)[0])

    sample = np.arange(0, len(points), len(points) // _SAMPLE_SIZE + 1)
    pitch = np.median(_average_near_distances(index.query_knn(points[sample], _NEAR_COUNT + 1)[0]) / ranges[sample])
    if pitch > _MAX_FORESHORTENING * np.median(measure_angles(sample)):
        return None

    # Neighbors in Morton order bound the distances from above, which clears most points without a search.
    indices = np.flatnonzero(_bound_near_distances(points) > _MIN_SPARSITY * pitch * ranges)
    distances, neighbor_indices = index.query_knn(points[indices], NEIGHBOR_COUNT + 1)
    relative_distances = _average_near_distances(distances) / ranges[indices]
    is_sparse = relative_distances > _MIN_SPARSITY * pitch
    indices = indices[is_sparse]
    # Where the sensor's beams are farther apart than usual, so are the points of a surface.
    sparsity = relative_distances[is_sparse] / np.maximum(pitch, measure_angles(indices) / _MIN_SPARSITY)
    return RangeImage(points, ranges, direction_index, float(pitch), indices, sparsity, neighbor_indices[is_sparse, 1:])


def _average_near_distances(distances: np.ndarray) -> np.ndarray:
    return distances[:, 1 : _NEAR_COUNT + 1].mean(1)


def _bound_near_distances(points: np.ndarray) -> np.ndarray:
    """Return an upper bound (N,) on the mean distance to the nearest neighbors, from the adjacent `points` (N, 3)."""
    total = np.zeros(len(points))
    for step in range(1, _NEAR_COUNT // 2 + 1):
        offsets = points[step:] - points[:-step]
        distances = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))
        total += np.pad(distances, (step, 0), constant_values=np.inf) + np.pad(
            distances, (0, step), constant_values=np.inf
        )
    return total / _NEAR_COUNT
