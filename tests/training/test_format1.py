"""Weights and `.resume` files of format 1 stay usable. Commit 666efb3 wrote the files and the expected outputs."""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from pcclean.networks.ounet.model import OUNet
from pcclean.networks.weights import get_bundled_weights_path, load_network, read_weights, write_weights
from pcclean.training.checkpoint import TrainingMetadata, TrainingState

DIRECTORY = Path(__file__).parents[1] / "data/format1"
FILES = pytest.mark.parametrize(
    ("name", "model_name"), [("full", "pd-refiner"), ("subsampled", "pd-refiner"), ("ounet", "ounet")]
)


@torch.no_grad()
def run_network(network):
    """Return points (3, N) that depend on every layer of `network`."""
    points = torch.from_numpy(np.load(DIRECTORY / "expected.npz")["input"])[None]
    if not isinstance(network, OUNet):
        return network(points)[0][-1].points.numpy()
    quadrics = network.fit(points)[0]
    indices = torch.arange(points.shape[1])
    output = network.unet(quadrics, 1, indices, 7, lambda keys, depth: keys % 2 == 0)
    return network.project(output.points, quadrics, output.point_indices[None], output.features)[0].numpy()[:, ::16]


def apply_fixed_gradients(state):
    for parameter in state.objective.parameters():
        parameter.grad.copy_(torch.arange(parameter.numel()).square().remainder(101).view_as(parameter) / 5e5 - 1e-4)
    state.optimizer.learning_rate.fill_(0.02)
    state.optimizer.step()


@FILES
def test_weights_file_gives_the_released_output(name, model_name):
    network = load_network(model_name, DIRECTORY / f"{name}.safetensors", "cpu")
    np.testing.assert_allclose(run_network(network), np.load(DIRECTORY / "expected.npz")[name], atol=2e-3)


@FILES
def test_resume_file_restores_the_optimizer(name, model_name):
    state = TrainingState.from_checkpoint(model_name, DIRECTORY / f"{name}.safetensors.resume", torch.device("cpu"))
    assert (state.metadata.step_count, state.metadata.seed) == (3, 5)
    apply_fixed_gradients(state)
    expected = np.load(DIRECTORY / "expected.npz")[f"{name}_resumed"]
    np.testing.assert_allclose(run_network(state.objective.network.eval()), expected, atol=2e-3)


@FILES
def test_migrated_weights_round_trip_through_format_2(name, model_name, tmp_path):
    expected, path = read_weights(DIRECTORY / f"{name}.safetensors.resume", model_name), tmp_path / "w.safetensors"
    write_weights(expected, path)
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["pcclean"])["format_version"] == 2
    actual = read_weights(path, model_name)
    assert (actual.config, actual.training) == (expected.config, expected.training)
    torch.testing.assert_close(actual.tensors, expected.tensors, atol=0, rtol=0)


def test_migration_renames_nested_training_metadata():
    parent = read_weights(get_bundled_weights_path("pd-refiner"), "pd-refiner").training["started_from"]
    assert set(parent) == {field.name for field in fields(TrainingMetadata)}
    assert set(parent["validation_metrics"]) == {"loss", "chamfer", "surface_distance"}
