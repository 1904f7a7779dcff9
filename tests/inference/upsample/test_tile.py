"""Uses the bundled weights. Untrained weights exceed these error thresholds."""

import numpy as np
import pytest
from meshes import (
    CUBE,
    SQUARE,
    TORUS,
    add_noise,
    compute_coverage_distances,
    compute_mean_spacing,
    sample_poisson_disk,
    sample_uniform,
)

import pcclean
from pcclean.config import TilingConfig
from pcclean.errors import InputError
from pcclean.geometry.knn import query_knn
from pcclean.inference.upsample.non_surface import NonSurfaceInterpolator

SPARSE_POINTS = sample_poisson_disk(TORUS, 2000)
SPACING = compute_mean_spacing(TORUS, len(SPARSE_POINTS))


def compute_coverage_error(points, mesh):
    """Return the mean squared coverage distance over the area per point: 0.16 if hexagonal, 0.32 if random."""
    return np.square(compute_coverage_distances(points, mesh)).mean() / compute_mean_spacing(mesh, len(points)) ** 2


@pytest.mark.parametrize("ratio", [0.001, 0.3, 1, 2.5, 12.3, 16])
def test_upsample_count_is_exact_and_excludes_non_finite_points(ratio):
    dense = pcclean.upsample(np.vstack([SPARSE_POINTS, SPARSE_POINTS[:50], np.full((9, 3), np.nan)]), ratio)
    assert len(np.unique(dense, axis=0)) == len(dense) == round(ratio * (len(SPARSE_POINTS) + 50))
    assert TORUS.compute_distances(dense).max() < 0.2 * SPACING


@pytest.mark.parametrize("mesh", [TORUS, CUBE], ids=["torus", "cube"])
def test_upsample_output_is_on_surface_and_even(mesh):
    dense = pcclean.upsample(sample_poisson_disk(mesh, 2000), 16)
    assert mesh.compute_distances(dense).mean() < 0.012 * compute_mean_spacing(mesh, 2000)
    assert compute_coverage_error(dense, mesh) < 0.2


@pytest.mark.parametrize("ratio", [4, 16])
def test_upsample_retains_clean_even_input_points(ratio):
    distances = query_knn(pcclean.upsample(SPARSE_POINTS, ratio), SPARSE_POINTS, 1)[0]
    assert np.quantile(distances, 0.95) < 0.03 * SPACING


def test_upsample_fills_voids_of_random_sample():
    dense = pcclean.upsample(sample_uniform(TORUS, 2000), 16)
    assert compute_coverage_distances(dense, TORUS).max() < 0.4 * SPACING
    assert compute_coverage_error(dense, TORUS) < 0.21


def test_upsample_reduces_noise():
    cloud = add_noise(sample_poisson_disk(TORUS, 5000), 0.5 * compute_mean_spacing(TORUS, 5000))
    assert TORUS.compute_distances(pcclean.upsample(cloud)).mean() < 0.27 * TORUS.compute_distances(cloud).mean()


@pytest.mark.parametrize("ratio", [4, 16])
def test_upsample_fills_between_scan_lines(ratio):
    lines = np.indices((240, 30, 1)).reshape(3, -1).T / (239, 29, 1)
    assert compute_coverage_distances(pcclean.upsample(lines, ratio), SQUARE).max() < 0.3 / 29


@pytest.mark.parametrize("ratio", [8, 16])
def test_upsample_preserves_holes_and_boundary(ratio):
    plane, spacing = sample_poisson_disk(SQUARE, 4000), compute_mean_spacing(SQUARE, 4000)
    dense = pcclean.upsample(plane[np.linalg.norm(plane - (0.5, 0.5, 0), axis=1) > 0.12], ratio)
    assert np.linalg.norm(dense - (0.5, 0.5, 0), axis=1).min() > 0.12 - 1.5 * spacing
    assert SQUARE.compute_distances(dense).max() < 1.5 * spacing


def test_upsample_follows_input_density():
    sparse_plane = sample_uniform(SQUARE, 1500, seed=1) * 6 + (1.5, 0, 0)
    dense = pcclean.upsample(np.vstack([sample_uniform(SQUARE, 4500), sparse_plane]), 8)
    assert np.mean(dense[:, 0] > 1.2) == pytest.approx(0.25, abs=0.03)
    assert np.quantile(query_knn(dense, sparse_plane, 1)[0], 0.99) < 0.5 * 6 * compute_mean_spacing(SQUARE, 1500)


def test_upsample_keeps_each_outlier_once():
    outliers = np.array([[0, 0, 0.9], [2, 2, 2], [1e7, 0, 0]])
    dense = pcclean.upsample(np.vstack([SPARSE_POINTS, outliers]), 8)
    assert sorted(dense[TORUS.compute_distances(dense) > SPACING].tolist()) == outliers.tolist()


