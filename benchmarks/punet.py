"""The PU-Net test set: its shapes, noisy clouds sampled from them, and the mean errors over them."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from common import Clouds, get_data_directory

import pcclean
from pcclean.geometry.mesh import Mesh
from pcclean.training.data.noise import sample_unit_noise

_TIMING_SHAPE_INDEX = 14


@dataclass(frozen=True)
class Shape:
    mesh: Mesh
    clean_clouds: dict[int, np.ndarray]
    """Poisson-disk samples (N, 3), keyed by N / 1000."""


@cache
def load_shapes() -> list[Shape]:
    """Return the 20 test shapes, in file name order."""
    archives = map(np.load, sorted(get_data_directory().glob("punet/*.npz")))
    return [
        Shape(
            Mesh(archive["vertices"], archive["faces"]),
            {thousands: archive[f"clean_{thousands}k"].astype(float) for thousands in (5, 10, 50)},
        )
        for archive in archives
    ]


def make_noisy_clouds(thousands: int, noise_percent: float, distribution: str = "gaussian") -> Clouds:
    """Return each shape's cloud of `thousands` * 1000 points, with noise of `noise_percent` % of the unit radius."""
    return [
        shape.clean_clouds[thousands]
        + sample_unit_noise(distribution, 1000 * thousands, np.random.default_rng(seed)) * noise_percent / 100
        for seed, shape in enumerate(load_shapes())
    ]


def load_published_clouds(thousands: int, noise_percent: int = 0) -> Clouds:
    """Return the published test clouds of `thousands` * 1000 points, clean or with `noise_percent` % of noise."""
    name = f"{thousands}k_noise{noise_percent}" if noise_percent else f"{thousands}k_clean"
    return [pcclean.read(path).positions for path in sorted(get_data_directory().glob(f"punet-published/{name}/*.ply"))]


def compute_chamfer(clouds: Clouds) -> float:
    """Return the mean Chamfer distance from `clouds` to the published clean clouds, in their unit spheres, x1e-5."""
    pairs = zip(clouds, load_published_clouds(round(len(clouds[0]) / 1000)), strict=True)
    return 1e5 * float(np.mean([pcclean.compare(*pair, normalize="sphere")["chamfer"] for pair in pairs]))


def compute_p2f(clouds: Clouds, stride: int = 1) -> float:
    """Return the mean distance from `clouds` to the mesh of every `stride`-th shape, in units of 1e-3."""
    pairs = zip(clouds, load_shapes()[::stride], strict=True)
    return 1e3 * float(np.mean([shape.mesh.compute_distances(cloud).mean() for cloud, shape in pairs]))


def load_timing_mesh() -> Mesh:
    """Return the mesh of the one shape that the speed benchmarks sample."""
    return load_shapes()[_TIMING_SHAPE_INDEX].mesh


def make_timing_cloud(point_count: int, noise_spacings: float = 1.0) -> np.ndarray:
    """Return uniform samples (`point_count`, 3) of the timing mesh, with Gaussian noise of `noise_spacings`."""
    mesh, rng = load_timing_mesh(), np.random.default_rng(0)
    sigma = noise_spacings * np.sqrt(mesh.area / point_count)
    return mesh.sample_points(point_count, rng)[0] + rng.normal(0, sigma, (point_count, 3))
