"""A scene is one noise-free cloud: a shape, a sampling pattern, and optionally holes, vegetation and wires."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from pcclean.formats.mesh import read_mesh
from pcclean.geometry.mesh import Mesh
from pcclean.training.data.sampling import (
    Samples,
    apply_density_gradient,
    compute_norms,
    sample_log_uniform,
    sample_mesh_evenly,
    sample_mesh_uniformly,
)
from pcclean.training.data.sensors import Camera, Scanner, sample_landscape_camera, sample_object_camera
from pcclean.training.data.shapes import generate_landscape, generate_object, merge_meshes, normalize_mesh
from pcclean.training.data.vegetation import add_closed_forest, add_filled_canopy, add_trees_and_wires

_GENERATED_FRACTION = 0.4
_MAX_EVEN_POINTS = 60_000
"""Poisson-disk sampling is slow, and the benchmarks have no larger clouds."""

_read_cached_mesh = lru_cache(maxsize=256)(read_mesh)


@dataclass(frozen=True)
class DatasetConfig:
    """The training data of one network."""

    patch_points: int
    object_point_counts: tuple[int, ...]
    """Equally likely sizes of an object's cloud."""
    max_scan_points: int
    even_fraction: float
    uniform_fraction: float
    """The fractions of scenes with Poisson-disk and with uniformly random samples. The rest are scanned."""
    outdoor_fraction: float
    """Of the scanned scenes."""
    noise_free_fraction: float
    relief_fraction: float
    """Of the patches that are not evenly sampled."""
    centroid_fraction: float = 0.0
    """The fraction of patches that consist of centroids, as at a coarse level of the cascade."""
    close_up_fraction: float = 0.0
    """The fraction of scanned objects that are oversampled, as most real scans are."""
    accumulated_fraction: float = 0.05
    """The fraction of scanned patches in which a fixed sensor measures every ray several times."""
    truth_ratio: int = 0
    """The number of ground-truth samples per input point."""


PD_REFINER_DATASET = DatasetConfig(
    patch_points=1536,
    object_point_counts=(5_000, 10_000, 10_000, 10_000, 10_000, 20_000, 45_000, 50_000),
    max_scan_points=30_000,
    even_fraction=0.6,
    uniform_fraction=0.1,
    outdoor_fraction=0.5,
    noise_free_fraction=0.07,
    relief_fraction=0.15,
)
# The subsampled network serves large scans, which are dense and uneven, and it can afford larger patches.
SUBSAMPLED_DATASET = DatasetConfig(
    patch_points=3072,
    object_point_counts=(5_000, 10_000, 10_000, 20_000, 50_000, 50_000, 80_000, 200_000),
    max_scan_points=80_000,
    even_fraction=0.2,
    uniform_fraction=0.3,
    outdoor_fraction=0.45,
    noise_free_fraction=0.07,
    relief_fraction=0.25,
    centroid_fraction=0.35,
    close_up_fraction=0.35,
)
OUNET_DATASET = DatasetConfig(
    patch_points=1024,
    object_point_counts=(2_000, 2_000, 2_000, 5_000, 10_000, 10_000, 10_000, 25_000),
    max_scan_points=16_000,
    even_fraction=0.56,
    uniform_fraction=0.16,
    outdoor_fraction=0.5,
    noise_free_fraction=0.45,
    relief_fraction=0.1,
    accumulated_fraction=0.0,
    truth_ratio=16,
)


@dataclass(frozen=True)
class Scene:
    samples: Samples
    truth: Samples
    is_even: bool
    """Whether this is an object in the unit sphere with Poisson-disk samples, as in the published benchmarks."""


def generate_scene(mesh_paths: Sequence[Path], config: DatasetConfig, rng: Generator) -> Scene:
    """Return a scene of more than `config.patch_points` points."""
    while True:
        scene = _generate_candidate(mesh_paths, config, rng)
        if len(scene.samples) > config.patch_points:
            return scene


