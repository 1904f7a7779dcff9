import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from meshes import TORUS, sample_poisson_disk

import pcclean
from pcclean.config import get_resume_path
from pcclean.errors import InputError
from pcclean.networks.presets import PRESETS
from pcclean.networks.weights import get_bundled_weights_path, read_weights
from pcclean.training.checkpoint import TrainingMetadata, TrainingState
from pcclean.training.data.dataset import generate_fixed_batches
from pcclean.training.step import TrainStep, move_to_device
from pcclean.training.trainer import TrainingConfig, train_network

CPU = torch.device("cpu")
FAST_WEIGHTS_PATH = get_bundled_weights_path("pd-refiner", fast=True)
ENDLESS_TRAINING_SCRIPT = """
import itertools, pathlib, sys
from pcclean.training.trainer import TrainingConfig, train_network

config = TrainingConfig("pd-refiner", pathlib.Path(sys.argv[1]), minutes=1e6, device="cpu", validation_patch_count=1)
train_network(config, print, itertools.count(step=60).__next__)
"""


def make_state(model_name, preset="default"):
    """Return an untrained state and one batch for it."""
    state = TrainingState(model_name, PRESETS[model_name][preset], TrainingMetadata("0", "CPU", 0, 1, [], []), CPU)
    state.optimizer.learning_rate.fill_(0.003)
    (arrays,) = generate_fixed_batches([], state.objective.dataset_config, 1, 1, 0, 0)
    return state, arrays


def make_config(model_name, directory, **settings):
    """Return a configuration that lasts one step under `run_training`."""
    output_path = directory / "w.safetensors"
    return TrainingConfig(model_name, output_path, minutes=0.01, device="cpu", validation_patch_count=1, **settings)


def run_training(config):
    """Train with a clock that advances one second per call, and return the log lines."""
    lines = []
    train_network(config, lines.append, itertools.count().__next__)
    return lines


@pytest.mark.parametrize(
    ("model_name", "preset"), [("pd-refiner", "default"), ("pd-refiner", "fast"), ("ounet", "default")]
)
def test_train_step_lowers_loss_and_updates_every_parameter(model_name, preset):
    state, arrays = make_state(model_name, preset)
    initial_tensors = {name: tensor.clone() for name, tensor in state.objective.state_dict().items()}
    initial_loss, run_step = state.objective(move_to_device(arrays, CPU))["loss"].item(), TrainStep(state)
    for _ in range(8):
        run_step(arrays)
    assert state.objective(move_to_device(arrays, CPU))["loss"].item() < initial_loss - 1
    assert [name for name, tensor in state.objective.state_dict().items() if tensor.equal(initial_tensors[name])] == []


def test_checkpoint_restores_state_and_keeps_best_weights(tmp_path):
    (state, arrays), output_path = make_state("pd-refiner"), tmp_path / "w.safetensors"
    assert state.save_checkpoint(output_path, {"loss": 1.0})
    best_bytes = output_path.read_bytes()
    TrainStep(state)(arrays)
    assert not state.save_checkpoint(output_path, {"loss": 2.0})
    assert output_path.read_bytes() == best_bytes

    resumed = TrainingState.from_checkpoint("pd-refiner", output_path, CPU)
    resumed.optimizer.learning_rate.copy_(state.optimizer.learning_rate)
    TrainStep(state)(arrays)
    TrainStep(resumed)(arrays)
    torch.testing.assert_close(resumed.objective.state_dict(), state.objective.state_dict(), atol=1e-4, rtol=0)


