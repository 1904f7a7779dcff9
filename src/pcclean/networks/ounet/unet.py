"""OUNet's U-Net: it encodes the octree of the input points and decodes the octree of the surface."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from ocnn.nn import octree_pad
from ocnn.octree import Points
from torch import Tensor, nn

from pcclean.geometry.vectors import compute_lengths
from pcclean.networks.knn import query_ragged_nearest
from pcclean.networks.layers import Linear, build_mlp, map_chunks, scatter_mean, unflatten_batch
from pcclean.networks.ounet.octree_layers import NodeGroupNorm, Octree, ResidualBlocks
from pcclean.networks.ounet.quadrics import Quadrics

MAX_DEPTH = 16
"""The maximum octree depth that ocnn's keys support."""
_FULL_DEPTH = 2
_GEOMETRY_INPUT_COUNT = 15
_SPLIT_LOGIT_THRESHOLD = -2.6
"""Below a probability of 0.5: a false positive costs a little time, but a false negative leaves a hole."""
_MAX_SPLITS_PER_POINT = 16
"""At one level. A surface needs far fewer, but an untrained network splits every node and would exhaust the memory."""

OccupancyFunction = Callable[[Tensor, int], Tensor]
"""For training: maps node keys and their depth to a mask of the nodes that the ground-truth surface intersects."""


@dataclass(frozen=True)
class DecoderLevel:
    """The nodes of the output octree at one depth."""

    depth: int
    keys: Tensor
    logits: Tensor
    """The log odds that the surface intersects each node."""


@dataclass(frozen=True)
class DecoderOutput:
    """The levels from coarse to fine, and the surface element predicted in each node of the finest."""

    levels: list[DecoderLevel]
    batch_indices: Tensor
    point_indices: Tensor
    """The index of each node's nearest input point."""
    points: Tensor
    log_areas: Tensor
    features: Tensor

    @property
    def areas(self) -> Tensor:
        return self.log_areas.clamp(max=1).exp()

    @property
    def leaf_mask(self) -> Tensor:
        """A mask of the finest nodes that the surface is predicted to intersect."""
        return self.levels[-1].logits > _SPLIT_LOGIT_THRESHOLD


@dataclass(frozen=True)
class _DecoderNodes:
    """The nodes of one level of the output octree, with their nearest points and their indices in the input octree."""

    centers: Tensor
    point_indices: Tensor
    skip_indices: Tensor
    has_skip: Tensor