def _generate_candidate(mesh_paths: Sequence[Path], config: DatasetConfig, rng: Generator) -> Scene:
    point_count = int(rng.choice(config.object_point_counts) * rng.uniform(0.85, 1.2))
    scan_point_count = int(sample_log_uniform(rng, max(4000, 1.3 * config.patch_points), config.max_scan_points))
    draw = rng.random()
    is_even, add_vegetation = draw < config.even_fraction, None
    if is_even:
        mesh, point_count = _sample_object(mesh_paths, rng), min(point_count, _MAX_EVEN_POINTS)
        # Sigma is a fraction of the unit sphere and would swamp a slender object, so that is enlarged.
        mesh = Mesh(mesh.vertices * max(1, np.sqrt(rng.uniform(1.5, 5.5) / mesh.area)), mesh.faces)
        clouds = [sample_mesh_evenly(mesh, point_count, rng)]
        clouds.append(sample_mesh_uniformly(mesh, point_count * config.truth_ratio, rng))
    elif draw < config.even_fraction + config.uniform_fraction:
        mesh = _sample_object(mesh_paths, rng)
        clouds = [sample_mesh_uniformly(mesh, point_count * ratio, rng) for ratio in (1, config.truth_ratio)]
        clouds = apply_density_gradient(clouds, rng) if rng.random() < 0.4 else clouds
    elif rng.random() < config.outdoor_fraction:
        add_vegetation = (add_filled_canopy, add_closed_forest, add_trees_and_wires)[rng.choice(3, p=[0.42, 0.18, 0.4])]
        is_bare = add_vegetation is add_filled_canopy and rng.random() < 0.65
        camera = sample_landscape_camera(rng, add_vegetation is not add_trees_and_wires or rng.random() < 0.4)
        clouds = _scan_mesh(generate_landscape(rng, 1 if is_bare else 22), camera, scan_point_count, config, rng)
    else:
        mesh, camera = _sample_object(mesh_paths, rng), sample_object_camera(rng)
        is_close_up = rng.random() < config.close_up_fraction
        if is_close_up:
            camera = camera.zoom(sample_log_uniform(rng, 2, 30))
        mesh = _add_backdrop(mesh, camera, rng) if is_close_up or rng.random() < 0.4 else mesh
        clouds = _scan_mesh(mesh, camera, scan_point_count, config, rng)
    if len(clouds[0]) > config.patch_points and rng.random() < (0.05 if is_even else 0.3):
        clouds = _cut_holes(clouds, rng)
    samples, truth = clouds
    if add_vegetation and len(samples) > config.patch_points:
        samples = add_vegetation(samples, rng)
    return Scene(samples, truth, is_even)


def _sample_object(mesh_paths: Sequence[Path], rng: Generator) -> Mesh:
    if not mesh_paths or rng.random() < _GENERATED_FRACTION:
        return generate_object(rng)
    mesh = _read_cached_mesh(mesh_paths[int(rng.integers(len(mesh_paths)))])
    shear = np.eye(3) + rng.normal(size=(3, 3)) * rng.choice([0.02, 0.15])
    return normalize_mesh(Mesh(mesh.vertices @ (shear * np.exp(rng.normal(size=3) * 0.2)), mesh.faces))


def _add_backdrop(mesh: Mesh, camera: Camera, rng: Generator) -> Mesh:
    """Add a tilted plane behind the object, which gives a scan flat areas and depth edges."""
    tangents = np.linalg.svd((camera.axes[2] + rng.normal(size=3) * 0.45)[None])[2][1:]
    corners = np.array([[-3, -3], [3, -3], [3, 3], [-3, 3]]) @ tangents + camera.axes[2] * rng.uniform(0.2, 1.2)
    return merge_meshes(mesh, Mesh(corners, np.array([[0, 1, 2], [0, 2, 3]])))


def _scan_mesh(mesh: Mesh, camera: Camera, point_count: int, config: DatasetConfig, rng: Generator) -> list[Samples]:
    """Return a scan of `mesh`, and ground-truth samples of its visible surface."""
    scanner, lines = Scanner(mesh), rng.random() < 0.45
    samples = scanner.scan(camera, point_count, rng, lines, flying_pixels=rng.random() < 0.35)
    if rng.random() < 0.25:
        # A second, slightly misregistered pass over part of the scene.
        up = camera.axes[1] + rng.normal(size=3) * rng.choice([0.003, 1])
        second_camera = Camera.look_at_center(camera.origin + rng.normal(size=3) * 0.03, camera.half_width, up)
        second_pass = scanner.scan(second_camera, point_count, rng, lines)
        second_pass = second_pass[second_pass.points @ rng.normal(size=3) < 0.3]
        second_pass.shared_noise[:] += rng.normal()
        samples += second_pass
    if rng.random() < 0.3:
        samples = samples[rng.random(len(samples)) < rng.uniform(0.3, 1)]
    return [samples, scanner.sample_visible_surface(camera, point_count * config.truth_ratio, rng)]


def _cut_holes(clouds: list[Samples], rng: Generator) -> list[Samples]:
    points = clouds[0].points
    for center in points[rng.integers(len(points), size=rng.integers(2, 12))]:
        rank = int(sample_log_uniform(rng, 30, 300)) % len(points)
        radius = np.partition(compute_norms(points - center), rank)[rank]
        clouds = [samples[compute_norms(samples.points - center) > radius] for samples in clouds]
    return clouds
