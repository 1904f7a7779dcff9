"""One refiner (the paper's USIR): it strengthens the inherited features, then displaces the points."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pcclean.geometry.vectors import compute_lengths, dot, gather_vectors, normalize_vectors
from pcclean.networks.layers import (
    EdgeLayer,
    Heads,
    Linear,
    average_features,
    build_mlp,
    make_chunk_slices,
    normalize_features,
)
from pcclean.networks.pd_refiner.pyramid import Neighborhood, Pyramid
from pcclean.outcome import PointClass

Scales = tuple[tuple[int, int], ...]
"""For each scale, the pyramid level and the number of its nodes that a point attends to."""

MAX_OFFSET_RADII = 8.0
"""The limit on offsets and displacements, which would diverge where the density changes a millionfold."""
_STATISTIC_COUNT = 8
_CONTEXT_NODE_COUNT = 8


@dataclass(frozen=True)
class RefinerState:
    """The input and output of a refiner. `features` is (M, C), and all other fields are (3, M)."""

    features: Tensor
    input_points: Tensor
    """The positions before any displacement."""
    points: Tensor
    normals: Tensor
    last_displacement: Tensor
    class_logits: Tensor
    """The logits of each `PointClass`."""

    def __getitem__(self, chunk: slice) -> RefinerState:
        features, *vectors = vars(self).values()
        return RefinerState(features[chunk], *(vector[:, chunk] for vector in vectors))

    @staticmethod
    def concatenate(chunks: list[RefinerState]) -> RefinerState:
        if len(chunks) == 1:
            return chunks[0]
        features, *vectors = zip(*(vars(chunk).values() for chunk in chunks), strict=True)
        return RefinerState(torch.cat(features), *(torch.cat(vector, 1) for vector in vectors))


@dataclass(frozen=True)
class Proposals:
    """One scale's candidate updates. `PositionUpdate` only weights these, so displacements derive from the data."""

    normal_steps: Tensor
    """(3, M) three signed distances along the normal."""
    tangential_step: Tensor
    """(3, M) a displacement vector."""
    normal_updates: Tensor
    """(2, 3, M) two changes to the normal."""


@dataclass(frozen=True)
class NeighborMessages:
    """The values that points read from their neighbors, pooled to the levels at which they are read."""

    nodes: list[Tensor]
    """For each level, (9, node_count): positions, input positions and normals."""
    keys: list[Tensor]
    """For each scale, (node_count, edge_width)."""
    context: Tensor


class ScaleAttention(nn.Module):
    """Attention over one neighborhood, relative to the point's normal and in units of the neighborhood's radius."""

    def __init__(self, width: int, has_repulsion: bool) -> None:
        super().__init__()
        self.has_repulsion = has_repulsion
        self.edge = EdgeLayer(8, width)
        self.heads = Heads(width, 5)

    def forward(
        self, state: RefinerState, nodes: Tensor, keys: Tensor, queries: Tensor, indices: Tensor, radius: Tensor
    ) -> tuple[Tensor, Tensor, Proposals]:
        """Attend to `nodes` at `indices` (K, M). Return features (M, width), statistics (7, M) and proposals."""
        point, normal = state.points[:, None], state.normals[:, None]
        positions, input_positions, normals = gather_vectors(nodes, indices).split(3)
        scale = 1 / radius
        offsets = ((positions - point) * scale).clamp(-MAX_OFFSET_RADII, MAX_OFFSET_RADII)
        height = dot(offsets, normal)
        input_height = (dot(input_positions - point, normal) * scale).clamp(-MAX_OFFSET_RADII, MAX_OFFSET_RADII)
        cosine = dot(normals, normal)
        aligned_normals = normals * cosine
        tangential_squared = (dot(offsets, offsets) - height * height).clamp(min=1e-4)
        wide_kernel = (-3 * tangential_squared.clamp(max=8)).exp()
        narrow_kernel = wide_kernel * wide_kernel * wide_kernel
        edge_inputs = [height, height.abs(), input_height, dot(offsets, aligned_normals), cosine.square()]
        edges = self.edge([*edge_inputs, tangential_squared.sqrt(), wide_kernel, narrow_kernel], keys, indices, queries)

        logits, gains = self.heads(edges).split([3, 2])
        attention, input_attention, tilt_attention = logits.softmax(1)
        tilt_weights = tilt_attention * (height - dot(tilt_attention, height))
        attraction = gains[0] * (wide_kernel + 0.15)
        if self.has_repulsion:
            attraction = attraction - 2 * narrow_kernel
        normal_steps = torch.stack(
            [dot(attention, height), dot(input_attention, input_height), (gains[1] * input_height).mean(0)]
        )
        tangential_step = (offsets * attraction).mean(1) * 3
        normal_updates = torch.stack([(offsets * tilt_weights).sum(1) * -2, (aligned_normals * tilt_attention).sum(1)])

        variances = torch.stack([dot(tilt_weights, height), input_height.square().mean(0)])
        magnitudes = torch.stack([compute_lengths(tangential_step), compute_lengths(normal_updates[0])])
        statistics = torch.cat([normal_steps * 3, (variances.abs() + 1e-4).log() * 0.5 + 1.5, magnitudes * 3])
        weighted = edges * attention[..., None] if torch.is_grad_enabled() else edges.mul_(attention[..., None])
        return weighted.sum(0), statistics, Proposals(normal_steps * radius, tangential_step * radius, normal_updates)


