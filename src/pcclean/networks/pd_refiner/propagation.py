"""Propagation of displacements and features from a subsampled PD-Refiner's centroids to all points."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from pcclean.geometry.vectors import compute_lengths, dot, gather_vectors, normalize_vectors, orient_vectors
from pcclean.networks.layers import (
    EdgeLayer,
    Heads,
    Linear,
    average_features,
    build_mlp,
    fit_planes,
    make_chunk_slices,
    map_chunks,
    normalize_features,
    scale_plane_statistics,
)
from pcclean.networks.pd_refiner.pyramid import Pyramid, SubsampledPyramid
from pcclean.networks.pd_refiner.refiner import MAX_OFFSET_RADII, RefinerState
from pcclean.outcome import PointClass

_FEATURE_CENTROID_COUNT = 2
"""The number of nearest centroids whose features a point inherits."""


class DisplacementInterpolation(nn.Module):
    """Blends the steps to the nearest centroids' tangent planes, corrects them for curvature, and gates the result."""

    def __init__(self, width: int, edge_width: int) -> None:
        super().__init__()
        self.key = Linear(width, edge_width)
        self.edge = EdgeLayer(7, edge_width)
        self.heads = Heads(edge_width, 3)
        self.fusion = Linear(edge_width, edge_width)
        self.classifier = Heads(edge_width, 1 + len(PointClass))
        for parameter in (*self.heads.parameters(), *self.classifier.parameters()):
            parameter.detach().mul_(0.1)

    def forward(self, points: Tensor, centroids: RefinerState, pyramid: SubsampledPyramid) -> RefinerState:
        """Move `points` (3, M) onto the surface that the refined `centroids` define."""
        keys, nodes = self.key(centroids.features), torch.cat([centroids.points, centroids.normals])
        radii = pyramid.levels[pyramid.base_level].radius
        states = []
        for chunk in make_chunk_slices(points.shape[1], points.device):
            indices = pyramid.centroid_indices[:, chunk]
            radius = radii.index_select(0, indices[0])
            states.append(self._interpolate_chunk(points[:, chunk], nodes, keys, indices, radius))
        return RefinerState.concatenate(states)

    def _interpolate_chunk(
        self, points: Tensor, nodes: Tensor, keys: Tensor, indices: Tensor, radius: Tensor
    ) -> RefinerState:
        positions, normals = gather_vectors(nodes, indices).split(3)
        offsets = ((positions - points[:, None]) / radius).clamp(-MAX_OFFSET_RADII, MAX_OFFSET_RADII)
        height = dot(offsets, normals)
        tangential_squared = (dot(offsets, offsets) - height * height).clamp(min=1e-4)
        proximity = (-5 * tangential_squared).softmax(0)
        cosine = dot(normals, normals[:, :1])
        normal = normalize_vectors((normals * (proximity * cosine)).sum(1))
        cosine = dot(normals, normal[:, None])
        # On a sphere, half of this term is the distance from a centroid's tangent plane to the surface.
        curvature = dot(offsets, normal[:, None]) * cosine - height * cosine.square()
        step = height + 0.5 * curvature
        residual = dot(proximity * cosine, step) * cosine - step
        edge_inputs = [(step.abs() + 0.01).log() + 2, (residual.abs() + 0.01).log() + 3, (step * 5).tanh() * 2]
        edge_inputs += [(residual * 10).tanh() * 2, (curvature * 10).tanh() * 2]
        edge_inputs += [cosine.square() * 3 - 2, tangential_squared.sqrt() * 3 - 2]
        edges = self.edge(edge_inputs, keys, indices)
        logits, curvature_gain, height_bias = self.heads(edges)
        attention = (logits * 3 - 4 * tangential_squared).softmax(0)
        features = self.fusion(edges.mean(0)).relu_()
        gate, class_logits = self.classifier(features).split([1, len(PointClass)])
        steps = attention * (step + curvature_gain.tanh() * curvature + 0.1 * height_bias.tanh())
        # The gate's range extends to 1.1, so that a full step does not saturate the sigmoid.
        displacement = (normals * steps).sum(1) * (1.1 * radius * (3 * gate + 1).sigmoid())
        return RefinerState(features, points, points + displacement, normal, displacement, class_logits * 3)


class FeaturePropagation(nn.Module):
    """Adds each point's local plane and neighbor offsets to the centroid features, which blur edges and thin parts."""

    def __init__(self, width: int, edge_width: int) -> None:
        super().__init__()
        self.centroid_projection = Linear(width, width)
        self.edge = EdgeLayer(5, edge_width)
        self.embedding = build_mlp(2 * edge_width + 3, width // 2, width)
        self.plane_gate = Heads(width, 1)

    def forward(self, interpolated: RefinerState, centroids: RefinerState, pyramid: Pyramid) -> RefinerState:
        """Return `interpolated` with full-width features and updated normals."""
        centroid_features, points = self.centroid_projection(centroids.features), interpolated.points.detach()

        def propagate_chunk(chunk: slice) -> list[Tensor]:
            state, neighborhood = interpolated[chunk], pyramid.levels[0][chunk]
            offsets = (gather_vectors(points, neighborhood.indices) - points[:, None, chunk]) / neighborhood.radius
            offsets = offsets.clamp(-MAX_OFFSET_RADII, MAX_OFFSET_RADII)
            plane_normals, normal_variance, planarity = fit_planes(offsets)
            plane_normals = orient_vectors(plane_normals, state.normals)
            heights = [dot(offsets, normals[:, None]) * 3 for normals in (plane_normals, state.normals)]
            edge_inputs = [*heights, *(height.abs() for height in heights), compute_lengths(offsets) * 2 - 2]
            edges = self.edge(edge_inputs, interpolated.features, neighborhood.indices).mean(0)
            inputs = [*scale_plane_statistics(normal_variance, planarity), dot(plane_normals, state.normals) * 4 - 3]
            features = self.embedding(torch.cat([state.features, edges, torch.stack(inputs, 1)], 1))
            centroid_indices = pyramid.levels[1].indices[:_FEATURE_CENTROID_COUNT, chunk]
            features = normalize_features(features + average_features(centroid_features, centroid_indices))
            normals = normalize_vectors(state.normals.lerp(plane_normals, self.plane_gate(features).sigmoid()))
            return [features, normals.t()]

        features, normals = map_chunks(propagate_chunk, points.shape[1], points.device)
        return replace(interpolated, features=features, normals=normals.t().contiguous())
