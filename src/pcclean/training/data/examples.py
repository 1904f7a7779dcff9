"""One training example: a noisy patch of a scene, with its ground truth."""

import numpy as np
from numpy.random import Generator
from scipy.stats import ortho_group

from pcclean.geometry.knn import query_knn
from pcclean.geometry.morton import argsort_morton
from pcclean.geometry.sampling import GROUP_STRIDE, group_points
from pcclean.geometry.spacing import estimate_local_spacing
from pcclean.outcome import PointClass
from pcclean.training.data import noise
from pcclean.training.data.relief import add_relief
from pcclean.training.data.sampling import Samples, sample_log_uniform
from pcclean.training.data.scenes import DatasetConfig, Scene

Example = dict[str, np.ndarray]

_SCATTERED_OUTLIER_FRACTION = 0.2
_OUTLIER_CLUSTER_FRACTION = 0.12
_MAX_BENCHMARK_SPACINGS = 6.5
"""The largest sigma. On 50,000 points of a shape with an area of 1.5, noise of 3% is 5.5 spacings."""


def generate_example(scene: Scene, config: DatasetConfig, rng: Generator) -> Example:
    """Return a randomly rotated patch in Morton order, centered, and in units of its median spacing.

    `noisy`, `clean` and `normals` are (N, 3); `classes` and `spacing` (N,); `truth` is (T, 7): points, normals, areas.
    """
    level = _sample_level(scene, config, rng)
    point_count = config.patch_points * GROUP_STRIDE**level
    patch, truth = _crop_scene(scene, point_count, rng)
    spacing = float(np.quantile(query_knn(patch.points, patch.points[:: point_count // 16], 33)[0][:, -1], 0.35)) / 3.2
    spacing += 1e-9
    is_benchmark = scene.is_even and rng.random() < 0.9
    sigma = _sample_sigma(patch, spacing, scene.is_even, is_benchmark, rng)
    is_noisy = rng.random() > config.noise_free_fraction
    has_vegetation = (patch.classes == PointClass.NON_SURFACE).any()
    if not (scene.is_even or has_vegetation):
        if rng.random() < config.relief_fraction:
            patch, truth = add_relief([patch, truth], spacing, sigma, rng)
        if is_noisy and patch.rays.any() and rng.random() < config.accumulated_fraction:
            frame_count = int(sample_log_uniform(rng, 3, min(100, point_count / 100)))
            patch, sigma = patch[np.arange(point_count) // frame_count], min(sigma, 0.4 * spacing)
            patch.shared_noise[:] = rng.normal(size=point_count)

    noisy = patch.points.astype(np.float64)
    if is_noisy and patch.is_surface.any():
        noisy[patch.is_surface] += _sample_errors(patch[patch.is_surface], sigma, spacing, is_benchmark, rng)
    outliers = _sample_outliers(patch, noisy, spacing, rng)
    patch = patch[: point_count - len(outliers)] + Samples.from_columns(outliers, point_class=PointClass.OUTLIER)
    noisy[point_count - len(outliers) :] = patch.points[point_count - len(outliers) :]

    rotation = ortho_group.rvs(3, random_state=rng)
    order = argsort_morton(noisy @ rotation)
    patch, noisy = patch[order], noisy[order]
    for _ in range(level):
        patch, noisy = _compute_centroids(patch, noisy)
    spacings = estimate_local_spacing(noisy)
    unit = np.median(spacings) + 1e-9
    example = {
        "noisy": noisy @ rotation / unit,
        "clean": patch.points @ rotation / unit,
        "normals": patch.normals @ rotation,
        "classes": patch.classes,
        "spacing": np.ones(len(patch)) if scene.is_even else np.clip(spacings / unit, 0.4, 20),
        "is_even": np.array(scene.is_even),
    }
    if config.truth_ratio:
        radius = np.linalg.norm(patch.points[patch.classes != PointClass.OUTLIER], axis=1).max(initial=0)
        example["truth"] = _resample_truth(truth, radius, len(patch) * config.truth_ratio, rotation, unit)
    return {name: values.astype(np.float32) for name, values in example.items()}


def _sample_level(scene: Scene, config: DatasetConfig, rng: Generator) -> int:
    """Return how many times the patch's points are replaced by centroids."""
    level, is_coarse = 0, not scene.is_even and rng.random() < config.centroid_fraction
    while is_coarse and len(scene.samples) > config.patch_points * GROUP_STRIDE ** (level + 1):
        level, is_coarse = level + 1, level == 0 and rng.random() < 0.25
    return level


def _crop_scene(scene: Scene, point_count: int, rng: Generator) -> tuple[Samples, Samples]:
    """Return the `point_count` samples nearest to a random one, nearest first, and their ground truth, centered."""
    center = scene.samples.points[rng.integers(len(scene.samples))]
    squared_distances = _compute_squared_distances(scene.samples.points, center)
    indices = np.argpartition(squared_distances, point_count)[:point_count]
    indices = indices[squared_distances[indices].argsort()]
    patch = scene.samples[indices]
    truth = _select_within(scene.truth, center, float(squared_distances[indices[-1]]))
    patch.points[:] -= center
    truth.points[:] -= center
    return patch, truth


def _select_within(samples: Samples, center: np.ndarray, squared_radius: float) -> Samples:
    """Return the samples in a ball. A ball inside a tree crown holds none, and grows to reach the nearest."""
    squared_distances = _compute_squared_distances(samples.points, center)
    return samples[squared_distances <= max(squared_radius, squared_distances.min(initial=np.inf))]


def _compute_squared_distances(points: np.ndarray, center: np.ndarray) -> np.ndarray:
    return sum((np.square(points[:, axis] - center[axis]) for axis in range(3)), np.zeros(1, np.float32))


def _sample_sigma(patch: Samples, spacing: float, is_even: bool, is_benchmark: bool, rng: Generator) -> float:
    if is_benchmark:
        return min(rng.uniform(0.005, 0.034), _MAX_BENCHMARK_SPACINGS * spacing)
    is_light = is_even or rng.random() < 0.3
    sigma = spacing * (sample_log_uniform(rng, 0.03, 0.3) if is_light else sample_log_uniform(rng, 0.2, 3))
    # The surface is never as rough as the vegetation or flying pixels on it, or nothing could tell them apart.
    if (patch.classes == PointClass.NON_SURFACE).any():
        return sigma * (0.3 if patch.is_surface.mean() > 0.5 else 0.1)
    return sigma if patch.is_surface.all() else 0.5 * sigma


def _sample_errors(patch: Samples, sigma: float, spacing: float, is_benchmark: bool, rng: Generator) -> np.ndarray:
    if is_benchmark:
        return noise.sample_benchmark_noise(len(patch), sigma, 0.85, rng)
    if patch.rays.any() and rng.random() < 0.85:
        errors = noise.sample_sensor_noise(patch, sigma, spacing, rng)
    elif rng.random() < 0.15:
        errors = noise.sample_correlated_noise(patch, sigma, spacing, rng)
    else:
        errors = noise.sample_benchmark_noise(len(patch), sigma, 0.6, rng)
    if rng.random() < 0.1:
        # Exact rounding would merge the points of accumulated frames, and the networks never see duplicates.
        step = spacing * rng.uniform(0.1, 1)
        errors += noise.compute_rounding_errors(patch.points + errors, step) * 0.98
    return errors


def _sample_outliers(patch: Samples, noisy: np.ndarray, spacing: float, rng: Generator) -> np.ndarray:
    """Return positions that are too far from the surface to be noise."""
    clean, outliers = patch.points.astype(np.float64), [np.empty((0, 3))]
    rms_error = float(np.square(noisy - clean).sum(1).mean()) ** 0.5
    clearance = max(2 * spacing, 2.6 * rms_error)
    if rng.random() < _SCATTERED_OUTLIER_FRACTION:
        outliers.append(noise.sample_scattered_outliers(clean, clearance, rng))
    if rng.random() < _OUTLIER_CLUSTER_FRACTION and patch.is_surface.mean() > 0.9:
        outliers.append(noise.sample_outlier_clusters(clean, spacing, clearance, rng))
    return np.concatenate(outliers)


def _compute_centroids(patch: Samples, noisy: np.ndarray) -> tuple[Samples, np.ndarray]:
    """Return the ground truth and the centroids of groups of `noisy`. A centroid has its seed's plane and class."""
    group_indices, seeds = group_points(noisy), Samples(patch.table[::GROUP_STRIDE].copy())
    offsets = patch.points[group_indices].mean(1) - seeds.points
    seeds.points[:] += offsets - seeds.normals * np.einsum("ij,ij->i", offsets, seeds.normals)[:, None]
    return seeds, noisy[group_indices].mean(1)


def _resample_truth(truth: Samples, radius: float, row_count: int, rotation: np.ndarray, unit: float) -> np.ndarray:
    """Return exactly `row_count` rows within `radius`. `truth` is in random order, so it is truncated or repeated."""
    truth = _select_within(truth, np.zeros(3), radius**2)
    selected = truth[np.resize(np.arange(len(truth)), row_count)]
    areas = selected.areas * (len(truth) / row_count / unit**2)
    return np.column_stack([selected.points @ rotation / unit, selected.normals @ rotation, areas])
