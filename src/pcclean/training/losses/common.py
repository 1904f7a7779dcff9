"""Loss terms that both networks use. Each has one value per patch, in units of the local spacing."""

import torch
from torch import Tensor
from torch.nn import functional

from pcclean.geometry.vectors import compute_lengths, dot
from pcclean.networks.layers import flatten_batch
from pcclean.networks.pd_refiner.pyramid import SUBSAMPLING_FACTOR
from pcclean.networks.pd_refiner.refiner import RefinerState
from pcclean.outcome import PointClass

Batch = dict[str, Tensor]
LossMetrics = dict[str, Tensor]
"""The scalar `loss`, and other scalars for the log."""


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean (B,) of `values` in each patch, with `weights` (B, N)."""
    return (values.view_as(weights) * weights).sum(1) / (weights.sum(1) + 1e-3)


def get_surface_mask(batch: Batch) -> Tensor:
    """Return a float mask (B, N) of the points in `batch` that are labeled as surface."""
    return (batch["classes"] == PointClass.SURFACE).float()


def compute_plane_errors(state: RefinerState, batch: Batch, clean_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compare `state` with the tangent planes of the clean points at `clean_indices` (B * N,).

    Return the mean distance, the mean normal error (about the sine of the angle) and the absolute mean height.
    """
    normals = flatten_batch(batch["normals"])[:, clean_indices]
    offsets = state.points - flatten_batch(batch["clean"])[:, clean_indices]
    # Vegetation and outliers have zero normals, which would give a plane distance of zero. Use the point distance.
    height = dot(offsets, normals)
    distance = torch.where(dot(normals, normals) > 0, height.abs(), compute_lengths(offsets))
    normal_error = (1.01 - dot(state.normals, normals).square()).sqrt()
    mask, spacing = get_surface_mask(batch), batch["spacing"].flatten()
    bias = compute_weighted_mean(height / spacing, mask).abs()
    return compute_weighted_mean(distance / spacing, mask), compute_weighted_mean(normal_error, mask), bias


def compute_non_surface_loss(state: RefinerState, batch: Batch) -> Tensor:
    """Return the classification loss plus a penalty on displacing non-surface points and outliers."""
    displacement = compute_lengths(state.points - state.input_points).view_as(batch["spacing"]) / batch["spacing"]
    labels = batch["classes"].flatten()
    cross_entropy = functional.cross_entropy(state.class_logits.t(), labels.long(), reduction="none")
    # Outliers are rare, so they get a higher class weight.
    cross_entropy = cross_entropy * (1 + 3 * (labels == PointClass.OUTLIER))
    penalty = 3 * displacement.log1p() * (1 - get_surface_mask(batch))
    return penalty.mean(1) + 2 * cross_entropy.view_as(displacement).mean(1)


def compute_centroid_loss(state: RefinerState, batch: Batch, clean_indices: Tensor) -> Tensor:
    """Return the loss on a subsampled network's centroids. Each takes the label of the point that seeded it."""
    subsampled = batch | {name: batch[name][:, ::SUBSAMPLING_FACTOR] for name in ("classes", "spacing")}
    distance, normal_error, _ = compute_plane_errors(state, subsampled, clean_indices)
    return 0.1 * (0.5 * (distance + 0.02).log() + normal_error + compute_non_surface_loss(state, subsampled))
