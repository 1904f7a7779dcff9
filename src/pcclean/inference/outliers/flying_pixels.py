"""Rate flying pixels: beams that straddle a depth edge, and return a range between the two surfaces."""

import numpy as np

from pcclean.inference.outliers.range_image import RangeImage

_WINDOW_BEAMS, _ADJACENT_BEAMS = 20, 8
"""The beams within about two pixels, and within one."""
_MAX_DEPTH_STEP = 3.0
"""In beam spacings. Adjacent returns of a surface differ by less, up to an incidence angle of about 70 degrees."""
_MIN_EDGE_STEPS = 6.0
"""A lower edge may be the sensor's quantization of depth."""
_MIN_SPARSITY = 2.0
_MIN_SURFACE_BEAMS = 3
"""The returns that each side of the edge must have within `_MAX_DEPTH_STEP` of each other."""
_MAX_LEVEL_BEAMS = 4
"""A point with more adjacent beams at its own range is on a surface."""
_MIN_SIDE_FRACTION = 0.55
"""Of the window's beams, those on the two surfaces. In foliage, ranges are spread evenly."""
_MAX_PLANE_RESIDUAL = 0.2
"""Relative to the spread of the window's ranges. A plane fitted to a step leaves 0.5."""


def rate_flying_pixels(image: RangeImage) -> np.ndarray:
    """Return for each candidate of `image` its depth from the closer of two surfaces over the allowed one, or 0."""
    ranges = image.ranges[image.candidates, None]
    windows = image.query_directions(image.candidates, _WINDOW_BEAMS)[1]
    steps = (image.ranges[windows] - ranges) / (_MAX_DEPTH_STEP * image.pitch * ranges)
    is_dense = np.ones(len(image.points), bool)
    is_dense[image.candidates] = False
    (far_steps, far_counts), (near_steps, near_counts) = (_find_side(s, is_dense[windows]) for s in (steps, -steps))
    is_flying = np.minimum(far_counts, near_counts) >= _MIN_SURFACE_BEAMS
    is_flying &= far_counts + near_counts >= _MIN_SIDE_FRACTION * _WINDOW_BEAMS
    is_flying &= (np.abs(steps[:, :_ADJACENT_BEAMS]) < 1).sum(1) <= _MAX_LEVEL_BEAMS
    is_flying[is_flying] = _measure_plane_residuals(image, windows[is_flying]) > _MAX_PLANE_RESIDUAL
    limits = (far_steps, near_steps, (far_steps + near_steps) / _MIN_EDGE_STEPS, image.sparsity / _MIN_SPARSITY)
    return np.where(is_flying, np.min(limits, axis=0), 0)


def _find_side(steps: np.ndarray, is_dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the least positive of `steps` (C, K) among the dense beams, and the number of beams on that surface."""
    nearest = np.where(is_dense & (steps > 0), steps, np.inf).min(1)
    return nearest, ((steps >= nearest[:, None]) & (steps < nearest[:, None] + 1.5)).sum(1)


def _measure_plane_residuals(image: RangeImage, windows: np.ndarray) -> np.ndarray:
    """Return the residual (C,) of a plane through the beams `windows` (C, K), relative to the spread of their ranges.

    On a plane, even one seen at a grazing angle, the inverse range is linear in the direction.
    """
    inverse_ranges = 1 / image.ranges[windows][..., None]
    directions = image.points[windows] * inverse_ranges
    residuals = inverse_ranges - directions @ (np.linalg.pinv(directions) @ inverse_ranges)
    return residuals.std((1, 2)) / inverse_ranges.std((1, 2))
