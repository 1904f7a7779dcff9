"""Reconstruct the surfaces of one tile, and decide which of its points they may replace."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pcclean.config import UpsampleConfig
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.prediction import Prediction
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.inference.safety.estimate import TileEstimate, estimate_tile
from pcclean.inference.safety.groups import SurfaceGroup
from pcclean.inference.upsample.fitting import SurfaceFit, fit_surfaces
from pcclean.inference.upsample.surface import Surface
from pcclean.networks.ounet.model import OUNet
from pcclean.outcome import Columns, PointClass
from pcclean.tiling.fields import VIEWPOINT_FIELD
from pcclean.tiling.store import Tile

_MIN_WEIGHT = 0.5
_FIT_NEIGHBORS, _MIN_SURFACE_FRACTION = 12, 0.75
_MAX_CLOSE_HEIGHT, _MAX_SHEET_HEIGHT = 0.1, 0.05
"""In spacings, as an RMS over a point's neighbors: their distance from the surface, and from its tangent plane."""
_MIN_CLOSE_FRACTION = 2 / 3
"""Of the rejected points. If fewer fit closely, the cloud is not noise-free, and a close fit may be a sparse canopy."""


@dataclass(frozen=True)
class Reconstruction:
    """Tensors have one row per unique point of the tile."""

    surfaces: list[tuple[Tensor, Surface]]
    """Each surface with the indices of the points that it was fitted to. A point is on at most one."""
    point_classes: Tensor
    displacements: Tensor
    """From each surface point to its surface."""
    normals: Tensor
    outlier_columns: Columns


def reconstruct_tile(
    tile: Tile, cloud: NormalizedPoints, config: UpsampleConfig, network: OUNet, executor: PatchExecutor
) -> Reconstruction:
    """Fit a surface to each group of `cloud`, the unique points of `tile`, and keep the parts that are plausible."""
    candidates: list[SurfaceFit] = []
    # A sensor sees one face of a plate, so from a single viewpoint two layers are quantized ranges.
    has_two_sides = VIEWPOINT_FIELD not in tile.cloud.fields

    def predict(group: SurfaceGroup, group_executor: PatchExecutor) -> Prediction:
        fits, prediction = fit_surfaces(group.cloud, network, group_executor, config.noise_scale, has_two_sides)
        candidates.extend(
            SurfaceFit(fit.surface, group.indices[fit.indices], fit.is_target & group.is_target[fit.indices])
            for fit in fits
        )
        return prediction

    estimate = estimate_tile(tile, cloud, predict, executor, config.outlier_threshold)
    is_outlier = cloud.gather_row_mask(estimate.outlier_columns["is_outlier"])
    is_outlier |= estimate.prediction.class_probabilities[:, PointClass.OUTLIER] > 0
    point_classes = torch.where(is_outlier, PointClass.OUTLIER, PointClass.NON_SURFACE)
    is_accepted = _accept_points(cloud, estimate) & ~is_outlier
    for fit in candidates:
        fit.surface.restrict(is_accepted[fit.indices] & fit.is_target)
        point_classes[fit.indices[fit.surface.point_classes == PointClass.SURFACE]] = PointClass.SURFACE
    return Reconstruction(
        [(fit.indices, fit.surface) for fit in candidates if fit.surface.leaves],
        point_classes,
        estimate.prediction.displacements * (point_classes == PointClass.SURFACE)[:, None],
        estimate.prediction.normals,
        estimate.outlier_columns,
    )


def _accept_points(cloud: NormalizedPoints, estimate: TileEstimate) -> Tensor:
    """Return the mask (N,) of points whose surface is plausible, or passes through them and their neighbors.

    On a noise-free cloud no displacement is plausible, but the surface between the points is still valid.
    """
    prediction, is_accepted = estimate.prediction, estimate.weights >= _MIN_WEIGHT
    is_surface = prediction.class_probabilities[:, PointClass.SURFACE] > 0
    indices = (is_surface & ~is_accepted).nonzero()[:, 0]
    if len(indices):
        heights = (prediction.displacements * prediction.normals).sum(1).where(is_surface, 0) / cloud.spacing
        neighbor_indices = cloud.index.query_knn(cloud.points[indices], _FIT_NEIGHBORS)[1]
        has_surface_neighbors = is_surface[neighbor_indices].float().mean(1) > _MIN_SURFACE_FRACTION
        is_close = has_surface_neighbors & (heights[neighbor_indices].square().mean(1) < _MAX_CLOSE_HEIGHT**2)
        if is_close.sum() < _MIN_CLOSE_FRACTION * (~is_accepted).sum():
            offsets = (cloud.points[neighbor_indices] - cloud.points[indices, None]) / cloud.spacing[
                indices, None, None
            ]
            is_close &= (offsets * prediction.normals[indices, None]).sum(2).square().mean(1) < _MAX_SHEET_HEIGHT**2
        is_accepted[indices] = is_close
    return is_accepted
