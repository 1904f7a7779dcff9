from dataclasses import replace

import torch

from pcclean.networks.weights import get_bundled_weights_path, read_weights, write_weights
from pcclean.training.average import average_weights


def test_average_weights_blends_the_network_and_keeps_the_edge_weights(tmp_path):
    start_path, tuned_path = get_bundled_weights_path("pd-refiner"), tmp_path / "tuned.safetensors"
    start = read_weights(start_path, "pd-refiner")
    tensors = {name: tensor + 2 for name, tensor in start.tensors.items()}
    write_weights(replace(start, tensors=tensors, training={"seed": 7}), tuned_path)
    average_weights("pd-refiner", start_path, tuned_path, tmp_path / "mean.safetensors", 0.25)
    actual = read_weights(tmp_path / "mean.safetensors", "pd-refiner")
    expected = {name: tensor + 0.5 * ("edge_weights" not in name) for name, tensor in start.tensors.items()}
    torch.testing.assert_close(actual.tensors, expected)
    assert actual.training == {"seed": 7}
