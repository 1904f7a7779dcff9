"""Default settings on generated scans, with the bundled weights."""

import numpy as np
import pytest
from meshes import CUBE, sample_poisson_disk
from tiling.scenes import make_noisy_plane

import pcclean
from pcclean import PointCloud
from pcclean.config import TilingConfig

MODELS = pytest.mark.parametrize("model", [{}, {"fast": True}, {"model": "ounet"}], ids=["default", "fast", "ounet"])
UNCLASSIFIED, GROUND, BUILDING = 1, 2, 6


def make_forest(point_count=6000, seed=0):
    """Return a sloping airborne scan in meters, with a road at x < 15, shrubs beside it and trees from x = 55."""
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(0, point_count**0.5, (2, point_count))
    is_vegetation = (x > 15) & (rng.random(point_count) < 0.75)
    heights = is_vegetation * np.where(x > 55, 18, 3.5) * rng.random(point_count) + rng.normal(0, 0.03, point_count)
    fields = {
        "classification": np.where(is_vegetation, UNCLASSIFIED, GROUND).astype(np.uint8),
        "return_number": np.ones(point_count, np.uint8),
        "number_of_returns": 1 + (is_vegetation & (rng.random(point_count) < 0.4)).astype(np.uint8),
    }
    return PointCloud(np.column_stack([x, y, heights + 0.2 * y + np.sin(x / 12)]), fields)


def compute_heights(positions):
    return positions[:, 2] - 0.2 * positions[:, 1] - np.sin(positions[:, 0] / 12)


def compute_distances(before, after):
    return np.linalg.norm(after - before, axis=1)


@MODELS
@pytest.mark.parametrize(("has_fields", "max_rise", "max_shift"), [(True, 0.01, 0.15), (False, 0.03, 0.5)])
def test_denoise_preserves_terrain_and_flattens_road(model, has_fields, max_rise, max_shift):
    forest = make_forest()
    before = forest.positions
    after = pcclean.denoise(forest if has_fields else PointCloud(before), **model).positions
    shifts = (after - before)[forest.fields["classification"] == GROUND, 2]
    assert abs(shifts.mean()) <= max_rise
    assert np.quantile(np.abs(shifts), 0.99) <= max_shift
    assert (compute_distances(before, after)[compute_heights(before) > 2] > 0.25).mean() <= 0.03
    is_road = before[:, 0] < 11
    assert compute_heights(after)[is_road].std() < 0.6 * compute_heights(before)[is_road].std()


def test_denoise_preserves_terrain_without_open_ground():
    forest = make_forest(16_000).positions
    shrubs = forest[(forest[:, 0] > 15) & (forest[:, 0] < 55)]
    assert abs((pcclean.denoise(shrubs, fast=True) - shrubs)[compute_heights(shrubs) < 0.1, 2].mean()) < 0.03


def test_denoise_flattens_road_across_tile_boundaries():
    before = make_forest(12_000).positions
    after = pcclean.denoise(before, fast=True, tiling=TilingConfig(single_tile_size=1, tile_size=3000))
    assert (compute_distances(before, after)[before[:, 0] < 10] > 0).mean() > 0.98
    assert np.quantile(compute_distances(before, after), 0.99) < 0.25


@pytest.mark.parametrize(
    "fields",
    [{"classification": 3}, {"Class": 5}, {"classification": 14}, {"return_number": 1, "number_of_returns": 2}],
    ids=["low vegetation", "alias", "wire", "first of two returns"],
)
def test_denoise_freezes_known_non_surface(fields):
    before, is_frozen = make_noisy_plane(2000, noise=0.1), np.arange(2000) % 20 == 0
    columns = {name: np.where(is_frozen, value, 1) for name, value in fields.items()}
    is_moved = compute_distances(before, pcclean.denoise(PointCloud(before, columns), fast=True).positions) > 0
    assert not is_moved[is_frozen].any()
    assert is_moved[~is_frozen].mean() > 0.99


