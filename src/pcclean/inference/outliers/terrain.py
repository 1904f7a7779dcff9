"""Locate points relative to the ground, in a cloud that has one.

Nothing real lies below the ground, while trees, poles and wires stand above it with few points to connect them.
"""

import numpy as np

from pcclean.geometry.knn import query_knn
from pcclean.inference.outliers.support import Support

_MAX_LEVEL_SLOPE = 0.5
"""The height range of a level neighborhood over its radius, which is a slope of about 15 degrees."""
_MIN_LEVEL_FRACTION = 0.2
"""Of all nodes. On a sphere, 3% are level."""
_MAX_FOREST_ASPECT = 0.4
"""The height over the width of a forest seen from the air, which has few level surfaces."""
_MIN_DEPTH_SPACINGS, _MIN_DEPTH_RANGES = 1.0, 5.0
_MIN_DEPTH_DEVIATIONS = 4.0
"""Below the lowest node nearby, which noise has already lowered by about two standard deviations."""
_FLOOR_NODE_COUNT, _MAX_FLOOR_SPACINGS = 3, 0.5
_MAX_GROUND_SLOPE = 0.5
_COLUMN_NODE_COUNT, _SURROUNDING_NODE_COUNT, _COARSE_STRIDE = 16, 64, 32


class Terrain:
    """The ground and what stands on it, for a `support` whose z axis points up."""

    def __init__(self, support: Support) -> None:
        self._support, self._nodes = support, support.graph.points
        # The extremes are left out, because a node may itself be an outlier.
        low, high = np.sort(self._nodes[:, 2][support.graph.indices], axis=1)[:, [2, -3]].T
        # So may several, in a dense cluster, which the adjacent neighborhoods reveal.
        neighbor_indices = support.graph.indices
        height_ranges = np.sort((high - low)[neighbor_indices], axis=1)[:, 3]
        low = np.sort(low[neighbor_indices], axis=1)[:, -3]
        self.min_heights = low - np.maximum(_MIN_DEPTH_SPACINGS * support.spacing, _MIN_DEPTH_RANGES * height_ranges)
        """The height (M,) below which a point cannot belong to the surface around each node."""
        self._coarse_indices = np.flatnonzero(support.is_support)[::_COARSE_STRIDE]

    def find_underground_points(self, points: np.ndarray) -> np.ndarray:
        """Return the mask (N,) of `points` (N, 3) that a surface covers, with no support beside or below them."""
        support, nodes = self._support, self._nodes
        node_indices = np.flatnonzero(support.is_support & (nodes[:, 2] >= self.min_heights))
        distances, columns = query_knn(nodes[node_indices, :2], points[:, :2], _COLUMN_NODE_COUNT)
        columns = node_indices[columns]
        lowest = columns[np.arange(len(points)), nodes[:, 2][columns].argmin(1)]
        depths = nodes[lowest, 2] - points[:, 2]
        is_covered = distances[:, 0] < support.radii[lowest]
        is_covered &= depths > _MIN_DEPTH_DEVIATIONS * support.roughness[columns].mean(1)
        is_underground = np.zeros(len(points), bool)
        is_underground[is_covered] = self._is_cover_ground(points[is_covered], columns[is_covered], lowest[is_covered])
        return is_underground

    def find_object_layer_points(self, points: np.ndarray) -> np.ndarray:
        """Return the mask (N,) of `points` (N, 3) between the lowest and highest support within about 35 spacings."""
        heights = _query_column_heights(points, self._nodes[self._coarse_indices])
        return (points[:, 2] > heights.min(1)) & (points[:, 2] < heights.max(1))

    def _is_cover_ground(self, points: np.ndarray, columns: np.ndarray, lowest: np.ndarray) -> np.ndarray:
        """Return whether the nodes `columns` (N, K) above `points` (N, 3) are the ground, and not a roof or a canopy.

        `lowest` (N,) is the lowest of each row of `columns`. The surroundings extend to about 70 spacings.
        """
        is_surface, nodes = self._support.is_surface, self._nodes
        distances, nearest = query_knn(nodes[self._coarse_indices, :2], points[:, :2], _SURROUNDING_NODE_COUNT)
        surroundings = self._coarse_indices[nearest]
        heights = nodes[surroundings, 2]
        min_distances = distances[:, -1:] / 4
        max_drops = _MAX_GROUND_SLOPE * np.maximum(distances, min_distances)
        is_elevated = (nodes[lowest, 2:] - heights > max_drops).sum(1) >= 2
        is_below_all = (points[:, 2:] < heights - max_drops[:, :1]).all(1) & (is_surface[surroundings].mean(1) > 0.25)
        # Under trees, the ground shows as several lowest nodes at one height.
        floor_heights = np.sort(nodes[columns, 2], axis=1)[:, :_FLOOR_NODE_COUNT]
        has_floor = np.ptp(floor_heights, axis=1) < _MAX_FLOOR_SPACINGS * self._support.spacing[lowest]
        return is_below_all | (~is_elevated & (has_floor | (is_surface[columns].mean(1) > 0.5)))


def find_terrain(support: Support) -> Terrain | None:
    """Return the terrain of `support`, or None unless it is level enough for z to be the vertical."""
    graph = support.graph
    neighbor_indices, radii = graph.indices[::4], graph.radii[::4]
    neighbor_heights = graph.points[neighbor_indices, 2]
    slopes = np.ptp(neighbor_heights, axis=1) / radii
    is_level = support.is_surface[::4] & (slopes < _MAX_LEVEL_SLOPE)
    if is_level.mean() > _MIN_LEVEL_FRACTION:
        return Terrain(support)
    *widths, height = graph.points[support.is_support].std(0)
    return Terrain(support) if height < _MAX_FOREST_ASPECT * min(widths) and support.is_vegetation() else None


def find_low_points(points: np.ndarray, surroundings: np.ndarray) -> np.ndarray:
    """Return the mask (N,) of `points` (N, 3) below the median of the `surroundings` (M, 3) nearest in x and y."""
    return points[:, 2] < np.median(_query_column_heights(points, surroundings), axis=1)


def _query_column_heights(points: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the heights (N, K) of the `reference` points (M, 3) nearest to `points` (N, 3) in x and y."""
    return reference[:, 2][query_knn(reference[:, :2], points[:, :2], _COLUMN_NODE_COUNT)[1]]
