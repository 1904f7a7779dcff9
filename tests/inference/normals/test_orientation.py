"""Orientation alone: the input is exact normals with random signs, so no network runs."""

import numpy as np
import pytest
import trimesh
from meshes import CUBE, TORUS
from scipy.sparse import coo_array

from pcclean.attributes.normals import get_unit_normals
from pcclean.attributes.selection import select_points
from pcclean.cloud import Header, PointCloud
from pcclean.errors import InputError
from pcclean.geometry.knn import query_nearest
from pcclean.geometry.mesh import Mesh
from pcclean.inference.normals.components import ComponentMerger
from pcclean.inference.normals.output import write_denoised_normals
from pcclean.inference.normals.plan import is_airborne, plan_normals
from pcclean.inference.normals.propagation import solve_signed_graph
from pcclean.inference.normals.tile import compute_normal_columns
from pcclean.storage.chunked import StoredCloud
from pcclean.storage.temporary import TemporaryStore
from pcclean.tiling.fields import make_tile_source
from pcclean.tiling.store import CloudSample, TileStore

_PLATE = trimesh.creation.box((1, 1, 0.025))
PLATE = Mesh(_PLATE.vertices, _PLATE.faces)
TILE_SIZES = pytest.mark.parametrize("tile_size", [None, 1000])


def sample_mesh(mesh, point_count=6000):
    return mesh.sample_points(point_count, np.random.default_rng(0))


def orient_normals(cloud, exact_normals, tile_size=None, viewpoint=None):
    """Return the cosine (N,) between `exact_normals` and the output for them with random signs."""
    stored, rng = StoredCloud.from_cloud(cloud), np.random.default_rng(0)
    source = make_tile_source(stored, {name: name for name in cloud.fields}, viewpoint)
    sample, merger = CloudSample(source, select_points, tile_size), ComponentMerger()
    plan = plan_normals(stored, sample.points, "estimate")
    with TemporaryStore() as temporary_store:
        tiles = TileStore(sample, temporary_store, tile_size or len(cloud), field_names=source.fields)
        tiles.add_halos()
        for index in range(len(tiles)):
            tile = tiles.load_tile(index)
            positions = tile.cloud.positions
            normals = exact_normals[query_nearest(cloud.positions, positions)[1]]
            normals *= rng.choice([-1, 1], (len(normals), 1))
            columns, components = compute_normal_columns(tile, plan, positions, normals)
            tiles.store_results(index, tile.drop_halo(columns))
            merger.add_tile(index, components)
        chunks = [write_denoised_normals(*result, merger) for result in tiles.iter_results()]
    return np.vecdot(np.concatenate([get_unit_normals(chunk) for chunk in chunks]), exact_normals)


@TILE_SIZES
@pytest.mark.parametrize("mesh", [TORUS, CUBE, PLATE], ids=["torus", "cube", "plate"])
def test_orientation_of_closed_surface_is_outward(mesh, tile_size):
    points, normals = sample_mesh(mesh)
    assert np.mean(orient_normals(PointCloud(points), normals, tile_size) > 0.99) > 0.99


@TILE_SIZES
def test_orientation_of_each_separate_object_is_outward(tile_size):
    points, normals = sample_mesh(TORUS)
    points += np.arange(len(points))[:, None] % 3 * [[3, 1, 0]] + [500_000, 5_000_000, 0]
    assert np.mean(orient_normals(PointCloud(points), normals, tile_size) > 0.99) > 0.99


@TILE_SIZES
def test_orientation_of_street_is_upward(tile_size):
    points, normals = sample_mesh(CUBE, 8000)
    is_street = (normals[:, 2] < 0.5) & (np.abs(normals[:, 0]) < 0.5)
    cosines = orient_normals(PointCloud(points[is_street] * (3, 1, 1)), -normals[is_street], tile_size)
    assert np.mean(cosines > 0.99) > 0.99


def test_orientation_of_bowl_is_outward():
    normals = np.random.default_rng(0).normal(size=(4000, 3))
    normals = normals[normals[:, 2] < 0] / np.linalg.norm(normals[normals[:, 2] < 0], axis=1, keepdims=True)
    assert (orient_normals(PointCloud(normals), normals) > 0.99).all()


@TILE_SIZES
def test_orientation_prefers_input_normals_to_viewpoint_and_viewpoint_to_outward(tile_size):
    points, normals = sample_mesh(CUBE, 3000)
    assert (orient_normals(PointCloud(points), normals, tile_size, (0, 0, 0)) < -0.99).all()
    cloud = PointCloud(points, dict(zip(("nx", "ny", "nz"), normals.T, strict=True)))
    assert (orient_normals(cloud, normals, tile_size, (0, 0, 0)) > 0.99).all()


@TILE_SIZES
def test_orientation_propagates_from_the_points_that_have_normals(tile_size):
    points, normals = sample_mesh(TORUS)
    inward_normals = -normals * (points[:, :1] > 0.8)
    cloud = PointCloud(points, dict(zip(("nx", "ny", "nz"), inward_normals.T, strict=True)))
    assert (orient_normals(cloud, normals, tile_size) < -0.99).all()


def test_orientation_of_airborne_data_is_upward():
    rng = np.random.default_rng(0)
    normals = rng.normal(size=(5000, 3))
    normals *= np.sign(normals[:, 2:]) / np.linalg.norm(normals, axis=1, keepdims=True)
    canopy = PointCloud(rng.random((5000, 3)) * (100, 100, 20), header=Header(format="laz"))
    assert (orient_normals(canopy, normals) > 0.99).all()


def test_is_airborne_rejects_objects_and_terrestrial_scans():
    rng = np.random.default_rng(0)
    slab, header = rng.random((20_000, 3)) * (100, 100, 5), Header(format="las")
    assert is_airborne(PointCloud(slab + np.array([500_000, 5_000_000, 0])))
    assert not is_airborne(PointCloud(slab))
    assert not is_airborne(PointCloud(slab * (1, 1, 20), header=header))
    assert not is_airborne(PointCloud(rng.standard_t(2, (20_000, 3)) * (10, 10, 1), header=header))


def test_solve_signed_graph_outvotes_a_heavy_wrong_edge():
    inner_edges = [(0, 1, 9), (1, 2, -9), (3, 4, 9), (4, 5, 9)]
    rows, columns, weights = zip(*inner_edges, (0, 3, -3), (1, 4, 2), (2, 5, -2), strict=True)
    graph = coo_array((np.float32(weights), (rows, columns)), (7, 7))
    signs, labels = solve_signed_graph((graph + graph.T).tocsr())
    assert (signs[:6] * signs[0]).tolist() == [1, 1, -1, 1, 1, 1]
    assert (labels == labels[0]).tolist() == [True] * 6 + [False]


def test_plan_normals_does_not_overwrite_an_incomplete_group():
    cloud = PointCloud(np.eye(3), {"nz": np.ones(3)})
    with pytest.raises(InputError, match="three scalar fields"):
        plan_normals(StoredCloud.from_cloud(cloud), cloud, "estimate")
