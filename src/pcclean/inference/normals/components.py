"""Decide which side of each connected surface is outside, also for a surface that spans several tiles."""

from functools import cached_property

import numpy as np

from pcclean.geometry.hashing import hash_positions
from pcclean.inference.normals.propagation import make_symmetric_graph, solve_signed_graph
from pcclean.outcome import Columns
from pcclean.tiling.partition import Box

_BOUNDARY_WIDTH, _BOUNDARY_STRIDE = 3.0, 8
"""Adjacent tiles compare normals at one in `_BOUNDARY_STRIDE` points within this many spacings of the boundary."""
_MIN_LEVEL_COSINE = 0.9
_MIN_GROUND_FRACTION, _GROUND_WEIGHT = 0.2, 4.0
"""A surface is ground if its upward level area exceeds the downward by this fraction of the total, or the reverse."""
_CENTER_WEIGHT, _DEFAULT_DIRECTION = 0.01, np.array([1e-4, 2e-4, 1e-3])
"""A plane has no outside, so it faces away from the cloud's center, or along this direction if it contains it."""
_FIRST_SIGNED_MOMENT = 5
"""The moments from this column on are linear in the normals."""


def compute_moments(
    offsets: np.ndarray, normals: np.ndarray, areas: np.ndarray, reference_signs: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the area-weighted sums (C, 11) that `compute_outward_signs` needs, for the components in `labels` (N,).

    `offsets` (N, 3) are relative to the cloud's center. `reference_signs` (N,) is 1 or -1 where a normal is known to
    be right or reversed, and otherwise 0. The moments of a component's parts add up to its own.
    """
    terms = (
        np.ones_like(areas),
        np.einsum("nd,nd->n", offsets, offsets),
        *offsets.T,
        *normals.T,
        np.einsum("nd,nd->n", offsets, normals),
        normals[:, 2] * (np.abs(normals[:, 2]) > _MIN_LEVEL_COSINE),
        reference_signs,
    )
    return np.column_stack([np.bincount(labels, term * areas) for term in terms])


def compute_outward_signs(moments: np.ndarray) -> np.ndarray:
    """Return the sign (C,) that makes each component's normals agree with its references, or point up or outward."""
    means = moments / (moments[:, :1] + 1e-300)
    squared_distances, centroids, mean_normals = means[:, 1], means[:, 2:5], means[:, 5:8]
    fluxes, level_fractions, votes = means[:, 8:].T
    variances = squared_distances - np.vecdot(centroids, centroids)
    variances = variances.clip(1e-12 * squared_distances)
    radii = np.sqrt(variances) + 1e-300
    # By the divergence theorem, the flux of the offset from the centroid is positive for outward normals.
    scores = (fluxes - np.vecdot(centroids, mean_normals)) / radii
    scores += _GROUND_WEIGHT * (level_fractions - level_fractions.clip(-_MIN_GROUND_FRACTION, _MIN_GROUND_FRACTION))
    scores += _CENTER_WEIGHT * fluxes / (np.sqrt(squared_distances) + 1e-300) + mean_normals @ _DEFAULT_DIRECTION
    evidence = np.where(votes, votes, scores)
    return np.where(evidence < 0, -1.0, 1.0)


def describe_boundary(
    positions: np.ndarray,
    normals: np.ndarray,
    areas: np.ndarray,
    labels: np.ndarray,
    moments: np.ndarray,
    is_core: np.ndarray,
    box: Box,
) -> tuple[np.ndarray, Columns]:
    """Return an ID (C,) for each component of a tile, and the description that `ComponentMerger` takes.

    The ID is 0 for a component that does not reach the boundary of `box`. `positions` (N, 3) are the input's, which
    are identical in adjacent tiles.
    """
    keys = hash_positions(positions)
    overshoots = np.maximum(box.low - positions, positions - box.high)
    distances = np.abs(overshoots.max(1))
    is_sampled = (distances < _BOUNDARY_WIDTH * np.sqrt(areas)) & (keys % _BOUNDARY_STRIDE == 0)
    # A core point belongs to one tile, so its key identifies its component in the whole cloud.
    ids = np.zeros(len(moments), np.uint64)
    np.maximum.at(ids, labels[is_core], keys[is_core])
    ids *= np.bincount(labels[is_sampled], minlength=len(ids)) > 0
    is_sampled &= ids[labels] > 0
    return ids, {
        "ids": ids[ids > 0],
        "moments": moments[ids > 0],
        "sample_ids": ids[labels[is_sampled]],
        "sample_keys": keys[is_sampled],
        "sample_normals": normals[is_sampled].astype(np.float16),
    }


class ComponentMerger:
    """Joins the components of adjacent tiles. It holds a few tens of kilobytes per tile."""

    def __init__(self) -> None:
        self._boundaries: dict[int, Columns] = {}

    def add_tile(self, tile_index: int, boundary: Columns | None) -> None:
        """Store the `boundary` from `describe_boundary`, replacing any earlier one of that tile."""
        if boundary:
            self._boundaries[tile_index] = boundary

    def get_signs(self, component_ids: np.ndarray) -> np.ndarray:
        """Return the factor (N,) for the normals with `component_ids` (N,). Every tile must have been added."""
        ids, signs = self._solution
        return signs[np.searchsorted(ids, component_ids)]

    @cached_property
    def _solution(self) -> tuple[np.ndarray, np.ndarray]:
        """The ascending component IDs, starting with 0, and their signs."""
        boundaries = [boundary for boundary in self._boundaries.values() if len(boundary["ids"])]
        if not boundaries:
            return np.zeros(1, np.uint64), np.ones(1, np.int8)
        columns = {name: np.concatenate([boundary[name] for boundary in boundaries]) for name in boundaries[0]}
        id_order, key_order = columns["ids"].argsort(), columns["sample_keys"].argsort()
        ids, moments = columns["ids"][id_order], columns["moments"][id_order]
        matches = np.flatnonzero(np.diff(columns["sample_keys"][key_order]) == 0)
        pairs = key_order[np.stack([matches, matches + 1])]
        weights = np.vecdot(*columns["sample_normals"][pairs].astype(np.float32))
        rows, other_rows = np.searchsorted(ids, columns["sample_ids"][pairs])
        signs, labels = solve_signed_graph(make_symmetric_graph(rows, other_rows, weights, len(ids)))
        moments[:, _FIRST_SIGNED_MOMENT:] *= signs[:, None]
        merged_moments = np.column_stack([np.bincount(labels, column) for column in moments.T])
        signs = signs * compute_outward_signs(merged_moments)[labels]
        return np.insert(ids, 0, 0), np.insert(signs, 0, 1).astype(np.int8)
