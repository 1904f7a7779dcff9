"""PD-Refiner's shape variance weighting network (SVWN): how much each clean point belongs to an edge."""

import torch
from torch import Tensor, nn

from pcclean.geometry.vectors import dot, gather_vectors
from pcclean.networks.layers import EdgeLayer, Heads, fit_planes, flatten_batch, gather_features
from pcclean.networks.pd_refiner.encoder import EdgeConv
from pcclean.networks.pd_refiner.pyramid import Pyramid

_NEIGHBOR_COUNT = 10
_WIDTH = 16


class EdgeWeights(nn.Module):
    """The standard deviation of each point's attention over its neighbors, which is high at sharp features."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = EdgeConv(1, 2, _WIDTH, _WIDTH)
        self.conv2 = EdgeConv(_WIDTH, 2, _WIDTH, _WIDTH)
        self.fusion = nn.Linear(2 * _WIDTH, 3 * _WIDTH)
        self.edge = EdgeLayer(2, _WIDTH)
        self.attention = Heads(_WIDTH, 1)
        self.query = nn.Linear(_WIDTH, _WIDTH)
        self.key = nn.Linear(_WIDTH, _WIDTH, bias=False)

    def forward(self, clean: Tensor) -> Tensor:
        """Return weights (B, N) in [0, 2] for the `clean` patches (B, N, 3), which are centered on zero."""
        points = flatten_batch(clean)
        neighborhood = Pyramid(points, len(clean), (_NEIGHBOR_COUNT,)).levels[0]
        offsets = (gather_vectors(points, neighborhood.indices) - points[:, None]) / neighborhood.radius
        normals, normal_variance, _ = fit_planes(offsets)
        cosine = dot(gather_vectors(normals, neighborhood.indices), normals[:, None])
        edge_inputs = [dot(offsets, normals[:, None]).abs() * 4, (1 - cosine.square()) * 4]

        features1 = self.conv1(normal_variance.clamp(min=0).sqrt()[:, None] * 8, edge_inputs, neighborhood.indices)
        features2 = self.conv2(features1, edge_inputs, neighborhood.indices)
        point_features, keys, queries = self.fusion(torch.cat([features1, features2], 1)).chunk(3, 1)
        edges = self.edge(edge_inputs, keys, neighborhood.indices, queries)
        features = point_features + (edges * self.attention(edges)[0].softmax(0)[..., None]).sum(0)

        keys = self.key(features)
        correlation = ((gather_features(keys, neighborhood.indices) - keys) * self.query(features)).sum(2).softmax(0)
        deviation = (correlation.var(0) + 1e-14).sqrt().view(len(clean), -1)
        # The boundary of a patch is not an edge of the object.
        squared_radii = clean.square().sum(2)
        centrality = (-squared_radii / (4 * squared_radii.mean(1, keepdim=True))).exp()
        return 2 * deviation / (deviation + deviation.mean(1, keepdim=True)) * centrality


def compute_edge_reward(weights: Tensor, errors: Tensor) -> Tensor:
    """Return the objective that the edge `weights` (B, N) maximize: their correlation with the `errors` (B, N).

    Minimizing the weighted error, as written in the paper, would drive all weights to zero.
    """
    errors = errors.detach()
    return (weights * (errors / (errors.mean(1, keepdim=True) + 1e-3) - 1).clamp(max=4)).mean()
