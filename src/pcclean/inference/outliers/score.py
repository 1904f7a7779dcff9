"""Combine the geometric and the sensor rules into one outlier score per point."""

from collections.abc import Iterator

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.config import MIN_POINTS
from pcclean.geometry.morton import UniquePoints
from pcclean.inference.outliers.clusters import rate_clusters
from pcclean.inference.outliers.flying_pixels import rate_flying_pixels
from pcclean.inference.outliers.range_image import build_range_image, is_sensor_at_origin
from pcclean.inference.outliers.support import find_support
from pcclean.inference.outliers.terrain import find_terrain
from pcclean.inference.outliers.weather import rate_particles
from pcclean.tiling.fields import VIEWPOINT_FIELD

_USED_FIELDS = ("intensity", "return_number", "number_of_returns", VIEWPOINT_FIELD)
_MAX_FRACTION_ABOVE_SENSOR = 0.95


def score_outliers(cloud: PointCloud, unique: UniquePoints) -> np.ndarray:
    """Return a score (N,) from 0 to 1 for each row of a tile's `cloud`, which has the distinct points `unique`.

    Each rule gives the ratio r of a distance to the largest one that a real point could have, and the score is
    r^2 / (1 + r^2) for the largest ratio: 0.5 at the limit, 0.2 at half of it and 0.8 at twice.
    """
    points = unique.points
    if len(points) < MIN_POINTS:
        return np.zeros(len(cloud), np.float32)
    fields = {name: cloud.fields[name].take(unique.row_indices, 0) for name in _USED_FIELDS if name in cloud.fields}
    viewpoints = fields.get(VIEWPOINT_FIELD)
    if viewpoints is None or np.isnan(viewpoints[:, 0]).all():
        viewpoints = np.zeros_like(points) if is_sensor_at_origin(points) else None

    support = find_support(points)
    terrain = find_terrain(support) if _is_seen_from_above(points, viewpoints) else None
    is_partial_return = np.zeros(len(points), bool)
    if "return_number" in fields and "number_of_returns" in fields:
        is_partial_return = fields["return_number"] < fields["number_of_returns"]
    ratios = rate_clusters(points, support, terrain, viewpoints, is_partial_return)

    for viewpoint, indices in _iter_scans(viewpoints):
        if image := build_range_image(points[indices] - viewpoint):
            intensity = fields["intensity"][indices] if "intensity" in fields else None
            sensor_ratios = np.maximum(rate_flying_pixels(image), rate_particles(image, intensity))
            candidates = indices[image.candidates]
            np.maximum.at(ratios, candidates, sensor_ratios)
    squared_ratios = np.square(ratios.clip(max=1e3)).astype(np.float32)
    return (squared_ratios / (1 + squared_ratios))[unique.inverse_indices]


def _is_seen_from_above(points: np.ndarray, viewpoints: np.ndarray | None) -> bool:
    """Return False if the sensor is below nearly all `points` (N, 3), as is a depth camera that looks along z."""
    return viewpoints is None or float(np.mean(points[:, 2] > viewpoints[:, 2])) < _MAX_FRACTION_ABOVE_SENSOR


def _iter_scans(viewpoints: np.ndarray | None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each distinct sensor position (3,) in `viewpoints` (N, 3), and the indices of its points."""
    if viewpoints is None:
        return
    remaining = np.flatnonzero(~np.isnan(viewpoints[:, 0]))
    while len(remaining):
        viewpoint = viewpoints[remaining[0]]
        is_member = (viewpoints[remaining] == viewpoint).all(1)
        yield viewpoint, remaining[is_member]
        remaining = remaining[~is_member]