def test_fine_tuning_holds_out_meshes_and_records_metadata(tmp_path):
    for name, mesh in {"a.obj": trimesh.creation.box(), "b.STL": trimesh.creation.icosphere()}.items():
        mesh.export(tmp_path / name)
    config = make_config("ounet", tmp_path, mesh_directory=tmp_path, start_path=get_bundled_weights_path("ounet"))
    assert "(best)" in run_training(config)[-1]
    metadata = read_weights(config.output_path, "ounet").training
    assert sorted([metadata["training_meshes"], metadata["validation_meshes"]]) == [["a.obj"], ["b.STL"]]
    assert metadata["started_from"] == read_weights(config.start_path, "ounet").training
    upsampled = pcclean.upsample(sample_poisson_disk(TORUS, 1000), weights=config.output_path)
    assert TORUS.compute_distances(upsampled).mean() < 0.005

    resume_config = replace(config, start_path=None, resume_path=config.output_path)
    with pytest.raises(InputError, match="different meshes"):
        run_training(replace(resume_config, mesh_directory=None))
    with pytest.raises(InputError, match="minutes must exceed"):
        run_training(resume_config)


@pytest.mark.parametrize("preset", [None, "fast"])
def test_fine_tuning_keeps_architecture_of_start_file(preset, tmp_path):
    config = make_config("pd-refiner", tmp_path, start_path=FAST_WEIGHTS_PATH, preset=preset)
    run_training(config)
    assert read_weights(config.output_path, "pd-refiner").config == PRESETS["pd-refiner"]["fast"]


@pytest.mark.parametrize(
    "source",
    [{"start_path": FAST_WEIGHTS_PATH}, {"resume_path": Path(__file__).parents[1] / "data/format1/full.safetensors"}],
    ids=["start", "resume"],
)
def test_train_network_rejects_preset_that_contradicts_file(source, tmp_path):
    with pytest.raises(InputError, match="differs from preset 'default'"):
        run_training(replace(make_config("pd-refiner", tmp_path, preset="default", **source), minutes=1))
    assert not any(tmp_path.iterdir())


def test_killed_run_resumes_from_command_line(tmp_path):
    output_path = tmp_path / "w.safetensors"
    command = [sys.executable, "-u", "-c", ENDLESS_TRAINING_SCRIPT, output_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("step 1:" in line for line in process.stdout)
        finally:
            process.kill()
    saved = read_weights(get_resume_path(output_path), "pd-refiner").training
    options = ["-o", output_path, "--resume", output_path, "--minutes", str(saved["elapsed_seconds"] / 60 + 1e-6)]
    subprocess.run([sys.executable, "-m", "pcclean", "train", "pd-refiner", "--device", "cpu", *options], check=True)
    assert read_weights(get_resume_path(output_path), "pd-refiner").training["step_count"] == saved["step_count"] + 1
    assert np.isfinite(pcclean.denoise(sample_poisson_disk(TORUS, 500), weights=output_path)).all()


def test_train_network_rejects_directory_without_meshes(tmp_path):
    with pytest.raises(InputError, match="no meshes"):
        run_training(make_config("ounet", tmp_path, mesh_directory=tmp_path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"minutes": 0}, "minutes"),
        ({"preset": "fast"}, "preset for ounet"),
        ({"resume_path": Path("a"), "start_path": Path("b")}, "mutually exclusive"),
    ],
)
def test_training_config_rejects_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        TrainingConfig("ounet", Path("w.safetensors"), **settings)


def test_validation_does_not_depend_on_batch_size(tmp_path):
    settings = {"start_path": FAST_WEIGHTS_PATH, "learning_rate": 1e-30}
    config = make_config("pd-refiner", tmp_path, **settings)
    summaries = {run_training(replace(config, batch_size=size))[-1].partition(":")[2] for size in (1, 2)}
    assert len(summaries) == 1


def test_resumed_run_rescores_its_best_weights_only_in_place(tmp_path):
    config = make_config("pd-refiner", tmp_path, start_path=FAST_WEIGHTS_PATH)
    run_training(config)
    best_bytes = config.output_path.read_bytes()
    # This learning rate makes the weights worse in one step.
    config = replace(config, start_path=None, resume_path=config.output_path, minutes=0.045, learning_rate=4)
    other_path = tmp_path / "other.safetensors"
    assert "(best)" in run_training(replace(config, output_path=other_path))[-1]
    assert other_path.is_file()
    assert "(best)" not in run_training(replace(config, validation_patch_count=2))[-1]
    assert config.output_path.read_bytes() == best_bytes
