"""Each kind of outlier is found in simulated scans, and what is real and sparse is not."""

import numpy as np
import pytest

import pcclean
from pcclean.cloud import Header, PointCloud
from pcclean.config import TilingConfig
from pcclean.geometry.morton import UniquePoints
from pcclean.inference.outliers.score import score_outliers
from pcclean.inference.outliers.tile import build_outlier_columns
from pcclean.tiling.fields import VIEWPOINT_FIELD
from pcclean.tiling.store import Tile

SIDE = 150.0
"""The side of the simulated terrain, which has one point per unit of area."""


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def place_on_ground(xy, heights=0.0):
    return np.column_stack([xy, 0.05 * xy[:, 0] + 2 * np.sin(xy[:, 1] / 40) + heights])


def make_ground(rng):
    count = int(SIDE**2)
    return place_on_ground(rng.uniform(0, SIDE, (count, 2)), rng.normal(0, 0.08, count))


def make_clusters(rng, cluster_count, size, height, deviations):
    centers = place_on_ground(rng.uniform(0.15 * SIDE, 0.85 * SIDE, (cluster_count, 2)), height)
    return (centers[:, None] + rng.normal(size=(cluster_count, size, 3)) * deviations).reshape(-1, 3)


def make_haze(rng, count=1500, height=120, deviations=(22, 22, 4)):
    return (SIDE / 2, SIDE / 2, height) + rng.normal(size=(count, 3)) * deviations


