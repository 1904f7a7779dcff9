"""CUDA results match CPU results, up to rounding."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from meshes import (
    TORUS,
    add_noise,
    compute_coverage_distances,
    compute_mean_spacing,
    sample_poisson_disk,
    sample_uniform,
)

import pcclean
from pcclean.config import TilingConfig, get_resume_path
from pcclean.geometry.gpu_search import is_triton_usable
from pcclean.geometry.knn import query_knn
from pcclean.networks.weights import read_weights
from pcclean.training.trainer import TrainingConfig, train_network

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

SPACING = compute_mean_spacing(TORUS, 6000)
CLOUD = add_noise(sample_poisson_disk(TORUS, 6000), 0.5 * SPACING)


@pytest.mark.parametrize("model", [{}, {"fast": True}, {"model": "ounet"}], ids=["default", "fast", "ounet"])
def test_denoise_matches_cpu_and_is_deterministic(model):
    outcomes = []
    cpu, gpu, repeated = (
        pcclean.denoise(CLOUD, device=device, on_done=outcomes.append, **model) for device in ("cpu", "cuda", "auto")
    )
    assert [outcome.device for outcome in outcomes] == ["cpu", "cuda", "cuda"]
    assert np.quantile(np.linalg.norm(cpu - gpu, axis=1), 0.9) < 0.01 * SPACING
    np.testing.assert_array_equal(gpu, repeated)


@pytest.mark.parametrize("ratio", [4, 16])
def test_upsample_matches_cpu_and_is_deterministic(ratio):
    cpu, gpu, repeated = (pcclean.upsample(CLOUD, ratio, device=device) for device in ("cpu", "cuda", "cuda"))
    assert TORUS.compute_distances(gpu).mean() == pytest.approx(TORUS.compute_distances(cpu).mean(), rel=0.02)
    assert compute_coverage_distances(gpu, TORUS).mean() == pytest.approx(
        compute_coverage_distances(cpu, TORUS).mean(), rel=0.02
    )
    np.testing.assert_array_equal(gpu, repeated)


@pytest.mark.parametrize(("neighbor_count", "outlier_distance"), [(1, 1e9), (65, 1e9), (1, 1e30), (16, 1e30)])
def test_query_knn_matches_cpu(neighbor_count, outlier_distance):
    """The Triton search returns float32 distances. Outliers beyond float32's range select the torch search."""
    surface = add_noise(sample_uniform(TORUS, 150_000), 0.005) + np.array([5e5, 5.4e6, 300])
    points = torch.from_numpy(np.vstack([surface, np.eye(3) * outlier_distance]))
    for queries in (points, points[::50] + 0.05):
        torch.testing.assert_close(
            query_knn(points.cuda(), queries.cuda(), neighbor_count)[0].cpu(),
            query_knn(points, queries, neighbor_count)[0],
            rtol=1e-6 if outlier_distance < 1e18 else 1e-7,
            atol=1e-7,
        )


def test_triton_search_matches_brute_force():
    import triton_cases

    assert is_triton_usable(torch.device("cuda", 0))
    for scale in (1, 61):
        for case in triton_cases.make_cases(scale).values():
            triton_cases.assert_matches_brute_force(*case, "cuda")


def test_tiled_cloud_results_are_accurate():
    cloud = add_noise(sample_uniform(TORUS, 600_000), compute_mean_spacing(TORUS, 600_000))
    tiling = TilingConfig(single_tile_size=400_000)
    results = [pcclean.denoise(cloud, fast=fast, tiling=tiling) for fast in (False, True)]
    results.append(pcclean.upsample(cloud, 2, tiling=tiling))
    assert [len(result) for result in results] == [600_000, 600_000, 1_200_000]
    assert max(TORUS.compute_distances(result[::100]).mean() for result in results) < 0.2 * compute_mean_spacing(
        TORUS, 600_000
    )


def test_denoise_recovers_from_out_of_memory():
    cloud = add_noise(sample_uniform(TORUS, 400_000), compute_mean_spacing(TORUS, 400_000))
    torch.cuda.empty_cache()
    oom_count = torch.cuda.memory_stats().get("num_ooms", 0)
    torch.cuda.set_per_process_memory_fraction(1.5 * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        result = pcclean.denoise(cloud)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > oom_count
    assert TORUS.compute_distances(result[::100]).mean() < 0.2 * compute_mean_spacing(TORUS, 400_000)


@pytest.mark.parametrize(
    ("model_name", "preset"), [("pd-refiner", "default"), ("pd-refiner", "fast"), ("ounet", "default")]
)
def test_trained_weights_run_on_cpu(model_name, preset, tmp_path):
    output_path = tmp_path / "weights.safetensors"
    config = TrainingConfig(
        model_name, output_path, preset=preset, minutes=0.2, batch_size=1, worker_count=0, device="cuda"
    )
    # A clock that advances one second per call gives enough steps to replay the CUDA graph, however slow start-up is.
    train_network(replace(config, validation_patch_count=1), print, itertools.count().__next__)
    assert read_weights(get_resume_path(output_path), model_name).training["step_count"] > 3
    assert read_weights(output_path, model_name).training["device"] == torch.cuda.get_device_name()
    assert np.isfinite(pcclean.denoise(CLOUD, model=model_name, weights=output_path, device="cpu")).all()
