"""Denoising with the bundled weights. Untrained weights exceed the error limits."""

import gc

import numpy as np
import pytest
import torch
from meshes import CUBE, SQUARE, TORUS, add_noise, compute_mean_spacing, sample_poisson_disk, sample_uniform

import pcclean
from pcclean.config import DenoiseConfig, TilingConfig
from pcclean.errors import DeviceError, InputError
from pcclean.geometry.knn import query_knn
from pcclean.geometry.morton import UniquePoints
from pcclean.inference.cascade.hierarchy import SurfaceEstimate
from pcclean.inference.prediction import predict_surface
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.networks.pd_refiner.model import PDRefiner
from pcclean.training.data.noise import sample_sensor_noise
from pcclean.training.data.sensors import Scanner, sample_object_camera

MODELS = pytest.mark.parametrize("model", [{}, {"fast": True}, {"model": "ounet"}], ids=["default", "fast", "ounet"])
SMALL_PATCHES = TilingConfig(patch_size=2000)
CLEAN = sample_poisson_disk(TORUS, 5000)
SPACING = compute_mean_spacing(TORUS, 5000)
NOISY = add_noise(CLEAN, 0.7 * SPACING)


def compute_lengths(vectors):
    return np.linalg.norm(vectors, axis=1)


@MODELS
def test_denoise_removes_three_quarters_of_gaussian_noise(model):
    assert (
        TORUS.compute_distances(pcclean.denoise(NOISY, **model)).mean() < 0.25 * TORUS.compute_distances(NOISY).mean()
    )


@MODELS
@pytest.mark.parametrize("lines", [False, True], ids=["depth camera", "line scanner"])
def test_denoise_halves_sensor_noise(model, lines):
    rng = np.random.default_rng(0)
    scan = Scanner(TORUS).scan(sample_object_camera(rng), 5000, rng, lines)
    cloud = scan.points + sample_sensor_noise(scan, 0.01, 0.01, rng)
    assert (
        TORUS.compute_distances(pcclean.denoise(cloud, **model)).mean() < 0.55 * TORUS.compute_distances(cloud).mean()
    )


def make_forest():
    rng = np.random.default_rng(0)
    cloud, trunks = sample_uniform(SQUARE, 4000) * 63, rng.uniform(0, 63, (50, 3)) * (1, 1, 0)
    heights = 30 - 3 * query_knn(trunks, cloud, 1)[0][:, 0] - rng.exponential(3, 4000)
    in_crown = (heights > 8) & (rng.random(4000) < 0.8)
    cloud[in_crown, 2] = heights[in_crown]
    return cloud, in_crown


@MODELS
def test_denoise_preserves_forest_canopy(model):
    cloud, in_crown = make_forest()
    assert (pcclean.denoise(cloud, **model) == cloud).all(1)[in_crown].mean() > 0.9


def test_denoise_reduces_chamfer_distance():
    assert pcclean.compare(pcclean.denoise(NOISY), CLEAN)["chamfer"] < 0.42 * pcclean.compare(NOISY, CLEAN)["chamfer"]


@MODELS
def test_denoise_preserves_edges(model):
    clean, spacing = sample_poisson_disk(CUBE, 5000), compute_mean_spacing(CUBE, 5000)
    at_edge = np.sort(np.abs(clean), axis=1)[:, 1] > 0.5 - spacing
    cloud = add_noise(clean, 0.3 * spacing)
    errors = [CUBE.compute_distances(points)[at_edge].mean() for points in (pcclean.denoise(cloud, **model), cloud)]
    assert errors[0] < 0.55 * errors[1]


@MODELS
@pytest.mark.parametrize("mesh", [TORUS, CUBE, SQUARE], ids=["torus", "cube", "square"])
def test_denoise_keeps_clean_input_on_its_surface(model, mesh):
    assert mesh.compute_distances(
        pcclean.denoise(sample_poisson_disk(mesh, 4000), **model)
    ).mean() < 0.015 * compute_mean_spacing(mesh, 4000)


