"""Run a network on a cloud, and return its unchecked prediction for each point."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from pcclean.config import MIN_POINTS, DenoiseConfig
from pcclean.errors import InputError
from pcclean.inference.cascade.run import MIN_CONTEXT_COVERAGE, compute_noise_scales, estimate_surface, taper_coverage
from pcclean.inference.cascade.smoothing import remove_coarse_noise
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.patches import Patch, partition_into_patches
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.inference.upsample.surface import Surface
from pcclean.networks.ounet.model import OUNet
from pcclean.networks.presets import Network
from pcclean.outcome import PointClass

_CLAMP_NEIGHBOR_RANK, _CLAMP_RADIUS_FACTOR = 64, 1.9
_MIN_CLAMPED_LENGTH = 4.0
"""In spacings. The 64th neighbor is about 4.5 spacings away, so a shorter displacement needs no search."""
_PROJECTION_PATCH_SIZE, _PROJECTION_HALO_WIDTH = 24_000, 1e-6
_SMOOTHING_TIME_FRACTION, _SURFACE_FIT_TIME_FRACTION = 0.1, 0.9


@dataclass(frozen=True)
class Prediction:
    """Every tensor is zero for a point that no network saw."""

    displacements: Tensor
    """(N, 3) float64, onto the surface."""
    normals: Tensor
    """(N, 3) unoriented unit normals of the surface."""
    class_probabilities: Tensor
    """(N, 3) for each `PointClass`."""
    noise_scales: Tensor
    """(N,) in the file's units: the width up to which bumps were taken for noise."""

    @classmethod
    def create_zeros(cls, cloud: NormalizedPoints) -> Self:
        zeros = torch.zeros_like(cloud.points, dtype=torch.float32)
        return cls(torch.zeros_like(cloud.points), zeros, zeros.clone(), zeros[:, 0].clone())

    def copy_rows(self, indices: Tensor, source: Self, mask: Tensor) -> None:
        """Copy the points of `source` that are in `mask` (n,) to their `indices` (n,) in this prediction."""
        for column, values in zip(vars(self).values(), vars(source).values(), strict=True):
            column.index_copy_(0, *((indices, values) if mask.all() else (indices[mask], values[mask])))


def predict_surface(
    cloud: NormalizedPoints, network: Network, executor: PatchExecutor, config: DenoiseConfig, tile_point_count: int
) -> Prediction:
    """Return the prediction of `network` for `cloud`, which is part of a tile and has at least `MIN_POINTS` points."""
    if isinstance(network, OUNet):
        prediction = run_ounet(cloud, network, executor, config)
    else:
        estimate = estimate_surface(cloud, network, executor, config, tile_point_count)
        noise_scales = compute_noise_scales(cloud, estimate.levels)
        displacements = estimate.points - cloud.points
        prediction = Prediction(displacements, estimate.normals, estimate.class_probabilities, noise_scales)
    if not prediction.displacements.sum().isfinite():
        raise InputError("the network predicted non-finite positions for this cloud")
    _clamp_to_neighborhoods(cloud, prediction.displacements)
    return prediction


def run_ounet(cloud: NormalizedPoints, network: OUNet, executor: PatchExecutor, config: DenoiseConfig) -> Prediction:
    """Return the coarse levels' prediction, with OUNet's in the regions that they leave to it."""
    smoothed = remove_coarse_noise(cloud, executor.with_progress_range(0, _SMOOTHING_TIME_FRACTION), config.noise_scale)
    prediction = Prediction(
        smoothed.cloud.points - cloud.points,
        smoothed.normals.clone(),
        encode_classes(torch.full_like(smoothed.levels, PointClass.SURFACE, dtype=torch.long)),
        compute_noise_scales(cloud, smoothed.levels),
    )
    indices = (smoothed.coverage[:, 0] > MIN_CONTEXT_COVERAGE).nonzero()[:, 0]
    if len(indices) < MIN_POINTS:
        return prediction
    executor = executor.with_progress_range(_SMOOTHING_TIME_FRACTION, 1)
    point_classes, displacements, normals = _project_onto_surface(smoothed.cloud.select(indices), network, executor)
    weights = taper_coverage(smoothed.coverage[indices])
    # The points of one ray in accumulated frames are a clump to OUNet, but a coarse level has found their surface.
    is_coarse = (point_classes == PointClass.NON_SURFACE) & (smoothed.levels[indices] >= 1)
    is_used = ~is_coarse & (weights[:, 0] > 0)
    displacements = prediction.displacements[indices] + displacements * weights
    displacements *= (point_classes == PointClass.SURFACE)[:, None]
    refined = Prediction(displacements, normals, encode_classes(point_classes), prediction.noise_scales[indices])
    prediction.copy_rows(indices, refined, is_used)
    return prediction


def encode_classes(point_classes: Tensor) -> Tensor:
    """Return the class probabilities (N, 3) that are certain of `point_classes` (N,)."""
    return functional.one_hot(point_classes, len(PointClass)).float()


def _project_onto_surface(
    cloud: NormalizedPoints, network: OUNet, executor: PatchExecutor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return OUNet's classes (N,), and the displacements and normals (N, 3), which are zero off its surface."""
    surface = Surface(cloud, network, executor.with_progress_range(0, _SURFACE_FIT_TIME_FRACTION))
    displacements, normals = torch.zeros_like(cloud.points), torch.zeros_like(surface.normals)
    indices = (surface.point_classes == PointClass.SURFACE).nonzero()[:, 0]
    if len(indices):
        centers, patch_size = surface.centers[indices], executor.get_patch_size(len(indices), _PROJECTION_PATCH_SIZE)
        patches = partition_into_patches(centers, cloud.spacing[indices], patch_size, _PROJECTION_HALO_WIDTH)

        def project_patch(patch: Patch) -> tuple[Tensor, Tensor]:
            return surface.project_points(centers[patch.indices])

        executor = executor.with_progress_range(_SURFACE_FIT_TIME_FRACTION, 1)
        for patch, (projected, patch_normals) in executor.map(project_patch, patches):
            displacements[indices[patch.indices]] = projected - cloud.points[indices[patch.indices]]
            normals[indices[patch.indices]] = patch_normals
    return surface.point_classes, displacements, normals


def _clamp_to_neighborhoods(cloud: NormalizedPoints, displacements: Tensor) -> None:
    """Clamp `displacements` (N, 3) in place to under twice the distance to each point's 64th neighbor."""
    lengths = displacements.norm(dim=1)
    indices = (lengths > _MIN_CLAMPED_LENGTH * cloud.spacing).nonzero()[:, 0]
    if len(indices):
        radii = cloud.index.query_knn(cloud.points[indices], _CLAMP_NEIGHBOR_RANK + 1)[0][:, -1]
        displacements[indices] *= (_CLAMP_RADIUS_FACTOR * radii / lengths[indices]).clamp(max=1)[:, None]
