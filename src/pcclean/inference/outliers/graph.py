"""Connected components and shape measures of neighborhoods, shared by the outlier rules."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from pcclean.geometry.knn import KnnIndex

NEIGHBOR_COUNT = 8
TINY = 1e-300
MAX_SURFACE_SCATTER = 0.03
"""The scatter of a surface whose noise is about 0.6 spacings of its sample."""


class NeighborGraph:
    """The `NEIGHBOR_COUNT` nearest neighbors of each of `points` (N, 3). Column 0 is the point itself."""

    def __init__(self, points: np.ndarray) -> None:
        self.points, self.index = points, KnnIndex(points)
        self.distances, self.indices = self.index.query_knn(points, NEIGHBOR_COUNT + 1)
        self.radii = self.distances[:, -1].clip(TINY)

    def smooth_values(self, values: np.ndarray) -> np.ndarray:
        """Return the mean (N,) of `values` (N,) over each neighborhood."""
        return values[self.indices].mean(1)

    def find_mutual_links(self) -> np.ndarray:
        """Return the mask (N, K) of the neighbors that have the point among their own neighbors."""
        return self.distances <= self.radii[self.indices]

    def label_components(self, is_link: np.ndarray) -> np.ndarray:
        """Return the connected component (N,) of each point in the graph of the neighbors in `is_link` (N, K)."""
        point_count, column_count = self.indices.shape
        targets = np.where(is_link, self.indices, np.arange(point_count)[:, None]).ravel()
        row_starts = np.arange(point_count + 1) * column_count
        matrix = csr_array((np.ones(len(targets)), targets, row_starts), shape=(point_count, point_count))
        return connected_components(matrix, directed=False)[1]

    def measure_shapes(self, column_count: int = NEIGHBOR_COUNT + 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the width and the scatter (N,) of the first `column_count` points of each neighborhood.

        Both are ratios of variances. The width is 0 on a line, and the scatter is 0 on a line or a plane and 1/9 in a
        ball. They derive from the invariants of the covariance matrix, which cost far less than its eigenvalues.
        """
        indices = np.ascontiguousarray(self.indices[:, :column_count].T)
        x, y, z = (((axis[indices] - axis) / self.radii).astype(np.float32) for axis in self.points.T.copy())
        for offsets in (x, y, z):
            offsets -= offsets.mean(0)
        pairs = ((x, x), (y, y), (z, z), (x, y), (x, z), (y, z))
        xx, yy, zz, xy, xz, yz = (np.einsum("kn,kn->n", *pair).astype(np.float64) for pair in pairs)
        trace = xx + yy + zz + 1e-30
        minors = xx * yy + xx * zz + yy * zz - xy**2 - xz**2 - yz**2
        determinant = xx * (yy * zz - yz**2) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
        return minors / trace**2, determinant / (trace * (minors.clip(0) + 1e-4 * trace**2))


def average_by_label(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return for each of `labels` (N,) the mean of the `values` (N,) that have the same label."""
    return np.bincount(labels, values)[labels] / count_by_label(labels)


def count_by_label(labels: np.ndarray) -> np.ndarray:
    """Return for each of `labels` (N,) the number of points with the same label."""
    return np.bincount(labels)[labels]
