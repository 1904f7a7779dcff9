import numpy as np
import pytest
from reports.helpers import build_index

from pcclean.cloud import PointCloud
from pcclean.metrics.double_walls import detect_double_wall


def make_wall(point_count=4000, noise=0.1):
    """Return a wall in the xz plane with one point per unit area, and a random layer, 0 or 1, for each point."""
    rng = np.random.default_rng(0)
    points = rng.random((point_count, 3)) * (point_count**0.5, 0, point_count**0.5)
    points[:, 1] = rng.normal(0, noise, point_count)
    return points, rng.integers(2, size=point_count)


@pytest.mark.parametrize(("point_count", "gap"), [(4000, 0.6), (4000, 2), (12_000, 5)])
def test_detect_double_wall_measures_gap(point_count, gap):
    points, layers = make_wall(point_count)
    points[:, 1] += gap * layers
    double_wall = detect_double_wall(build_index(points))
    assert double_wall.gap == pytest.approx(gap, rel=0.05)
    assert double_wall.fraction > 0.7


def test_detect_double_wall_locates_partial_overlap():
    points, layers = make_wall()
    points[:, 1] += layers * (points[:, 0] > 45)
    assert detect_double_wall(build_index(points)).position[0] > 45


@pytest.mark.parametrize(
    "compute_depths",
    [
        pytest.param(lambda points: 10 * points[:, 1], id="noise"),
        pytest.param(lambda points: points[:, 1] + points[:, 0] // 8 % 2, id="steps"),
        pytest.param(lambda points: np.floor(points[:, 1]), id="quantization"),
    ],
)
def test_detect_double_wall_ignores_single_surface(compute_depths):
    points, _ = make_wall()
    points[:, 1] = compute_depths(points)
    assert detect_double_wall(build_index(points)) is None


@pytest.mark.parametrize(("back_normal", "is_detected"), [(-1, False), (1, True)])
def test_detect_double_wall_ignores_thin_plate_with_opposite_normals(back_normal, is_detected):
    points, layers = make_wall()
    points[:, 1] += layers
    normals = {"nx": np.zeros(len(points)), "ny": np.where(layers, 1.0, back_normal), "nz": np.zeros(len(points))}
    assert (detect_double_wall(build_index(PointCloud(points, normals))) is not None) == is_detected