@pytest.mark.parametrize("sigma", [0.005, 0.02])
def test_denoise_preserves_sphere_radius(sigma):
    directions = np.random.default_rng(0).normal(size=(10_000, 3))
    denoised = pcclean.denoise(add_noise(directions / compute_lengths(directions)[:, None], sigma))
    assert compute_lengths(denoised).mean() == pytest.approx(1, abs=0.05 * sigma)


@MODELS
@pytest.mark.parametrize("rounded", [False, True], ids=["free", "gridded"])
def test_denoise_is_invariant_to_scale_and_translation(model, rounded):
    meters, origin = NOISY.round(2) if rounded else NOISY, np.array([500_000, 5_600_000, 300])
    expected = pcclean.denoise(meters, **model)
    for actual in (
        pcclean.denoise(meters * 1000, **model) / 1000,
        pcclean.denoise(meters + origin, **model) - origin,
    ):
        assert np.quantile(compute_lengths(actual - expected), 0.9) < 1e-3 * SPACING


@MODELS
def test_denoise_is_independent_of_thread_count(model):
    np.testing.assert_array_equal(
        *(pcclean.denoise(NOISY, jobs=jobs, tiling=SMALL_PATCHES, **model) for jobs in (1, 2))
    )


def test_denoise_has_no_artifact_at_patch_boundaries():
    # On one cloud, chance alone changes the error by 3%.
    clouds = [
        add_noise(sample_poisson_disk(TORUS, 16_000), 0.7 * compute_mean_spacing(TORUS, 16_000), seed)
        for seed in range(3)
    ]
    baseline_error = sum(TORUS.compute_distances(pcclean.denoise(cloud)).mean() for cloud in clouds)
    assert (
        sum(TORUS.compute_distances(pcclean.denoise(cloud, tiling=SMALL_PATCHES)).mean() for cloud in clouds)
        < 1.05 * baseline_error
    )


@MODELS
def test_denoise_keeps_non_finite_and_duplicate_rows(model):
    non_finite = [[np.nan, 0, 0], [0, np.inf, 0]]
    result = pcclean.denoise(np.vstack([non_finite, NOISY, np.tile(NOISY[7], (3000, 1))]), **model)
    np.testing.assert_array_equal(result[:2], non_finite)
    assert (result[-3000:] == result[2 + 7]).all()
    assert TORUS.compute_distances(result[2:-3000]).mean() < 0.25 * TORUS.compute_distances(NOISY).mean()


@MODELS
def test_denoise_detects_outliers_without_displacing_them(model):
    outliers = np.random.default_rng(2).uniform(-1.2, 1.2, (250, 3))
    outliers = np.vstack(
        [outliers[TORUS.compute_distances(outliers) > 8 * 0.7 * SPACING], [[1e6, 0, 0], [3e38, 3e38, 3e38]]]
    )
    outcomes = []
    result = pcclean.denoise(np.vstack([NOISY, outliers]), on_done=outcomes.append, **model)
    surface_flags, outlier_flags = np.split(outcomes[0].outliers, [len(NOISY)])
    assert outlier_flags.mean() >= 0.97
    assert surface_flags.mean() <= 0.002
    np.testing.assert_array_equal(result[len(NOISY) :][outlier_flags], outliers[outlier_flags])
    assert TORUS.compute_distances(result[: len(NOISY)]).mean() < 0.25 * TORUS.compute_distances(NOISY).mean()


@MODELS
def test_denoise_preserves_tree_and_wire(model):
    rng = np.random.default_rng(0)
    crown = rng.normal(size=(250, 3))
    crown = crown / compute_lengths(crown)[:, None] * rng.random((250, 1)) ** (1 / 3) * 0.1 + (0.5, 0.5, 0.2)
    wire = np.linspace((0, 0.1, 0.15), (1, 0.2, 0.15), 150)
    cloud = np.vstack([add_noise(sample_uniform(SQUARE, 6000), 0.002), crown, wire])
    displacements = compute_lengths(pcclean.denoise(cloud, **model) - cloud)
    assert displacements[6000:].mean() < 0.05 * compute_mean_spacing(SQUARE, 6000) < displacements[:6000].mean()


