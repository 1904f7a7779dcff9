import numpy as np
import pytest
import trimesh

from pcclean.geometry.mesh import Mesh
from pcclean.geometry.noise import estimate_noise

POINT_COUNT = 12_100
MESH_FACTORIES = {
    "sphere": lambda: trimesh.creation.icosphere(4),
    "box": lambda: trimesh.creation.box((1, 2, 1.5)),
    "torus": lambda: trimesh.creation.torus(1, 0.4, 96, 48),
}


def sample_with_unit_spacing(shape, rng):
    """Return points on `shape` with a surface area of 1 per point."""
    if shape == "grid":
        return np.mgrid[:110, :110, :1].reshape(3, -1).T.astype(float)
    mesh = MESH_FACTORIES[shape]()
    return Mesh(mesh.vertices, mesh.faces).sample_points(POINT_COUNT, rng)[0] * np.sqrt(POINT_COUNT / mesh.area)


@pytest.mark.parametrize("shape", ["grid", *MESH_FACTORIES])
@pytest.mark.parametrize("noise", [0, 0.25, 0.5, 1, 2])
def test_estimate_noise_is_within_20_percent(shape, noise):
    rng = np.random.default_rng(0)
    points = sample_with_unit_spacing(shape, rng) + rng.normal(0, noise, (POINT_COUNT, 3))
    assert estimate_noise(points) == pytest.approx(noise, rel=0.2, abs=0.02)


def test_estimate_noise_is_invariant_to_units_offset_and_outliers():
    rng = np.random.default_rng(1)
    points = sample_with_unit_spacing("sphere", rng) + rng.normal(0, 0.5, (POINT_COUNT, 3))
    expected = estimate_noise(points)
    assert estimate_noise(points * 0.001 + [5e5, 5e6, 300]) == pytest.approx(expected * 0.001, rel=1e-3)
    assert estimate_noise(np.concatenate([points, rng.uniform(-90, 90, (400, 3))])) == pytest.approx(expected, rel=0.1)


def test_estimate_noise_spans_scan_lines():
    rng = np.random.default_rng(2)
    points = np.mgrid[:600, :400:20, :1].reshape(3, -1).T.astype(float)
    points[:, 2] = rng.normal(0, 0.5, len(points))
    assert estimate_noise(points) == pytest.approx(0.5, rel=0.2)


def test_estimate_noise_handles_too_few_and_collinear_points():
    line = np.arange(50.0)[:, None] * [1, 2, 3]
    assert estimate_noise(line[:0]) is None
    assert estimate_noise(line[:11]) is None
    assert estimate_noise(line) == pytest.approx(0, abs=1e-9)
