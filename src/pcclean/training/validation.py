"""The fixed patches by which a run chooses its best weights."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pcclean.training.data.dataset import generate_fixed_batches
from pcclean.training.data.scenes import DatasetConfig
from pcclean.training.step import move_to_device

_SEED = 1
_PATCHES_PER_SCENE = 3
_MIN_PATCH_COUNT, _MAX_PATCH_COUNT = 3, 240
_PATCHES_PER_MINUTE = {"cpu": 6, "cuda": 24}
_TRIMMED_FRACTION = 0.1


def get_validation_patch_count(minutes: float, device: torch.device) -> int:
    """Return the size of the validation set. A short run gets a smaller one, which fits in its `minutes`."""
    return round(min(max(_MIN_PATCH_COUNT, minutes * _PATCHES_PER_MINUTE[device.type]), _MAX_PATCH_COUNT))


class ValidationSet:
    """Patches that are scored one at a time, so that the result does not depend on the run's batch size."""

    def __init__(
        self,
        mesh_paths: Sequence[Path],
        config: DatasetConfig,
        patch_count: int,
        worker_count: int,
        device: torch.device,
    ) -> None:
        scene_count = math.ceil(patch_count / _PATCHES_PER_SCENE)
        batches = generate_fixed_batches(mesh_paths, config, _PATCHES_PER_SCENE, scene_count, _SEED, worker_count)
        self._patches = [
            move_to_device({name: values[index : index + 1] for name, values in batch.items()}, device)
            for batch in batches
            for index in range(_PATCHES_PER_SCENE)
        ][:patch_count]

    @torch.no_grad()
    def evaluate(self, objective: nn.Module) -> dict[str, float]:
        """Return the trimmed mean of each metric of `objective` over the patches."""
        results = [objective(patch) for patch in self._patches]
        return {
            name: compute_trimmed_mean(torch.stack([result[name] for result in results]).cpu().numpy())
            for name in results[0]
        }


def compute_trimmed_mean(values: np.ndarray) -> float:
    """Return the mean of `values` without the lowest and highest tenth. NaN counts as the highest value.

    A metric is exactly 0 on a patch to which it does not apply, so zeros are left out.
    """
    values = np.sort(values[values != 0])
    trimmed_count = int(len(values) * _TRIMMED_FRACTION)
    return float(values[trimmed_count : len(values) - trimmed_count].mean()) if len(values) else 0.0