@pytest.mark.parametrize("other_class", [UNCLASSIFIED, BUILDING, 9, 17])
def test_denoise_does_not_blend_ground_with_other_classes(other_class):
    before, is_other = make_noisy_plane(3000, noise=0.05), np.arange(3000) % 2 == 0
    before[is_other, 2] += 0.2
    cloud = PointCloud(before, {"classification": np.where(is_other, other_class, GROUND)})
    assert np.abs(pcclean.denoise(cloud, fast=True).positions[:, 2] - 0.2 * is_other).mean() < 0.015


def test_denoise_reports_outliers_outside_classes():
    before, outcomes = make_noisy_plane(2000, noise=0.05), []
    before[0, 2] = 60
    cloud = PointCloud(before, {"classification": np.where(np.arange(2000) < 1, UNCLASSIFIED, GROUND)})
    pcclean.denoise(cloud, fast=True, classes=[GROUND], on_done=outcomes.append)
    assert np.flatnonzero(outcomes[0].outliers).tolist() == [0]


@MODELS
def test_denoise_does_not_flatten_haze(model):
    haze = np.random.default_rng(1).normal((30, 30, 14), (6, 6, 1.5), (600, 3))
    before = np.vstack([haze, make_noisy_plane(3500, noise=0.03)])
    # At this threshold, the haze is no outlier and reaches the network.
    distances = compute_distances(before, pcclean.denoise(before, outlier_threshold=1, **model))
    assert not distances[:600].any()
    assert (distances[600:] > 0).mean() > 0.9


def test_denoise_cleans_noisy_half_of_quiet_cloud():
    before = make_noisy_plane(8000, noise=1)
    before[:, 2] *= np.where(before[:, 0] > 45, 0.5, 0.01)
    assert pcclean.denoise(before, fast=True)[before[:, 0] > 50, 2].std() < 0.15


@MODELS
def test_denoise_keeps_opposing_faces_apart(model):
    before, signs = make_noisy_plane(3000, noise=0.1), np.resize([1.0, -1.0], 3000)
    before[:, 2] += 0.25 * signs
    cloud = PointCloud(before, {"nx": np.zeros(3000), "ny": np.zeros(3000), "nz": signs})
    assert np.abs(pcclean.denoise(cloud, **model).positions[:, 2] - 0.25 * signs).mean() < 0.03


def test_denoise_ignores_arbitrary_normal_signs():
    before, signs = make_noisy_plane(3000), np.random.default_rng(1).choice([1.0, -1.0], 3000)
    cloud = PointCloud(before, {"nx": np.zeros(3000), "ny": np.zeros(3000), "nz": signs})
    np.testing.assert_array_equal(pcclean.denoise(cloud, fast=True).positions, pcclean.denoise(before, fast=True))


@MODELS
def test_denoise_leaves_noise_free_cube_unchanged(model):
    cube = sample_poisson_disk(CUBE, 3000)
    np.testing.assert_array_equal(pcclean.denoise(cube, **model), cube)


@pytest.mark.parametrize("point_count", [5, 33, 40, 100])
def test_denoise_keeps_tiny_cloud(point_count):
    directions = np.random.default_rng(0).normal(size=(point_count, 3))
    sphere = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    result = pcclean.denoise(PointCloud(sphere), fast=True, outliers="remove")
    assert len(result) == point_count
    assert np.abs(np.linalg.norm(result.positions, axis=1) - 1).mean() < 0.03


def test_denoise_keeps_splat_centers_within_their_gaussians():
    before = make_noisy_plane(2000)
    fields = {f"scale_{axis}": np.full(2000, np.log(0.05)) for axis in range(3)}
    fields |= {f"rot_{index}": np.full(2000, 0.5) for index in range(4)}
    distances = compute_distances(before, pcclean.denoise(PointCloud(before, fields), fast=True).positions)
    assert 0.04 < np.median(distances) <= distances.max() <= 0.05
