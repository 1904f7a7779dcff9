"""Give neighboring normals consistent signs, by contracting a signed graph."""

from typing import TYPE_CHECKING

import numpy as np
import scipy  # Its submodules load on first use, which takes time that only estimation should spend.

from pcclean.geometry.knn import query_knn

if TYPE_CHECKING:
    from scipy.sparse import coo_array, csr_array

_NEIGHBOR_COUNT = 8
_VOTE_ITERATIONS = 2
_CROSSING_PENALTY = 0.3
"""An edge along the normal may cross a thin plate or merely residual noise, so it loses this fraction of its weight."""
_MAX_RELATIVE_AREA = 25.0
"""Limits the area of an isolated point, relative to the median."""


def propagate_orientation(points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a sign (N,), a component label (N,) and an area (N,) for each of the unique `points` (N, 3).

    Within a connected component, the unit `normals` (N, 3) times their signs all point to one side of the surface.
    """
    distances, neighbor_indices = (array[:, 1:] for array in query_knn(points, points, _NEIGHBOR_COUNT + 1))
    weights = _compute_edge_weights(points, normals, distances, neighbor_indices)
    rows = np.arange(len(points)).repeat(_NEIGHBOR_COUNT)
    graph = make_symmetric_graph(rows, neighbor_indices.ravel(), weights.ravel(), len(points))
    signs, labels = solve_signed_graph(graph)
    # The first contraction joins each point through a single edge, which its other neighbors may outvote.
    for _ in range(_VOTE_ITERATIONS):
        signs = np.where(signs * (graph @ signs) < 0, -signs, signs)
    areas = np.square(distances[:, -1]) * np.pi / _NEIGHBOR_COUNT
    return signs, labels, areas.clip(max=_MAX_RELATIVE_AREA * np.median(areas))


def make_symmetric_graph(rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, node_count: int) -> csr_array:
    """Return the adjacency matrix of undirected edges (E,), in which the weights of parallel edges are summed."""
    graph = scipy.sparse.csr_array((weights, (rows.astype(np.int32), columns.astype(np.int32))), (node_count,) * 2)
    return graph + graph.T


def solve_signed_graph(graph: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return signs (N,) whose products agree with the heaviest edges of the symmetric `graph`, and component labels.

    As in Boruvka's algorithm, each cluster repeatedly joins its heaviest neighbor. Parallel edges are summed, so two
    clusters' relative sign is a vote along their entire boundary, which a single wrong edge cannot flip.
    """
    signs, labels = np.ones(graph.shape[0], np.float32), np.arange(graph.shape[0])
    edges = graph.tocoo()
    rows, columns, weights = edges.row, edges.col, edges.data
    while (is_external := (rows != columns) & (weights != 0)).any():
        node_count = int(labels.max()) + 1
        entries = weights[is_external], (rows[is_external], columns[is_external])
        edges = scipy.sparse.coo_array(entries, (node_count, node_count)).tocsr().tocoo()
        node_signs, node_labels = _join_heaviest_neighbors(edges)
        signs, labels = signs * node_signs[labels], node_labels[labels]
        rows, columns = node_labels[edges.row], node_labels[edges.col]
        weights = edges.data * node_signs[edges.row] * node_signs[edges.col]
    return signs, labels


def _join_heaviest_neighbors(edges: coo_array) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's sign within its cluster, and the cluster's label. `edges` are sorted by row."""
    node_count, magnitudes = edges.shape[0], np.abs(edges.data)
    starts = np.flatnonzero(np.diff(edges.row, prepend=-1))
    maxima = np.maximum.reduceat(magnitudes, starts).repeat(np.diff(starts, append=len(magnitudes)))
    heaviest = np.flatnonzero(magnitudes == maxima)
    heaviest = heaviest[np.diff(edges.row[heaviest], prepend=-1) > 0]
    # Node i + node_count is node i negated, so a negative edge joins a node to its neighbor's negation.
    sources, targets = edges.row[heaviest], edges.col[heaviest] + node_count * (edges.data[heaviest] < 0)
    sources, targets = np.r_[sources, sources + node_count], np.r_[targets, (targets + node_count) % (2 * node_count)]
    forest = scipy.sparse.coo_array((np.ones(len(sources)), (sources, targets)), (2 * node_count,) * 2)
    positive, negative = scipy.sparse.csgraph.connected_components(forest, directed=False)[1].reshape(2, -1)
    labels = np.unique(np.minimum(positive, negative), return_inverse=True)[1].astype(np.int32)
    return np.where(positive <= negative, 1, -1).astype(np.float32), labels


def _compute_edge_weights(
    points: np.ndarray, normals: np.ndarray, distances: np.ndarray, neighbor_indices: np.ndarray
) -> np.ndarray:
    """Return weights (N, K) that are positive where two normals point to the same side of the surface.

    One normal is reflected in the plane that bisects the edge (Xie et al. 2003). Unlike a plain dot product, this also
    holds around a sharp edge and between the faces of a thin plate.
    """
    normals, weights = normals.astype(np.float32), np.empty(distances.shape, np.float32)
    for column, indices in enumerate(neighbor_indices.T):
        directions = ((points.take(indices, 0) - points) / (distances[:, column, None] + 1e-300)).astype(np.float32)
        neighbor_normals = normals.take(indices, 0)
        crossing = np.einsum("nd,nd->n", normals, directions) * np.einsum("nd,nd->n", neighbor_normals, directions)
        cosines = np.einsum("nd,nd->n", normals, neighbor_normals)
        agreement = cosines - 2 * crossing
        weights[:, column] = agreement * agreement * agreement * (1 - _CROSSING_PENALTY * np.abs(crossing))
    return weights