class SelectiveKernel(nn.Module):
    """Weights the scales per channel, from their mean and from the mean features of a wide neighborhood.

    The paper pools that context over a whole patch. Pooling a few hundred points avoids patch boundary artifacts.
    """

    def __init__(self, width: int, scale_count: int) -> None:
        super().__init__()
        self.gates = build_mlp(width, width, scale_count * width)

    def forward(self, summaries: Tensor, context: Tensor) -> Tensor:
        """Weight `summaries` (M, scale_count, width) given `context` (M, width), and flatten the last two axes."""
        logits = self.gates(summaries.mean(1) + context).view_as(summaries)
        # Softmax is twice as slow along a middle axis with so few channels after it.
        return (summaries * logits.transpose(0, 1).softmax(0).transpose(0, 1)).flatten(1)


class SurfaceStrengthening(nn.Module):
    """The paper's USSM: attention at each scale, selective-kernel fusion, and the last displacement as an input."""

    def __init__(self, width: int, edge_width: int, hidden_width: int, scales: Scales) -> None:
        super().__init__()
        self.scales = scales
        summary_width = edge_width + _STATISTIC_COUNT
        self.message_widths = [edge_width] * len(scales) + [summary_width]
        self.key = Linear(width, sum(self.message_widths))
        self.query = Linear(width, len(scales) * edge_width)
        self.spacing_embedding = nn.Parameter(torch.randn(len(scales), edge_width) * 0.3)
        self.attentions = nn.ModuleList(ScaleAttention(edge_width, level == 0) for level, _ in scales)
        self.selective_kernel = SelectiveKernel(summary_width, len(scales))
        self.fusion = build_mlp(width + (len(scales) + 1) * summary_width + 4, hidden_width, width)

    def compute_messages(self, state: RefinerState, pyramid: Pyramid) -> NeighborMessages:
        """Compute the messages of all points in `state`, which `forward` reads one chunk at a time."""
        max_level = max(level for level, _ in self.scales)
        positions = pyramid.pool_positions(state.points, max_level)
        normals = pyramid.pool_normals(state.normals, max_level)
        input_positions = pyramid.input_positions[: max_level + 1]
        nodes = [torch.cat(level) for level in zip(positions, input_positions, normals, strict=True)]
        *keys, context = self.key(state.features).split(self.message_widths, 1)
        # Added to keys and subtracted from queries, the log spacing gives each edge the spacing ratio of its ends.
        log_spacing = pyramid.levels[0].radius.log()[:, None]
        keys = [
            pyramid.pool_features(key.addcmul(log_spacing, embedding), level)
            for key, embedding, (level, _) in zip(keys, self.spacing_embedding, self.scales, strict=True)
        ]
        return NeighborMessages(nodes, keys, pyramid.pool_features(context.contiguous(), pyramid.top_level))

    def forward(
        self, state: RefinerState, messages: NeighborMessages, levels: list[Neighborhood]
    ) -> tuple[Tensor, list[Proposals]]:
        """Return new features (M, width) and each scale's proposals, for a chunk's `state` and `levels`."""
        spacing = levels[0].radius
        log_spacing = spacing.log()
        summaries, proposals = [], []
        for index, query in enumerate(self.query(state.features).chunk(len(self.scales), 1)):
            level, neighbor_count = self.scales[index]
            indices, radius = levels[level].indices[:neighbor_count], levels[level].radius
            queries = query.addcmul(log_spacing[:, None], self.spacing_embedding[index], value=-1)
            attended, statistics, proposal = self.attentions[index](
                state, messages.nodes[level], messages.keys[index], queries, indices, radius
            )
            log_radius_ratio = (radius.log() - log_spacing - 0.6 * level).clamp(-2, 2) * 3
            summaries += [attended, torch.cat([statistics, log_radius_ratio[None]]).t()]
            proposals.append(proposal)
        context = average_features(messages.context, levels[-1].indices[:_CONTEXT_NODE_COUNT])
        selected = self.selective_kernel(torch.cat(summaries, 1).view(len(context), len(self.scales), -1), context)
        displacements = torch.stack([state.last_displacement, state.points - state.input_points], 1) / spacing
        history = torch.cat([dot(displacements, state.normals[:, None]), compute_lengths(displacements)])
        residual = self.fusion(torch.cat([state.features, selected, context, (history.clamp(-3, 3) * 2).t()], 1))
        return normalize_features(state.features + 0.5 * residual), proposals


