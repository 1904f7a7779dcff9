"""Downsampling by spacing and by count, in one tile and across tiles."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from pcclean.cloud import PointCloud
from pcclean.config import DEFAULT_TILING, TilingConfig
from pcclean.errors import InputError
from pcclean.pipeline.downsample import DownsampleConfig, downsample_cloud
from pcclean.storage.chunked import StoredCloud, as_chunked_array
from pcclean.storage.temporary import TemporaryStore
from pcclean.tiling.positions import PositionTiles

SMALL_TILES = TilingConfig(single_tile_size=400, tile_size=400)
with_each_tiling = pytest.mark.parametrize("tiling", [DEFAULT_TILING, SMALL_TILES], ids=["one tile", "many tiles"])


def downsample(cloud, tiling=DEFAULT_TILING, jobs=None, progress=id, on_done=id, **options):
    stored = StoredCloud.from_cloud(cloud)
    with downsample_cloud(DownsampleConfig(**options), jobs, tiling, progress, stored, on_done) as output:
        return output.materialize()


def make_cloud(positions):
    return PointCloud(positions, {"id": np.arange(len(positions)), "label": np.arange(len(positions)).astype(str)})


def make_uneven_plane(point_count=3000):
    """Return a noisy unit square at map coordinates, which is densest along one edge."""
    x, y, z = np.random.default_rng(0).random((3, point_count))
    return make_cloud(np.column_stack([x**2 + 5e5, y + 5e6, z / 100]))


def assert_ordered_subset(output, cloud):
    assert (np.diff(output.fields["id"]) > 0).all()
    expected = cloud.take(output.fields["id"])
    np.testing.assert_equal((output.positions, output.fields), (expected.positions, expected.fields))


@with_each_tiling
@pytest.mark.parametrize("spacing", [0.01, 0.05, 0.6, 10])
def test_spacing_separates_and_covers(tiling, spacing):
    cloud = make_uneven_plane()
    output = downsample(cloud, tiling, spacing=spacing)
    assert_ordered_subset(output, cloud)
    assert pdist(output.positions).min(initial=np.inf) >= spacing
    assert cdist(cloud.positions, output.positions).min(axis=1).max() < spacing


@with_each_tiling
@pytest.mark.parametrize("point_count", [2, 17, 300, 1500])
def test_points_is_exact_and_even(tiling, point_count):
    cloud = make_uneven_plane()
    output = downsample(cloud, tiling, points=point_count)
    assert len(output) == point_count
    assert_ordered_subset(output, cloud)
    assert cdist(cloud.positions, output.positions).min(axis=1).max() < 1.35 * pdist(output.positions).min()


@with_each_tiling
@pytest.mark.parametrize("point_count", [1, 300, 399, 400, 401, 800])
def test_points_is_exact_for_lattice_and_keeps_duplicates_last(tiling, point_count):
    cloud = make_cloud(np.tile(np.indices((20, 20, 1)).reshape(3, -1).T, (2, 1)))
    output = downsample(cloud, tiling, points=point_count)
    assert_ordered_subset(output, cloud)
    assert (len(output), len(np.unique(output.positions, axis=0))) == (point_count, min(point_count, 400))


@with_each_tiling
def test_duplicates_and_non_finite_rows_are_dropped(tiling):
    positions = np.tile(np.eye(3), (400, 1))
    positions[:5] = np.nan
    outcomes = []
    output = downsample(make_cloud(positions), tiling, on_done=outcomes.append, spacing=0.5)
    assert sorted(output.positions.tolist()) == sorted(np.eye(3).tolist())
    assert outcomes[0].notes == ("5 rows have non-finite coordinates and were dropped",)


def test_result_is_independent_of_thread_count_and_progress_is_monotonic():
    cloud, fractions = make_uneven_plane(), []
    expected = downsample(cloud, SMALL_TILES, jobs=1, points=500)
    actual = downsample(cloud, SMALL_TILES, jobs=2, progress=fractions.append, points=500)
    np.testing.assert_equal(actual.fields, expected.fields)
    assert (fractions, fractions[-1]) == (sorted(fractions), 1)


@pytest.mark.parametrize(
    ("positions", "options", "expected_message"),
    [
        (np.eye(3), {}, "specify spacing or points"),
        (np.eye(3), {"spacing": 1, "points": 2}, "not both"),
        (np.eye(3), {"spacing": 0}, "spacing must be"),
        (np.eye(3), {"points": 4}, "3 finite points, got 4"),
        (np.empty((0, 3)), {"spacing": 1}, "no finite points"),
    ],
)
def test_invalid_request_is_rejected(positions, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        downsample(make_cloud(positions), **options)


def test_duplicates_do_not_inflate_tile():
    positions = np.vstack([np.random.default_rng(0).random((2000, 3)), np.zeros((20_000, 3))])
    with TemporaryStore() as store:
        tiles = PositionTiles(as_chunked_array(positions), store, SMALL_TILES, map)
        assert max(len(tiles.load_points(index)) for index in range(len(tiles))) < 2 * SMALL_TILES.tile_size
        assert tiles.count_unique_points() == 2001
