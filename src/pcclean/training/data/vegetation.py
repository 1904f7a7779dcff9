"""Non-surface points of outdoor scans: bushes, trees, forests and wires."""

import numpy as np
from numpy.random import Generator

from pcclean.geometry.knn import query_knn
from pcclean.outcome import PointClass
from pcclean.training.data.sampling import Samples, compute_norms, sample_log_uniform

_MAX_STEM_COUNT = 3000


def add_trees_and_wires(samples: Samples, rng: Generator) -> Samples:
    """Add sagging wires, and bushes and stands of trees, which are volumes of points that occlude the ground."""
    ground = samples.points
    for anchor in ground[rng.integers(len(ground), size=rng.integers(1, 12))]:
        distances, spacing = _measure_surroundings(ground, anchor)
        if rng.random() < 0.2:
            samples += _label_non_surface(anchor + _generate_wire(rng) * spacing)
            continue
        crown_radius, crown_density = sample_log_uniform(rng, 1.8, 12), sample_log_uniform(rng, 0.5, 2.5)
        elevation = rng.choice([0.3, 1, 2])
        stand = ground[distances <= crown_radius * spacing * rng.uniform(1, 4)]
        for stem in stand[rng.integers(len(stand), size=rng.choice([1, 1, 4, 10]))]:
            radii = crown_radius * rng.uniform(0.7, 1.3, 3) * (1, 1, rng.uniform(0.7, 2))
            is_covered = (compute_norms((samples.points - stem)[:, :2]) < radii[0] * spacing) & samples.is_surface
            samples = samples[~is_covered | (rng.random(len(samples)) < rng.uniform(0.4, 1))]
            crown = _generate_crown(radii, crown_density, rng)
            crown[:, 2] += radii[2] * elevation * rng.uniform(0.6, 1.2)
            samples += _label_non_surface(stem + crown[crown[:, 2] > 0.5] * spacing)
    return samples


def add_closed_forest(samples: Samples, rng: Generator) -> Samples:
    """Add a wide stand whose returns end a little way inside conical or round crowns, as in a dense airborne scan."""
    indices, spacing = _select_stand(samples, rng.uniform(0.4, 1), rng)
    positions, crown_radius = samples.points[indices, :2] / spacing, sample_log_uniform(rng, 3, 10)
    stem_count = int(len(positions) / crown_radius**2 * rng.uniform(0.25, 0.7)) + 1
    stems = positions[rng.integers(len(positions), size=stem_count)]
    radii, slenderness = crown_radius * rng.uniform(0.6, 1.3, stem_count), sample_log_uniform(rng, 1, 5)
    distances, stem_indices = query_knn(stems, positions, 6)
    radii = radii[stem_indices]
    tops = radii * (slenderness + rng.uniform(1, 3) - slenderness * (distances / radii) ** rng.choice([1, 1, 2]))
    heights = np.where(distances < radii, tops, 0).max(1)
    heights -= rng.exponential(sample_log_uniform(rng, 1.2, 5), len(indices))
    is_crown = (heights > 1) & (rng.random(len(indices)) < rng.uniform(0.6, 0.95))
    offsets = rng.normal(size=(len(indices), 3)) * 0.3 + heights[:, None] * (0, 0, 1)
    crowns = _label_non_surface((samples.points[indices] + offsets * spacing)[is_crown])
    return samples[np.delete(np.arange(len(samples)), indices[is_crown])] + crowns


