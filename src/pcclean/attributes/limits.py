"""Bounds on a point's displacement that follow from its fields."""

import numpy as np

from pcclean.attributes.selection import GROUND_CLASSES
from pcclean.cloud import PointCloud

_SCALE_FIELDS = "scale_0", "scale_1", "scale_2"
"""Natural logarithms of the standard deviations along the Gaussian's axes. A flat (2D) splat has only two."""
_ROTATION_FIELDS = "rot_0", "rot_1", "rot_2", "rot_3"
"""A quaternion, real part first, of any length."""
_MAX_MAHALANOBIS_DISTANCE = 0.95
"""Below 1, so that the center is strictly within one standard deviation."""
_MAX_GROUND_METERS = 0.12
"""Twice the 6 cm repeatability that surveys commonly require of airborne lidar. More than that is relief."""


def clamp_by_fields(cloud: PointCloud, displacements: np.ndarray) -> np.ndarray:
    """Return `displacements` (N, 3) within the bounds for the lidar ground points or Gaussian splats of `cloud`."""
    return _clamp_ground(cloud, _clamp_to_gaussians(cloud, displacements))


def clamp_lengths(vectors: np.ndarray, max_lengths: np.ndarray | float) -> np.ndarray:
    """Return `vectors` (N, 3), each shortened to its entry of `max_lengths` (N,) if it is longer."""
    lengths = np.sqrt(np.einsum("nd,nd->n", vectors, vectors))
    return vectors * np.divide(max_lengths, lengths, out=np.ones_like(lengths), where=lengths > max_lengths)[:, None]


def _clamp_ground(cloud: PointCloud, displacements: np.ndarray) -> np.ndarray:
    """Shorten the `displacements` (N, 3) of classified ground, if `cloud` is multi-return lidar."""
    if not {"classification", "number_of_returns"} <= cloud.fields.keys():
        return displacements
    if not (cloud.fields["number_of_returns"] > 1).any():
        return displacements
    unit = cloud.header and cloud.header.horizontal_unit
    # Without a declared unit, meters give the shorter bound of the two units in use.
    max_length = _MAX_GROUND_METERS / (unit.size if unit and not unit.is_angular else 1)
    is_ground = np.isin(cloud.fields["classification"], GROUND_CLASSES)
    return clamp_lengths(displacements, np.where(is_ground, max_length, np.inf))


def _clamp_to_gaussians(cloud: PointCloud, displacements: np.ndarray) -> np.ndarray:
    """Shorten `displacements` (N, 3) to within one standard deviation of each Gaussian, if `cloud` holds splats."""
    if not all(name in cloud.fields for name in (*_SCALE_FIELDS[:2], *_ROTATION_FIELDS)):
        return displacements
    log_scales = np.column_stack([cloud.fields.get(name, np.full(len(cloud), -np.inf)) for name in _SCALE_FIELDS])
    quaternions = np.column_stack([cloud.fields[name] for name in _ROTATION_FIELDS]).astype(np.float64)
    with np.errstate(all="ignore"):
        quaternions /= np.linalg.norm(quaternions, axis=1, keepdims=True)
        cross_products = 2 * np.cross(displacements, quaternions[:, 1:])
        local = displacements + quaternions[:, :1] * cross_products + np.cross(cross_products, quaternions[:, 1:])
        scales = np.exp(log_scales.astype(np.float64))
        distances = np.linalg.norm(local / scales, axis=1)
        limits = np.full(len(cloud), _MAX_MAHALANOBIS_DISTANCE)
        if cloud.header and cloud.header.is_float32:
            # Rounding the output can be a large error for a thin Gaussian.
            limits -= np.linalg.norm(cloud.positions, axis=1) * np.finfo(np.float32).epsneg / scales.min(1)
        # A splat with an invalid scale or rotation has no known extent, and stays.
        fractions = np.nan_to_num((limits / distances).clip(0, 1))
    return displacements * fractions[:, None]
