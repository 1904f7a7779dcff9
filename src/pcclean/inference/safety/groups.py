"""Divide a tile into groups of points that are denoised separately, by what its fields say about them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pcclean.attributes.normals import get_unit_normals, has_normals
from pcclean.attributes.selection import GROUND_CLASSES, find_known_non_surface
from pcclean.cloud import PointCloud
from pcclean.config import MIN_POINTS
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.inference.safety.faces import split_opposing_faces
from pcclean.tiling.fields import MOVABLE_FIELD

FROZEN = -1
"""The label of a point that neither moves nor influences another."""
_SURFACE_CLASSES = GROUND_CLASSES, (9,), (6,), (17,)
"""The ASPRS classes of labels 1 to 4: ground, water, buildings, and bridge decks."""


@dataclass(frozen=True)
class SurfaceGroup:
    """Points that may be blended with each other."""

    cloud: NormalizedPoints
    """The points, in the tile's frame and with their own spacing."""
    indices: Tensor
    """(n,) their indices among the tile's unique points."""
    is_target: Tensor
    """(n,) the points whose result this group supplies. The others are context, and targets of another group."""


def label_surface_groups(source: PointCloud) -> np.ndarray:
    """Return a label (N,) for each row of a tile: `FROZEN`, or the surface that the row may be blended with."""
    labels = np.zeros(len(source), np.int8)
    if "classification" in source.fields:
        for label, classes in enumerate(_SURFACE_CLASSES, 1):
            labels[np.isin(source.fields["classification"], classes)] = label
    labels[find_known_non_surface(source)] = FROZEN
    if MOVABLE_FIELD in source.fields:
        labels[~source.fields[MOVABLE_FIELD]] = FROZEN
    return labels


def iter_surface_groups(cloud: NormalizedPoints, source: PointCloud, labels: np.ndarray) -> Iterator[SurfaceGroup]:
    """Yield the groups of `cloud`, which was built from `source`, for the `labels` (N,) of the rows of `source`.

    A point is the target of at most one group, and of none if it is frozen or its group has under `MIN_POINTS`.
    """
    point_labels = cloud.gather_row_minima(labels)
    normals = cloud.gather_rows(get_unit_normals(source)) if has_normals(source) else None
    for label in point_labels[point_labels != FROZEN].unique():
        indices = (point_labels == label).nonzero()[:, 0]
        is_member = torch.ones_like(indices, dtype=torch.bool)
        faces = [(is_member, is_member)]
        if normals is not None:
            faces = split_opposing_faces(cloud.points[indices], normals[indices])
        for is_member, is_target in faces:
            if is_member.sum() >= MIN_POINTS and is_target.any():
                yield SurfaceGroup(cloud.select(indices[is_member]), indices[is_member], is_target[is_member])
