"""OUNet (Li, Pang and Wang, 2024): an octree U-Net that reconstructs the surface, for upsampling and denoising."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pcclean.geometry.vectors import compute_tangents
from pcclean.networks.ounet.quadrics import Projection, QuadricFit, Quadrics
from pcclean.networks.ounet.unet import OctreeUNet
from pcclean.networks.pd_refiner.model import PDRefiner, PDRefinerConfig
from pcclean.networks.pd_refiner.refiner import RefinerState

MAX_SPACING_RATIO = 2.5
"""The maximum ratio between the point spacings that one octree handles."""
_SEQUENCE_INCREMENTS = (0.7548776662466927, 0.5698402909980532, 0.4142135623730951)
"""The irrational increments of a low-discrepancy sequence in the unit cube."""


@dataclass(frozen=True)
class OUNetConfig:
    widths: tuple[int, ...]
    """The channel count of each level, from finest to coarsest. The residual block counts have the same order."""
    encoder_blocks: tuple[int, ...]
    decoder_blocks: tuple[int, ...]
    bottleneck_ratio: int
    cells_per_spacing: float
    key_width: int
    stem: PDRefinerConfig


class OUNet(nn.Module):
    """Three stages: `fit` a quadric per point, predict the surface's octree with `unet`, and `project` onto it."""

    def __init__(self, config: OUNetConfig) -> None:
        super().__init__()
        self.config = config
        self.stem = PDRefiner(config.stem)
        self.quadric_fit = QuadricFit(config.stem.width, config.stem.edge_width, config.key_width)
        self.unet = OctreeUNet(
            config.widths, config.encoder_blocks, config.decoder_blocks, config.bottleneck_ratio, config.key_width
        )
        self.project = Projection(config.widths[0], config.key_width)

    def fit(self, clouds: Tensor) -> tuple[Quadrics, list[RefinerState]]:
        """Return the quadrics of `clouds` (B, N, 3), which are in Morton order, and the stem's states."""
        states, pyramid = self.stem(clouds)
        # The full-resolution refiners' neighbors stay valid: they were queried among nearly denoised points.
        if not self.config.stem.full_resolution_refiners:
            pyramid.refresh_neighbors(states[-1].points)
        return self.quadric_fit(states[-1], pyramid.levels[0]), states


def sample_leaf_disks(points: Tensor, normals: Tensor, areas: Tensor, sequence_indices: Tensor | None = None) -> Tensor:
    """Sample one point (3, Q) in each leaf's disk, given by `points` (3, Q), `normals` (3, Q) and `areas` (Q,).

    Consecutive repeats of a leaf get well-separated samples. The disks have a thickness, so that a plate thinner than
    a cell is sampled on both faces. If the leaves are a chunk of a longer list, `sequence_indices` (Q,) indexes it.
    """
    if sequence_indices is None:
        sequence_indices = torch.arange(points.shape[1], device=points.device)
    radial, angular, axial = ((sequence_indices.double() * step).frac().float() for step in _SEQUENCE_INCREMENTS)
    tangents, bitangents = compute_tangents(normals)
    angle = 2 * torch.pi * angular
    offsets = radial.sqrt() * (angle.cos() * tangents + angle.sin() * bitangents) + (axial - 0.5) * 0.6 * normals
    return points + offsets * (areas / torch.pi).sqrt()
