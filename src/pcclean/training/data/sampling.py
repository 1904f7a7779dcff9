"""Noise-free samples of a mesh, and the sampling patterns that need no sensor."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from pcclean.geometry.mesh import Mesh
from pcclean.geometry.sampling import select_poisson_disk
from pcclean.outcome import PointClass

_POISSON_DISK_RADIUS = 0.795
"""In spacings: a maximal Poisson-disk sample with this radius has about one point per square spacing."""


@dataclass(frozen=True)
class Samples:
    """A table with one row per point, so that indexing and concatenation keep the columns aligned."""

    table: np.ndarray

    @staticmethod
    def from_columns(
        points: np.ndarray,
        normals: np.ndarray | float = 0.0,
        areas: np.ndarray | float = 0.0,
        rays: np.ndarray | float = 0.0,
        shared_noise: np.ndarray | float = 0.0,
        point_class: PointClass = PointClass.SURFACE,
    ) -> Samples:
        table = np.empty((len(points), 12), np.float32)
        table[:, :3], table[:, 3:6], table[:, 6], table[:, 7:10] = points, normals, areas, rays
        table[:, 10], table[:, 11] = shared_noise, point_class
        return Samples(table)

    @property
    def points(self) -> np.ndarray:
        return self.table[:, :3]

    @property
    def normals(self) -> np.ndarray:
        """Unit normals; zero for a point that is not on a surface."""
        return self.table[:, 3:6]

    @property
    def areas(self) -> np.ndarray:
        """The surface area that each point represents."""
        return self.table[:, 6]

    @property
    def rays(self) -> np.ndarray:
        """Vectors from the sensor to the points; zero without a sensor."""
        return self.table[:, 7:10]

    @property
    def shared_noise(self) -> np.ndarray:
        """Noise of unit variance that is correlated between neighboring rays."""
        return self.table[:, 10]

    @property
    def classes(self) -> np.ndarray:
        return self.table[:, 11]

    @property
    def is_surface(self) -> np.ndarray:
        return self.classes == PointClass.SURFACE

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, indices: np.ndarray | slice) -> Samples:
        return Samples(self.table[indices])

    def __add__(self, other: Samples) -> Samples:
        return Samples(np.concatenate([self.table, other.table]))


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    """Return lengths along the last axis, several times as fast as `np.linalg.norm`."""
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def compute_dominant_frame(normals: np.ndarray) -> np.ndarray:
    """Return orthonormal columns (3, 3), the last of which is the principal direction of unoriented `normals`."""
    return np.linalg.eigh(normals.T @ normals)[1]


def sample_mesh_uniformly(mesh: Mesh, point_count: int, rng: Generator) -> Samples:
    return Samples.from_columns(*mesh.sample_points(point_count, rng), areas=mesh.area / max(point_count, 1))


def sample_mesh_evenly(mesh: Mesh, point_count: int, rng: Generator) -> Samples:
    """Return about `point_count` Poisson-disk samples, which are usually close to maximal."""
    candidates = sample_mesh_uniformly(mesh, point_count * (14 if rng.random() < 0.85 else 3), rng)
    radius = _POISSON_DISK_RADIUS * np.sqrt(mesh.area / point_count)
    return candidates[select_poisson_disk(np.ascontiguousarray(candidates.points), radius, point_count)]


def apply_density_gradient(clouds: list[Samples], rng: Generator) -> list[Samples]:
    """Subsample `clouds` by up to 100 across one plane: gradually, as with range, or abruptly, as at a swath's edge."""
    direction = rng.normal(size=3)
    direction *= sample_log_uniform(rng, 2, 60) / np.linalg.norm(direction)
    offset, contrast = np.median(clouds[0].points @ direction), sample_log_uniform(rng, 2, 100)
    results = []
    for samples in clouds:
        probabilities = contrast ** -np.clip((samples.points @ direction - offset) / 2 + 0.4, 0, 1)
        is_kept = rng.random(len(samples)) < probabilities
        results.append(samples[is_kept])
        results[-1].areas[:] /= probabilities[is_kept]
    return results
