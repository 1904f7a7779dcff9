"""PD-Refiner (Zhang et al., ACM Multimedia 2024): one encoder, then refiners that inherit its features."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pcclean.networks.layers import flatten_batch
from pcclean.networks.pd_refiner.encoder import Encoder
from pcclean.networks.pd_refiner.propagation import DisplacementInterpolation, FeaturePropagation
from pcclean.networks.pd_refiner.pyramid import FullResolutionPyramid, Pyramid, SubsampledPyramid
from pcclean.networks.pd_refiner.refiner import Refiner, RefinerState, Scales
from pcclean.outcome import PointClass


@dataclass(frozen=True)
class PDRefinerConfig:
    width: int
    edge_width: int
    hidden_width: int
    neighbor_counts: tuple[int, ...]
    """The k of the kNN query at each pyramid level."""
    refiners: tuple[Scales, ...]
    knn_refresh_indices: tuple[int, ...]
    """The indices of the refiners before which the base level's kNN query is repeated."""
    fast_refiners: int
    """The number of refiners that `--fast` runs."""
    tangential_motion: bool = True
    """Whether points may also move along the surface, which makes their distribution more uniform."""
    interpolation_neighbor_count: int = 0
    """If nonzero, `refiners` move only the level 1 centroids, and each point interpolates this many of them."""
    full_resolution_refiners: tuple[Scales, ...] = ()
    """Refiners that run on all points after the interpolation."""


class PDRefiner(nn.Module):
    def __init__(self, config: PDRefinerConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(len(config.neighbor_counts), config.edge_width, config.width)
        widths = config.width, config.edge_width, config.hidden_width
        self.refiners, self.full_resolution_refiners = (
            nn.ModuleList(Refiner(*widths, scales, config.tangential_motion) for scales in stage)
            for stage in (config.refiners, config.full_resolution_refiners)
        )
        if config.interpolation_neighbor_count:
            self.interpolation = DisplacementInterpolation(config.width, config.edge_width)
        if config.full_resolution_refiners:
            self.propagation = FeaturePropagation(config.width, config.edge_width)

    def forward(self, clouds: Tensor, refiner_count: int | None = None) -> tuple[list[RefinerState], Pyramid]:
        """Refine `clouds` (B, N, 3), in Morton order and at about unit spacing, with `refiner_count` refiners or all.

        Return the state after each stage, and the pyramid. Eval mode drops intermediate states to free memory.
        """
        config, points = self.config, flatten_batch(clouds)
        if not config.interpolation_neighbor_count:
            pyramid = Pyramid(points, len(clouds), config.neighbor_counts)
            return self._refine_base_level(pyramid, refiner_count), pyramid
        pyramid = SubsampledPyramid(points, len(clouds), config.neighbor_counts, config.interpolation_neighbor_count)
        states = self._refine_base_level(pyramid, refiner_count)
        states.append(self.interpolation(points, states[-1], pyramid))
        return self._refine_all_points(states, pyramid) if config.full_resolution_refiners else (states, pyramid)

    def _refine_base_level(self, pyramid: Pyramid, refiner_count: int | None) -> list[RefinerState]:
        points = pyramid.base_points
        features, normals = self.encoder(points, pyramid)
        class_logits = points.new_zeros(len(PointClass), points.shape[1])
        state = RefinerState(features, points, points, normals, torch.zeros_like(points), class_logits)
        del features
        states: list[RefinerState] = []
        for index, refiner in enumerate(list(self.refiners)[:refiner_count]):
            if index in self.config.knn_refresh_indices:
                pyramid.refresh_neighbors(state.points)
            state = refiner(state, pyramid)
            states = [*states, state] if self.training else [state]
        return states

    def _refine_all_points(
        self, states: list[RefinerState], subsampled: SubsampledPyramid
    ) -> tuple[list[RefinerState], Pyramid]:
        neighbor_count = max(
            count for scales in self.config.full_resolution_refiners for level, count in scales if level == 0
        )
        pyramid = FullResolutionPyramid(subsampled, states[-1].points.detach(), neighbor_count)
        state = self.propagation(states[-1], states[-2], pyramid)
        for refiner in self.full_resolution_refiners:
            state = refiner(state, pyramid)
            states = [*states, state] if self.training else [state]
        return states, pyramid
