"""Measurement errors and outliers for noise-free points."""

import numpy as np
from numpy.random import Generator
from scipy.stats import ortho_group

from pcclean.geometry.knn import query_nearest
from pcclean.training.data.sampling import Samples, compute_dominant_frame, sample_log_uniform

NOISE_TYPES = ("gaussian", "laplace", "discrete", "anisotropic", "uniform")
# The anisotropic covariance and the discrete probabilities are those of the published benchmark (Luo and Hu, 2021).
_COVARIANCE = np.array([[1, -0.5, -0.25], [-0.5, 1, -0.25], [-0.25, -0.25, 1]])
_DISCRETE_STEPS = np.concatenate([np.eye(3), -np.eye(3), np.zeros((4, 3))])
_WAVE_COUNT = 40


def sample_unit_noise(noise_type: str, point_count: int, rng: Generator) -> np.ndarray:
    """Return errors (point_count, 3) of scale 1."""
    if noise_type == "laplace":
        return rng.laplace(size=(point_count, 3))
    if noise_type == "discrete":
        return _DISCRETE_STEPS[rng.integers(len(_DISCRETE_STEPS), size=point_count)]
    normal = rng.normal(size=(point_count, 3))
    if noise_type == "uniform":
        return normal / np.linalg.norm(normal, axis=1, keepdims=True) * rng.random((point_count, 1)) ** (1 / 3)
    return normal @ np.linalg.cholesky(_COVARIANCE).T if noise_type == "anisotropic" else normal


def sample_benchmark_noise(point_count: int, sigma: float, gaussian_fraction: float, rng: Generator) -> np.ndarray:
    """Return independent errors (point_count, 3) of one of the published benchmark's `NOISE_TYPES`."""
    is_gaussian = rng.random() < gaussian_fraction
    noise_type = "gaussian" if is_gaussian else rng.choice(NOISE_TYPES[1:], p=[0.4, 0.2, 0.2, 0.2])
    return sample_unit_noise(noise_type, point_count, rng) * sigma


def sample_correlated_noise(samples: Samples, sigma: float, spacing: float, rng: Generator) -> np.ndarray:
    """Return errors (N, 3) like those of photogrammetry and fused depth maps: smooth bumps plus white noise."""
    field = _sample_correlated_field(samples.points, spacing, rng)[:, None]
    dominant_normal = compute_dominant_frame(samples.normals)[:, 2:]
    cosines = samples.normals @ dominant_normal
    normals = samples.normals * np.tanh(4 * cosines)
    white_noise = rng.normal(size=normals.shape) * sample_log_uniform(rng, 0.2, 1.5)
    return min(sigma, 0.6 * spacing) * (normals * field + white_noise)


def sample_sensor_noise(samples: Samples, sigma: float, spacing: float, rng: Generator) -> np.ndarray:
    """Return errors (N, 3) along the rays that grow with range, and may be correlated or quantized."""
    ranges = np.linalg.norm(samples.rays, axis=1).astype(np.float64)
    directions = samples.rays / ranges[:, None]
    growth = np.clip(ranges / np.median(ranges), 0.3, 3) ** rng.uniform(0, 2)
    shared_variance, shared_noise = rng.uniform(0, 0.9) if rng.random() < 0.6 else 0, samples.shared_noise
    if rng.random() < 0.3:
        shared_variance, sigma = 1 - sample_log_uniform(rng, 0.04, 0.8), min(sigma, spacing * rng.uniform(0.4, 1.2))
        shared_noise = _sample_correlated_field(samples.points, spacing, rng)
    white_noise = rng.normal(size=len(ranges)) if rng.random() < 0.8 else rng.standard_t(4, len(ranges)) * 0.75
    errors = np.sqrt(1 - shared_variance) * white_noise + np.sqrt(shared_variance) * rng.choice([-1, 1]) * shared_noise
    errors *= growth * sigma
    if rng.random() < 0.35:
        # A depth camera quantizes the distance along its optical axis, not along each ray.
        axis = directions.mean(0) + rng.normal(size=3) * 0.15
        cosines = np.clip(directions @ axis / np.linalg.norm(axis), 0.3, 1)
        step = min(sigma * sample_log_uniform(rng, 1.5, 9), 4 * spacing) / cosines
        errors = np.round((ranges + errors * 0.7) / step) * step - ranges
    lateral_errors = rng.normal(size=directions.shape) * sigma * sample_log_uniform(rng, 0.003, 0.3)
    return directions * errors[:, None] + lateral_errors


def compute_rounding_errors(points: np.ndarray, step: float) -> np.ndarray:
    """Return the errors of storing `points` as integer multiples of `step`."""
    return np.round(points / step) * step - points


def sample_scattered_outliers(points: np.ndarray, clearance: float, rng: Generator) -> np.ndarray:
    """Return uniformly scattered positions farther than `clearance` from `points`, which are centered on zero."""
    radius = np.quantile(np.linalg.norm(points, axis=1), 0.9) * (rng.uniform(0.5, 2) if rng.random() < 0.85 else 20)
    outliers = rng.uniform(-radius, radius, (int(len(points) * sample_log_uniform(rng, 0.003, 0.15)) + 1, 3))
    return outliers[query_nearest(points, outliers)[0] > clearance]


def sample_outlier_clusters(points: np.ndarray, spacing: float, clearance: float, rng: Generator) -> np.ndarray:
    """Return compact clusters of 2 to 30 positions that lie more than twice `clearance` from `points`."""
    clusters = [np.empty((0, 3))]
    for anchor in points[rng.integers(len(points) // 2, size=rng.integers(1, 7))]:
        point_count = int(sample_log_uniform(rng, 2, 30))
        radii = spacing * sample_log_uniform(rng, 0.15, 0.8) * np.sqrt(point_count) * rng.uniform(0.3, 1, 3) / 2
        center = anchor + rng.normal(size=3) * clearance * sample_log_uniform(rng, 2, 15)
        cluster = center + (rng.normal(size=(point_count, 3)) * radii) @ ortho_group.rvs(3, random_state=rng)
        if np.square(cluster[:, None] - points[::3]).sum(2).min() > (2 * clearance) ** 2:
            clusters.append(cluster)
    return np.concatenate(clusters)


def _sample_correlated_field(points: np.ndarray, spacing: float, rng: Generator) -> np.ndarray:
    """Return a random field (N,) of unit variance, with a correlation length of 0.7 to 4.5 spacings.

    Its spectrum is broad, which distinguishes it from periodic relief.
    """
    correlation_length = spacing * sample_log_uniform(rng, 0.7, 4.5)
    anisotropy = np.eye(3) + rng.normal(size=(3, 3)) * rng.choice([0, 0.35])
    frequencies = anisotropy @ rng.normal(size=(3, _WAVE_COUNT)) / correlation_length
    frequencies *= np.exp(rng.normal(size=_WAVE_COUNT) * rng.uniform(0.2, 0.7))
    phases = ((points - points[0]) @ frequencies + rng.uniform(0, 7, _WAVE_COUNT)).astype(np.float32)
    return np.sin(phases).sum(1) / np.sqrt(_WAVE_COUNT / 2)