def add_filled_canopy(samples: Samples, rng: Generator) -> Samples:
    """Add a canopy that has returns from its top down to the ground, as in a sparse multi-return airborne scan."""
    indices, spacing = _select_stand(samples, rng.uniform(0.6, 1), rng)
    ground, crown_radius = samples.points[indices] / spacing, sample_log_uniform(rng, 1.2, 8)
    stem_count = min(_MAX_STEM_COUNT, int(len(ground) / crown_radius**2 * rng.uniform(0.25, 1)) + 4)
    stems = ground[rng.integers(len(ground), size=stem_count), :2]
    vigor = np.sin(stems @ rng.normal(size=(2, 4)) / rng.uniform(6, 30) + rng.uniform(0, 7, 4)).mean(1)
    tree_heights = sample_log_uniform(rng, 2, 25) * np.exp(vigor * rng.uniform(0, 1.5) + rng.normal(0, 0.3, stem_count))
    distances, stem_indices = query_knn(stems, ground[:, :2], 3)
    profile = 1 - rng.uniform(0.2, 0.8) * (distances / crown_radius) ** rng.choice([1, 2])
    tops = np.maximum((tree_heights[stem_indices] * profile).max(1), rng.choice([0, 0, 1.5]))
    is_covered = (tops > 0.8) & (rng.random(len(ground)) < rng.uniform(0.7, 1))
    return_counts = is_covered * (1 + rng.binomial(2, rng.uniform(0, 0.4), len(ground)))
    pulse_indices = np.repeat(np.arange(len(ground)), return_counts)
    heights = 0.3 + tops[pulse_indices] * rng.beta(rng.uniform(0.7, 3), rng.uniform(0.8, 2.5), len(pulse_indices))
    rays = samples.rays[indices][pulse_indices]
    drops, min_drops = np.abs(rays[:, 2:]), 0.7 * compute_norms(rays)[:, None]
    upward = -rays / np.maximum(drops, min_drops)
    canopy = _label_non_surface((ground[pulse_indices] + upward * heights[:, None]) * spacing)
    is_occluded = is_covered & (rng.random(len(ground)) > sample_log_uniform(rng, 0.04, 0.6))
    return samples[np.delete(np.arange(len(samples)), indices[is_occluded])] + canopy


def _label_non_surface(points: np.ndarray) -> Samples:
    return Samples.from_columns(points, point_class=PointClass.NON_SURFACE)


def _measure_surroundings(points: np.ndarray, center: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the distances of `points` from `center`, and their spacing there."""
    distances = compute_norms(points - center)
    return distances, float(np.partition(distances, 63)[63]) / 4.5 + 1e-6


def _select_stand(samples: Samples, fraction: float, rng: Generator) -> tuple[np.ndarray, float]:
    """Return the indices of the `fraction` of `samples` nearest to a random one, and the spacing there."""
    distances, spacing = _measure_surroundings(samples.points, samples.points[rng.integers(len(samples))])
    return distances.argsort()[: int(len(samples) * fraction)], spacing


def _generate_wire(rng: Generator) -> np.ndarray:
    parameters = np.linspace(-1, 1, rng.integers(30, 200))[:, None]
    span = rng.normal(size=3) * (1, 1, 0.1)
    span *= len(parameters) * rng.uniform(0.15, 0.8) / compute_norms(span)
    heights = parameters**2 * 3 + rng.uniform(4, 15)
    return parameters * span + heights * (0, 0, 1) + rng.normal(size=(len(parameters), 3)) * 0.05


def _generate_crown(radii: np.ndarray, crown_density: float, rng: Generator) -> np.ndarray:
    """Return an irregular ellipsoid of points that is densest near its top, and sometimes clustered on twigs."""
    point_count = int(np.pi * radii[0] * radii[1] * crown_density) + 3
    twig_count = point_count // rng.choice([1, 1, 3, 8]) + 1
    directions = rng.normal(size=(twig_count, 3)) + np.array([0, 0, rng.uniform(0, 1.2)])
    lengths = rng.random((twig_count, 1)) ** rng.uniform(0.15, 0.45) * (1 + 0.2 * np.sin(directions[:, :1] * 3))
    tips = directions / compute_norms(directions)[:, None] * lengths * radii
    return np.resize(tips, (point_count, 3)) + rng.normal(size=(point_count, 3)) * rng.uniform(0.35, 0.7)
