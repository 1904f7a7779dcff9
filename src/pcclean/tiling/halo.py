"""The halo width that a patch or a tile needs for its boundary to leave no artifact."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pcclean.config import MIN_POINTS
from pcclean.geometry.backend import Array, to_numpy
from pcclean.geometry.hashing import count_unique_hashes, hash_positions, subsample_by_hash
from pcclean.geometry.knn import KnnIndex
from pcclean.geometry.morton import deduplicate_points, find_unique_indices
from pcclean.geometry.pca import compute_thickness_ratio
from pcclean.geometry.spacing import estimate_local_spacing

_QUERY_COUNT, _NEIGHBOR_COUNT = 300, 64
_THICKNESS_RATIOS, _HALO_WIDTHS = (0.4, 0.7), (7, 23)
"""Heavy noise needs a wider halo. The ratios correspond to noise of about one spacing and of three."""
_TILE_WIDTH_FACTOR = 1.15
"""A tile's halo width over a patch's, whose unit of spacing noise inflates more than a tile's coarse one."""
_POINT_COUNTS, _ANCHOR_FRACTIONS = (128, 512, 32_000, 128_000), (1, 1 / 4, 1 / 4, 1 / 16)
"""The fraction of a tile's unique points at which the local spacing is measured, by their count."""
_GRID_SIZE = 32


def estimate_halo_width(points: Array, index: KnnIndex[Array]) -> int:
    """Return the halo width, in spacings, for the unique `points` (N, 3) and their kNN `index`."""
    neighbor_indices = index.query_knn(points[:: len(points) // _QUERY_COUNT + 1], _NEIGHBOR_COUNT)[1]
    thickness_ratio = np.median(compute_thickness_ratio(to_numpy(points[neighbor_indices])))
    return round(float(np.interp(thickness_ratio, _THICKNESS_RATIOS, _HALO_WIDTHS)))


@dataclass(frozen=True)
class MinHaloWidth:
    """Lower bounds of a tile's halo width, in local spacings and in the cloud's units."""

    spacings: float = 0
    distance: float = 0


class HaloEstimator:
    """Decides which of a tile's `points` (N, 3) are in other tiles' halos, without sorting or searching all of them."""

    def __init__(self, points: np.ndarray, min_width: MinHaloWidth) -> None:
        self._points, self._min_width, self._hashes = points, min_width, hash_positions(points)
        self.unique_count, self._has_many_duplicates = count_unique_hashes(self._hashes)

    @cached_property
    def indices(self) -> np.ndarray:
        """The indices of the points, without most duplicates."""
        return find_unique_indices(self._points)[0] if self._has_many_duplicates else np.arange(len(self._points))

    @cached_property
    def index(self) -> KnnIndex[np.ndarray]:
        """The kNN index of the points at `indices`."""
        return KnnIndex(self._get_distinct_points())

    def compute_radii(self, distances: np.ndarray) -> np.ndarray:
        """Return the halo width (N,) at each point where it exceeds that point's `distances` (N,), otherwise 0."""
        fraction = float(np.interp(self.unique_count, _POINT_COUNTS, _ANCHOR_FRACTIONS))
        anchors, _ = deduplicate_points(self._points.take(subsample_by_hash(self._hashes, fraction), 0))
        if len(anchors) < MIN_POINTS:
            return np.full(len(self._points), np.inf)
        width = _TILE_WIDTH_FACTOR * estimate_halo_width(self._get_distinct_points(), self.index)
        spacing = estimate_local_spacing(anchors) * fraction**0.5
        anchor_radii = np.maximum(max(width, self._min_width.spacings) * spacing, self._min_width.distance)
        candidates = np.flatnonzero(distances < _compute_cell_maxima(self._points, anchors, anchor_radii))
        radii = np.zeros(len(self._points))
        radii[candidates] = anchor_radii[KnnIndex(anchors).query_nearest(self._points.take(candidates, 0))[1]]
        return np.where(distances < radii, radii, 0)

    def _get_distinct_points(self) -> np.ndarray:
        return self._points.take(self.indices, 0) if self._has_many_duplicates else self._points


def _compute_cell_maxima(points: np.ndarray, anchors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the maximum (N,) of the `values` of the `anchors` in each point's grid cell, or inf if it has none."""
    low, high = np.quantile(anchors, [0.01, 0.99], axis=0)
    cells_per_unit = _GRID_SIZE / ((high - low).max() or 1.0)

    def find_cells(positions: np.ndarray) -> np.ndarray:
        x, y, z = (
            ((column - start) * cells_per_unit).clip(0, _GRID_SIZE - 1).astype(np.int32)
            for column, start in zip(positions.T, low, strict=True)
        )
        return (x * _GRID_SIZE + y) * _GRID_SIZE + z

    maxima = np.zeros(_GRID_SIZE**3)
    np.maximum.at(maxima, find_cells(anchors), values)
    return np.where(maxima > 0, maxima, np.inf).take(find_cells(points))
