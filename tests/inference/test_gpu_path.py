"""Runs the GPU-only search and sort code on the CPU, so that every machine tests it."""

from functools import partial

import numpy as np
import pytest
import torch
from meshes import TORUS, add_noise, compute_coverage_distances, compute_mean_spacing, sample_poisson_disk

import pcclean
from pcclean.geometry import gpu_knn, knn, morton
from pcclean.inference.executor import PatchExecutor
from pcclean.networks.ounet.octree_layers import Octree

SPACING = compute_mean_spacing(TORUS, 1500)
CLOUD = np.vstack(
    [add_noise(sample_poisson_disk(TORUS, 1500), 0.3 * SPACING), np.linspace((0, 0, 1), (0.3, 0, 1), 60), [[9, 9, 9]]]
)


def wrap_with_cpu_device(method):
    def call_method(self):
        with torch.device("cpu"):
            method(self)

    return call_method


@pytest.fixture
def run_gpu_path(monkeypatch):
    def run_command(command):
        for module in (knn, morton):
            monkeypatch.setattr(module, "is_on_gpu", torch.is_tensor)
        monkeypatch.setattr(gpu_knn, "_MAX_BRUTE_FORCE_PAIRS", 1 << 16)
        monkeypatch.setattr(
            PatchExecutor, "map", lambda self, function, patches: ((patch, function(patch)) for patch in patches)
        )
        # ocnn keeps its counts on the host.
        monkeypatch.setattr(Octree, "reset", wrap_with_cpu_device(Octree.reset))
        # A tensor created without an explicit device then causes a device mismatch, as it would on a GPU.
        with torch.device("meta"):
            return command(CLOUD, device="cpu")

    return run_command


@pytest.mark.parametrize("fast", [False, True])
def test_denoise_gpu_path_matches_cpu_path(run_gpu_path, fast):
    denoise = partial(pcclean.denoise, fast=fast)
    expected = denoise(CLOUD, device="cpu")
    assert np.quantile(np.linalg.norm(run_gpu_path(denoise) - expected, axis=1), 0.9) < 0.01 * SPACING


@pytest.mark.parametrize("ratio", [4, 16])
def test_upsample_gpu_path_matches_cpu_path(run_gpu_path, ratio):
    upsample = partial(pcclean.upsample, ratio=ratio)
    expected, actual = upsample(CLOUD, device="cpu"), run_gpu_path(upsample)
    assert TORUS.compute_distances(actual).mean() == pytest.approx(TORUS.compute_distances(expected).mean(), rel=0.02)
    assert compute_coverage_distances(actual, TORUS).mean() == pytest.approx(
        compute_coverage_distances(expected, TORUS).mean(), rel=0.02
    )