def test_upsample_does_not_densify_isolated_coplanar_pairs():
    plane, spacing = sample_poisson_disk(SQUARE, 3000), compute_mean_spacing(SQUARE, 3000)
    positions = np.array([(1 + out * spacing, y, 0) for out in (4, 9) for y in np.arange(0.05, 1, 7 * spacing)])
    pairs = np.vstack([positions, positions + np.array([0, 0.3 * spacing, 0])])
    dense = pcclean.upsample(np.vstack([plane, pairs]), 8)
    outside_points = dense[dense[:, 0] > 1 + 2 * spacing]
    assert len(pairs) <= len(outside_points) <= 10 * len(pairs)
    assert np.quantile(query_knn(pairs, outside_points, 1)[0], 0.75) < 0.5 * spacing


def test_upsample_keeps_line_collinear():
    dense = pcclean.upsample(np.linspace((0, 0, 0), (1, 0, 0), 200), 5)
    assert len(dense) == 1000
    assert np.abs(dense[:, 1:]).max() < 0.005


def test_upsample_is_deterministic_and_invariant_to_units():
    expected, origin = pcclean.upsample(SPARSE_POINTS), np.array([500_000, 5_600_000, 300])
    np.testing.assert_array_equal(pcclean.upsample(SPARSE_POINTS, jobs=1), expected)
    for actual in (pcclean.upsample(SPARSE_POINTS * 1000) / 1000, pcclean.upsample(SPARSE_POINTS + origin) - origin):
        assert np.quantile(query_knn(expected, actual, 1)[0], 0.9) < 0.01 * SPACING


@pytest.mark.parametrize("ratio", [4, 16])
def test_upsample_patch_boundaries_preserve_accuracy(ratio):
    cloud = sample_poisson_disk(TORUS, 8000)
    single_patch = pcclean.upsample(cloud, ratio)
    multi_patch = pcclean.upsample(cloud, ratio, tiling=TilingConfig(patch_size=1500, output_patch_size=4000))
    assert TORUS.compute_distances(multi_patch).mean() < 1.1 * TORUS.compute_distances(single_patch).mean()
    assert compute_coverage_error(multi_patch, TORUS) < 1.03 * compute_coverage_error(single_patch, TORUS)


@pytest.mark.parametrize(
    "options",
    [{"ratio": 0}, {"ratio": np.nan}, {"ratio": 1e6}, {"points": 0}, {"points": 2.5}, {"ratio": 2, "points": 9}],
)
def test_upsample_rejects_invalid_target(options):
    with pytest.raises(InputError):
        pcclean.upsample(SPARSE_POINTS, **options)


def test_upsample_rejects_too_few_points():
    with pytest.raises(InputError, match="at least 32"):
        pcclean.upsample(np.tile(SPARSE_POINTS[:5], (100, 1)))


def test_ounet_preserves_thin_posts():
    plane, spacing = add_noise(sample_poisson_disk(SQUARE, 4000), 0.001), compute_mean_spacing(SQUARE, 4000)
    bases = np.random.default_rng(0).uniform(0.1, 0.9, (12, 1, 3)) * (1, 1, 0)
    posts = add_noise((bases + np.arange(1, 8)[:, None] * (0, 0, spacing)).reshape(-1, 3), 0.15 * spacing)
    cloud = np.vstack([plane, posts])
    for result in (pcclean.upsample(cloud), pcclean.denoise(cloud, model="ounet")):
        assert query_knn(result, posts, 1)[0].max() < 2 * spacing


def test_non_surface_interpolation_does_not_link_distant_points():
    wires = np.array([[0, 0, 0], [30, 0, 0], [0, 30, 0], [30, 30, 0]], float)
    output = NonSurfaceInterpolator(wires, np.ones(4)).interpolate_points(np.ones(4, bool), 40)
    assert query_knn(wires, output, 1)[0].max() < 3


def test_upsample_does_not_duplicate_sparse_foliage():
    rng = np.random.default_rng(0)
    crown = (0, 0, 1.5) + rng.standard_t(3, (600, 3)) * 0.1
    dense = pcclean.upsample(np.vstack([SPARSE_POINTS, crown]), 16)
    assert len(np.unique(dense, axis=0)) == len(dense) == 16 * (len(SPARSE_POINTS) + 600)


def test_upsample_follows_gradual_density_change():
    plane = sample_poisson_disk(SQUARE, 4000)
    plane[:, 0] += 0.1 * plane[:, 0] ** 2
    dense = pcclean.upsample(plane, 4)
    assert np.mean(dense[:, 0] < 0.55) == pytest.approx(np.mean(plane[:, 0] < 0.55), abs=0.008)
