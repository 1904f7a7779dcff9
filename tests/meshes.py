"""Test meshes, and functions that sample them."""

import numpy as np
import trimesh

from pcclean.geometry.knn import query_knn
from pcclean.geometry.mesh import Mesh
from pcclean.training.data.sampling import sample_mesh_evenly


def _convert_mesh(shape):
    return Mesh(shape.vertices, shape.faces)


CUBE = _convert_mesh(trimesh.creation.box((1, 1, 1)))
TORUS = _convert_mesh(trimesh.creation.torus(0.7, 0.25, major_sections=128, minor_sections=64))
SQUARE = Mesh(np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]), np.array([[0, 1, 2], [0, 2, 3]]))


def compute_mean_spacing(mesh, point_count):
    return np.sqrt(mesh.area / point_count)


def sample_poisson_disk(mesh, point_count):
    """Return approximately `point_count` evenly distributed points on `mesh`."""
    return sample_mesh_evenly(mesh, point_count, np.random.default_rng(0)).points.astype(np.float64)


def sample_uniform(mesh, point_count, seed=0):
    return mesh.sample_points(point_count, np.random.default_rng(seed))[0]


def add_noise(points, sigma, seed=1):
    return points + np.random.default_rng(seed).normal(0, sigma, points.shape)


def compute_coverage_distances(points, mesh):
    """Return the distances from random samples of `mesh` to the nearest of `points`."""
    return query_knn(points, sample_uniform(mesh, 30_000, seed=9), 1)[0][:, 0]
