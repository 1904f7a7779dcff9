"""Recognize wires, poles, scan lines and sparse walls, whose points are far apart but not scattered at random."""

from itertools import combinations

import numpy as np

from pcclean.inference.outliers.graph import MAX_SURFACE_SCATTER, NEIGHBOR_COUNT, NeighborGraph

_LINE_POINT_COUNT, _MAX_LINE_WIDTH = 6, 0.01
_MAX_CHANCE_LINE_FRACTION = 0.05
_MAX_SHEET_SCATTER = 0.008
_LATTICE_NEIGHBOR_COUNT, _MAX_LATTICE_ERROR = 4, 0.15
_MAX_DISTANCE_STEP = 0.5
"""As a fraction of the radius. Two or three tight clusters are also collinear or coplanar, but with a larger step."""


def _find_lines(graph: NeighborGraph) -> np.ndarray:
    """Return the mask (N,) of the points of `graph` that are collinear with their five nearest neighbors."""
    is_thin = graph.measure_shapes(_LINE_POINT_COUNT)[0] < _MAX_LINE_WIDTH
    return (
        is_thin & _has_even_distances(graph.distances[:, :_LINE_POINT_COUNT]) & (len(graph.points) >= _LINE_POINT_COUNT)
    )


def find_structures(graph: NeighborGraph) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks (N,) of the points on a line or a thin sheet, and of those on a line or any surface."""
    scatter = graph.smooth_values(graph.measure_shapes()[1])
    is_mutual = graph.find_mutual_links()
    is_even = _has_even_distances(graph.distances) & (len(graph.points) > NEIGHBOR_COUNT)
    is_seed = _find_lines(graph) | (is_even & (scatter < _MAX_SHEET_SCATTER) & (is_mutual.sum(1) >= NEIGHBOR_COUNT - 1))
    is_thin = (is_seed[graph.indices[:, :3]] & is_mutual[:, :3]).any(1)
    return is_thin, is_thin | (is_even & (scatter < MAX_SURFACE_SCATTER))


def has_wires(points: np.ndarray) -> bool:
    """Return whether more of `points` (N, 3) lie on lines than chance explains."""
    return bool(_find_lines(NeighborGraph(points)).mean() > _MAX_CHANCE_LINE_FRACTION)


def find_lattice_points(points: np.ndarray) -> np.ndarray:
    """Return the mask (N,) of `points` (N, 3) that repeat at a regular step, as the beams of a sensor do."""
    graph = NeighborGraph(points)
    indices, distances = (values[:, 1 : _LATTICE_NEIGHBOR_COUNT + 1] for values in (graph.indices, graph.distances))
    offsets = points[indices] - points[:, None]
    is_midpoint = np.zeros(len(points), bool)
    for first, second in combinations(range(_LATTICE_NEIGHBOR_COUNT), 2):
        errors = np.linalg.norm(offsets[:, first] + offsets[:, second], axis=1)
        is_midpoint |= errors < _MAX_LATTICE_ERROR * distances[:, first]
    # A few adjacent midpoints occur by chance.
    is_seed = is_midpoint & (is_midpoint[indices].sum(1) >= 3)
    return is_seed | (is_seed[indices] & (distances <= graph.distances[indices, _LATTICE_NEIGHBOR_COUNT] * 1.5)).any(1)


def _has_even_distances(distances: np.ndarray) -> np.ndarray:
    return np.diff(distances[:, 1:]).max(1) < _MAX_DISTANCE_STEP * distances[:, -1]
