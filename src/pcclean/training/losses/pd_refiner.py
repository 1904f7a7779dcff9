"""PD-Refiner's objective: the adaptive shape-preserving loss and the distance to the surface."""

import math

from torch import nn

from pcclean.geometry.vectors import dot
from pcclean.networks.knn import query_batched_knn
from pcclean.networks.layers import flatten_batch, unflatten_batch
from pcclean.networks.pd_refiner.model import PDRefiner
from pcclean.training.data.scenes import PD_REFINER_DATASET, SUBSAMPLED_DATASET
from pcclean.training.losses.common import (
    Batch,
    LossMetrics,
    compute_centroid_loss,
    compute_non_surface_loss,
    compute_plane_errors,
    compute_weighted_mean,
    get_surface_mask,
)
from pcclean.training.losses.edge_weights import EdgeWeights, compute_edge_reward


class RefinerObjective(nn.Module):
    has_static_shapes = True

    def __init__(self, network: PDRefiner) -> None:
        super().__init__()
        self.network = network
        self.edge_weights = EdgeWeights()
        self.dataset_config = SUBSAMPLED_DATASET if network.config.interpolation_neighbor_count else PD_REFINER_DATASET

    def forward(self, batch: Batch) -> LossMetrics:
        """Return the loss on `batch`, summed over the stages, and the metrics of the last stage."""
        states, _ = self.network(batch["noisy"])
        clean, is_even, surface_mask = flatten_batch(batch["clean"]), batch["is_even"], get_surface_mask(batch)
        weights = surface_mask / batch["spacing"].square() / (surface_mask.sum(1, keepdim=True) + 1)
        edge_weights = self.edge_weights(batch["clean"])
        stage_weights = {len(states): 1.0, self.network.config.fast_refiners: 0.2}
        loss = is_even.new_zeros(())
        for stage, state in enumerate(states, 1):
            denoised = unflatten_batch(state.points, len(weights))
            clean_indices = query_batched_knn(batch["clean"], denoised, 1)[0]
            if len(clean_indices) < clean.shape[1]:
                loss = loss + compute_centroid_loss(state, batch, clean_indices).mean()
                continue
            from_clean = state.points - clean[:, clean_indices]
            from_denoised = clean - state.points.index_select(1, query_batched_knn(denoised, batch["clean"], 1)[0])
            accuracy_error = dot(from_clean, from_clean).view_as(weights)
            coverage_error = dot(from_denoised, from_denoised).view_as(weights)
            # Equations 8 and 9: edge weights apply only to the clean-to-denoised term, and grow with each stage.
            emphasis = 1 + edge_weights.detach() * math.exp(stage - len(states))
            chamfer = ((accuracy_error + coverage_error * emphasis) * weights).sum(1)
            distance, normal_error, bias = compute_plane_errors(state, batch, clean_indices)
            # Logarithms give low-noise and high-noise patches equal weight. A scan's uneven sampling is not a
            # pattern to restore, so the surface distance dominates there.
            terms = (0.3 + 0.3 * is_even) * (chamfer + 0.03).log()
            terms = terms + (0.6 - 0.42 * is_even) * (distance + 0.02).log()
            # Logarithms alone would underweight the hardest patches, those of thin parts. A bias means shrinkage.
            terms = terms + 0.6 * is_even * chamfer + 0.15 * bias / (distance.detach() + 0.02)
            terms = terms + 0.2 * normal_error + compute_non_surface_loss(state, batch)
            loss = loss + stage_weights.get(stage, 0.05) * terms.mean()
        reward = compute_edge_reward(edge_weights, coverage_error)
        return {
            "loss": loss - 0.1 * (reward - reward.detach()),
            "chamfer": compute_weighted_mean(((accuracy_error + coverage_error) * weights).sum(1), is_even[None])[0],
            "surface_distance": distance.mean(),
        }
