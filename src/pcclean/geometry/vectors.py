"""Vector math on tensors (3, ...) whose first axis holds x, y and z."""

import torch
from torch import Tensor


def is_cpu_inference(values: Tensor) -> bool:
    """Return whether `values` is on a CPU with gradients disabled, where some alternative kernels are faster."""
    return not (values.is_cuda or torch.is_grad_enabled())


def gather_vectors(vectors: Tensor, indices: Tensor) -> Tensor:
    """Return the columns (D, K, Q) of `vectors` (D, M) at `indices` (K, Q)."""
    return vectors.index_select(1, indices.reshape(-1)).view(len(vectors), *indices.shape)


def dot(left: Tensor, right: Tensor) -> Tensor:
    """Return the dot product along the first axis."""
    if left.ndim < 3 or len(left) != 3 or not is_cpu_inference(left):
        return (left * right).sum(0)
    # For neighbor vectors (3, K, M), the full product tensor would exceed the cache.
    return (left[0] * right[0]).addcmul_(left[1], right[1]).addcmul_(left[2], right[2])


def compute_lengths(vectors: Tensor) -> Tensor:
    """Return the lengths along the first axis, with a finite gradient at zero."""
    return (dot(vectors, vectors) + 1e-12).sqrt()


def normalize_vectors(vectors: Tensor) -> Tensor:
    return vectors / compute_lengths(vectors)


def orient_vectors(vectors: Tensor, reference: Tensor) -> Tensor:
    """Return `vectors`, each negated if its dot product with `reference` is negative."""
    return torch.where(dot(vectors, reference) < 0, -vectors, vectors)


def compute_tangents(normals: Tensor) -> tuple[Tensor, Tensor]:
    """Return two unit vectors that complete each of `normals` to an orthonormal frame (Duff et al. 2017)."""
    x, y, z = normals
    sign = torch.ones_like(z).copysign(z)
    scale = -1 / (sign + z)
    shear = x * y * scale
    return (
        torch.stack([1 + sign * x * x * scale, sign * shear, -sign * x]),
        torch.stack([shear, sign + y * y * scale, -y]),
    )


def ramp_values(values: Tensor, bounds: tuple[float, float]) -> Tensor:
    """Map `values` linearly from `bounds` to 0 and 1, and clamp the result."""
    return ((values - bounds[0]) / (bounds[1] - bounds[0])).clamp_(0, 1)
