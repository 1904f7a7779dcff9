"""The training loop of both networks."""

import math
import os
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from pcclean import __version__
from pcclean.config import get_resume_path, validate_minutes
from pcclean.errors import InputError, MissingExtraError
from pcclean.formats.mesh import MESH_EXTENSIONS, read_mesh
from pcclean.networks.device import select_device
from pcclean.networks.presets import get_preset_config

if not (find_spec("manifold3d") and find_spec("embreex")):
    raise MissingExtraError("training", "train")

from pcclean.training.checkpoint import TrainingMetadata, TrainingState
from pcclean.training.data.dataset import PatchDataset
from pcclean.training.schedule import Schedule
from pcclean.training.step import TrainStep, echo_batches
from pcclean.training.validation import ValidationSet, get_validation_patch_count

_VALIDATION_FRACTION = 0.08
_DEFAULT_LEARNING_RATE = 0.004
_TRAINING_SEED = 0
_MAX_DEFAULT_WORKERS = 14


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of a run. `batch_size` and `worker_count` default to values that suit the device."""

    model_name: str
    output_path: Path
    mesh_directory: Path | None = None
    preset: str | None = None
    """If None, the architecture is that of `resume_path` or `start_path`, or else the "default" preset."""
    minutes: float = 60.0
    """The total duration, including start-up, validation and the time before `resume_path` was written."""
    resume_path: Path | None = None
    start_path: Path | None = None
    """Weights to fine-tune. A PD-Refiner grows if `preset` has more refiners."""
    device: str = "auto"
    batch_size: int | None = None
    worker_count: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    validation_patch_count: int | None = None
    """If None, it depends on `minutes` and the device."""

    def __post_init__(self) -> None:
        validate_minutes(self.minutes)
        get_preset_config(self.model_name, "default" if self.preset is None else self.preset)
        if self.resume_path and self.start_path:
            raise InputError("resume and start are mutually exclusive")


def train_network(
    config: TrainingConfig, log: Callable[[str], object], clock: Callable[[], float] = time.monotonic
) -> None:
    """Train a network and write the weights with the lowest validation loss to `config.output_path`.

    `log` receives the progress lines. `clock` returns the seconds in which `config.minutes` is measured.
    """
    start_time = clock()
    device = select_device(config.device)
    is_cuda = device.type == "cuda"
    device_name = torch.cuda.get_device_name(device) if is_cuda else "CPU"
    training_meshes, validation_meshes = split_meshes(config.mesh_directory)
    training_names, validation_names = ([path.name for path in paths] for paths in (training_meshes, validation_meshes))
    batch_size = config.batch_size or (16 if is_cuda else 1)
    metadata = TrainingMetadata(__version__, device_name, config.seed, batch_size, training_names, validation_names)
    state = _create_state(config, metadata, device)
    # A resumed run keeps its batch size and seed.
    metadata, dataset_config = state.metadata, state.objective.dataset_config
    worker_count = config.worker_count
    if worker_count is None:
        worker_count = min(_MAX_DEFAULT_WORKERS, (os.process_cpu_count() or 1) - 1) if is_cuda else 0

    seed = _TRAINING_SEED, metadata.seed, metadata.step_count
    dataset = PatchDataset(training_meshes, dataset_config, metadata.batch_size, 16 if is_cuda else 8, seed)
    training_batches = dataset.start(worker_count)
    if is_cuda and worker_count:
        training_batches = echo_batches(training_batches)
    patch_count = config.validation_patch_count or get_validation_patch_count(config.minutes, device)
    validation_set = ValidationSet(validation_meshes, dataset_config, patch_count, worker_count, device)
    if config.resume_path:
        metadata.validation_metrics = _evaluate_best_weights(config, metadata, validation_set, device)
    parameter_count = sum(parameter.numel() for parameter in state.objective.network.parameters())
    log(
        f"{config.model_name}: {parameter_count:,} parameters on {device_name}; "
        f"{len(training_meshes)} training meshes, {len(validation_meshes)} validation meshes, "
        f"{patch_count} validation patches"
    )

    run_step = TrainStep(state)
    schedule = Schedule(config.minutes * 60, metadata.elapsed_seconds)
    start_time -= metadata.elapsed_seconds
    peak_rate = config.learning_rate or _DEFAULT_LEARNING_RATE
    for arrays in training_batches:
        rate_factor = schedule.get_learning_rate_factor(metadata.step_count, metadata.elapsed_seconds)
        state.optimizer.learning_rate.fill_(peak_rate * rate_factor)
        run_step(arrays)
        metadata.step_count += 1
        metadata.elapsed_seconds = step_end = clock() - start_time
        if schedule.is_validation_due(step_end):
            metrics = validation_set.evaluate(state.objective)
            metadata.elapsed_seconds = clock() - start_time
            _save_and_log(state, metrics, config.output_path, log)
            if schedule.is_finished(step_end):
                return
            schedule.record_validation(step_end, metadata.elapsed_seconds)
        elif schedule.is_checkpoint_due(step_end):
            state.save_checkpoint(config.output_path)
            schedule.record_checkpoint(step_end)


def _create_state(config: TrainingConfig, metadata: TrainingMetadata, device: torch.device) -> TrainingState:
    """Resume, fine-tune or initialize a run, and reject a file that contradicts `config` or `metadata`."""
    network_config = get_preset_config(config.model_name, config.preset or "default")
    if path := config.resume_path:
        state = TrainingState.from_checkpoint(config.model_name, path, device)
        saved = state.metadata
        if (saved.training_meshes, saved.validation_meshes) != (metadata.training_meshes, metadata.validation_meshes):
            raise InputError(f"{path}: the run used different meshes; resume it with the same mesh directory")
        if saved.elapsed_seconds >= config.minutes * 60:
            raise InputError(
                f"{path}: minutes must exceed the elapsed {saved.elapsed_seconds / 60:.2f}, got {config.minutes:g}"
            )
    elif path := config.start_path:
        state = TrainingState.from_weights(
            config.model_name, path, metadata, device, network_config if config.preset else None
        )
    else:
        return TrainingState(config.model_name, network_config, metadata, device)
    if config.preset and state.config != network_config:
        raise InputError(
            f"{path}: the architecture differs from preset {config.preset!r}; omit the preset to use the file's"
        )
    return state


def _evaluate_best_weights(
    config: TrainingConfig, metadata: TrainingMetadata, validation_set: ValidationSet, device: torch.device
) -> dict[str, float] | None:
    """Return the metrics of a resumed run's weights at `config.output_path`, or None if they are not there.

    The recorded metrics are not comparable, because the validation set grows with `config.minutes`.
    """
    own_paths = config.output_path.resolve(), get_resume_path(config.output_path).resolve()
    if not (config.resume_path and config.resume_path.resolve() in own_paths and config.output_path.is_file()):
        return None
    best_state = TrainingState.from_weights(config.model_name, config.output_path, replace(metadata), device)
    return validation_set.evaluate(best_state.objective)


def split_meshes(directory: Path | None) -> tuple[list[Path], list[Path]]:
    """Return the training and validation meshes in `directory`. Both sets also get generated shapes, seeded apart."""
    if directory is None:
        return [], []
    paths = [path for path in directory.rglob("*") if path.suffix.lower() in MESH_EXTENSIONS]
    if not paths:
        raise InputError(f"{directory}: no meshes ({', '.join(MESH_EXTENSIONS)}) found")
    for path in paths:
        if not read_mesh(path).area:
            raise InputError(f"{path}: the mesh has zero area")
    paths.sort(key=lambda path: (zlib.crc32(os.fsencode(path.name)), path))
    validation_count = min(math.ceil(len(paths) * _VALIDATION_FRACTION), len(paths) - 1)
    return paths[validation_count:], paths[:validation_count]


def _save_and_log(
    state: TrainingState, metrics: dict[str, float], output_path: Path, log: Callable[[str], object]
) -> None:
    """Save a checkpoint with the validation `metrics`, and log them."""
    if not math.isfinite(metrics["loss"]):
        raise InputError(f"training diverged (validation loss {metrics['loss']}): resume with a lower learning rate")
    is_best = state.save_checkpoint(output_path, metrics)
    summary = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items()) + " (best)" * is_best
    if skipped_count := int(state.optimizer.skipped_step_count):
        summary += f"; {skipped_count} steps skipped for non-finite gradients"
    log(f"{state.metadata.elapsed_seconds / 60:.1f} min, step {state.metadata.step_count:,}: {summary}")
