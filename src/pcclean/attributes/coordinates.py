"""Decide whether a cloud's x and y are linear or geographic, from its header and its values."""

import numpy as np

from pcclean.cloud import Header
from pcclean.errors import InputError
from pcclean.formats.precision import count_exact_decimals
from pcclean.geometry.knn import query_knn

# Ratios of height to width. In degrees, 1000 is a relief of 1 m in 110 m; in meters, a wire 10 m tall and 1 cm wide.
_CERTAIN_ASPECT, _SUSPECT_ASPECT, _MIN_ASPECT = 1000, 200, 2
# The same for a height field, which in linear units would have that mean slope.
_CERTAIN_TERRAIN_ASPECT, _SUSPECT_TERRAIN_ASPECT = 50, 10
# Distances from the origin, in widths.
_FAR_OFFSET, _VERY_FAR_OFFSET = 100, 1000
_MAX_TERRAIN_ROUGHNESS = 0.25
"""The height difference between horizontal neighbors, as a fraction of that between arbitrary points."""
_MIN_TERRAIN_POINTS = 32


class AmbiguousCoordinatesError(InputError):
    """x and y may be degrees or linear units, and the `coordinates` option must say which."""

    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"x and y may be longitude and latitude in degrees ({evidence}): "
            "specify --coordinates geographic or --coordinates linear"
        )


def is_within_geographic_range(positions: np.ndarray) -> bool:
    """Return whether x and y of `positions` (N, 3) are in the range of longitude and latitude, in either order."""
    max_magnitudes = np.abs(positions[:, :2]).max(axis=0, initial=0)
    return bool(max_magnitudes.max() <= 360 and max_magnitudes.min() <= 90)


def compute_robust_bounds(sample: np.ndarray) -> np.ndarray:
    """Return the bounds (2, 3) of `sample` (N, 3) without a few outliers, zeros or no-data values."""
    return np.percentile(sample, (1, 99), axis=0, method="nearest")


def are_coordinates_geographic(sample: np.ndarray, header: Header | None) -> bool:
    """Return whether the finite `sample` (N, 3) of a cloud is geographic. Raise if the evidence is ambiguous."""
    bounds = compute_robust_bounds(sample)
    # Reprojected files often keep a stale geographic CRS, which the range of their coordinates reveals.
    if not is_within_geographic_range(bounds):
        return False
    extent = bounds[1] - bounds[0]
    width, height = extent[:2].max(), extent[2]
    description = f"they span {width:.2g} near {bounds[0, 0]:.5g}, {bounds[0, 1]:.5g} while z spans {height:.3g}"
    if header and header.geographic_evidence:
        if width > 2 and 0 < height < _MIN_ASPECT * width:
            raise AmbiguousCoordinatesError(f"{header.geographic_evidence}, but {description}")
        return True
    if len(sample) < 3 or not extent[:2].min() > 0 or not height > _MIN_ASPECT * width:
        return False

    aspect, offset = height / width, np.abs(bounds[:, :2]).max() / width
    contains_origin = (bounds[0, :2] <= 0).all() and (bounds[1, :2] >= 0).all()
    is_terrain = aspect > _SUSPECT_TERRAIN_ASPECT and not contains_origin and _is_height_field(sample, bounds)
    is_certain = (is_terrain and aspect > _CERTAIN_TERRAIN_ASPECT) or (
        offset > _FAR_OFFSET and (aspect > _CERTAIN_ASPECT or _has_angular_decimals(sample))
    )
    if header and header.horizontal_unit:
        if is_certain:
            raise AmbiguousCoordinatesError(f"{description}, although the unit is {header.horizontal_unit.name}")
        return False
    is_suspect = (
        is_terrain
        or (offset > _FAR_OFFSET and aspect > _SUSPECT_ASPECT)
        or (offset > _VERY_FAR_OFFSET and aspect > _SUSPECT_TERRAIN_ASPECT)
        or (not contains_origin and aspect > _CERTAIN_ASPECT)
    )
    if is_suspect and not is_certain:
        raise AmbiguousCoordinatesError(description)
    return bool(is_certain)


def _is_height_field(sample: np.ndarray, bounds: np.ndarray) -> bool:
    """Return whether z is a continuous function of x and y over an area, unlike on a pole or a leaning wire."""
    sample = sample[((bounds[0] <= sample) & (sample <= bounds[1])).all(axis=1)]
    if len(sample) < _MIN_TERRAIN_POINTS:
        return False
    footprint = (sample - bounds[0]) * (1, 1, 0) / (bounds[1, :2] - bounds[0, :2]).max()
    minor_variance, major_variance = np.linalg.eigvalsh(np.cov(footprint[:, :2].T))
    heights = sample[:, 2]
    neighbor_heights = heights[query_knn(footprint, footprint, 2)[1]]
    roughness = np.median(np.ptp(neighbor_heights, axis=1))
    differences = heights - np.random.default_rng(0).permutation(heights)
    spread = np.median(abs(differences))
    return bool(minor_variance > 0.01 * major_variance and roughness < _MAX_TERRAIN_ROUGHNESS * spread)


def _has_angular_decimals(sample: np.ndarray) -> bool:
    """Return whether x and y have the several more decimals than z that degrees need for the same precision."""
    xy_decimals, z_decimals = (
        count_exact_decimals(values.ravel(), eps=1e-12) for values in (sample[:, :2], sample[:, 2])
    )
    return xy_decimals is not None and z_decimals is not None and 0 < z_decimals <= min(3, xy_decimals - 4)
