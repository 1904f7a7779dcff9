"""The state of a training run and its two files: the best weights, and the `.resume` checkpoint."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from pcclean.config import RESUME_SUFFIX, get_resume_path
from pcclean.networks.ounet.model import OUNet
from pcclean.networks.presets import NetworkConfig, build_network
from pcclean.networks.weights import Weights, get_submodule_tensors, read_weights, wrap_load_errors, write_weights
from pcclean.training.growth import grow_refiners
from pcclean.training.losses.ounet import OUNetObjective
from pcclean.training.losses.pd_refiner import RefinerObjective
from pcclean.training.optimizer import MuonAdam


@dataclass
class TrainingMetadata:
    """How a network was trained. The field names are keys in the weights file."""

    pcclean_version: str
    device: str
    seed: int
    batch_size: int
    training_meshes: list[str]
    validation_meshes: list[str]
    started_from: dict[str, Any] | None = None
    """The metadata of the weights that this run fine-tunes."""
    step_count: int = 0
    elapsed_seconds: float = 0.0
    validation_metrics: dict[str, float] | None = None
    """The metrics of the best weights so far."""


class TrainingState:
    """The objective with its network, the optimizer and the metadata of one run."""

    def __init__(
        self, model_name: str, config: NetworkConfig, metadata: TrainingMetadata, device: torch.device
    ) -> None:
        self.model_name, self.config, self.metadata = model_name, config, metadata
        torch.manual_seed(metadata.seed)
        network = build_network(config)
        self.objective = OUNetObjective(network) if isinstance(network, OUNet) else RefinerObjective(network)
        self.objective.to(device)
        self.optimizer = MuonAdam(self.objective)

    @staticmethod
    def from_weights(
        model_name: str,
        path: Path,
        metadata: TrainingMetadata,
        device: torch.device,
        grown_config: NetworkConfig | None = None,
    ) -> TrainingState:
        """Start a new run from the trained weights at `path`, grown to `grown_config` if it only adds refiners."""
        weights = read_weights(path, model_name)
        if grown_config:
            with wrap_load_errors(path):
                weights = grow_refiners(weights, grown_config)
        metadata.started_from = weights.training
        state = TrainingState(model_name, weights.config, metadata, device)
        with wrap_load_errors(path):
            state._load_parameters(weights)
        return state

    @staticmethod
    def from_checkpoint(model_name: str, path: Path, device: torch.device) -> TrainingState:
        """Restore the run that wrote `path`, which is its `.resume` file or its weights file."""
        path = path if path.suffix == RESUME_SUFFIX else get_resume_path(path)
        weights = read_weights(path, model_name)
        state = TrainingState(model_name, weights.config, TrainingMetadata(**weights.training), device)
        optimizer_tensors = get_submodule_tensors(weights, "optimizer")
        with wrap_load_errors(path):
            state._load_parameters(weights)
            for name, tensor in state.optimizer.get_state_tensors().items():
                tensor.copy_(optimizer_tensors[name])
        return state

    def save_checkpoint(self, output_path: Path, metrics: dict[str, float] | None = None) -> bool:
        """Write the `.resume` file, and `output_path` if the loss in `metrics` is the lowest yet. Return if it is."""
        best_metrics = self.metadata.validation_metrics
        is_best = metrics is not None and (best_metrics is None or metrics["loss"] < best_metrics["loss"])
        tensors = self.objective.state_dict()
        if is_best:
            self.metadata.validation_metrics = metrics
            write_weights(Weights(self.model_name, self.config, tensors, asdict(self.metadata)), output_path)
        tensors |= {f"optimizer.{name}": tensor for name, tensor in self.optimizer.get_state_tensors().items()}
        write_weights(
            Weights(self.model_name, self.config, tensors, asdict(self.metadata)), get_resume_path(output_path)
        )
        return is_best

    def _load_parameters(self, weights: Weights) -> None:
        for name, submodule in self.objective.named_children():
            submodule.load_state_dict(get_submodule_tensors(weights, name))
