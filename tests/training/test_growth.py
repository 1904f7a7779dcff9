from dataclasses import replace

import pytest
import torch
from meshes import TORUS, add_noise, compute_mean_spacing, sample_poisson_disk

import pcclean
from pcclean.networks.presets import PRESETS
from pcclean.networks.weights import get_bundled_weights_path, read_weights, write_weights
from pcclean.training.growth import find_source_indices, grow_refiners
from pcclean.training.trainer import TrainingConfig, train_network

WIDE, MEDIUM, NARROW = ((0, 12),), ((0, 8),), ((0, 4),)
CONFIG = replace(PRESETS["pd-refiner"]["default"], refiners=(WIDE, MEDIUM, MEDIUM, NARROW, NARROW, NARROW))
GROWN_CONFIG = replace(CONFIG, refiners=(WIDE, *[MEDIUM] * 3, *[NARROW] * 4), knn_refresh_indices=(2, 4, 6))
WEIGHTS_PATH = get_bundled_weights_path("pd-refiner")


def add_two_refiners(config):
    scales = config.refiners
    return replace(config, refiners=(*scales[:2], *scales[1:], scales[-1]))


def test_groups_grow_by_their_middle_refiner():
    assert find_source_indices(CONFIG, GROWN_CONFIG) == [0, 1, 2, 2, 3, 4, 4, 5]


@pytest.mark.parametrize(
    "config",
    [
        replace(CONFIG, knn_refresh_indices=()),
        replace(GROWN_CONFIG, width=CONFIG.width + 1),
        replace(CONFIG, refiners=CONFIG.refiners[:-1]),
        replace(CONFIG, refiners=(*CONFIG.refiners, WIDE)),
        replace(CONFIG, refiners=(WIDE, MEDIUM, *[NARROW] * 6)),
        PRESETS["ounet"]["default"],
    ],
)
def test_other_differences_are_not_growth(config):
    assert find_source_indices(CONFIG, config) is None


def test_grown_network_denoises_almost_as_well(tmp_path):
    weights, grown_path = read_weights(WEIGHTS_PATH, "pd-refiner"), tmp_path / "grown.safetensors"
    write_weights(grow_refiners(weights, add_two_refiners(weights.config)), grown_path)
    cloud = add_noise(sample_poisson_disk(TORUS, 1500), 0.5 * compute_mean_spacing(TORUS, 1500))
    expected, actual = (
        TORUS.compute_distances(pcclean.denoise(cloud, weights=path)).mean() for path in (WEIGHTS_PATH, grown_path)
    )
    assert actual == pytest.approx(expected, rel=0.1)


def test_start_with_larger_preset_trains_grown_network(monkeypatch, tmp_path):
    start = read_weights(WEIGHTS_PATH, "pd-refiner")
    monkeypatch.setitem(PRESETS["pd-refiner"], "grown", add_two_refiners(start.config))
    config = TrainingConfig(
        "pd-refiner", tmp_path / "w.safetensors", preset="grown", start_path=WEIGHTS_PATH, minutes=1e-9, device="cpu"
    )
    train_network(replace(config, validation_patch_count=1), print)
    output = read_weights(config.output_path, "pd-refiner")
    assert output.config == PRESETS["pd-refiner"]["grown"]
    name = "network.refiners.{}.strengthening.key.weight"
    for index, source_index in enumerate(find_source_indices(start.config, output.config)):
        actual, expected = output.tensors[name.format(index)], start.tensors[name.format(source_index)]
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
