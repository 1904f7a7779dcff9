"""OUNet's objective: the structure and regression losses, and the projected points' distance to the surface."""

import torch
from ocnn.octree import xyz2key
from torch import Tensor, nn
from torch.nn import functional

from pcclean.geometry.vectors import compute_lengths, dot
from pcclean.networks.knn import query_batched_knn
from pcclean.networks.layers import flatten_batch, gather_features, unflatten_batch
from pcclean.networks.ounet.model import MAX_SPACING_RATIO, OUNet, sample_leaf_disks
from pcclean.networks.ounet.quadrics import QUADRICS_PER_QUERY, Quadrics
from pcclean.networks.ounet.unet import DecoderOutput
from pcclean.training.data.scenes import OUNET_DATASET
from pcclean.training.losses.common import (
    Batch,
    LossMetrics,
    compute_centroid_loss,
    compute_non_surface_loss,
    compute_plane_errors,
    compute_weighted_mean,
    get_surface_mask,
)

_OCTREE_DEPTH = 10
_QUERIES_PER_PATCH = 1024
_SOURCE_PLANE_WEIGHT = 0.3
"""The fraction of a point's error that is its distance to the face nearest to it before projection, not after."""


class GroundTruthVoxels:
    """The area and centroid of the ground-truth surface in each finest cell that it intersects."""

    def __init__(self, samples: Tensor) -> None:
        """Voxelize `samples` (B, T, 7), whose columns are position, normal and area."""
        batch_indices = torch.arange(len(samples), device=samples.device).repeat_interleave(samples.shape[1])
        points, areas = flatten_batch(samples[..., :3]), samples[..., 6].flatten()
        cells = (points + 2 ** (_OCTREE_DEPTH - 1)).clamp(0, 2**_OCTREE_DEPTH - 1)
        self.keys, indices = xyz2key(*cells, batch_indices, _OCTREE_DEPTH).unique(return_inverse=True)
        self.areas = areas.new_zeros(len(self.keys)).index_add_(0, indices, areas)
        self.centroids = areas.new_zeros(3, len(self.keys)).index_add_(1, indices, points * areas) / (self.areas + 1e-9)

    def find_nodes(self, keys: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Return whether each node with `keys` at `depth` is occupied, and the index of the first voxel in it."""
        ancestor_keys = (self.keys >> 48 << 48) | ((self.keys & (2**48 - 1)) >> 3 * (_OCTREE_DEPTH - depth))
        indices = torch.searchsorted(ancestor_keys, keys).clamp(max=len(ancestor_keys) - 1)
        return ancestor_keys[indices] == keys, indices

    def get_occupancy(self, keys: Tensor, depth: int) -> Tensor:
        return self.find_nodes(keys, depth)[0]


class OUNetObjective(nn.Module):
    dataset_config = OUNET_DATASET
    has_static_shapes = False

    def __init__(self, network: OUNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch) -> LossMetrics:
        """Return the loss on `batch`, with its structure and surface distance terms as metrics."""
        batch = self._scale_to_cells(batch)
        batch_size = len(batch["noisy"])
        quadrics, states = self.network.fit(batch["noisy"])
        stem_loss = batch["is_even"].new_zeros(())
        for state in states:
            clean_indices = query_batched_knn(batch["clean"], unflatten_batch(state.points, batch_size), 1)[0]
            if len(clean_indices) < batch["classes"].numel():
                stem_loss = stem_loss + compute_centroid_loss(state, batch, clean_indices).mean()
                continue
            distance, normal_error, _ = compute_plane_errors(state, batch, clean_indices)
            terms = 0.4 * (distance + 0.02).log() + 0.6 * normal_error + compute_non_surface_loss(state, batch)
            stem_loss = stem_loss + (1.0 if state is states[-1] else 0.15) * terms.mean()

        voxels = GroundTruthVoxels(batch["truth"])
        max_extent = 2 ** (_OCTREE_DEPTH - 1) - self.network.unet.padding_cells
        inside_indices = (quadrics.origins.abs().amax(0) < max_extent).nonzero()[:, 0]
        output = self.network.unet(quadrics, batch_size, inside_indices, _OCTREE_DEPTH, voxels.get_occupancy)
        level_losses = [
            functional.binary_cross_entropy_with_logits(
                level.logits, voxels.get_occupancy(level.keys, level.depth).float()
            )
            for level in output.levels
        ]
        structure_loss = torch.stack(level_losses).sum()
        is_occupied, voxel_indices = voxels.find_nodes(output.levels[-1].keys, _OCTREE_DEPTH)
        areas = (voxels.areas[voxel_indices] * is_occupied).clamp(max=4)
        offsets = output.points - voxels.centroids[:, voxel_indices]
        regression_loss = (dot(offsets, offsets) * areas).sum() / (areas.sum() + 1)
        area_loss = functional.poisson_nll_loss(output.log_areas.clamp(max=3), areas)
        distance = self._compute_surface_distance(batch, quadrics, output)
        return {
            "loss": stem_loss
            + 2 * structure_loss
            + 3 * regression_loss
            + 3 * area_loss
            + (distance + 0.01).log().mean(),
            "structure": structure_loss,
            "surface_distance": distance.mean(),
            "surface_distance_geomean": (distance + 0.003).log().mean().exp(),
        }

    def _scale_to_cells(self, batch: Batch) -> Batch:
        """Convert the lengths in `batch` to finest cells. Each patch gets its own scale within `MAX_SPACING_RATIO`."""
        band_offsets = torch.linspace(-1, 1, len(batch["noisy"]) + 2, device=batch["noisy"].device)[1:-1]
        scales = self.network.config.cells_per_spacing * MAX_SPACING_RATIO ** (0.6 * band_offsets * band_offsets.abs())
        scales = scales[:, None, None]
        points, normals, areas = batch["truth"].split(3, 2)
        return batch | {
            "noisy": batch["noisy"] * scales,
            "clean": batch["clean"] * scales,
            "spacing": batch["spacing"] * scales[:, 0],
            "truth": torch.cat([points * scales, normals, areas * scales**2], 2),
        }

    def _compute_surface_distance(self, batch: Batch, quadrics: Quadrics, output: DecoderOutput) -> Tensor:
        """Sample and project points as in inference, and return their mean distance (B,) to the ground truth."""
        batch_size = len(batch["noisy"])
        origins = unflatten_batch(quadrics.origins.detach(), batch_size)
        with torch.no_grad():
            areas = output.areas
            surface_mask = get_surface_mask(batch).flatten()[output.point_indices]
            weights = areas * (output.leaf_mask * surface_mask + 1e-4)
            leaf_indices = _sample_per_patch(weights, output.batch_indices, batch_size)
            point_indices, leaf_points = output.point_indices[leaf_indices], output.points[:, leaf_indices]
            normals = quadrics.compute_offsets(leaf_points, point_indices[None]).normals[:, 0]
            queries = sample_leaf_disks(leaf_points, normals, areas[leaf_indices])
            indices = query_batched_knn(origins, unflatten_batch(queries, batch_size), QUADRICS_PER_QUERY)
        projected, _ = self.network.project(queries, quadrics, indices, output.features.index_select(0, leaf_indices))
        points, normals, sample_areas = _gather_nearest_samples(batch["truth"], projected)
        offsets = projected - points
        height = dot(offsets, normals)
        # Each sample represents a disk, so that a point beyond an edge or a boundary counts as off the surface.
        overshoot = (compute_lengths(offsets - height * normals) - 0.9 * sample_areas[0].sqrt()).relu()
        # Without this term, all points could move to one face of a thin part and leave a hole in the other.
        source_points, source_normals, _ = _gather_nearest_samples(batch["truth"], queries)
        source_plane_distance = dot(projected - source_points, source_normals).abs()
        distance = compute_lengths(torch.stack([height, overshoot])).lerp(source_plane_distance, _SOURCE_PLANE_WEIGHT)
        distance = distance / batch["spacing"].flatten()[point_indices]
        return compute_weighted_mean(distance.clamp(max=2), surface_mask[leaf_indices].view(batch_size, -1))


def _gather_nearest_samples(samples: Tensor, points: Tensor) -> tuple[Tensor, ...]:
    """Return the position, normal and area of the one of `samples` (B, T, 7) nearest to each of `points` (3, Q)."""
    indices = query_batched_knn(samples[..., :3], unflatten_batch(points, len(samples)), 1)
    return gather_features(samples.flatten(0, 1), indices)[0].t().split(3)


def _sample_per_patch(weights: Tensor, batch_indices: Tensor, batch_size: int) -> Tensor:
    """Return `_QUERIES_PER_PATCH` indices for each patch, by systematic sampling in proportion to `weights`."""
    cumulative = weights.double().cumsum(0)
    totals = cumulative.new_zeros(batch_size).index_add_(0, batch_indices, weights.double())
    quantiles = (torch.arange(_QUERIES_PER_PATCH, device=weights.device) + 0.5) / _QUERIES_PER_PATCH
    thresholds = (totals.cumsum(0) - totals)[:, None] + totals[:, None] * quantiles
    return torch.searchsorted(cumulative, thresholds.flatten()).clamp(max=len(weights) - 1)
