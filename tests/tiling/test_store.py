"""Tiling, without a network."""

import resource
import tempfile
from operator import attrgetter

import numpy as np
import pytest
from tiling.scenes import build_tiles, is_near_tile_boundary, make_noisy_plane, make_survey_cloud, store_in_chunks

from pcclean.cloud import PointCloud
from pcclean.errors import PccleanError
from pcclean.geometry.knn import query_knn
from pcclean.storage import temporary
from pcclean.storage.chunked import concatenate_clouds
from pcclean.storage.temporary import DiskList, TemporaryStore
from pcclean.tiling.store import CloudSample, TileStore


def load_tiles(points):
    with TemporaryStore() as store:
        tiles = build_tiles(points, store)
        tiles.add_halos()
        return [tiles.load_tile(index) for index in range(len(tiles))]


@pytest.mark.parametrize("source_chunk_size", [700, 2000, 4999, 5000])
def test_sample_chunks_are_independent_of_source_chunks(source_chunk_size):
    cloud = make_survey_cloud(5000)
    chunks = list(CloudSample(store_in_chunks(cloud, source_chunk_size), attrgetter("valid"), 2000).iter_chunks())
    assert [len(chunk) for chunk in chunks] == [2000, 2000, 1000]
    np.testing.assert_equal(concatenate_clouds(chunks).fields, cloud.fields)


def test_tiles_are_balanced_and_halos_cover_neighborhoods_at_any_density():
    dense, sparse = make_noisy_plane(20_000, seed=1) / 10, make_noisy_plane(20_000) + np.array([15, 0, 0])
    points = np.vstack([dense, sparse, [[1e9, 0, 0], [0, 0, -3e38]]])
    tiles = load_tiles(points)
    assert sum(tile.core_count for tile in tiles) == len(points)
    assert all(1800 < tile.core_count < 2200 and len(tile.cloud) < 5 * tile.core_count for tile in tiles)
    for tile in tiles:
        queries = tile.cloud.positions[: tile.core_count : 10]
        # A radius of seven spacings contains about 150 points.
        actual, expected = (query_knn(source, queries, 150)[0][:, -1] for source in (tile.cloud.positions, points))
        assert np.mean(actual == expected) > 0.97


@pytest.mark.parametrize(("noise", "min_width", "max_width"), [(0.3, 7, 10), (3, 22, 36)])
def test_halo_widens_with_noise(noise, min_width, max_width):
    tile = load_tiles(make_noisy_plane(8000, noise))[0]
    halo = tile.cloud.positions[tile.core_count :]
    assert min_width < np.quantile(np.maximum(tile.box.low - halo, halo - tile.box.high).max(1), 0.99) < max_width


def test_duplicates_do_not_inflate_tiles():
    points = np.random.default_rng(0).permutation(np.vstack([make_noisy_plane(4000), np.zeros((100_000, 3))]))
    assert max(len(tile.cloud) for tile in load_tiles(points)) < 4000


def test_duplicates_with_different_classes_do_not_share_a_row():
    classes = np.arange(4000, dtype=np.uint8) % 2 * 3 + 2
    cloud = PointCloud(make_noisy_plane(500).repeat(8, axis=0), {"classification": classes})
    sample = CloudSample(store_in_chunks(cloud, 900), attrgetter("valid"), 2000)
    with TemporaryStore() as store:
        tiles = TileStore(sample, store, 2000, field_names=cloud.fields)
        for index in range(len(tiles)):
            tiles.store_results(index, tiles.load_tile(index).cloud.fields)
        actual = np.concatenate([columns["classification"] for _, _, columns in tiles.iter_results()])
    assert tiles.point_count == 1000
    np.testing.assert_array_equal(actual, classes)


def test_split_planes_do_not_lie_in_a_wall():
    floor = make_noisy_plane(2000) * (4, 0.25, 1)
    wall = make_noisy_plane(2000, seed=1)[:, ::-1] * (1, 0.25, 4) + (90, 0, 0)
    points = np.vstack([floor, wall])
    assert is_near_tile_boundary(points, points, 1).mean() < 0.25


@pytest.mark.parametrize(
    "points",
    [
        np.zeros((5000, 3)),
        np.indices((2, 2, 2000)).reshape(3, -1).T * 1.0,
        np.full((5000, 3), np.nan),
        np.empty((0, 3)),
    ],
    ids=["duplicates", "grid", "non-finite", "empty"],
)
def test_results_return_to_their_rows(points):
    with TemporaryStore() as store:
        tiles = build_tiles(points, store)
        for index in range(len(tiles)):
            tiles.store_results(index, {"position": tiles.load_tile(index).cloud.positions})
        actual = np.concatenate([columns["position"] for _, _, columns in tiles.iter_results()])
    np.testing.assert_array_equal(actual, points[np.isfinite(points[:, 0])])


@pytest.mark.parametrize("chunk_size", [None, 2000])
def test_requested_fields_round_trip_through_tiles(chunk_size):
    cloud = make_survey_cloud().take(np.arange(4500))
    sample = CloudSample(store_in_chunks(cloud, 900), attrgetter("valid"), chunk_size)
    with TemporaryStore() as store:
        tiles = TileStore(sample, store, 2000, field_names=["row", "nz"])
        tiles.add_halos()
        assert len(tiles) == (3 if chunk_size else 1)
        for index in range(len(tiles)):
            tile = tiles.load_tile(index)
            tiles.store_results(index, tile.drop_halo(tile.cloud.fields))
        for chunk, selected, columns in tiles.iter_results():
            np.testing.assert_equal(columns, {name: chunk.fields[name][selected] for name in ("row", "nz")})


def test_temporary_store_is_unnamed_and_reports_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(temporary, "_MAX_SPOOLED_BYTES", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with TemporaryStore() as store:
        items = DiskList(store)
        items.append(b"x" * 1000)
        assert (list(items), list(tmp_path.iterdir())) == ([b"x" * 1000], [])
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            with pytest.raises(PccleanError, match=f"{tmp_path}.*TMPDIR"):
                items.append(bytes(1_000_000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
