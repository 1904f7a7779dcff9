"""Convert a requested point spacing, the median distance to the nearest neighbor, into a point count."""

import numpy as np

from pcclean.geometry.morton import deduplicate_points
from pcclean.geometry.spacing import estimate_coarse_local_spacing

_AREA_PER_SQUARED_SPACING = 1.27
"""The area per point of the sampler's output. It would be 0.87 for a hexagonal lattice."""
_MAX_AREA_QUANTILE = 0.99
"""Isolated points lie on no surface, so their areas are limited to this quantile."""


def compute_point_count(area: float, spacing: float) -> float:
    """Return the number of points that the sampler must put on `area` for them to be `spacing` apart."""
    return area / _AREA_PER_SQUARED_SPACING / spacing / spacing


def estimate_output_count(sample: np.ndarray, spacing: float) -> tuple[float, float]:
    """Estimate the output count at `spacing` from a random `sample` (N, 3) of a cloud's points, before any network.

    Also return how many times the mean ratio of output to input points the sparse regions need, in which most of
    the output lies. Both are 1 if `sample` is too small to define a surface.
    """
    areas = np.square(estimate_coarse_local_spacing(deduplicate_points(sample)[0]))
    if not len(areas) or not np.isfinite(areas).all():
        return 1.0, 1.0
    areas = areas.clip(max=np.quantile(areas, _MAX_AREA_QUANTILE))
    return compute_point_count(float(areas.sum()), spacing), float(np.square(areas / areas.mean()).mean())
