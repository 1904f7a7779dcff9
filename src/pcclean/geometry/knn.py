"""kNN search for arrays, and for tensors on their own device."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic

import numpy as np

from pcclean.geometry.backend import Array, get_array_namespace, is_on_gpu, to_numpy

# On macOS, pykdtree and torch each link their own OpenMP runtime, and two in one process can crash or hang.
if sys.platform == "darwin":
    from scipy.spatial import KDTree
else:
    from pykdtree.kdtree import KDTree

search_thread_context = ContextVar[Callable[[], AbstractContextManager[Any]]]("search_threads", default=nullcontext)
"""Creates the context of each large CPU search, so that a caller can raise the thread limit for searches only."""
_MAX_SMALL_SEARCH_RESULTS = 20_000
_LEAF_SIZE = 24


class KnnIndex(Generic[Array]):
    """A k-d tree over reference points that are queried more than once."""

    def __init__(self, reference: Array, eps: float = 0.0) -> None:
        """Index `reference` (N, 3). A returned neighbor may be up to `1 + eps` times as far as the exact one."""
        self._point_count = len(reference)
        self._tree: Any
        if is_on_gpu(reference):
            from pcclean.geometry.gpu_search import GpuIndex

            self._tree = GpuIndex(reference)  # type: ignore[arg-type]
        else:
            self._tree = _CpuKdTree(to_numpy(reference), eps)

    def query_knn(self, queries: Array, k: int) -> tuple[Array, Array]:
        """Return the distances and indices (Q, k) of the neighbors of `queries` (Q, 3), nearest first.

        With fewer than `k` reference points, the farthest one is repeated.
        """
        available_count = min(k, self._point_count)
        distances, indices = self._tree.query_knn(queries, available_count)
        if available_count < k:
            columns = [min(column, available_count - 1) for column in range(k)]
            return distances[:, columns], indices[:, columns]
        return distances, indices

    def query_nearest(self, queries: Array) -> tuple[Array, Array]:
        """Return the distance and index (Q,) of the nearest neighbor of each of `queries` (Q, 3)."""
        distances, indices = self.query_knn(queries, 1)
        return distances[:, 0], indices[:, 0]


def query_knn(reference: Array, queries: Array, k: int) -> tuple[Array, Array]:
    return KnnIndex(reference).query_knn(queries, k)


def query_nearest(reference: Array, queries: Array) -> tuple[Array, Array]:
    return KnnIndex(reference).query_nearest(queries)


class _CpuKdTree:
    def __init__(self, reference: np.ndarray, eps: float) -> None:
        self._dtype, self._eps = reference.dtype, eps
        self._tree = KDTree(np.ascontiguousarray(reference), _LEAF_SIZE)

    def query_knn(self, queries: Array, k: int) -> tuple[Array, Array]:
        with search_thread_context.get()() if len(queries) * k > _MAX_SMALL_SEARCH_RESULTS else nullcontext():
            distances, indices = self._tree.query(np.ascontiguousarray(to_numpy(queries), self._dtype), k, self._eps)
        to_query_type = partial(get_array_namespace(queries).asarray, device="cpu")
        distances = distances.astype(self._dtype, copy=False)
        return to_query_type(distances.reshape(-1, k)), to_query_type(indices.reshape(-1, k).astype(np.int64))
