"""`upsample` on generated versions of the scans that it could damage, with the bundled weights."""

import numpy as np
import pytest
from meshes import CUBE, SQUARE, TORUS, add_noise, sample_poisson_disk, sample_uniform
from tiling.scenes import SMALL_TILES

import pcclean
from pcclean.cloud import Header, PointCloud
from pcclean.geometry.knn import query_nearest
from pcclean.geometry.mesh import Mesh
from pcclean.geometry.spacing import compute_spacing_and_evenness


def make_forest():
    """Return a LAS cloud: 2,000 points of ground at z = 0, 1,500 of shrubs and canopy, and every 50th a key point."""
    rng = np.random.default_rng(0)
    ground = add_noise(sample_uniform(SQUARE, 2000) * 50, 0.03)
    vegetation = rng.uniform((15, 0, 0.5), (50, 50, 5), (1500, 3))
    fields = {
        "classification": np.uint8([2] * 2000 + [5] * 1500),
        "synthetic": np.zeros(3500, np.uint8),
        "key_point": (np.arange(3500) % 50 == 0).astype(np.uint8),
    }
    return PointCloud(np.vstack([ground, vegetation]), fields, Header(format="laz"))


FOREST = make_forest()


@pytest.mark.parametrize("options", [{}, {"tiling": SMALL_TILES}], ids=["single", "tiled"])
def test_upsample_separates_classes_and_flags_new_points(options):
    output = pcclean.upsample(FOREST, **options)
    is_ground, heights = output.fields["classification"] == 2, output.positions[:, 2]
    assert np.mean(is_ground) == pytest.approx(2000 / 3500, abs=0.02)
    assert abs(heights[is_ground].mean()) < 0.01
    assert np.abs(heights[is_ground]).max() < 0.15
    assert heights[~is_ground].min() >= 0.5
    assert not query_nearest(output.positions, FOREST.positions[2000:])[0].any()
    is_input_point = query_nearest(FOREST.positions, output.positions)[0] == 0
    np.testing.assert_array_equal(output.fields["synthetic"], ~is_input_point)


@pytest.mark.parametrize("options", [{"ratio": 0.2}, {"ratio": 4}, {"spacing": 2.0}])
def test_upsample_keeps_each_key_point_once(options):
    output = pcclean.upsample(FOREST, **options)
    actual, expected = (cloud.positions[cloud.fields["key_point"] == 1].tolist() for cloud in (output, FOREST))
    assert sorted(actual) == sorted(expected)


def test_upsample_does_not_lift_unclassified_terrain():
    output = pcclean.upsample(FOREST.positions)
    ground = FOREST.positions[:2000]
    lifts = output[query_nearest(output, ground)[1], 2] - ground[:, 2]
    assert abs(lifts.mean()) < 0.03
    assert np.quantile(np.abs(lifts), 0.99) < 0.2


@pytest.mark.parametrize("rotation", [np.eye(3), np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]])
def test_upsample_keeps_floor_plan_on_its_walls(rotation):
    corners = np.array([(0, 0), (8, 0), (8, 6), (0, 6), (0, 0), (3, 0), (3, 4), (3.3, 4), (3.3, 0)], float)
    starts, ends = np.delete(corners[:-1], 4, axis=0), np.delete(corners[1:], 4, axis=0)
    walls = [np.linspace(a, b, round(np.linalg.norm(b - a) / 0.03)) for a, b in zip(starts, ends, strict=True)]
    plan = np.pad(add_noise(np.vstack(walls), 0.01), ((0, 0), (0, 1))) @ rotation
    assert query_nearest(plan, pcclean.upsample(plan))[0].max() < 0.05


def test_upsample_resamples_slender_bar_as_surface():
    """Six points span the bar's perimeter. Points that are taken for a curve would be kept exactly."""
    points = sample_uniform(Mesh(CUBE.vertices * (150, 1.5, 1.5), CUBE.faces), 900)
    points = add_noise(points, 0.01)
    is_kept = query_nearest(pcclean.upsample(points), points)[0] == 0
    assert is_kept.mean() < 0.1


def test_upsample_does_not_join_sparse_objects():
    """Far from a lidar, a post or a person has a few points, and the next one is nearer than its 32nd neighbor."""
    rng = np.random.default_rng(0)
    target = np.indices((1, 3, 5)).reshape(3, -1).T * (0, 0.15, 0.35)
    origins = np.column_stack([40 + rng.random(12), 2 * np.arange(12), np.zeros(12)])
    targets = add_noise((origins[:, None] + target).reshape(-1, 3), 0.02)
    output = pcclean.upsample(np.vstack([sample_poisson_disk(SQUARE, 2000) * 10, targets]), 8)
    assert query_nearest(targets, output[output[:, 0] > 20])[0].max() < 0.25


def test_upsample_keeps_faces_apart_that_normals_distinguish():
    signs = np.repeat([-1.0, 1.0], 1500)
    points = sample_uniform(SQUARE, 3000) * 20 + signs[:, None] * (0, 0, 0.15)
    output = pcclean.upsample(PointCloud(add_noise(points, 0.05), {"nx": signs * 0, "ny": signs * 0, "nz": signs}))
    heights = output.positions[:, 2] * output.fields["nz"]
    assert np.median(heights) == pytest.approx(0.15, abs=0.02)
    assert np.mean(heights > 0.05) > 0.99


def test_upsample_grows_nothing_around_outliers():
    surface = add_noise(sample_poisson_disk(TORUS, 3000), 0.002)
    floaters = add_noise(np.repeat([[0, 0, 1.0], [1.5, 1, -1]], 10, axis=0), 0.02)
    cloud = np.vstack([surface, floaters])
    kept, removed = (pcclean.upsample(cloud, outliers=mode) for mode in ("keep", "remove"))
    assert len(kept) == len(removed) == 4 * len(cloud)
    assert sorted(kept[np.abs(kept[:, 2]) > 0.4].tolist()) == sorted(floaters.tolist())
    assert np.abs(removed[:, 2]).max() < 0.3


@pytest.mark.parametrize("spacing", [0.012, 0.03])
def test_upsample_spacing_is_met_in_dense_and_sparse_regions(spacing):
    cloud = np.vstack([sample_uniform(SQUARE, 4000), sample_uniform(SQUARE, 600, seed=1) + np.array([2, 0, 0])])
    output = pcclean.upsample(add_noise(cloud, 0.001), spacing=spacing, tiling=SMALL_TILES)
    for is_selected in (output[:, 0] < 1.5, output[:, 0] > 1.5):
        assert compute_spacing_and_evenness(output[is_selected])[0] == pytest.approx(spacing, rel=0.07)


def test_upsample_spacing_is_met_on_non_surface_points():
    wire = np.linspace((0, 0, 0), (20, 0, 0), 200)
    for points in (wire, FOREST.take(np.arange(2000, 3500))):
        output = pcclean.upsample(points, spacing=0.04)
        positions = output if points is wire else output.positions
        assert compute_spacing_and_evenness(positions)[0] == pytest.approx(0.04, rel=0.2)