def make_wires(rng, step, offsets=(0,)):
    x = np.tile(np.arange(0, SIDE, step), len(offsets))
    y = 70 + np.repeat(offsets, len(x) // len(offsets))
    wires = place_on_ground(np.column_stack([x + rng.normal(0, 0.15 * step, len(x)), y]), 45 + ((x - 75) / 40) ** 2)
    return wires + rng.normal(0, 0.08, wires.shape)


def make_crowns(rng, radius, height):
    directions = rng.normal(size=(int(2 * radius**2), 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    crown = radius * directions * rng.uniform(0.5, 1, (len(directions), 1))
    return np.concatenate([crown + center for center in make_clusters(rng, 3, 1, height, 0)])


def make_sphere(rng, count, noise=0.0):
    directions = rng.normal(size=(count, 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True) + rng.normal(0, noise, (count, 3))


def make_depth_frame(rng, width=160):
    """Return a frame of a disk in front of a wall, and the mask of its flying pixels."""
    u, v = (axis.ravel() for axis in np.meshgrid(*[np.linspace(-0.3, 0.3, width)] * 2))
    offsets = (np.hypot(u - 0.05, v) - 0.15) / (0.6 / width)
    is_flying = np.abs(offsets) < 0.5
    depths = np.where(offsets < 0, 1.2, 2.0 + 0.5 * u) + rng.normal(0, 0.001, len(u))
    depths[is_flying] = rng.uniform(1.28, 1.85, is_flying.sum())
    return np.column_stack([u, v, np.ones(len(u))]) * depths[:, None], is_flying


def make_lidar_frame(rng, snow_fraction):
    """Return 32 rings in a round courtyard with a dark hedge, their intensity, and the mask of the snowflakes."""
    azimuths, elevations = (a.ravel() for a in np.meshgrid(np.linspace(0, 6.28, 900), np.linspace(-0.25, 0.08, 32)))
    directions = np.column_stack([np.cos(azimuths), np.sin(azimuths), np.tan(elevations)])
    ranges = np.minimum(60, np.where(elevations < 0, -1.8 / np.tan(elevations), np.inf))
    intensity = rng.uniform(10, 50, len(ranges))
    is_hedge = (azimuths < 0.5) & (ranges > 12)
    ranges[is_hedge], intensity[is_hedge] = rng.uniform(12, 12.6, is_hedge.sum()), rng.uniform(2, 25, is_hedge.sum())
    flake_ranges = rng.lognormal(np.log(5), 0.35, len(ranges))
    is_snow = (rng.random(len(ranges)) < snow_fraction) & (flake_ranges < 0.85 * ranges)
    ranges[is_snow], intensity[is_snow] = flake_ranges[is_snow], rng.uniform(0, 4, is_snow.sum())
    return directions * (ranges + rng.normal(0, 0.02, len(ranges)))[:, None], intensity, is_snow


def find_outliers(points, viewpoint=None, **fields):
    if viewpoint is not None:
        fields[VIEWPOINT_FIELD] = np.broadcast_to(np.asarray(viewpoint, float), points.shape)
    return score_outliers(PointCloud(points, fields), UniquePoints.from_positions(points)) > 0.5


def assert_detected(is_flagged, is_outlier, min_recall=0.95, max_false_fraction=0.001):
    assert is_flagged[is_outlier].mean() >= min_recall
    assert is_flagged[~is_outlier].mean() <= max_false_fraction


def assert_added_points_detected(scan, added, **options):
    points = np.vstack([scan, added])
    assert_detected(find_outliers(points), np.arange(len(points)) >= len(scan), **options)


@pytest.mark.parametrize(
    ("cluster_count", "size", "height", "deviations"),
    [
        (20, 1, 60, 15),
        (5, 2, 80, 1),
        (4, 30, 80, 1.5),
        (1, 300, 120, 4),
        (20, 1, -3, 0),
        (4, 10, -8, 1),
        (2, 200, -20, 2),
    ],
)
def test_score_finds_clusters_above_and_below_ground(rng, cluster_count, size, height, deviations):
    assert_added_points_detected(make_ground(rng), make_clusters(rng, cluster_count, size, height, deviations))


@pytest.mark.parametrize(("count", "height", "thickness"), [(1500, 120, 4), (400, 100, 3), (8000, 150, 1.5)])
def test_score_finds_haze(rng, count, height, thickness):
    assert_added_points_detected(make_ground(rng), make_haze(rng, count, height, (22, 22, thickness)))


@pytest.mark.parametrize("size", [3, 30, 200])
def test_score_finds_floaters_around_object(rng, size):
    centers = 1.7 * np.vstack([np.eye(3), -np.eye(3)]) + rng.normal(0, 0.1, (6, 3))
    floaters = (centers[:, None] + rng.normal(0, 0.05, (6, size, 3))).reshape(-1, 3)
    assert_added_points_detected(make_sphere(rng, 20_000, 0.005), floaters)


@pytest.mark.parametrize("count", [50, 3000])
def test_score_finds_scattered_outliers(rng, count):
    outliers = rng.uniform(-2.5, 2.5, (count, 3))
    outliers = outliers[np.abs(np.linalg.norm(outliers, axis=1) - 1) > 0.2]
    assert_added_points_detected(make_sphere(rng, 20_000, 0.01), outliers)


@pytest.mark.parametrize(("offset", "viewpoint"), [(0, None), ((50, -20, 5), (50, -20, 5))])
def test_score_finds_flying_pixels(rng, offset, viewpoint):
    points, is_flying = make_depth_frame(rng)
    assert_detected(find_outliers(points + offset, viewpoint), is_flying, min_recall=0.93)


def test_score_finds_snow_and_spares_far_rings_and_foliage(rng):
    points, intensity, is_snow = make_lidar_frame(rng, 0.08)
    assert_detected(find_outliers(points, (0, 0, 0), intensity=intensity), is_snow, 0.93, 0.002)


def test_score_finds_most_snow_without_intensity(rng):
    points, _, is_snow = make_lidar_frame(rng, 0.03)
    assert_detected(find_outliers(points, (0, 0, 0)), is_snow, 0.7, 0.002)


@pytest.mark.parametrize("viewpoint", [None, (0, 0, 0), (30, 5, 40)])
def test_score_spares_clear_lidar_frame_from_any_viewpoint(rng, viewpoint):
    points, intensity, _ = make_lidar_frame(rng, 0)
    assert find_outliers(points, viewpoint, intensity=intensity).mean() < 0.001


def test_denoise_uses_each_scans_viewpoint_from_header(rng):
    points, intensity, is_snow = make_lidar_frame(rng, 0.08)
    viewpoints = np.array([[500.0, 0, 0], [800, 0, 0], [np.nan] * 3])
    fields = {"intensity": np.tile(intensity, 2), "scan": np.repeat([0, 1], len(points))}
    header = Header(format="e57", viewpoints=viewpoints, scan_field="scan")
    cloud = PointCloud(np.vstack([points + viewpoints[0], points + viewpoints[1]]), fields, header)
    is_flagged = pcclean.denoise(cloud, strength=0, outliers="flag").fields["outlier"] > 0
    assert_detected(is_flagged, np.tile(is_snow, 2), 0.93, 0.002)


@pytest.mark.parametrize(
    "make_objects",
    [
        lambda rng: make_wires(rng, 1),
        lambda rng: make_wires(rng, 6),
        lambda rng: make_wires(rng, 2, (0, 4, 8, 20, 24, 28)),
        lambda rng: make_clusters(rng, 5, 25, 0, 0.1) + np.outer(rng.uniform(0, 25, 125), (0, 0, 1)),
        lambda rng: make_crowns(rng, 6, 20),
        lambda rng: make_crowns(rng, 15, 50),
        lambda rng: place_on_ground(rng.uniform(60, 72, (144, 2)), 25),
        lambda rng: place_on_ground(rng.uniform(0, SIDE, (20_000, 2)), rng.normal(40, 0.08, 20_000)),
        lambda rng: place_on_ground(rng.uniform(0, SIDE, (30_000, 2)), rng.normal(70, 5, 30_000)),
    ],
    ids=["wire", "sparse wire", "power line", "poles", "small crowns", "large crowns", "roof", "ceiling", "canopy"],
)
def test_score_spares_detached_real_objects(rng, make_objects):
    ground, objects = make_ground(rng), make_objects(rng)
    is_flagged = find_outliers(np.vstack([ground, objects]))
    assert not is_flagged[: len(ground)].any()
    assert is_flagged[len(ground) :].mean() <= 0.002


def test_score_allows_larger_gap_for_partial_returns(rng):
    ground = make_ground(rng)
    points = np.vstack([ground, make_clusters(rng, 10, 1, 7, 0)])
    return_numbers, return_counts = np.ones(len(points), int), 1 + (np.arange(len(points)) >= len(ground))
    assert find_outliers(points)[len(ground) :].any()
    assert not find_outliers(points, return_number=return_numbers, number_of_returns=return_counts).any()


@pytest.mark.parametrize("viewpoint", [None, (0, 0, 0)])
@pytest.mark.parametrize("tilt", [0, 6])
def test_score_spares_accumulated_frames(rng, tilt, viewpoint):
    u, v = (axis.ravel() for axis in np.meshgrid(*[np.linspace(-0.1, 0.1, 20)] * 2))
    points = np.tile(np.column_stack([u, v, np.ones(400)]) * 5 / (1 - tilt * u[:, None]), (60, 1))
    points *= 1 + rng.normal(0, 0.01, (len(points), 1)) / np.linalg.norm(points, axis=1, keepdims=True)
    assert find_outliers(points, viewpoint).mean() < 0.001


@pytest.mark.parametrize("count", [0, 1, 31, 32, 40, 100, 600, 3000])
def test_score_spares_tiny_and_degenerate_clouds(rng, count):
    line, plane = rng.random((count, 1)) * (1, 2, 3), rng.random((count, 3)) * (1, 1, 0)
    for points in (make_sphere(rng, count), make_sphere(rng, count, 0.1), line, plane, np.zeros((count, 3))):
        assert not find_outliers(points).any()
        assert not find_outliers(points, (0, 0, 0)).any()


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 1), (1000, 0), (0.35, (5e5, 6e6, 100))])
def test_score_is_independent_of_units_order_and_duplicates(rng, scale, offset):
    points = np.vstack([make_ground(rng), make_haze(rng), make_clusters(rng, 4, 10, -8, 1)])
    rows = rng.permutation(np.r_[: len(points), 0:500, -100:0])
    np.testing.assert_array_equal(find_outliers(points[rows] * scale + offset), find_outliers(points)[rows])


def test_denoise_finds_outliers_across_tile_boundaries(rng):
    ground = make_ground(rng)
    # The tiles meet at the median x and y, which the haze, the clusters and the wire all straddle.
    clusters = [place_on_ground(rng.normal(SIDE / 2, 1.5, (40, 2)), rng.normal(z, 1.5, 40)) for z in (-15, 85)]
    real_points = np.vstack([ground, make_wires(rng, 2)])
    cloud = PointCloud(np.vstack([real_points, make_haze(rng), *clusters]))
    tiling = TilingConfig(single_tile_size=7000, tile_size=7000)
    is_flagged = pcclean.denoise(cloud, strength=0, outliers="flag", tiling=tiling).fields["outlier"] > 0
    assert_detected(is_flagged, np.arange(len(cloud)) >= len(real_points), 0.99, 0)
    assert is_flagged[-80:].all()


def test_outlier_threshold_trades_recall_for_precision(rng):
    cloud = PointCloud(np.vstack([make_ground(rng), make_clusters(rng, 40, 1, 8, 4)]))
    results = [
        pcclean.denoise(cloud, strength=0, outliers="flag", outlier_score=True, outlier_threshold=threshold).fields
        for threshold in (0.2, 0.5, 0.8, 1)
    ]
    counts = [int(fields["outlier"].sum()) for fields in results]
    assert counts[0] > counts[1] > counts[2] > counts[3] == 0
    np.testing.assert_array_equal(results[2]["outlier"], results[0]["outlier_score"] > 0.8)


def test_network_confirms_only_points_off_the_support():
    tile = Tile(PointCloud(np.column_stack([np.arange(4.0), np.zeros(4), (0, 0, -5, 5)])), 4, None)
    scores, probabilities = np.array([0, 0.3, 0.3, 0.9]), np.array([1, 0.8, 0.95, 0])
    columns = build_outlier_columns(tile, scores, 0.5, probabilities)
    np.testing.assert_allclose(columns["outlier_score"], (0, 0.8**4, 0.95**4, 0.9))
    assert columns["is_outlier"].tolist() == [False, False, True, True]
    assert columns["is_low_outlier"].tolist() == [False, False, True, False]


def test_denoise_leaves_haze_and_clusters_unmoved(rng):
    ground = make_ground(rng)
    added = np.vstack([make_haze(rng), make_clusters(rng, 4, 20, -8, 1)])
    result = pcclean.denoise(PointCloud(np.vstack([ground, added])), fast=True, outliers="flag")
    assert_detected(result.fields["outlier"] > 0, np.arange(len(result)) >= len(ground), 1)
    np.testing.assert_array_equal(result.positions[len(ground) :], added)


@pytest.mark.parametrize("noise", [0, 0.15, 0.3, 0.5, 2])
def test_score_spares_tails_of_gaussian_noise(rng, noise):
    points = np.column_stack([rng.uniform(0, 250, (62_500, 2)), rng.normal(0, noise, 62_500)])
    assert not find_outliers(points).any()


@pytest.mark.parametrize(("width", "depth"), [(2, 3), (4, 2), (4, 6)])
def test_score_spares_ditch(rng, width, depth):
    points = make_ground(rng)
    points[np.abs(points[:, 0] - 70) < width / 2, 2] -= depth
    assert find_outliers(points).sum() <= 2


def test_score_finds_haze_and_birds_over_forest(rng):
    forest = place_on_ground(rng.uniform(0, SIDE, (30_000, 2)), 30 * rng.beta(2, 2, 30_000))
    assert_added_points_detected(forest, np.vstack([make_haze(rng, height=150), make_clusters(rng, 6, 6, 90, 1)]))


def test_network_confirms_isolated_point_that_geometry_cleared():
    positions = np.column_stack([*np.divmod(np.arange(100.0), 10), np.zeros(100)])
    positions[44, 2] = 3
    columns = build_outlier_columns(Tile(PointCloud(positions), 100, None), np.zeros(100), 0.5, np.ones(100))
    assert np.flatnonzero(columns["is_outlier"]).tolist() == [44]
