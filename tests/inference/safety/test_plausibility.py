"""The plausibility rules on the displacements of an ideal network, which projects every point onto the plane z = 0."""

import numpy as np
import pytest
import torch
from tiling.scenes import make_noisy_plane

from pcclean.geometry.morton import deduplicate_points
from pcclean.inference.safety.plausibility import compute_plausibility, limit_displacements


def flatten_points(positions, slide=0.0):
    """Return `positions` in Morton order, and their accepted displacements."""
    points = torch.from_numpy(deduplicate_points(positions)[0])
    normals, spacing = torch.tensor([0.0, 0.0, 1.0]).expand(len(points), 3), torch.ones(len(points))
    displacements = -points * normals + torch.tensor([slide, 0, 0])
    plausibility = compute_plausibility(points, spacing, displacements, normals, spacing == 0)
    return points.numpy(), limit_displacements(displacements, normals, spacing, plausibility).numpy()


@pytest.mark.parametrize("noise", [0.003, 0.1, 1, 4])
@pytest.mark.parametrize("distribution", ["normal", "laplace", "uniform"])
def test_plausibility_accepts_symmetric_noise(noise, distribution):
    positions = make_noisy_plane(20_000)
    heights = getattr(np.random.default_rng(0), distribution)(size=20_000)
    positions[:, 2] = (heights - heights.mean()) / heights.std() * noise
    points, displacements = flatten_points(positions)
    assert np.abs(points + displacements)[:, 2].mean() < 0.002 * noise


@pytest.mark.parametrize("sign", [1, -1], ids=["ground under shrubs", "closed canopy"])
def test_plausibility_rejects_asymmetric_layer(sign):
    positions, rng = make_noisy_plane(8000, noise=0.05), np.random.default_rng(1)
    heights = (rng.random(8000) > 0.25) * rng.uniform(0, 3, 8000)
    positions[:, 2] += sign * (heights - heights.mean())
    assert not flatten_points(positions)[1].any()


def test_plausibility_rejects_small_rough_region_and_spike():
    positions = make_noisy_plane(8000, noise=0.02)
    positions[np.linalg.norm(positions[:, :2] - 30, axis=1) < 8, 2] *= 100
    positions[0] = 70, 70, 0.7
    points, displacements = flatten_points(positions)
    assert not displacements[np.abs(points[:, 2]) > 0.5].any()
    assert displacements[points[:, 0] > 50, 2].astype(bool).mean() > 0.999


@pytest.mark.parametrize(("noise", "expected"), [(0.02, 0.03), (0.5, 0.4)])
def test_limit_displacements_bounds_slide_by_noise(noise, expected):
    displacements = flatten_points(make_noisy_plane(4000, noise), slide=0.4)[1]
    assert displacements[:, 0].mean() == pytest.approx(expected, rel=0.1)


def test_plausibility_rejects_negligible_displacements_in_a_volume():
    rng = np.random.default_rng(0)
    points = torch.from_numpy(deduplicate_points(rng.uniform(0, 15, (3000, 3)))[0])
    normals, spacing = torch.tensor([0.0, 0.0, 1.0]).expand(3000, 3), torch.ones(3000)
    displacements = torch.from_numpy(rng.normal(0, 0.01, (3000, 3)))
    assert not compute_plausibility(points, spacing, displacements, normals, spacing == 0).weights.any()
