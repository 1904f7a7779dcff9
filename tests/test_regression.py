"""Pins the output of each bundled network on a fixed cloud.

After a deliberate change to the weights or the method, run `python tests/test_regression.py` to rewrite the outputs.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial import KDTree

import pcclean

EXPECTED_PATH = Path(__file__).parent / "data/regression.npz"
SIGMA = 0.01
COMMANDS = {
    "denoise": pcclean.denoise,
    "denoise_fast": partial(pcclean.denoise, fast=True),
    "denoise_ounet": partial(pcclean.denoise, model="ounet"),
    "upsample": partial(pcclean.upsample, ratio=2),
}


def make_noisy_ellipsoid():
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(2000, 3))
    surface = directions / np.linalg.norm(directions, axis=1, keepdims=True) * (1, 0.7, 0.5)
    return surface + rng.normal(0, SIGMA, surface.shape)


@pytest.mark.parametrize("name", COMMANDS)
def test_bundled_network_reproduces_pinned_output(name):
    expected = np.load(EXPECTED_PATH)[name]
    actual = COMMANDS[name](make_noisy_ellipsoid(), device="cpu")
    assert actual.shape == expected.shape
    # Another processor rounds differently, which changes a few neighborhoods.
    assert np.quantile(KDTree(expected).query(actual)[0], 0.9) < 0.02 * SIGMA


if __name__ == "__main__":
    outputs = {name: command(make_noisy_ellipsoid(), device="cpu") for name, command in COMMANDS.items()}
    np.savez_compressed(EXPECTED_PATH, **{name: output.astype(np.float32) for name, output in outputs.items()})
