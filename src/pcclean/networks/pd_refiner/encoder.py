"""PD-Refiner's encoder: EdgeConv on rotation-invariant and scale-invariant inputs."""

import torch
from torch import Tensor, nn

from pcclean.geometry.vectors import compute_lengths, dot, gather_vectors, normalize_vectors, orient_vectors
from pcclean.networks.layers import (
    EdgeLayer,
    Heads,
    Linear,
    build_mlp,
    fit_planes,
    map_chunks,
    normalize_features,
    scale_plane_statistics,
)
from pcclean.networks.pd_refiner.pyramid import Pyramid


class EdgeConv(nn.Module):
    """Equation 2 of the paper: an MLP on a point's features, concatenated with the mean of its edge features."""

    def __init__(self, input_width: int, edge_input_count: int, edge_width: int, output_width: int) -> None:
        super().__init__()
        self.key = Linear(input_width, edge_width, bias=False)
        self.query = Linear(input_width, edge_width)
        self.edge = EdgeLayer(edge_input_count, edge_width)
        self.fusion = build_mlp(input_width + edge_width, output_width, output_width)

    def forward(self, features: Tensor, edge_inputs: list[Tensor], indices: Tensor) -> Tensor:
        """Map `features` (M, input_width) to (M, output_width). `edge_inputs` and neighbor `indices` are (K, M)."""
        keys = self.key(features)

        def convolve_chunk(chunk: slice) -> list[Tensor]:
            chunk_inputs = [values[:, chunk] for values in edge_inputs]
            edges = self.edge(chunk_inputs, keys, indices[:, chunk], self.query(features[chunk]))
            return [self.fusion(torch.cat([features[chunk], edges.mean(0)], 1))]

        return map_chunks(convolve_chunk, len(features), features.device)[0]


class Encoder(nn.Module):
    """Fits a plane per pyramid level, encodes each point relative to them, and blends them into an initial normal."""

    def __init__(self, level_count: int, edge_width: int, width: int) -> None:
        super().__init__()
        self.conv1 = EdgeConv(5 * level_count - 2, level_count + 1, edge_width, width // 2)
        self.conv2 = EdgeConv(width // 2, level_count + 1, edge_width, width)
        self.plane_attention = Heads(width, level_count)

    def forward(self, points: Tensor, pyramid: Pyramid) -> tuple[Tensor, Tensor]:
        """Return the features (M, width) and normals (3, M) of `points` (3, M)."""
        plane_normals, point_inputs, edge_inputs = _compute_inputs(points, pyramid)
        indices = pyramid.levels[pyramid.base_level].indices
        features = normalize_features(self.conv2(self.conv1(point_inputs, edge_inputs, indices), edge_inputs, indices))
        attention = self.plane_attention(features).softmax(0)
        return features, normalize_vectors((plane_normals * attention).sum(1))


@torch.no_grad()
def _compute_inputs(points: Tensor, pyramid: Pyramid) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the plane normals (3, L, M) at L levels, point inputs (M, 5 * L - 2), and L + 1 edge inputs (K, M)."""
    offsets = [
        (gather_vectors(nodes, level.indices) - points[:, None]) / level.radius
        for nodes, level in zip(pyramid.pool_positions(points, pyramid.top_level), pyramid.levels, strict=True)
    ]
    fits = [fit_planes(level_offsets) for level_offsets in offsets]
    mean_offsets = [level_offsets.mean(1) for level_offsets in offsets]
    # Orienting toward the concave side gives neighboring normals a consistent sign wherever the surface is curved.
    reference_normals = orient_vectors(fits[len(fits) // 2][0], mean_offsets[-1])
    normals = [orient_vectors(normal, reference_normals) for normal, _, _ in fits]
    point_inputs = []
    for normal, (_, normal_variance, planarity), mean_offset in zip(normals, fits, mean_offsets, strict=True):
        point_inputs += [*scale_plane_statistics(normal_variance, planarity), dot(mean_offset, normal) * 3]
    for level in range(1, len(normals)):
        radius_ratio = pyramid.levels[level].radius / pyramid.levels[level - 1].radius
        cosine = dot(normals[level], normals[level - 1])
        point_inputs += [cosine.square() * 2 - 1, radius_ratio.log().clamp(-2, 2) * 3 - 1.5]
    base_offsets = offsets[pyramid.base_level]
    heights = [dot(base_offsets, normal[:, None]) * 3 for normal in normals]
    return torch.stack(normals, 1), torch.stack(point_inputs, 1), [*heights, compute_lengths(base_offsets) * 2 - 2]
