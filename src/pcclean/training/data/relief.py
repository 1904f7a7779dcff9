"""Fine relief on a surface: waves, grooves, studs and embossing, which a denoiser must not take for noise."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from pcclean.training.data.sampling import Samples, compute_dominant_frame, compute_norms, sample_log_uniform

HeightField = Callable[[np.ndarray], np.ndarray]
"""Maps coordinates (N, 2), in spacings, to heights (N,) from 0 to 1."""

_MAX_SLOPE = 1.2
_GRADIENT_STEP = 0.05


def add_relief(clouds: list[Samples], spacing: float, sigma: float, rng: Generator) -> list[Samples]:
    """Displace `clouds` by one height field that is a few `sigma` high, along the first cloud's dominant normal."""
    frame = compute_dominant_frame(clouds[0].normals.astype(np.float64))
    angle = rng.uniform(0, np.pi)
    tangents = frame[:, :2] @ np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    period = sample_log_uniform(rng, 6, 45)
    compute_heights = _sample_height_field(period, rng)
    height = min(max(sigma / spacing, 0.05) * sample_log_uniform(rng, 2.5, 12), _MAX_SLOPE * period / np.pi)
    height *= rng.choice([-1, 1])
    results = []
    for samples in clouds:
        coordinates = samples.points @ tangents / spacing
        heights = compute_heights(coordinates)
        differences = [compute_heights(coordinates + step) - heights for step in np.eye(2) * _GRADIENT_STEP]
        gradients = np.column_stack(differences) @ tangents.T * (height / _GRADIENT_STEP)
        normals = samples.normals - (samples.normals @ frame[:, 2:]) * gradients
        result = Samples(samples.table.copy())
        offset, fractions = height * spacing * frame[:, 2], heights - 0.5
        displacements = np.outer(fractions, offset)
        result.points[:] += displacements
        result.areas[:] *= compute_norms(normals)
        result.normals[:] = normals / (compute_norms(normals)[:, None] + 1e-30)
        results.append(result)
    return results


def _sample_height_field(period: float, rng: Generator) -> HeightField:
    """Return a pattern that repeats about every `period` spacings."""
    half_width = max(1.2, period * rng.uniform(0.07, 0.3))
    edge_width = sample_log_uniform(rng, 0.3, max(0.5, half_width / 2))
    periods, phases = period * np.array([1, rng.uniform(1, 2)]), rng.random(2)
    frequencies = rng.normal(size=(2, 6))
    frequencies *= 2 * np.pi / period / np.linalg.norm(frequencies, axis=0)
    field_phases, threshold = rng.uniform(0, 7, 6), rng.uniform(0, 1.5)
    pattern = rng.choice(["wave", "dimples", "grooves", "joints", "round studs", "square studs", "embossing"])

    def compute_heights(coordinates: np.ndarray) -> np.ndarray:
        cycles = coordinates / periods + phases
        if pattern in ("wave", "dimples"):
            waves = np.sin(2 * np.pi * cycles)
            return 0.5 + 0.5 * (waves[:, 0] if pattern == "wave" else waves.prod(1))
        offsets = np.abs(cycles % 1 - 0.5) * periods
        match pattern:
            case "grooves":
                distances = offsets[:, 0] - half_width
            case "joints":
                distances = offsets.min(1) - 0.7 * half_width
            case "round studs":
                distances = compute_norms(offsets) - 1.4 * half_width
            case "square studs":
                distances = offsets.max(1) - 1.3 * half_width
            case _:
                field = np.sin(coordinates @ frequencies + field_phases).sum(1)
                distances = (threshold - field) * period / 10
        return 0.5 - 0.5 * np.tanh(distances / edge_width)

    return compute_heights
