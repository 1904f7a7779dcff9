"""Convolution, normalization and residual blocks on the nodes of one octree level."""

from collections.abc import Iterator
from typing import Any

import ocnn
import torch
from torch import Tensor, nn
from torch.nn import functional

from pcclean.networks.layers import Linear, apply_linear, make_chunk_slices, map_chunks

_CHANNELS_PER_GROUP = 32
_KERNEL_VOLUME = 27
_IM2COL_CHUNK_SIZE = 1024


class Octree(ocnn.octree.Octree):
    def construct_neigh(self, depth: int) -> None:
        """Build ocnn's neighbor table at `depth`, with one lookup per parent instead of one per child."""
        if depth <= self.full_depth:
            super().construct_neigh(depth)
            return
        children = self.children[depth - 1]
        # Missing neighbors have index -1, which selects the padding entry.
        first_children = functional.pad(children.int(), (0, 1), value=-1)[self.neighs[depth - 1][children >= 0]] * 8
        table = first_children.gather(1, self.lut_parent.view(1, -1).expand(len(first_children), -1))
        self.neighs[depth] = table.add_(self.lut_child.view(-1).int()).clamp_(min=-1).view(-1, _KERNEL_VOLUME)


def get_neighbor_table(octree: Octree, depth: int) -> Tensor:
    """Return the 1-based neighbor indices (node_count, 27) of the nodes at `depth`. A missing neighbor is 0."""
    return octree.neighs[depth] + 1


def _iter_im2col_chunks(features: Tensor, neighbor_table: Tensor) -> Iterator[Tensor]:
    """Yield each node's concatenated neighbor `features` (chunk_size, 27 * C), in chunks that fit in a CPU's cache."""
    padded = functional.pad(features, (0, 0, 1, 0))
    for chunk in make_chunk_slices(len(neighbor_table), neighbor_table.device, _IM2COL_CHUNK_SIZE):
        indices = neighbor_table[chunk]
        yield padded.index_select(0, indices.reshape(-1)).view(len(indices), -1)


class OctreeConvolution(torch.autograd.Function):
    """A 3x3x3 convolution. Adjacency is symmetric, so the backward pass is also a gather, with the flipped kernel."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, kernel: Tensor, neighbor_table: Tensor) -> Tensor:
        ctx.save_for_backward(features, kernel, neighbor_table)
        weight = kernel.t().contiguous()
        return torch.cat([apply_linear(columns, weight) for columns in _iter_im2col_chunks(features, neighbor_table)])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        features, kernel, neighbor_table = ctx.saved_tensors
        width = features.shape[1]
        flipped = kernel.view(_KERNEL_VOLUME, width, -1).flip(0).mT.flatten(0, 1)
        grad_features, grad_kernel, start = [], features.new_zeros(width, len(flipped)), 0
        for columns in _iter_im2col_chunks(grad_output, neighbor_table):
            grad_features.append(columns @ flipped)
            grad_kernel.addmm_(features[start : start + len(columns)].t(), columns)
            start += len(columns)
        grad_kernel = grad_kernel.view(width, _KERNEL_VOLUME, -1).transpose(0, 1).flip(0).flatten(0, 1)
        return torch.cat(grad_features), grad_kernel, None


class NodeGroupNorm(nn.Module):
    """Group normalization per node, since per-cloud statistics would cause artifacts at tile boundaries.

    It is equivalent to `nn.GroupNorm` on (node_count, width), and faster on a CPU.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        groups = functional.layer_norm(features.reshape(-1, _CHANNELS_PER_GROUP), (_CHANNELS_PER_GROUP,))
        return torch.addcmul(self.bias, groups.view_as(features), self.weight)


class ResidualBlock(nn.Module):
    def __init__(self, width: int, bottleneck_ratio: int) -> None:
        super().__init__()
        inner_width = width // bottleneck_ratio
        self.norm = NodeGroupNorm(width)
        self.reduction = Linear(width, inner_width)
        # About half of a surface node's neighbors exist, which halves the effective fan-in.
        fan_in = _KERNEL_VOLUME * inner_width
        self.kernel = nn.Parameter(torch.randn(fan_in, inner_width) / (fan_in / 2) ** 0.5)
        self.expansion = Linear(inner_width, width)

    def forward(self, features: Tensor, neighbor_table: Tensor) -> Tensor:
        node_count, device = len(features), features.device
        (reduced,) = map_chunks(lambda chunk: [self.reduction(self.norm(features[chunk])).relu()], node_count, device)
        convolved = OctreeConvolution.apply(reduced, self.kernel, neighbor_table)
        return map_chunks(
            lambda chunk: [features[chunk] + self.expansion(convolved[chunk].relu())], node_count, device
        )[0]


class ResidualBlocks(nn.Module):
    def __init__(self, width: int, bottleneck_ratio: int, block_count: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(ResidualBlock(width, bottleneck_ratio) for _ in range(block_count))

    def forward(self, features: Tensor, octree: Octree, depth: int) -> Tensor:
        if self.blocks:
            neighbor_table = get_neighbor_table(octree, depth)
            for block in self.blocks:
                features = block(features, neighbor_table)
        return features