class PositionUpdate(nn.Module):
    """The paper's PUM, as gates on the proposed steps and normal updates."""

    gate_bias: Tensor

    def __init__(self, width: int, scale_count: int, tangential_motion: bool) -> None:
        super().__init__()
        self.tangential_motion = tangential_motion
        self.gates = build_mlp(width, width // 2, 6 * scale_count + 3 + len(PointClass), output_scale=0.1)
        # With this bias, an untrained refiner smooths slightly and rotates each normal toward its neighbors' plane.
        gate_bias = torch.tensor([0.12, 0, 0, 0.05, 0.2, 0.1]).repeat(scale_count, 1)
        gate_bias[0, 3] = 0.4
        self.register_buffer("gate_bias", gate_bias[..., None], persistent=False)

    def forward(
        self, state: RefinerState, features: Tensor, proposals: list[Proposals], radius: Tensor
    ) -> RefinerState:
        """Apply `proposals` to `state`, gated by `features` (M, width) and limited in proportion to `radius` (M,)."""
        outputs = self.gates(features).t().contiguous()
        gates, (momentum, input_attraction, step_gate), class_logits = outputs.split(
            [6 * len(proposals), 3, len(PointClass)]
        )
        gates = gates.view(len(proposals), 6, -1) + self.gate_bias
        normal_gates, tangential_gates, rotation_gates = gates.split([3, 1, 2], 1)
        normals = state.normals
        normal_step = (torch.stack([proposal.normal_steps for proposal in proposals]) * normal_gates).sum((0, 1))
        step = dot(torch.stack([proposal.tangential_step for proposal in proposals]), tangential_gates)
        step = step + momentum * state.last_displacement + input_attraction * (state.input_points - state.points)
        step = step + normal_step * normals if self.tangential_motion else (normal_step + dot(step, normals)) * normals
        step = step * (2 * (3 * step_gate).sigmoid())
        step = step / (compute_lengths(step) / (MAX_OFFSET_RADII * radius)).clamp(min=1)
        normal_updates = torch.stack([proposal.normal_updates for proposal in proposals])
        normal_update = (normal_updates * rotation_gates[:, :, None]).sum((0, 1))
        normals = normalize_vectors(normals + (normal_update - dot(normal_update, normals) * normals))
        return RefinerState(features, state.input_points, state.points + step, normals, step, class_logits * 3)


class Refiner(nn.Module):
    def __init__(self, width: int, edge_width: int, hidden_width: int, scales: Scales, tangential_motion: bool) -> None:
        super().__init__()
        self.strengthening = SurfaceStrengthening(width, edge_width, hidden_width, scales)
        self.position_update = PositionUpdate(width, len(scales), tangential_motion)

    def forward(self, state: RefinerState, pyramid: Pyramid) -> RefinerState:
        """Refine `state`, which describes the nodes of the base level of `pyramid`."""
        messages = self.strengthening.compute_messages(state, pyramid)
        refined = []
        for chunk in make_chunk_slices(len(state.features), state.features.device):
            chunk_state, levels = state[chunk], [level[chunk] for level in pyramid.levels]
            features, proposals = self.strengthening(chunk_state, messages, levels)
            refined.append(self.position_update(chunk_state, features, proposals, levels[0].radius))
        return RefinerState.concatenate(refined)
