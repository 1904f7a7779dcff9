"""Local quadric surfaces: fitting one per point with learned neighbor weights, and projecting points onto them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pcclean.geometry.vectors import compute_lengths, compute_tangents, dot, gather_vectors, normalize_vectors
from pcclean.networks.layers import EdgeLayer, Heads, Linear, map_chunks
from pcclean.networks.pd_refiner.pyramid import Neighborhood
from pcclean.networks.pd_refiner.refiner import RefinerState

QUADRICS_PER_QUERY = 4
"""The number of quadrics that `Projection` blends for each query."""
_FIT_ITERATIONS = 2


@dataclass(frozen=True)
class QuadricOffsets:
    """Q queries relative to K quadrics each: vectors (3, K, Q) and scalars (K, Q). Lengths are in radii."""

    offsets: Tensor
    height: Tensor
    normals: Tensor
    radius: Tensor
    log_fit_error: Tensor


@dataclass(frozen=True)
class Quadrics:
    """Each quadric is the zero set of c + b . r + r . A r, where r is the offset from its origin over its radius."""

    origins: Tensor
    """(3, M), of any floating-point dtype."""
    parameters: Tensor
    """(12, M): radius, log fit error, c, b (3), and the xx, yy, zz, xy, yz and zx entries of A."""
    keys: Tensor
    """(M, C) learned features of each quadric's neighborhood."""

    def compute_offsets(self, queries: Tensor, indices: Tensor) -> QuadricOffsets:
        """Locate `queries` (3, Q) relative to the quadrics at `indices` (K, Q)."""
        (radius, log_fit_error, constant), linear, diagonal, off_diagonal = gather_vectors(
            self.parameters, indices
        ).split(3)
        offsets = (queries[:, None] - gather_vectors(self.origins, indices)).float() / radius
        # Outside the support of its fit, a quadric is extrapolated linearly.
        clamped = offsets / (compute_lengths(offsets) / 1.5).clamp(min=1)
        quadratic = diagonal * clamped + off_diagonal * clamped.roll(-1, 0) + (off_diagonal * clamped).roll(1, 0)
        gradient = linear + 2 * quadratic
        gradient_norm = compute_lengths(gradient)
        height = (constant + dot(gradient, offsets) - dot(quadratic, clamped)) / gradient_norm
        return QuadricOffsets(offsets, height, gradient / gradient_norm, radius, log_fit_error)


