"""Layers and tensor operations that the networks share.

Shapes, for M points and K neighbors: vectors are (3, M), neighbor vectors (3, K, M), features (M, C) and neighbor
features (K, M, C). With M innermost, reductions over coordinates and neighbors run along contiguous memory.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from pcclean.geometry.vectors import dot, is_cpu_inference, normalize_vectors

_CONV_ROW_MULTIPLE = 1024
_CPU_CHUNK_SIZE = 6144
_GPU_CHUNK_SIZE = 1 << 20


def make_chunk_slices(length: int, device: torch.device, cpu_chunk_size: int = _CPU_CHUNK_SIZE) -> list[slice]:
    """Split `range(length)` into slices. A CPU chunk fits in the cache, which also avoids large allocations."""
    chunk_size = cpu_chunk_size if device.type == "cpu" else _GPU_CHUNK_SIZE
    return [slice(start, start + chunk_size) for start in range(0, length, chunk_size)]


def map_chunks(function: Callable[[slice], Sequence[Tensor]], length: int, device: torch.device) -> Sequence[Tensor]:
    """Call `function` on each chunk of `range(length)` and concatenate each of its outputs along axis 0."""
    chunks = make_chunk_slices(length, device)
    # With autograd, every chunk would allocate a gradient as large as the whole input.
    if len(chunks) < 2 or torch.is_grad_enabled():
        return function(slice(0, length))
    outputs: list[Tensor] = []
    for chunk in chunks:
        results = function(chunk)
        outputs = outputs or [result.new_empty(length, *result.shape[1:]) for result in results]
        for output, result in zip(outputs, results, strict=True):
            output[chunk] = result
    return outputs


def apply_linear(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear`, with a fast path for CPU inference on `features` (..., M, C) with large M."""
    if not is_cpu_inference(features) or features.shape[-2] < _CONV_ROW_MULTIPLE:
        return functional.linear(features, weight, bias)
    if features.ndim > 2:
        return torch.stack([apply_linear(matrix, weight, bias) for matrix in features])
    # oneDNN caches a kernel per input shape, which fragments the heap. Chunking and padding bound the shape count.
    row_count = len(features)
    if row_count > _CPU_CHUNK_SIZE:
        return map_chunks(lambda chunk: [apply_linear(features[chunk], weight, bias)], row_count, features.device)[0]
    if padding := -row_count % _CONV_ROW_MULTIPLE:
        return apply_linear(functional.pad(features, (0, 0, 0, padding)), weight, bias)[:-padding]
    # A dilated 1x1 convolution is the same product, but runs in oneDNN: on AMD, at up to twice the speed of MKL.
    image = features.contiguous()[None, :, None].permute(0, 3, 1, 2)
    return functional.conv2d(image, weight[:, :, None, None], bias, dilation=2)[0, :, :, 0].t()


class Linear(nn.Linear):
    """`nn.Linear` with the fast path of `apply_linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


class Heads(nn.Linear):
    """A linear layer from features (..., C) to channel-first outputs (head_count, ...)."""

    def forward(self, input: Tensor) -> Tensor:
        return (self.weight @ input.flatten(0, -2).t()).add_(self.bias[:, None]).view(-1, *input.shape[:-1])


class EdgeLayer(nn.Module):
    """relu(W edge_inputs + neighbor's key + point's query) on every edge: the core of all graph layers.

    The caller projects features to keys and queries, so that product costs once per point instead of per edge.
    """

    def __init__(self, input_count: int, width: int) -> None:
        super().__init__()
        self.geometry = nn.Linear(input_count, width, bias=False)

    def forward(
        self, edge_inputs: list[Tensor], keys: Tensor, indices: Tensor, queries: Tensor | None = None
    ) -> Tensor:
        """Return edge features (K, M, width). Each of `edge_inputs`, and `indices` into `keys`, is (K, M)."""
        edges = keys.index_select(0, indices.reshape(-1))
        edges.addmm_(torch.stack(edge_inputs).flatten(1).t(), self.geometry.weight.t())
        if queries is None:
            return edges.relu_().view(*indices.shape, -1)
        edges = edges.view(*indices.shape, -1)
        # In place is faster, but autograd copies the whole base tensor for an in-place operation on a view.
        return (edges + queries).relu_() if torch.is_grad_enabled() else edges.add_(queries).relu_()


def build_mlp(*widths: int, output_scale: float = 1.0) -> nn.Sequential:
    """Build linear layers of `widths` with SiLU between them. `output_scale` scales the last one's initialization."""
    linears = [Linear(input_width, output_width) for input_width, output_width in pairwise(widths)]
    for parameter in linears[-1].parameters():
        parameter.detach().mul_(output_scale)
    return nn.Sequential(*[layer for linear in linears for layer in (linear, nn.SiLU(inplace=True))][:-1])


