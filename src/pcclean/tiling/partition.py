"""A k-d partition of space into one box per tile."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pcclean.geometry.morton import deduplicate_points
from pcclean.geometry.spacing import estimate_coarse_local_spacing

_SAMPLE_POINTS_PER_BOX = 4000
"""Enough to balance the boxes within 2%."""


@dataclass(frozen=True, eq=False)
class Box:
    """An axis-aligned box that includes `low` (3,) and excludes `high` (3,). An unbounded side is at infinity."""

    low: np.ndarray
    high: np.ndarray

    @property
    def has_boundary(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    def compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the Chebyshev distance (N,) of `points` (N, 3) from the box; inside, minus that from its boundary."""
        distances = np.full(len(points), -np.inf)
        for values, low, high in zip(points.T, self.low, self.high, strict=True):
            if low > -np.inf:
                np.maximum(distances, low - values, out=distances)
            if high < np.inf:
                np.maximum(distances, values - high, out=distances)
        return distances

    def close_toward(self, inside: np.ndarray, outside: np.ndarray) -> Box:
        """Return the box with each unbounded side midway between `inside` (N, 3) and any of `outside` (M, 3) beyond."""
        low, high = inside.min(axis=0), inside.max(axis=0)
        below = outside.max(axis=0, where=outside < low, initial=-np.inf)
        above = outside.min(axis=0, where=outside > high, initial=np.inf)
        return Box(
            np.where(np.isinf(self.low), (low + below) / 2, self.low),
            np.where(np.isinf(self.high), (high + above) / 2, self.high),
        )

    def split(self, axis: int, position: float) -> tuple[Box, Box]:
        """Return the boxes below and above the plane at `position` on `axis`."""
        on_axis = np.arange(3) == axis
        below = Box(self.low, np.where(on_axis, position, self.high))
        return below, Box(np.where(on_axis, position, self.low), self.high)


@dataclass(frozen=True)
class _SplitNode:
    """A split plane. Each child is another node or the index of a box."""

    axis: int
    position: float
    below: _SplitNode | int
    above: _SplitNode | int


class KdPartition:
    """About `box_count` boxes that cover all of space, with equal numbers of the unique points of `sample` (N, 3)."""

    def __init__(self, sample: np.ndarray, box_count: int) -> None:
        space = Box(np.full(3, -np.inf), np.full(3, np.inf))
        self._root: _SplitNode | int
        if box_count == 1:
            self.boxes, self._root = [space], 0
            return
        sample, _ = deduplicate_points(sample[:: max(1, len(sample) // (_SAMPLE_POINTS_PER_BOX * box_count))])
        self.boxes, self._points_per_box = [], max(1, len(sample) / box_count)
        self._root = self._build_subtree(space, sample, estimate_coarse_local_spacing(sample))

    def query_boxes(self, points: np.ndarray, radii: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield, in order, each box index with the indices of the `points` (N, 3) within `radii` (N,) of that box.

        A point with radius 0 matches exactly one box. Boxes that match no point are skipped.
        """
        columns, stack = np.ascontiguousarray(points.T), [(self._root, np.arange(len(points)))]
        while stack:
            node, indices = stack.pop()
            if not len(indices):
                continue
            if isinstance(node, int):
                yield node, indices
                continue
            offsets, limits = columns[node.axis].take(indices) - node.position, radii.take(indices)
            stack += [(node.above, indices[offsets >= -limits]), (node.below, indices[offsets < limits])]

    def _build_subtree(self, box: Box, points: np.ndarray, spacing: np.ndarray) -> _SplitNode | int:
        box_count = round(len(points) / self._points_per_box)
        if box_count < 2:
            self.boxes.append(box)
            return len(self.boxes) - 1
        axis, position = _select_split_plane(points, spacing, (box_count // 2) / box_count)
        is_below = points[:, axis] < position
        halves = zip(box.split(axis, position), (is_below, ~is_below), strict=True)
        children = (self._build_subtree(half, points[mask], spacing[mask]) for half, mask in halves)
        return _SplitNode(axis, position, *children)


def _select_split_plane(points: np.ndarray, spacing: np.ndarray, fraction: float) -> tuple[int, float]:
    """Return the axis and position of a plane with `fraction` of `points` (N, 3) below it.

    Of the three candidates, it has the fewest points within `spacing` (N,), so that it does not lie in a floor or wall.
    """
    candidates = []
    for axis, values in enumerate(points.T):
        above_minimum = values[values > values.min()]
        if len(above_minimum):
            position = max(np.quantile(values, fraction, method="higher"), above_minimum.min())
            candidates.append((np.count_nonzero(np.abs(values - position) < spacing), axis, float(position)))
    return min(candidates)[1:]
