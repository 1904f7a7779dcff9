"""Fit OUNet's surface to a group of points, and a separate one to each face of a thin plate that it merges."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pcclean.config import MIN_POINTS
from pcclean.geometry.backend import to_numpy
from pcclean.inference.cascade.run import compute_noise_scales
from pcclean.inference.cascade.smoothing import SmoothedCloud, remove_coarse_noise
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.prediction import Prediction, encode_classes
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.inference.upsample.surface import Surface
from pcclean.inference.upsample.thin_plates import find_face_offsets
from pcclean.networks.ounet.model import OUNet
from pcclean.outcome import PointClass

_MIN_PLATE_FRACTION = 0.05
"""Of the points. Quantized ranges mimic a plate at up to 2% of the points of real scans."""
_MAX_GAP_LOSS, _GAP_NEIGHBORS = 0.2, 16
"""Faces are fitted separately where the joint fit narrows their gap by more than this fraction."""
_MIN_CONTEXT_COSINE = 0.2


@dataclass(frozen=True)
class SurfaceFit:
    surface: Surface
    indices: Tensor
    """(n,) the points that `surface` was fitted to."""
    is_target: Tensor
    """(n,) those of them that it may replace. A point is the target of at most one fit."""


def fit_surfaces(
    cloud: NormalizedPoints, network: OUNet, executor: PatchExecutor, noise_scale: float | None, find_plates: bool
) -> tuple[list[SurfaceFit], Prediction]:
    """Return the surfaces of `cloud`, and their prediction for each of its points."""
    face_offsets = torch.zeros_like(cloud.points)
    if find_plates and noise_scale is None:
        face_offsets = torch.from_numpy(find_face_offsets(to_numpy(cloud.points))).to(executor.device)
    has_plates = face_offsets.any(1).sum() > _MIN_PLATE_FRACTION * len(cloud)
    smoothed = SmoothedCloud.create_unchanged(cloud)
    if not has_plates:
        smoothed = remove_coarse_noise(cloud, executor.with_progress_range(0, 0.1), noise_scale)
    surface, levels = Surface(smoothed.cloud, network, executor.with_progress_range(0.1, 1)), smoothed.levels
    prediction = _make_prediction(cloud, surface, levels)
    is_remaining = torch.ones_like(levels, dtype=torch.bool)
    fits = [SurfaceFit(surface, torch.arange(len(cloud), device=executor.device), is_remaining)]
    if not has_plates:
        return fits, prediction

    is_merged = _find_merged_faces(cloud, face_offsets, prediction.displacements)
    # Faces are grouped by the signed axis nearest to their normal, so that no group has both faces of a plate.
    cosines = functional.normalize(torch.cat([face_offsets, -face_offsets], 1)) * 2**0.5
    directions = cosines.argmax(1)
    for direction in directions[is_merged].unique().tolist():
        indices = (cosines[:, direction] > _MIN_CONTEXT_COSINE).nonzero()[:, 0]
        is_target = (is_merged & (directions == direction))[indices]
        if len(indices) >= MIN_POINTS:
            face = cloud.select(indices)
            surface = Surface(face, network, executor.with_progress_range(1, 1))
            is_target &= surface.point_classes == PointClass.SURFACE
            prediction.copy_rows(indices, _make_prediction(face, surface, levels[indices]), is_target)
            is_remaining[indices[is_target]] = False
            fits.append(SurfaceFit(surface, indices, is_target))
    return fits, prediction


def _make_prediction(cloud: NormalizedPoints, surface: Surface, levels: Tensor) -> Prediction:
    probabilities = encode_classes(surface.point_classes)
    noise_scales = compute_noise_scales(cloud, levels)
    return Prediction(surface.centers - cloud.points, surface.normals.clone(), probabilities, noise_scales)


def _find_merged_faces(cloud: NormalizedPoints, face_offsets: Tensor, displacements: Tensor) -> Tensor:
    """Return the mask (N,) of points on a face around which `displacements` (N, 3) move both faces inward."""
    is_face = face_offsets.any(1)
    losses = -(displacements * face_offsets).sum(1) / (face_offsets.square().sum(1) + 1e-30)
    neighbor_indices = cloud.index.query_knn(cloud.points, _GAP_NEIGHBORS)[1]
    return is_face & (losses[neighbor_indices].sum(1) > _MAX_GAP_LOSS * is_face[neighbor_indices].sum(1))