def flatten_batch(clouds: Tensor) -> Tensor:
    """Convert `clouds` (B, N, 3) to vectors (3, B * N)."""
    return clouds.reshape(-1, 3).t().contiguous()


def unflatten_batch(vectors: Tensor, batch_size: int) -> Tensor:
    """Convert `vectors` (3, B * N) to clouds (B, N, 3)."""
    return vectors.t().reshape(batch_size, -1, 3)


def normalize_features(features: Tensor) -> Tensor:
    """Scale each row of `features` (M, C) to unit RMS."""
    return functional.rms_norm(features, features.shape[1:], eps=1e-6)


def gather_features(features: Tensor, indices: Tensor) -> Tensor:
    """Return `features` (M, C) at `indices` (K, Q), as (K, Q, C)."""
    return features.index_select(0, indices.reshape(-1)).view(*indices.shape, features.shape[1])


def average_features(features: Tensor, indices: Tensor) -> Tensor:
    """Return the mean (Q, C) of `features` (M, C) at `indices` (K, Q)."""
    if not is_cpu_inference(features):
        return gather_features(features, indices).mean(0)
    # Only mode="sum" has a vectorized kernel.
    return functional.embedding_bag(indices.t(), features, mode="sum").div_(len(indices))


def scatter_mean(features: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
    """Return the mean (group_count, C) of `features` (M, C) by `group_indices` (M,). No group may be empty."""
    padded = functional.pad(features, (0, 1), value=1.0)
    # `index_add_` and ocnn's scatter mean are nondeterministic on a GPU.
    sums = padded.new_zeros(group_count, padded.shape[1]).index_put_((group_indices,), padded, accumulate=True)
    return sums[:, :-1] / sums[:, -1:]


@torch.no_grad()
def fit_planes(offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit a plane to each point's neighbor `offsets` (3, K, M), by weighted PCA.

    Return the normals (3, M), the fraction of variance along them (M,), and the planarity (M,): the sum of the
    pairwise products of the normalized eigenvalues, which is 0 for collinear points.
    """
    weights = (-dot(offsets, offsets)).softmax(0)
    centered = offsets - (offsets * weights).sum(1, keepdim=True)
    weighted = centered * weights
    covariance = torch.stack([(weighted[axis] * centered).sum(1) for axis in range(3)])
    covariance = covariance / (_compute_trace(covariance) + 1e-12)
    covariance = covariance + 1e-4 * torch.eye(3, device=offsets.device)[..., None]
    # The adjugate's dominant eigenvector is the normal. Repeated squaring finds it without an eigensolver.
    rolled1, rolled2 = covariance.roll(-1, 0), covariance.roll(-2, 0)
    adjugate = rolled1.roll(-1, 1) * rolled2.roll(-2, 1) - rolled1.roll(-2, 1) * rolled2.roll(-1, 1)
    power = adjugate
    for _ in range(4):
        power = power / _compute_trace(power)
        power = (power[:, :, None] * power[None]).sum(1)
    xx, yy, zz = power[0, 0], power[1, 1], power[2, 2]
    normals = normalize_vectors(
        torch.where((xx >= yy) & (xx >= zz), power[0], torch.where(yy >= zz, power[1], power[2]))
    )
    return normals, dot(normals, dot(covariance, normals[:, None])), _compute_trace(adjugate)


def scale_plane_statistics(normal_variance: Tensor, planarity: Tensor) -> list[Tensor]:
    """Scale the last two results of `fit_planes` for use as network inputs."""
    return [normal_variance.clamp(min=1e-4).log() * 0.5 + 2, planarity * 10 - 2.5]


def _compute_trace(matrices: Tensor) -> Tensor:
    return matrices[0, 0] + matrices[1, 1] + matrices[2, 2]