class QuadricFit(nn.Module):
    """Iteratively reweighted least squares. The weights see the last residuals, so can select one side of an edge."""

    def __init__(self, width: int, edge_width: int, key_width: int) -> None:
        super().__init__()
        self.key = Linear(width, edge_width, bias=False)
        self.query = Linear(width, edge_width)
        self.edge_layers = nn.ModuleList(EdgeLayer(6, edge_width) for _ in range(_FIT_ITERATIONS))
        self.weight_heads = nn.ModuleList(Heads(edge_width, 1) for _ in range(_FIT_ITERATIONS))
        self.damping = Linear(width, 2)
        self.embedding = Linear(width + edge_width, key_width)

    def forward(self, state: RefinerState, neighborhood: Neighborhood) -> Quadrics:
        """Fit a quadric to the `neighborhood` of each point in `state`."""
        keys, nodes = self.key(state.features), torch.cat([state.points, state.normals])
        parameters, features = map_chunks(
            lambda chunk: self._fit_chunk(state[chunk], neighborhood[chunk], nodes, keys), len(keys), keys.device
        )
        return Quadrics(state.points, parameters.t().contiguous(), features)

    def _fit_chunk(
        self, state: RefinerState, neighborhood: Neighborhood, nodes: Tensor, keys: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the quadric parameters (M, 12) and features (M, key_width) of the chunk in `state`."""
        features, normal = state.features, state.normals
        queries = self.query(features)
        positions, normals = gather_vectors(nodes, neighborhood.indices).split(3)
        u_axis, v_axis = compute_tangents(normal)
        offsets = (positions - state.points[:, None]) / neighborhood.radius
        u, v, height = (dot(offsets, axis[:, None]) for axis in (u_axis, v_axis, normal))
        basis = torch.stack([torch.ones_like(u), u, v, u * u, u * v * 2**0.5, v * v])
        tangential_squared = u * u + v * v
        cosine = dot(normals, normal[:, None])
        static_inputs = [(tangential_squared + 1e-4).sqrt(), cosine.square() * 2]
        static_inputs += [dot(offsets, normals) * cosine * 3, height * 3]
        # One damping coefficient per polynomial order makes the fit invariant to the choice of tangents.
        linear, quadratic = (8 * self.damping(features).sigmoid() - 9).exp().unbind(1)
        damping = torch.diag_embed(torch.stack([0.01 * linear, linear, linear, quadratic, quadratic, quadratic], 1))

        residual = height
        for edge_layer, weight_head in zip(self.edge_layers, self.weight_heads, strict=True):
            edge_inputs = [*static_inputs, (residual * 10).tanh(), (residual.abs() + 0.01).log() + 3]
            edges = edge_layer(edge_inputs, keys, neighborhood.indices, queries)
            weights = (weight_head(edges)[0] * 2 - 2 * tangential_squared).softmax(0)
            weighted = basis * weights
            moments = torch.stack([(term * weighted).sum(1) for term in basis]).permute(2, 0, 1)
            solution = torch.linalg.solve_ex(moments + damping, (weighted * height).sum(1).t()).result.t().contiguous()
            residual = height - dot(basis, solution[:, None])

        constant, du, dv, uu, uv, vv = solution
        u_curvature, v_curvature = uu * u_axis + uv * v_axis / 2**0.5, vv * v_axis + uv * u_axis / 2**0.5
        diagonal, off_diagonal = (
            u_curvature * u_axis.roll(-shift, 0) + v_curvature * v_axis.roll(-shift, 0) for shift in (0, 1)
        )
        log_fit_error = (dot(weights, residual * residual) + 1e-5).log() * 0.3 + 2
        scalars = torch.stack([neighborhood.radius, log_fit_error, -constant])
        parameters = torch.cat([scalars, normal - du * u_axis - dv * v_axis, -diagonal, -off_diagonal])
        return parameters.t(), self.embedding(torch.cat([features, edges.mean(0)], 1))


class Projection(nn.Module):
    """Blends the steps to the nearest quadrics. Near an edge they differ, and the leaf features select among them."""

    def __init__(self, leaf_width: int, width: int) -> None:
        super().__init__()
        self.query = Linear(leaf_width, width)
        self.edge = EdgeLayer(10, width)
        self.edge_projection = Linear(width, width, bias=False)
        self.context_projection = Linear(width, width)
        self.heads = Heads(width, 3)
        with torch.no_grad():
            self.heads.weight *= 0.1
            self.heads.bias.zero_()

    def forward(
        self, queries: Tensor, quadrics: Quadrics, indices: Tensor, leaf_features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Project `queries` (3, Q) onto the `quadrics` at `indices` (K, Q), given `leaf_features` (Q, C).

        Return the projected points (3, Q) and their normals (3, Q).
        """
        relative = quadrics.compute_offsets(queries, indices)
        offsets, height, normals = relative.offsets, relative.height, relative.normals
        tangential_squared = (dot(offsets, offsets) - height * height).clamp(1e-4, 16)
        proximity = (-4 * tangential_squared).softmax(0)
        steps = -height * normals
        mean_step = (steps * proximity).sum(1, keepdim=True)
        residual = dot(mean_step, normals) + height
        # The side of a quadric on which the other origins lie distinguishes a convex edge from a concave one.
        convexity = dot(offsets - offsets.mean(1, keepdim=True), normals)
        distances = torch.stack([height, residual, convexity]).clamp(-2, 2)
        cosine = dot(normals, normals[:, :1])
        edge_inputs = [*_asinh(distances * 10), *(distances[:2].abs() + 0.01).log() * 0.7 + 2]
        edge_inputs += [_asinh((height * convexity * 100).clamp(-9, 9)), cosine.square() * 2]
        edge_inputs += [tangential_squared.sqrt() * 2, proximity * 3, relative.log_fit_error]
        edges = self.edge(edge_inputs, quadrics.keys, indices, self.query(leaf_features))
        edges = (self.edge_projection(edges) + self.context_projection(edges.mean(0))).relu_()
        logits, step_gain, height_bias = self.heads(edges)
        attention = (logits * 3 - 4 * tangential_squared).softmax(0)
        displacements = steps * (attention + step_gain.tanh()) + normals * (attention * height_bias.tanh() * 0.2)
        projected = queries + (displacements * relative.radius).sum(1)
        return projected, normalize_vectors((normals * (attention * cosine)).sum(1))


def _asinh(values: Tensor) -> Tensor:
    """Compute asinh for `values` of small magnitude. `torch.asinh` is not vectorized on the CPU."""
    return (values + (values * values + 1).sqrt()).log()
