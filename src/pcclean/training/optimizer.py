"""Muon for the weight matrices and Adam for the other parameters, without host-device synchronization."""

from collections import defaultdict
from typing import cast

import torch
from torch import Tensor, nn

_MOMENTUM = 0.93
_WEIGHT_DECAY = 0.03
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
"""The coefficients of Jordan et al., "Muon: an optimizer for hidden layers in neural networks" (2024)."""


class MuonAdam:
    """`torch.optim.Muon` updates one matrix at a time in bfloat16: slow on CPUs, and not CUDA graph capturable."""

    def __init__(self, model: nn.Module) -> None:
        parameters = list(model.parameters())
        device = parameters[0].device
        self.learning_rate = torch.zeros((), device=device)
        self.skipped_step_count = torch.zeros((), device=device)
        """The number of steps with non-finite gradients."""
        sizes = [parameter.numel() for parameter in parameters]
        self._gradients = torch.zeros(sum(sizes), device=device)
        matrices_by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        adam_parameters: list[Tensor] = []
        for parameter, gradient in zip(parameters, self._gradients.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
            is_matrix = parameter.ndim == 2 and min(parameter.shape) >= 16
            (matrices_by_shape[parameter.shape] if is_matrix else adam_parameters).append(parameter)
        self._adam = torch.optim.Adam(adam_parameters, self.learning_rate, (0.9, 0.98), fused=True, capturable=True)
        self._muon_groups = [
            (group, group[0].new_zeros(len(group), *shape)) for shape, group in matrices_by_shape.items()
        ]
        self._adam.step()  # Allocates the state tensors, so that a checkpoint can be copied into them.

    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return the state tensors, not copies. Their keys depend on the registration order of the parameters."""
        tensors = [momentum for _, momentum in self._muon_groups] + [self.skipped_step_count]
        tensors += [tensor for entry in self._adam.state.values() for tensor in entry.values()]
        return {str(index): tensor for index, tensor in enumerate(tensors)}

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients and clear them."""
        gradient_norm = self._gradients.norm()
        self.skipped_step_count += ~gradient_norm.isfinite()
        self._gradients.div_(gradient_norm.clamp(min=1)).nan_to_num_(0, 0, 0)
        self._adam.step()
        for group, momentum in self._muon_groups:
            gradients = torch.stack([cast(Tensor, parameter.grad) for parameter in group])
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            direction = _orthogonalize_matrices(gradients.lerp(momentum, _MOMENTUM))
            update = (
                direction * (0.2 * max(group[0].shape) ** 0.5) + _WEIGHT_DECAY * torch.stack(group)
            ) * self.learning_rate
            torch._foreach_sub_(group, update.unbind())
        self._gradients.zero_()


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Approximately orthogonalize `matrices` (B, M, N) with five Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices
