"""Detect the outliers of one tile, with or without a network's opinion."""

import numpy as np

from pcclean.config import MIN_POINTS
from pcclean.geometry.knn import KnnIndex
from pcclean.inference.outliers.graph import NEIGHBOR_COUNT
from pcclean.inference.outliers.score import score_outliers
from pcclean.inference.outliers.terrain import find_low_points
from pcclean.outcome import Columns, TileResult
from pcclean.tiling.store import Tile

_NETWORK_GATE_SCORE = 0.1
"""The network counts in full from this geometric score, a third of the allowed gap, or if the point is isolated."""
_MIN_NETWORK_PROBABILITY, _MIN_ISOLATION = 0.5, 2.5
"""The distance to the nearest neighbor, over the neighbors' distance to their second."""
_NETWORK_EXPONENT = 4
"""At the default threshold, a network must be 84% certain. Its marginal labels are mostly the fringe of a surface."""
_MAX_SURROUNDING_POINTS = 30_000


def score_tile(tile: Tile) -> np.ndarray:
    """Return the score (N,) of each row of `tile` from geometry and sensor data, for use before any network runs."""
    return score_outliers(tile.cloud, tile.unique)


def build_outlier_columns(
    tile: Tile, scores: np.ndarray, threshold: float, network_probabilities: np.ndarray | None = None
) -> Columns:
    """Return `outlier_score`, `is_outlier` and `is_low_outlier` for all N rows of `tile`.

    `scores` (N,) come from `score_tile`, and `network_probabilities` (N,) are those of `PointClass.OUTLIER`.
    """
    if network_probabilities is not None:
        weights = (scores / _NETWORK_GATE_SCORE).clip(max=1)
        indices = np.flatnonzero((network_probabilities > _MIN_NETWORK_PROBABILITY) & (weights < 1))
        if len(indices):
            weights[indices[_find_isolated_points(tile.unique.points, tile.cloud.positions[indices])]] = 1
        scores = np.maximum(scores, network_probabilities**_NETWORK_EXPONENT * weights)
    scores = scores.astype(np.float32)
    is_outlier, is_low = scores > threshold, np.zeros(len(scores), bool)
    if is_outlier.any() and not is_outlier.all():
        positions, inlier_indices = tile.cloud.positions, np.flatnonzero(~is_outlier)
        surroundings = positions[inlier_indices[:: len(inlier_indices) // _MAX_SURROUNDING_POINTS + 1]]
        is_low[is_outlier] = find_low_points(positions[is_outlier], surroundings)
    return {"outlier_score": scores, "is_outlier": is_outlier, "is_low_outlier": is_low}


def detect_tile_outliers(tile: Tile, threshold: float) -> TileResult:
    """Return the result of a run that finds the outliers of `tile` and displaces nothing."""
    columns = build_outlier_columns(tile, score_tile(tile), threshold)
    columns |= {"position": tile.cloud.positions, "displacement": np.zeros(len(tile.cloud))}
    return TileResult(tile.drop_halo(columns), 0.0, "cpu")


def _find_isolated_points(points: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the mask (Q,) of `queries` (Q, 3), among the unique `points`, that are far from dense neighbors."""
    if len(points) < MIN_POINTS:
        return np.zeros(len(queries), bool)
    index = KnnIndex(points)
    distances, neighbors = index.query_knn(queries, NEIGHBOR_COUNT + 1)
    neighbor_distances = index.query_knn(points[neighbors[:, 1:].ravel()], 3)[0][:, 2].reshape(len(queries), -1)
    return distances[:, 1] > _MIN_ISOLATION * np.median(neighbor_distances, axis=1)
