"""The definitions of point spacing, from which every length scale derives.

Local spacing is the square root of the surface area per point. Nearest-neighbor spacing is the median distance from a
point to its nearest neighbor: about half the local spacing in a uniformly random sample.
"""

import math

import numpy as np

from pcclean.config import MAX_COORDINATE, MIN_POINTS
from pcclean.geometry.backend import Array, get_array_namespace, take_rows
from pcclean.geometry.knn import KnnIndex, query_knn
from pcclean.geometry.morton import deduplicate_points

_STRIDE = 4
_NEIGHBOR_COUNT, _NEAR_RANK = 9, 4
_MAX_SAMPLE_POINTS = 20_000


def estimate_local_spacing(positions: Array) -> Array:
    """Return the local spacing (N,) of `positions` (N, 3), which must be in Morton order.

    It derives from the radius of about 32 neighbors, which spans the voids between scan lines and in random samples.
    """
    xp, sample = get_array_namespace(positions), positions[::_STRIDE]
    index = KnnIndex(sample)
    distances, neighbor_indices = index.query_knn(sample, _NEIGHBOR_COUNT)
    log_radii = xp.log(distances[:, -1] + xp.finfo(positions.dtype).tiny)
    spacing = xp.exp(log_radii[neighbor_indices].mean(1)) * math.sqrt(math.pi / (_STRIDE * _NEIGHBOR_COUNT))
    # The spacing is smooth, so a point within its preceding sample's neighborhood needs no search for a nearer one.
    sample_indices = xp.arange(len(positions), device=positions.device) // _STRIDE
    offsets = positions - take_rows(sample, sample_indices)
    is_far = xp.einsum("nd,nd->n", offsets, offsets) > take_rows(distances[:, _NEAR_RANK] ** 2, sample_indices)
    if is_far.any():
        sample_indices[is_far] = index.query_nearest(positions[is_far])[1]
    return take_rows(spacing, sample_indices)


def estimate_coarse_local_spacing(points: np.ndarray) -> np.ndarray:
    """Return the local spacing (N,) of unique `points` in Morton order from a subsample; inf if N < `MIN_POINTS`."""
    if len(points) < MIN_POINTS:
        return np.full(len(points), np.inf)
    # The squares of larger coordinates would overflow. Validation rejects them with a specific message.
    spacing = estimate_local_spacing(points[::_STRIDE].clip(-MAX_COORDINATE, MAX_COORDINATE)) / _STRIDE**0.5
    # At a discontinuity of the Morton curve, a point may be near either the preceding or the following sample.
    spacing[:-1] = np.maximum(spacing[:-1], spacing[1:])
    return spacing.repeat(_STRIDE)[: len(points)]


def estimate_nearest_neighbor_spacing(positions: np.ndarray) -> float:
    """Return the approximate nearest-neighbor spacing of `positions` (N, 3) from a strided subsample.

    Duplicates and non-finite points are ignored. The result is 0 with fewer than two unique points.
    """
    stride = 1 + len(positions) // _MAX_SAMPLE_POINTS
    sample = positions[::stride]
    sample, _ = deduplicate_points(sample[np.isfinite(sample).all(axis=1)])
    # On a surface, distances grow with the square root of the stride.
    return float(np.median(query_knn(sample, sample, 2)[0][:, 1])) / stride**0.5 if len(sample) else 0.0


def compute_spacing_and_evenness(points: np.ndarray) -> tuple[float, float] | tuple[None, None]:
    """Return the nearest-neighbor spacing of unique `points` (N, 3), and the distances' lower over upper quartile."""
    if len(points) < 2:
        return None, None
    query_indices = np.random.default_rng(0).choice(len(points), min(_MAX_SAMPLE_POINTS, len(points)), replace=False)
    distances = query_knn(points, points[np.sort(query_indices)], 2)[0][:, 1]
    lower, median, upper = np.quantile(distances, [0.25, 0.5, 0.75])
    return float(median), float(lower / upper)