class OctreeUNet(nn.Module):
    def __init__(
        self,
        widths: tuple[int, ...],
        encoder_blocks: tuple[int, ...],
        decoder_blocks: tuple[int, ...],
        bottleneck_ratio: int,
        key_width: int,
    ) -> None:
        """Build the layers. `widths`, `encoder_blocks` and `decoder_blocks` are ordered from finest to coarsest."""
        super().__init__()
        self.input_embedding = build_mlp(9 + key_width, widths[0], widths[0])
        self.encoders, self.decoders = (
            nn.ModuleList(
                ResidualBlocks(width, bottleneck_ratio, count) for width, count in zip(widths, counts, strict=True)
            )
            for counts in (encoder_blocks, decoder_blocks)
        )
        self.downsamplers = nn.ModuleList(Linear(8 * fine, coarse) for fine, coarse in pairwise(widths))
        self.upsamplers = nn.ModuleList(Linear(coarse, 8 * fine) for fine, coarse in pairwise(widths))
        self.geometry_embeddings = nn.ModuleList(
            build_mlp(_GEOMETRY_INPUT_COUNT + key_width, width, width) for width in widths
        )
        self.norms = nn.ModuleList(NodeGroupNorm(width) for width in widths)
        self.split_heads = nn.ModuleList(build_mlp(width, 32, 1, output_scale=0.3) for width in widths)
        self.leaf_head = build_mlp(widths[0], 32, 4, output_scale=0.1)

    @property
    def padding_cells(self) -> int:
        """The padding, in finest cells, that the octree needs around its points."""
        return 2 * self._dilation_radius + 1

    @property
    def _dilation_radius(self) -> int:
        return min(4, 2 ** (len(self.encoders) - 1))

    def compute_depth(self, extent: float) -> int:
        """Return the depth of an octree, centered on zero, that contains coordinates up to `extent` finest cells."""
        return max(_FULL_DEPTH + len(self.encoders), int(extent + self.padding_cells).bit_length() + 1)

    def forward(
        self,
        quadrics: Quadrics,
        batch_size: int,
        indices: Tensor,
        depth: int,
        get_occupancy: OccupancyFunction | None = None,
    ) -> DecoderOutput:
        """Predict the surface of the `quadrics` at `indices`. Coordinates are in finest cells, centered on zero."""
        origins = quadrics.origins.detach()
        batch_indices = indices // (origins.shape[1] // batch_size)
        points = origins[:, indices].t()
        cell_offsets = ((points + 2 ** (depth - 1)).frac() - 0.5) * 3
        inputs = [cell_offsets, _encode_unoriented(quadrics.parameters[3:6, indices]).t(), quadrics.keys[indices]]
        input_octree, leaf_indices = _build_octree(points, batch_indices, batch_size, depth, depth)
        leaf_count = int(input_octree.nnum_nempty[-1])
        skips = self._encode_octree(
            input_octree, scatter_mean(self.input_embedding(torch.cat(inputs, 1)), leaf_indices, leaf_count)
        )

        octree = self._build_coarse_octree(points, batch_indices, batch_size, depth, depth - len(skips) + 1)
        clouds = unflatten_batch(origins, batch_size)
        levels, parent_features = [], None
        for stage in reversed(range(len(skips))):
            level = depth - stage
            keys, input_keys = octree.keys[level], input_octree.keys[level]
            *cell_coordinates, node_batch_indices = octree.xyzb(level)
            centers = (torch.stack(cell_coordinates) + 0.5) * 2**stage - 2 ** (depth - 1)
            point_indices = query_ragged_nearest(clouds, centers.t(), node_batch_indices)
            # The output-guided skip connection: only input nodes that are also in the output octree pass features on.
            skip_indices = torch.searchsorted(input_keys, keys).clamp_(max=len(input_keys) - 1)
            nodes = _DecoderNodes(centers, point_indices, skip_indices, input_keys[skip_indices] == keys)
            embed_chunk = partial(self._embed_nodes, stage, nodes, skips.pop(), parent_features, quadrics)
            features, surface_steps = map_chunks(embed_chunk, len(keys), keys.device)
            features = self.decoders[stage](features, octree, level)
            features, logits = map_chunks(partial(self._predict_split, stage, features), len(keys), keys.device)
            levels.append(DecoderLevel(level, keys, logits))
            if stage:
                split_mask = _select_splits(logits, _MAX_SPLITS_PER_POINT * len(indices))
                if get_occupancy:
                    split_mask |= get_occupancy(keys, level)
                octree.octree_split(split_mask.int(), level)
                octree.octree_grow(level + 1)
                parent_features = features[octree.nempty_mask(level)]
        (outputs,) = map_chunks(lambda chunk: [self.leaf_head(features[chunk])], len(keys), keys.device)
        points = centers + (surface_steps.clamp(-1, 1) + outputs[:, :3]).t()
        return DecoderOutput(levels, node_batch_indices, point_indices, points, outputs[:, 3] * 3 - 1, features)

    def _embed_nodes(
        self,
        stage: int,
        nodes: _DecoderNodes,
        skip: Tensor,
        parent_features: Tensor | None,
        quadrics: Quadrics,
        chunk: slice,
    ) -> tuple[Tensor, Tensor]:
        """Return the initial features (M, C) of a `chunk` of `nodes`, and their steps (M, 3) to the nearest quadric."""
        steps, inputs = _compute_geometry_inputs(
            quadrics, nodes.centers[:, chunk], nodes.point_indices[chunk], 2**stage
        )
        features = self.geometry_embeddings[stage](inputs).addcmul(
            skip.index_select(0, nodes.skip_indices[chunk]), nodes.has_skip[chunk, None]
        )
        if parent_features is not None:
            upsampled = self.upsamplers[stage](parent_features[chunk.start // 8 : chunk.stop // 8])
            features = features + upsampled.view_as(features)
        return features, steps.t()

    def _predict_split(self, stage: int, features: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        """Return a `chunk` of `features`, normalized, and its occupancy logits."""
        features = self.norms[stage](features[chunk])
        return features, self.split_heads[stage](features)[:, 0] * 3 - 2

    def _encode_octree(self, octree: Octree, features: Tensor) -> list[Tensor]:
        """Return the skip features of each level, from finest to coarsest, given the nonempty leaves' `features`."""
        for level in range(_FULL_DEPTH, octree.depth + 1):
            octree.construct_neigh(level)
        skips = []
        for stage, blocks in enumerate(self.encoders):
            level = octree.depth - stage
            if stage:
                features = self.downsamplers[stage - 1](features.view(-1, 8 * features.shape[1]))
            features = blocks(octree_pad(features, octree, level), octree, level)
            skips.append(features)
        return skips

    def _build_coarse_octree(
        self, points: Tensor, batch_indices: Tensor, batch_size: int, depth: int, coarse_depth: int
    ) -> Octree:
        """Build the output octree down to `coarse_depth`. `points` are dilated, as the surface crosses empty cells."""
        corners = (torch.arange(8, device=points.device)[:, None] >> torch.arange(3, device=points.device)) % 2 * 2 - 1
        dilated = (points[:, None] + corners * self._dilation_radius).reshape(-1, 3)
        coarse, _ = _build_octree(dilated, batch_indices.repeat_interleave(8), batch_size, depth, coarse_depth)
        octree = Octree(depth, _FULL_DEPTH, batch_size, points.device)
        octree.keys[: coarse_depth + 1], octree.children[: coarse_depth + 1] = coarse.keys, coarse.children
        for level in range(_FULL_DEPTH, coarse_depth + 1):
            octree.construct_neigh(level)
        return octree


def _select_splits(logits: Tensor, max_count: int) -> Tensor:
    """Return the mask (M,) of nodes to split: of those with `logits` above the threshold, the `max_count` highest."""
    split_mask = logits > _SPLIT_LOGIT_THRESHOLD
    if len(logits) > max_count:
        split_mask[logits.topk(len(logits) - max_count, largest=False, sorted=False).indices] = False
    return split_mask


def _build_octree(
    points: Tensor, batch_indices: Tensor, batch_size: int, unit_depth: int, depth: int
) -> tuple[Octree, Tensor]:
    """Return the octree of `points` (M, 3), given in cells of `unit_depth`, down to `depth`, and their leaf indices."""
    octree = Octree(depth, _FULL_DEPTH, batch_size, points.device)
    normalized = Points(points / 2 ** (unit_depth - 1), batch_id=batch_indices, batch_size=batch_size)
    return octree, octree.build_octree(normalized)


def _encode_unoriented(directions: Tensor) -> Tensor:
    """Return a sign-invariant encoding (6, M) of `directions` (3, M)."""
    return torch.cat([directions * directions, directions * directions.roll(1, 0)]).clamp(-2, 2) * 2


def _compute_geometry_inputs(
    quadrics: Quadrics, centers: Tensor, indices: Tensor, cell_size: int
) -> tuple[Tensor, Tensor]:
    """Return the steps (3, M) from `centers` to the `quadrics` at `indices` (M,), and decoder inputs (M, C)."""
    relative = quadrics.compute_offsets(centers, indices[None])
    height, normal = relative.height[0], relative.normals[:, 0]
    steps = -height * relative.radius[0] * normal
    tangential = relative.offsets[:, 0] - height * normal
    lengths = [(compute_lengths(steps) / cell_size * 2).clamp(max=4), compute_lengths(tangential).clamp(max=3) * 2]
    vectors = [(steps / cell_size * 2).clamp(-4, 4), tangential.clamp(-2, 2) * 2, _encode_unoriented(normal)]
    geometry = torch.cat([*vectors, torch.stack([*lengths, relative.log_fit_error[0]])])
    return steps, torch.cat([geometry.t(), quadrics.keys.index_select(0, indices)], 1)
