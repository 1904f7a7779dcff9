from dataclasses import replace

import numpy as np
import pytest
from meshes import CUBE, SQUARE

from pcclean.geometry.knn import query_knn
from pcclean.geometry.sampling import GROUP_STRIDE
from pcclean.outcome import PointClass
from pcclean.training.data import examples
from pcclean.training.data.examples import generate_example
from pcclean.training.data.noise import NOISE_TYPES, sample_sensor_noise, sample_unit_noise
from pcclean.training.data.relief import add_relief
from pcclean.training.data.sampling import Samples, sample_mesh_uniformly
from pcclean.training.data.scenes import OUNET_DATASET, SUBSAMPLED_DATASET, Scene, generate_scene
from pcclean.training.data.sensors import Camera, Scanner
from pcclean.training.data.shapes import merge_meshes
from pcclean.training.data.vegetation import add_filled_canopy

CAMERA = Camera.look_at_center(np.array([2.0, 1.5, 1.2]), 0.4, np.array([0, 0, 1.0]))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_ground_grid(side, step):
    """Return `side` by `side` samples of the plane z = 0, scanned from above."""
    points = np.mgrid[:side, :side, :1].reshape(3, -1).T * step
    return Samples.from_columns(points, np.array([0, 0, 1]), step**2, np.array([0, 0, -100]))


@pytest.mark.parametrize("lines", [False, True])
def test_scan_contains_only_visible_points(rng, lines):
    points = Scanner(CUBE).scan(CAMERA, 3000, rng, lines).points
    assert len(points) == pytest.approx(3000, rel=0.2)
    np.testing.assert_allclose(points.max(1), 0.5, atol=1e-5)


def test_scan_labels_flying_pixels_as_outliers(rng):
    backdrop = type(SQUARE)((SQUARE.vertices - (0.5, 0.5, 0)) * 20 - (0, 0, 2), SQUARE.faces)
    mesh = merge_meshes(CUBE, backdrop)
    scan = Scanner(mesh).scan(CAMERA, 10_000, rng, lines=False, flying_pixels=True)
    assert (scan.classes == PointClass.OUTLIER).sum() > 20
    np.testing.assert_array_equal(
        scan.classes == PointClass.OUTLIER, mesh.compute_distances(scan.points.astype(float)) > 1e-4
    )


def test_visible_surface_area_equals_three_cube_faces(rng):
    assert Scanner(CUBE).sample_visible_surface(CAMERA, 50_000, rng).areas.sum() == pytest.approx(3, rel=0.03)


def test_sensor_noise_is_mostly_along_rays(rng):
    scan = Scanner(CUBE).scan(CAMERA, 3000, rng, lines=False)
    errors = sample_sensor_noise(scan, 0.01, 0.03, rng)
    range_errors = (errors * scan.rays).sum(1) / np.linalg.norm(scan.rays, axis=1)
    assert np.square(range_errors).sum() > 0.75 * np.square(errors).sum()


@pytest.mark.parametrize(("noise_type", "variance"), list(zip(NOISE_TYPES, (1, 2, 0.2, 1, 0.2), strict=True)))
def test_unit_noise_has_published_variance(rng, noise_type, variance):
    np.testing.assert_allclose(sample_unit_noise(noise_type, 50_000, rng).var(0), variance, rtol=0.05)


@pytest.mark.parametrize("seed", range(8))
def test_relief_normals_match_displaced_surface(seed):
    side = 200
    (displaced,) = add_relief([make_ground_grid(side, 0.2)], 1.0, 0.3, np.random.default_rng(seed))
    expected = np.cross(*np.gradient(displaced.points.reshape(side, side, 3), axis=(0, 1))).reshape(-1, 3)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    tilt = np.linalg.norm(expected[:, :2], axis=1).sum()
    assert np.linalg.norm(displaced.normals - expected, axis=1).sum() < 0.15 * tilt


def test_filled_canopy_is_labeled_non_surface(rng):
    samples = add_filled_canopy(make_ground_grid(60, 1.0), rng)
    is_canopy = samples.points[:, 2] > 0
    assert is_canopy.sum() > 500
    np.testing.assert_array_equal(samples.classes, np.where(is_canopy, PointClass.NON_SURFACE, PointClass.SURFACE))


@pytest.mark.parametrize("level", [1, 2])
def test_centroid_patch_has_patch_points_rows(rng, level, monkeypatch):
    monkeypatch.setattr(examples, "_sample_level", lambda *args: level)
    config = replace(SUBSAMPLED_DATASET, patch_points=256)
    samples = sample_mesh_uniformly(CUBE, 2 * config.patch_points * GROUP_STRIDE**level, rng)
    example = generate_example(Scene(samples, samples[:0], is_even=False), config, rng)
    assert {len(values) for values in example.values() if values.ndim} == {config.patch_points}


def test_examples_of_every_class_match_ground_truth(rng):
    config, classes = replace(OUNET_DATASET, object_point_counts=(2500,), even_fraction=0.2), set()
    for _ in range(24):
        example = generate_example(generate_scene([], config, rng), config, rng)
        assert all(np.isfinite(values).all() for values in example.values())
        classes |= set(example["classes"].tolist())
        is_surface = example["classes"] == PointClass.SURFACE
        np.testing.assert_array_equal(example["noisy"][~is_surface], example["clean"][~is_surface])
        if is_surface.any():
            assert np.median(query_knn(example["truth"][:, :3], example["clean"][is_surface], 1)[0]) < 0.6
    assert classes == set(PointClass)


def test_noise_reaches_three_percent_on_a_dense_small_shape(rng):
    spacing = (1.5 / 50_000) ** 0.5
    sigmas = [examples._sample_sigma(make_ground_grid(2, spacing), spacing, True, True, rng) for _ in range(100)]
    assert max(sigmas) > 0.03
