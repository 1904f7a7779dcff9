import json

import numpy as np
import pytest
import torch

import pcclean
from pcclean.config import DenoiseConfig
from pcclean.geometry.morton import UniquePoints, argsort_morton
from pcclean.inference import prediction
from pcclean.inference.cascade import run
from pcclean.inference.cascade.hierarchy import Hierarchy, SurfaceEstimate
from pcclean.inference.executor import open_patch_executor
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.networks.weights import load_network

SIGMA = 0.3
LARGE_TILE = 250_000


def make_plate(side, compute_heights=lambda x: 0 * x):
    """Return a jittered grid of unit spacing, with noise across it."""
    rng = np.random.default_rng(0)
    x, y = np.mgrid[:side, :side].reshape(2, -1) + rng.uniform(-0.3, 0.3, (2, side**2))
    return np.column_stack([x, y, compute_heights(x) + rng.normal(0, SIGMA, len(x))])


def compute_wave(x, period=14):
    return 2 * SIGMA * np.sin(2 * np.pi * x / period)


def measure_kept_wave(points, period=14):
    return np.polyfit(compute_wave(points[:, 0], period), points[:, 2], 1)[0]


def denoise_as_large_tile(points, **options):
    """Return the cascade's result with the budget of a large cloud."""
    network = load_network("pd-refiner", None, "cpu", options.get("fast", False))
    with open_patch_executor(network, None) as executor:
        cloud = NormalizedPoints(UniquePoints.from_positions(points), executor.device)
        estimate = run.estimate_surface(cloud, network, executor, DenoiseConfig(**options), LARGE_TILE)
        return cloud.scatter_to_rows(estimate.points * cloud.unit + cloud.center)


@pytest.fixture
def finest_level_counts(monkeypatch):
    """The number of points in each run of a network at the finest level."""
    counts, refine_points = [], run.refine_points

    def record_count(points, spacing, level, *arguments):
        counts.extend([len(points)] * (level == 0))
        return refine_points(points, spacing, level, *arguments)

    monkeypatch.setattr(run, "refine_points", record_count)
    return counts


@pytest.mark.parametrize("fast", [False, True])
def test_cascade_flattens_plane_without_finest_network(fast, finest_level_counts):
    points = make_plate(140)
    assert denoise_as_large_tile(points, fast=fast)[:, 2].std() < SIGMA / 6
    assert sum(finest_level_counts) < 0.05 * len(points)


def test_cascade_keeps_wave_in_large_cloud():
    result = denoise_as_large_tile(make_plate(140, compute_wave))
    assert measure_kept_wave(result) > 0.9
    assert (result[:, 2] - compute_wave(result[:, 0])).std() < 0.55 * SIGMA


def test_denoise_keeps_wave_in_small_cloud():
    assert measure_kept_wave(pcclean.denoise(make_plate(80, compute_wave))) > 0.9


def test_cascade_blends_levels_without_visible_boundary():
    def compute_heights(x):
        return compute_wave(x) * (x < 70)

    result = denoise_as_large_tile(make_plate(140, compute_heights))
    errors = result[:, 2] - compute_heights(result[:, 0])
    strip_errors = [errors[np.abs(result[:, 0] - x) < 2].std() for x in range(76, 120, 4)]
    assert max(strip_errors) < errors[result[:, 0] < 60].std()


@pytest.mark.parametrize(("noise_scale", "low", "high"), [(3, 0.85, 1.1), (20, -0.15, 0.15)])
def test_noise_scale_separates_noise_from_shape(noise_scale, low, high):
    outcomes = []
    result = pcclean.denoise(make_plate(90, compute_wave), noise_scale=noise_scale, on_done=outcomes.append)
    assert low < measure_kept_wave(result) < high
    assert outcomes[0].noise_scale == pytest.approx(noise_scale, rel=0.4)


@pytest.mark.parametrize("options", [{}, {"fast": True}, {"model": "ounet"}])
def test_denoise_averages_accumulated_frames(options):
    rng = np.random.default_rng(0)
    beams = np.column_stack([np.mgrid[-10:10, -10:10].reshape(2, -1).T * 0.05, np.full(400, 5.0)])
    frames = np.tile(beams, (42, 1))
    frames *= 1 + rng.normal(0, 0.002, (len(frames), 1))
    errors = [np.abs(pcclean.denoise(points, **options)[:, 2] - 5).mean() for points in (frames, frames[:400])]
    assert errors[0] < errors[1]


def test_ounet_runs_only_where_coarse_levels_leave_shape(monkeypatch):
    counts, project_onto_surface = [], prediction._project_onto_surface

    def record_count(cloud, *arguments):
        counts.append(len(cloud))
        return project_onto_surface(cloud, *arguments)

    monkeypatch.setattr(prediction, "_project_onto_surface", record_count)
    points = make_plate(140, lambda x: np.abs(x - 70))
    result = pcclean.denoise(points, model="ounet")
    assert sum(counts) < 0.3 * len(points)
    assert (result[:, 2] - np.abs(result[:, 0] - 70)).std() < SIGMA / 3


def test_projection_keeps_sphere_radius():
    directions = np.random.default_rng(0).normal(size=(600, 3))
    points = torch.from_numpy(directions / np.linalg.norm(directions, axis=1, keepdims=True) * 7)
    points = points[argsort_morton(points)]
    hierarchy = Hierarchy(points, torch.ones(len(points), dtype=torch.float64), 2)
    centers = points[::4]
    surface = SurfaceEstimate(centers, (centers / 7).float(), torch.zeros(150, 3), torch.zeros(150))
    residuals = hierarchy.project(0, surface).residuals.norm(dim=1)
    parents = centers[hierarchy.get_parent_indices(0)[0]]
    tangent_plane_distances = ((parents - points) * parents / 7).sum(1)
    assert residuals.mean() < 0.5 * tangent_plane_distances.mean()


def test_denoise_halves_error_of_apss_on_real_board(sample_data):
    directory = sample_data / "real-surfaces"
    plane = json.loads((directory / "primitives.json").read_text())["structured_light_board"]
    points = pcclean.denoise(pcclean.read(directory / "structured_light_board_noisy.ply").positions)
    assert np.abs((points - plane["origin"]) @ plane["normal"]).mean() < 0.056 / 2