@MODELS
@pytest.mark.parametrize(
    "cloud",
    [np.linspace((0, 0, 0), (1, 2, 3), 200), np.indices((9, 9, 9)).reshape(3, -1).T * 1.0, sample_uniform(TORUS, 32)],
    ids=["line", "lattice", "smallest"],
)
def test_denoise_bounds_displacement_without_a_surface(model, cloud):
    radii = query_knn(cloud, cloud, 65)[0][:, -1]
    assert (compute_lengths(pcclean.denoise(cloud, **model) - cloud) <= 2 * radii).all()


@MODELS
@pytest.mark.parametrize("seed", [0, 1, 2, 6, 12, 17, 48, 51, 70])
def test_output_is_finite_for_mixed_scales_and_dimensions(model, seed):
    rng = np.random.default_rng(seed)
    clusters = [
        rng.normal(size=(rng.choice([1, 12, 40, 400]), 3)) * rng.choice([0, 0.01, 1], 3) * 10 ** rng.uniform(-4, 3)
        + rng.normal(size=3) * 10 ** rng.uniform(-1, 6)
        for _ in range(5)
    ]
    cloud = np.vstack([*clusters, rng.random((40, 3)) * (1, 1, 0)])
    assert np.isfinite(pcclean.denoise(cloud, **model)).all()
    if "model" in model:
        dense = pcclean.upsample(cloud, 3)
        assert np.isfinite(dense).sum() == 9 * len(cloud)


def limit_memory(monkeypatch, max_points):
    forward = PDRefiner.forward

    def forward_with_limit(network, clouds, *arguments):
        if clouds.shape[1] > max_points:
            raise torch.OutOfMemoryError
        return forward(network, clouds, *arguments)

    monkeypatch.setattr(PDRefiner, "forward", forward_with_limit)


@MODELS
def test_denoise_splits_patches_when_out_of_memory(model, monkeypatch):
    baseline_error = TORUS.compute_distances(pcclean.denoise(NOISY, **model)).mean()
    limit_memory(monkeypatch, 4000)
    assert TORUS.compute_distances(pcclean.denoise(NOISY, **model)).mean() < 1.05 * baseline_error


def test_denoise_reports_insufficient_memory(monkeypatch):
    limit_memory(monkeypatch, 100)
    with pytest.raises(DeviceError, match="too little free memory"):
        pcclean.denoise(NOISY)


@MODELS
def test_denoise_leaves_no_reference_cycle(model):
    gc.collect()
    gc.disable()
    try:
        pcclean.denoise(NOISY, **model)
        assert not any(type(item) is NormalizedPoints for item in gc.get_objects())
    finally:
        gc.enable()


def test_predict_surface_clamps_displacement_to_knn_radius(monkeypatch):
    def predict_far_surface(cloud, *_):
        up = torch.tensor([0.0, 0.0, 1.0]).expand(len(cloud), 3)
        return SurfaceEstimate(cloud.points + 1e4 * up, up, up.flip(1), up[:, 0])

    monkeypatch.setattr("pcclean.inference.prediction.estimate_surface", predict_far_surface)
    cloud = NormalizedPoints(UniquePoints.from_positions(NOISY), torch.device("cpu"))
    displacements = predict_surface(cloud, None, None, DenoiseConfig(), len(cloud)).displacements
    ratios = displacements.norm(dim=1) / query_knn(cloud.points, cloud.points, 65)[0][:, -1]
    assert 1 < ratios.min() <= ratios.max() <= 2


def test_denoise_scales_displacement_by_strength():
    np.testing.assert_allclose(pcclean.denoise(NOISY, strength=0.5), (NOISY + pcclean.denoise(NOISY)) / 2, atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "mls"},
        {"model": "ounet", "fast": True},
        {"outliers": "drop"},
        {"outliers": "flag"},
        {"strength": 1.5},
        {"max_move": np.nan},
        {"jobs": 0},
    ],
)
def test_denoise_rejects_invalid_options(options):
    with pytest.raises(InputError):
        pcclean.denoise(NOISY, **options)
