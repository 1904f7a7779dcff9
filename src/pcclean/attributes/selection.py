"""Select the points to process, and those that a cloud's fields mark as lying on no surface."""

from collections.abc import Collection

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.errors import InputError
from pcclean.field_names import HIGH_NOISE, LOW_NOISE, normalize_field_name, resolve_field_names
from pcclean.formats.conversion import is_scalar

GROUND_CLASSES = 2, 8, 11
"""The ASPRS classes of ground, its key points and road surfaces."""
_VEGETATION_CLASSES = 3, 4, 5
_WIRE_CLASSES = 13, 14, 15, 16
"""The ASPRS classes of guard wires, conductors, transmission towers and insulators."""


def select_points(cloud: PointCloud, classes: Collection[int] | None = None) -> np.ndarray:
    """Return the mask (N,) of points to process: finite, in `classes` if given, and not LAS noise or withheld."""
    mask = cloud.valid
    field_names = resolve_field_names(cloud.fields)
    if _is_from_las(cloud):
        if "classification" in field_names:
            mask &= ~np.isin(cloud.fields[field_names["classification"]], (LOW_NOISE, HIGH_NOISE))
        if "withheld" in field_names:
            mask &= cloud.fields[field_names["withheld"]] == 0
    if classes is not None:
        name = field_names.get("classification") or next(
            (name for name in cloud.fields if normalize_field_name(name) == "label"), None
        )
        if name is None:
            raise InputError("classes requires a field named classification, class or label, but the cloud has none")
        mask &= np.isin(cloud.fields[name], list(classes))
    return mask


def find_known_non_surface(cloud: PointCloud) -> np.ndarray:
    """Return the mask (N,) of points that the fields of `cloud` mark as vegetation, wires or not a last return."""
    fields = {
        canonical: cloud.fields[name]
        for canonical, name in resolve_field_names(cloud.fields).items()
        if is_scalar(cloud.fields[name])
    }
    mask = np.zeros(len(cloud), bool)
    if "classification" in fields:
        mask |= np.isin(fields["classification"], (*_VEGETATION_CLASSES, *_WIRE_CLASSES))
    if "return_number" in fields and "number_of_returns" in fields:
        # Return numbers start at 1, and writers without them store 0.
        mask |= (fields["return_number"] > 0) & (fields["return_number"] < fields["number_of_returns"])
    return mask


def _is_from_las(cloud: PointCloud) -> bool:
    return cloud.header is not None and cloud.header.is_las
