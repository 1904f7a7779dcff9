"""An oriented bounding box (OBB) tree for minimum-distance queries over triangles or points."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from pcclean.geometry.pca import compute_principal_axes
from pcclean.parallel import Mapper

_PAIRS_PER_CHUNK = 16_384
"""With smaller chunks, threads contend for the GIL; larger chunks exceed the cache."""
_MAX_PCA_POINTS = 64
_PairDistance = Callable[[np.ndarray, np.ndarray], np.ndarray]


class ObbTree:
    """A balanced binary tree of oriented boxes around items (N, vertex_count, 3), for batched queries.

    A box is (5, 3): its center, three axes, and its half extents. Unlike axis-aligned boxes, boxes aligned with the
    surface give tight bounds for slivers and for distant queries.
    """

    def __init__(self, items: np.ndarray, leaf_size: int) -> None:
        from scipy.spatial import KDTree

        depth = ((len(items) - 1) // leaf_size).bit_length()
        # Some items are duplicated, so that a median-split k-d tree divides every node into equal halves.
        padded_count = -(-len(items) // 2**depth) * 2**depth
        indices = np.arange(padded_count) * len(items) // padded_count
        indices = indices[KDTree(items.mean(axis=1)[indices], leafsize=padded_count >> depth).indices]
        vertices = items.take(indices, axis=0)
        self._leaves = indices.reshape(2**depth, -1)
        self._levels = [_fit_boxes(vertices.reshape(2**level, -1, 3)) for level in range(1, depth + 1)]

    def query_min_distance(
        self,
        initial_guesses: np.ndarray,
        measure_items: _PairDistance,
        measure_boxes: _PairDistance,
        mapper: Mapper = map,
    ) -> np.ndarray:
        """Return each query's minimum (Q,) of `measure_items(query_indices, item_indices)` over all items.

        `initial_guesses` (Q,) are item indices. `measure_boxes(query_indices, boxes)` must be a lower bound.
        """
        minima = np.empty(len(initial_guesses))

        def search_chunk(start: int) -> None:
            queries = np.arange(start, min(start + _PAIRS_PER_CHUNK, len(minima)))
            minima[queries] = measure_items(queries, initial_guesses[queries])
            stack = [(0, queries, np.zeros_like(queries))]
            while stack:
                level, queries, nodes = stack.pop()
                if len(queries) > _PAIRS_PER_CHUNK:
                    halves = zip(np.array_split(queries, 2), np.array_split(nodes, 2), strict=True)
                    stack += [(level, *half) for half in halves]
                elif level < len(self._levels):
                    queries, nodes = queries.repeat(2), (2 * nodes[:, None] + (0, 1)).ravel()
                    is_candidate = measure_boxes(queries, self._levels[level].take(nodes, axis=0)) < minima[queries]
                    stack.append((level + 1, queries[is_candidate], nodes[is_candidate]))
                else:
                    for items in self._leaves[nodes].T:
                        np.minimum.at(minima, queries, measure_items(queries, items))

        list(mapper(search_chunk, range(0, len(minima), _PAIRS_PER_CHUNK)))
        return minima


def concatenate_contiguous(*arrays: np.ndarray) -> np.ndarray:
    """Concatenate `arrays` along axis 1 in C order, without which every `take` would copy the whole array."""
    return np.ascontiguousarray(np.concatenate(arrays, axis=1))


def compute_squared_box_distances(vertices: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return lower bounds (N,) on the squared distance from the hulls of `vertices` (N, V, 3) to `boxes` (N, 5, 3).

    They are exact for V = 1.
    """
    local = [np.einsum("nij,nj->ni", boxes[:, 1:4], vertex - boxes[:, 0]) for vertex in vertices.transpose(1, 0, 2)]
    separations = (np.maximum(reduce(np.minimum, local), -reduce(np.maximum, local)) - boxes[:, 4]).clip(0)
    return np.einsum("ni,ni->n", separations, separations)


def _fit_boxes(groups: np.ndarray) -> np.ndarray:
    """Return bounding boxes (G, 5, 3) along the principal axes of `groups` (G, K, 3)."""
    # Any axes give a valid box, so those of a subsample suffice.
    sample = groups[:, :: groups.shape[1] // _MAX_PCA_POINTS + 1]
    means, axes = sample.mean(axis=1, keepdims=True), compute_principal_axes(sample)[1].mT
    local = axes @ (groups - means).mT
    low, high = local.min(axis=2)[:, None], local.max(axis=2)[:, None]
    return concatenate_contiguous(means + (low + high) / 2 @ axes, axes, (high - low) / 2)
