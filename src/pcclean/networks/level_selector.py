"""The cascade's level selector: three small perceptrons that weigh a level against the next coarser one."""

from functools import cache

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pcclean.networks.layers import build_mlp
from pcclean.networks.weights import get_bundled_weights_path

PROJECTION_FEATURES, REFINEMENT_FEATURES = 61, 49
_WIDTH = 48


class LevelSelector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filter = build_mlp(PROJECTION_FEATURES, _WIDTH, _WIDTH, 3, output_scale=0.1)
        self.errors = build_mlp(PROJECTION_FEATURES, _WIDTH, _WIDTH, 2, output_scale=0.1)
        self.blend = build_mlp(PROJECTION_FEATURES + REFINEMENT_FEATURES, _WIDTH, _WIDTH, 2, output_scale=0.1)

    def predict_filter(self, features: Tensor) -> Tensor:
        """Return the parameters (M, 3) of `compute_filter_weights`, which need no network at this level."""
        return self.filter(features)

    def predict_errors(self, features: Tensor) -> Tensor:
        """Return the typical errors (M, 2), in spacings, without and with a network at this level."""
        return (2 * self.errors(features) - 3).clamp(max=5).exp()

    def predict_blend(self, features: Tensor, refinement_features: Tensor) -> Tensor:
        """Return the logits (M, 2) of `compute_blend_weights`."""
        return self.blend(torch.cat([features, refinement_features], -1))


@cache
def load_level_selector(device: torch.device) -> LevelSelector:
    """Load the bundled selector."""
    # Parameter initialization must not advance the caller's random state. The meta device would import sympy.
    with torch.random.fork_rng(devices=[]):
        selector = LevelSelector()
    selector.load_state_dict(load_file(get_bundled_weights_path("level-selector")))
    return selector.to(device).eval().requires_grad_(False)


def compute_filter_weights(parameters: Tensor, log_energy: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fractions (N, 1) of each point's own residual, and of its neighbors' mean residual, that are shape.

    The first grows with the residual's `log_energy`, so that a point on an edge or above the surface stays there.
    """
    bias, slope, mean_logit = parameters.split(1, -1)
    return (2 * bias - 2 + (slope + 1) * log_energy).sigmoid(), 1.5 * mean_logit.sigmoid()


def compute_blend_weights(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight (N, 1) of a network's estimate, and the fraction of its mean displacement to undo.

    Noise averages out among neighbors, so a displacement that they share has removed shape.
    """
    weight_logit, restoration_logit = logits.split(1, -1)
    return weight_logit.sigmoid(), 1.5 * (restoration_logit - 2).sigmoid()
