"""Interpolate between non-surface points, so that a wire remains a line and foliage a volume."""

import numpy as np

from pcclean.geometry.knn import query_knn
from pcclean.geometry.poisson_disk import select_maximal_poisson_disk

_MAX_LINKS = 5
_MAX_LINK_LENGTH = 3.0
"""In units of the nearest-neighbor distance around a point, or of its spacing if that is smaller."""
_DISK_RADIUS = 0.95
"""Relative to the requested spacing, which the median distance in a maximal Poisson disk sample then matches."""


class NonSurfaceInterpolator:
    """A neighbor graph of `points` (N, 3) with `spacing` (N,). Links are short, so separate objects stay separate."""

    def __init__(self, points: np.ndarray, spacing: np.ndarray) -> None:
        self._points = points
        distances, self._neighbor_indices = query_knn(points, points, _MAX_LINKS + 1)
        median_distances = np.median(distances[:, 1][self._neighbor_indices], axis=1)
        max_lengths = _MAX_LINK_LENGTH * np.minimum(median_distances, spacing)
        self.link_counts = (distances[:, 1 : len(points)] < max_lengths[:, None]).sum(1)
        """The number (N,) of each point's nearest neighbors that it is linked to."""

    def interpolate_points(self, is_source: np.ndarray, point_count: int) -> np.ndarray:
        """Return new points (point_count, 3) along the links of `is_source` (N,). One with no link is duplicated."""
        source_indices = np.flatnonzero(is_source)
        indices = source_indices[make_evenly_spaced_indices(len(source_indices), point_count)]
        rng = np.random.default_rng(0)
        output, link_counts = self._points[indices], self.link_counts[indices]
        for _ in range(2):
            targets = self._neighbor_indices[indices, np.ceil(rng.random(point_count) * link_counts).astype(np.int64)]
            output += (self._points[targets] - self._points[indices]) * rng.uniform(0.05, 0.45, (point_count, 1))
        return output

    def resample_links(self, is_source: np.ndarray, spacing: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask (N,) of `is_source` (N,) to keep, and new points (M, 3) on their links, `spacing` apart."""
        radius, is_kept = _DISK_RADIUS * spacing, is_source.copy()
        is_kept[is_source] = select_maximal_poisson_disk(self._points[is_source], radius, self._points[:0])
        starts, ranks = np.nonzero(np.arange(_MAX_LINKS) < (self.link_counts * is_source)[:, None])
        offsets = self._points[self._neighbor_indices[starts, ranks + 1]] - self._points[starts]
        # Candidates are a quarter of the spacing apart.
        counts = (4 * np.linalg.norm(offsets, axis=1) / spacing).astype(np.int64)
        links = np.arange(len(counts)).repeat(counts)
        fractions = (np.arange(len(links)) - (counts.cumsum() - counts)[links] + 0.5) / counts[links]
        candidates = self._points[starts[links]] + offsets[links] * fractions[:, None]
        return is_kept, candidates[select_maximal_poisson_disk(candidates, radius, self._points[is_kept])]


def make_evenly_spaced_indices(length: int, index_count: int) -> np.ndarray:
    """Return `index_count` evenly spaced indices in [0, `length`), ascending, with repeats if there are too few."""
    return (2 * np.arange(index_count) + 1) * length // (2 * index_count or 1)
