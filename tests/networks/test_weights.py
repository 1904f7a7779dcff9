import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from meshes import TORUS, add_noise, sample_poisson_disk
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import pcclean
from pcclean.errors import DeviceError, WeightsError
from pcclean.networks.pd_refiner.refiner import Refiner
from pcclean.networks.presets import PRESETS, build_network
from pcclean.networks.weights import Weights, get_bundled_weights_path, load_network, read_weights, write_weights


def write_untrained_weights(model_name, config, path):
    torch.manual_seed(0)
    tensors = {f"network.{name}": tensor for name, tensor in build_network(config).state_dict().items()}
    write_weights(Weights(model_name, config, tensors, {}), path)
    return path


BUNDLED_PRESETS = pytest.mark.parametrize(
    ("model_name", "preset"), [*((model_name, "default") for model_name in PRESETS), ("pd-refiner", "fast")]
)


@BUNDLED_PRESETS
def test_bundled_weights_match_their_presets(model_name, preset):
    weights = read_weights(get_bundled_weights_path(model_name, preset == "fast"), model_name)
    assert weights.config == PRESETS[model_name][preset]
    assert weights.training["step_count"] > 0
    assert not set(weights.training["training_meshes"]) & set(weights.training["validation_meshes"])


@BUNDLED_PRESETS
def test_bundled_weights_outperform_untrained_weights(model_name, preset, tmp_path):
    cloud = add_noise(sample_poisson_disk(TORUS, 4000), 0.015)
    untrained = write_untrained_weights(model_name, PRESETS[model_name][preset], tmp_path / "untrained.safetensors")
    results = [
        pcclean.denoise(cloud, model=model_name, fast=preset == "fast", weights=path) for path in (None, untrained)
    ]
    assert TORUS.compute_distances(results[0]).mean() < 0.6 * TORUS.compute_distances(results[1]).mean()


def test_fast_mode_exits_early_with_full_network_weights(monkeypatch):
    calls, forward = [], Refiner.forward
    monkeypatch.setattr(Refiner, "forward", lambda *args: calls.append(args[0]) or forward(*args))
    cloud, path = add_noise(sample_poisson_disk(TORUS, 4000), 0.015), get_bundled_weights_path("pd-refiner")
    result = pcclean.denoise(cloud, fast=True, weights=path, device="cpu")
    refiners = list(load_network("pd-refiner", path, "cpu").refiners)
    assert [refiner for refiner in calls if refiner in refiners] == refiners[:2]
    assert TORUS.compute_distances(result).mean() < 0.3 * TORUS.compute_distances(cloud).mean()


@pytest.mark.parametrize(
    ("model_name", "preset"), [(model_name, preset) for model_name in PRESETS for preset in PRESETS[model_name]]
)
def test_preset_round_trips_through_file_and_runs(model_name, preset, tmp_path):
    path = write_untrained_weights(model_name, PRESETS[model_name][preset], tmp_path / "weights.safetensors")
    assert read_weights(path, model_name).config == PRESETS[model_name][preset]
    cloud = sample_poisson_disk(TORUS, 200)
    assert np.isfinite(pcclean.denoise(cloud, model=model_name, weights=path)).all()


def write_modified_header(path, **changes):
    source = get_bundled_weights_path("pd-refiner")
    with safe_open(source, "pt") as file:
        header = json.loads(file.metadata()["pcclean"])
    save_file(load_file(source), path, {"pcclean": json.dumps(header | changes)})


def write_modified_tensors(path, transform):
    weights = read_weights(get_bundled_weights_path("pd-refiner"), "pd-refiner")
    write_weights(replace(weights, tensors=transform(weights.tensors)), path)


def test_load_network_defaults_missing_optional_fields(tmp_path):
    config = replace(PRESETS["ounet"]["default"], stem=PRESETS["pd-refiner"]["default"])
    full = write_untrained_weights("ounet", config, tmp_path / "full.safetensors")
    with safe_open(full, "pt") as file:
        header = json.loads(file.metadata()["pcclean"])
    del header["config"]["stem"]["interpolation_neighbor_count"], header["config"]["stem"]["full_resolution_refiners"]
    tensors = load_file(full)
    save_file(tensors, tmp_path / "minimal.safetensors", {"pcclean": json.dumps(header)})
    stem = load_network("ounet", tmp_path / "minimal.safetensors", "cpu").stem
    assert stem.config == config.stem
    assert {name.split(".")[0] for name in stem.state_dict()} == {"encoder", "refiners"}


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: None, "no such"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "not a readable"),
        (lambda path: path.write_bytes(get_bundled_weights_path("pd-refiner").read_bytes()[:-100]), "not a readable"),
        (lambda path: path.write_bytes(get_bundled_weights_path("ounet").read_bytes()), "for ounet"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "not a pcclean weights file"),
        (lambda path: write_modified_header(path, format_version=99), "newer"),
        (lambda path: write_modified_header(path, config={"depth": 3}), "not a readable"),
        (lambda path: write_modified_tensors(path, lambda tensors: dict(list(tensors.items())[:20])), "do not match"),
        (
            lambda path: write_modified_tensors(path, lambda tensors: {k: v * torch.nan for k, v in tensors.items()}),
            "corrupt",
        ),
    ],
)
def test_load_network_rejects_invalid_file(tmp_path, write_file, message):
    write_file(tmp_path / "w.safetensors")
    with pytest.raises(WeightsError, match=f"w.safetensors: .*{message}"):
        load_network("pd-refiner", tmp_path / "w.safetensors", "cpu")


def test_load_network_caches_and_preserves_random_state(tmp_path):
    path = write_untrained_weights("ounet", PRESETS["ounet"]["default"], tmp_path / "w.safetensors")
    state = torch.get_rng_state()
    assert load_network("ounet", path, "cpu") is load_network("ounet", path, "cpu")
    assert torch.equal(state, torch.get_rng_state())


def test_load_network_rejects_unknown_device():
    with pytest.raises(DeviceError, match="tpu"):
        load_network("ounet", None, "tpu")
