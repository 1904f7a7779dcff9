"""The decisions about normals that are made once for a whole cloud."""

from dataclasses import dataclass

import numpy as np

from pcclean.attributes.normals import has_normals
from pcclean.cloud import PointCloud
from pcclean.config import NormalMode
from pcclean.errors import InputError
from pcclean.field_names import NORMAL_FIELDS, resolve_field_group, resolve_field_names
from pcclean.storage.chunked import StoredCloud

_MIN_MAP_COORDINATE = 1e4
_MIN_AIRBORNE_WIDTH, _MAX_AIRBORNE_RELIEF = 20.0, 0.8
"""The horizontal extent in the file's units, and the vertical extent relative to it."""
_POINTS_PER_CELL = 60
_MAX_DENSE_FRACTION = 0.27
"""Of the points, in the densest tenth of the occupied cells. From the ground, walls and the near range exceed it."""


@dataclass(frozen=True, eq=False)
class NormalPlan:
    mode: NormalMode
    center: np.ndarray
    """The origin (3,) of the moments that decide which side of a surface is outside."""
    is_airborne: bool


def plan_normals(cloud: StoredCloud, sample: PointCloud, mode: NormalMode) -> NormalPlan | None:
    """Return the plan for `cloud`, given a random `sample` of its finite points; None if no normal will change."""
    schema = cloud.get_schema()
    if mode == "estimate":
        if not has_normals(schema) and resolve_field_names(schema.fields).keys() & NORMAL_FIELDS:
            raise InputError("normals cannot be estimated: the cloud's nx, ny and nz are not three scalar fields")
        if len(sample):
            return NormalPlan(mode, np.median(sample.positions, axis=0), is_airborne(sample))
        return NormalPlan(mode, np.zeros(3), False)
    if mode == "keep" or not has_normals(schema):
        return None
    # All-zero normals, as in Gaussian splats, are placeholders.
    chunks = (chunk for name in resolve_field_group(NORMAL_FIELDS, cloud.fields) for chunk in cloud.fields[name])
    return NormalPlan(mode, np.zeros(3), False) if any(chunk.any() for chunk in chunks) else None


def is_airborne(sample: PointCloud) -> bool:
    """Return whether `sample` is survey data that is wider than high, and evenly dense in plan view."""
    low, high = np.quantile(sample.positions, [0.01, 0.99], axis=0)
    header, width = sample.header, (high - low)[:2].max()
    is_survey = bool(header and (header.is_las or header.crs)) or np.abs(low[:2]).max() > _MIN_MAP_COORDINATE
    if not is_survey or width < _MIN_AIRBORNE_WIDTH or high[2] - low[2] > _MAX_AIRBORNE_RELIEF * width:
        return False
    cells_per_side = max(np.sqrt(len(sample) / _POINTS_PER_CELL), 1)
    columns, rows = np.floor((sample.positions[:, :2] - low[:2]) * (cells_per_side / width)).T
    counts = np.sort(np.unique(columns + 1j * rows, return_counts=True)[1])
    return bool(counts[len(counts) * 9 // 10 :].sum() < _MAX_DENSE_FRACTION * len(sample))
