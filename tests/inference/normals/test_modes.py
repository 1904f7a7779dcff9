"""The `normals` option of `denoise` and `upsample`, with the bundled weights."""

from functools import partial

import numpy as np
import pytest
import trimesh
from meshes import CUBE, TORUS, add_noise, compute_mean_spacing
from tiling.scenes import SMALL_TILES

import pcclean
from pcclean.attributes.normals import get_unit_normals
from pcclean.cloud import PointCloud
from pcclean.geometry.knn import query_nearest
from pcclean.geometry.mesh import Mesh
from pcclean.geometry.pca import align_normals, estimate_normals, normalize_rows

_PLATE = trimesh.creation.box((1, 1, 0.04))
PLATE = Mesh(_PLATE.vertices, _PLATE.faces)
COMMANDS = pytest.mark.parametrize(
    "run", [pcclean.denoise, partial(pcclean.upsample, ratio=2)], ids=["denoise", "upsample"]
)


def sample_scan(mesh, noise_spacings, point_count=2000):
    points, normals = mesh.sample_points(point_count, np.random.default_rng(0))
    return add_noise(points, noise_spacings * compute_mean_spacing(mesh, point_count)), normals


def attach_normals(points, normals):
    return PointCloud(points, dict(zip(("nx", "ny", "nz"), normals.T.astype(np.float32), strict=True)))


def compute_errors(cloud, mesh):
    """Return the angles (N,) in degrees between the normals of `cloud` and those of the nearest faces of `mesh`."""
    samples, normals = mesh.sample_points(100_000, np.random.default_rng(1))
    cosines = np.vecdot(get_unit_normals(cloud), normals[query_nearest(samples, cloud.positions)[1]])
    return np.degrees(np.arccos(cosines.clip(-1, 1)))


@pytest.mark.parametrize(("mesh", "noise"), [(CUBE, 0), (PLATE, 0.1), (TORUS, 0.5)], ids=["cube", "plate", "torus"])
def test_denoise_keeps_exact_normals(mesh, noise):
    cloud = attach_normals(*sample_scan(mesh, noise))
    np.testing.assert_array_equal(get_unit_normals(pcclean.denoise(cloud)), get_unit_normals(cloud))


@pytest.mark.parametrize(("mesh", "noise"), [(CUBE, 0), (PLATE, 0.1)], ids=["cube", "plate"])
def test_upsample_transfers_exact_normals(mesh, noise):
    errors = compute_errors(pcclean.upsample(attach_normals(*sample_scan(mesh, noise, 3000))), mesh)
    # Within a fraction of the spacing from a sharp edge, the nearest face is ambiguous.
    assert np.mean(errors > 10) < 0.05
    assert np.median(errors) < 0.01


@COMMANDS
def test_update_improves_normals_that_were_fitted_to_the_noise(run):
    points, normals = sample_scan(TORUS, 0.4)
    cloud = attach_normals(points, align_normals(estimate_normals(points, 12), normals))
    input_error = np.median(compute_errors(cloud, TORUS))
    assert np.median(compute_errors(run(cloud), TORUS)) < 0.5 * input_error
    assert np.median(compute_errors(run(cloud, normals="keep"), TORUS)) > 0.7 * input_error


def test_update_improves_random_errors_and_skips_undisplaced_points():
    points, normals = sample_scan(CUBE, 0.2, 4000)
    cloud = attach_normals(points, normalize_rows(add_noise(normals, 0.25, seed=2)))
    cloud = cloud.with_field("label", (points[:, 0] > 0.3).astype(np.uint8))
    output, is_fixed = pcclean.denoise(cloud, classes=[0]), cloud.fields["label"] == 1
    assert np.median(compute_errors(output, CUBE)[~is_fixed]) < 5
    np.testing.assert_array_equal(get_unit_normals(output)[is_fixed], get_unit_normals(cloud)[is_fixed])


@COMMANDS
def test_estimate_adds_outward_normals_across_tiles(run):
    points = np.vstack([sample_scan(TORUS, 0.3, 5000)[0], [[np.nan] * 3]])
    output = run(PointCloud(points), normals="estimate", tiling=SMALL_TILES)
    assert {name: values.dtype for name, values in output.fields.items()} == dict.fromkeys(("nx", "ny", "nz"), "f4")
    errors = compute_errors(output.take(output.valid), TORUS)
    assert errors.mean() < 6
    assert errors.max() < 90


@pytest.mark.parametrize("point_count", [0, 1, 2, 20])
def test_estimate_accepts_tiny_clouds(point_count):
    output = pcclean.denoise(PointCloud(np.random.default_rng(0).random((point_count, 3))), normals="estimate")
    np.testing.assert_allclose(np.linalg.norm(list(output.fields.values()), axis=0), np.ones(point_count), atol=1e-6)
