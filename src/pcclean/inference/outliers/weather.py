"""Rate falling snow, rain and dust.

A particle intercepts a small part of one beam. Its return is therefore weak, detectable only at short range, and has
no neighbor on the adjacent beams. Foliage is sparse too, but its weak returns lie among strong ones.
"""

import numpy as np

from pcclean.inference.outliers.graph import NeighborGraph
from pcclean.inference.outliers.range_image import RangeImage
from pcclean.inference.outliers.structures import find_structures

_MAX_INTENSITY_RATIO = 0.25
"""Of the way from the lowest intensity to the median, since formats differ in scale and offset."""
_MAX_RANGE_QUANTILE = 0.75
"""Of the ranges of the dense points."""
_MIN_PARTICLE_SPARSITY, _MIN_SPARSITY_WITHOUT_INTENSITY = 1.5, 3.0
_PARTICLE_FRACTIONS, _ALLOWED_SPARSITY_FACTORS = (0.5, 1.0), (6.0, 1.0)
"""The allowed sparsity falls as more of a point's neighbors look like particles."""


def rate_particles(image: RangeImage, intensity: np.ndarray | None) -> np.ndarray:
    """Return for each candidate of `image` its sparsity over the allowed one, or 0. `intensity` is (N,)."""
    candidates = image.candidates
    max_range = np.quantile(np.delete(image.ranges, candidates), _MAX_RANGE_QUANTILE)
    is_eligible = image.ranges[candidates] < max_range
    min_sparsity = _MIN_SPARSITY_WITHOUT_INTENSITY
    if intensity is not None and (median := float(np.median(intensity))) > (minimum := float(intensity.min())):
        is_eligible &= intensity[candidates] < minimum + _MAX_INTENSITY_RATIO * (median - minimum)
        min_sparsity = _MIN_PARTICLE_SPARSITY
    if is_eligible.any():
        is_eligible[is_eligible] = ~find_structures(NeighborGraph(image.points[candidates[is_eligible]]))[0]
    is_particle = np.zeros(len(image.points), bool)
    is_particle[candidates] = is_eligible & (image.sparsity > min_sparsity)
    factors = np.interp(is_particle[image.neighbor_indices].mean(1), _PARTICLE_FRACTIONS, _ALLOWED_SPARSITY_FACTORS)
    return is_eligible * image.sparsity / (min_sparsity * factors)
