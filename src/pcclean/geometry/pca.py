"""Principal component analysis of point neighborhoods."""

import numpy as np

from pcclean.geometry.backend import Array
from pcclean.geometry.knn import KnnIndex

_CHUNK_POINTS = 1 << 15


def compute_principal_axes(neighborhoods: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances (..., 3) of `neighborhoods` (..., K, 3), ascending, and the axes as matrix columns."""
    variances, axes = np.linalg.eigh(_compute_covariances(neighborhoods))
    return variances.clip(0), axes


def compute_width_ratio(neighborhoods: Array) -> Array:
    """Return the approximate width over length (N,) of `neighborhoods` (N, K, 3): 0 on a line and 0.5 on a disk."""
    covariances = _compute_covariances(neighborhoods)
    trace = covariances[:, 0, 0] + covariances[:, 1, 1] + covariances[:, 2, 2]
    squared_trace = trace**2 + float(np.finfo(float).tiny)
    return ((1 - (covariances * covariances).sum((1, 2)) / squared_trace) / 2).clip(0) ** 0.5


def compute_thickness_ratio(neighborhoods: np.ndarray) -> np.ndarray:
    """Return the thickness over length (N,) of `neighborhoods` (N, K, 3): 0 on a plane and nearly 1 in a ball."""
    variances, _ = compute_principal_axes(neighborhoods)
    return np.sqrt(variances[:, 0] / (variances[:, 2] + np.finfo(float).tiny))


def estimate_normals(positions: np.ndarray, k: int = 16, queries: np.ndarray | None = None) -> np.ndarray:
    """Return unoriented unit normals of planes through the `k` of `positions` (N, 3) nearest to each of `queries`.

    The default `queries` are all `positions`.
    """
    queries = positions if queries is None else queries
    index, normals = KnnIndex(positions), np.empty((len(queries), 3))
    for start in range(0, len(queries), _CHUNK_POINTS):
        chunk = slice(start, start + _CHUNK_POINTS)
        normals[chunk] = compute_principal_axes(positions[index.query_knn(queries[chunk], k)[1]])[1][:, :, 0]
    return normals


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` (..., 3) with unit length. A zero vector stays zero."""
    lengths = np.sqrt(np.einsum("...d,...d->...", vectors, vectors))[..., None]
    return vectors / np.where(lengths > 0, lengths, 1)


def align_normals(normals: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return `normals` (N, 3), each negated if its dot product with its row of `references` (N, 3) is negative."""
    return np.where(np.einsum("nd,nd->n", normals, references)[:, None] < 0, -normals, normals)


def _compute_covariances(neighborhoods: Array) -> Array:
    offsets = neighborhoods - neighborhoods.mean(-2)[..., None, :]
    return offsets.mT @ offsets / neighborhoods.shape[-2]
