"""Clouds and sizes that produce a few small tiles."""

from operator import attrgetter

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.config import TilingConfig
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder
from pcclean.storage.temporary import TemporaryStore
from pcclean.tiling.store import CloudSample, TileStore, balance_tile_size

SMALL_TILES = TilingConfig(
    single_tile_size=3000, tile_size=2000, ounet_tile_size=2000, single_output_tile_size=12_000, output_tile_size=8000
)


def make_noisy_plane(count, noise=0.3, seed=0):
    """Return random points near the plane z = 0, one per unit of area."""
    rng = np.random.default_rng(seed)
    return np.column_stack([rng.uniform(0, count**0.5, (count, 2)), rng.normal(0, noise, count)])


def make_survey_cloud(count=5000):
    """Return a plane with fields. Rows 0 to 19 are NaN, 20 to 24 are outliers, and the last 500 duplicate row 100."""
    positions, rng = make_noisy_plane(count), np.random.default_rng(1)
    positions[:20] = np.nan
    positions[20:25, 2] = 40 * np.arange(1, 6)
    positions[-500:] = positions[100]
    fields = {name: np.zeros(count, np.float32) for name in ("nx", "ny", "nz")}
    fields["nx"] += 0.6
    fields["nz"] += rng.choice([-0.8, 0.8], count)
    fields["classification"] = np.where(positions[:, 0] < 0.8 * count**0.5, 2, 6).astype(np.uint8)
    fields["row"] = np.arange(count, dtype=np.int32)
    return PointCloud(positions, fields)


def store_in_chunks(cloud, chunk_size):
    builder = StoredCloudBuilder()
    for start in range(0, len(cloud), chunk_size):
        builder.append(cloud.take(np.arange(start, min(start + chunk_size, len(cloud)))))
    return builder.build(cloud.header)


def build_tiles(points, temporary_store, tile_size=SMALL_TILES.tile_size):
    sample = CloudSample(StoredCloud.from_cloud(PointCloud(points)), attrgetter("valid"), SMALL_TILES.tile_size)
    return TileStore(sample, temporary_store, tile_size)


def is_near_tile_boundary(cloud, queries, distance, tile_size=SMALL_TILES.tile_size):
    """Return the mask of the `queries` within `distance` of a boundary between the tiles of `cloud`."""
    with TemporaryStore() as temporary_store:
        partition = build_tiles(cloud, temporary_store, balance_tile_size(len(cloud), tile_size)).partition
    matches = partition.query_boxes(queries, np.full(len(queries), distance))
    return np.bincount(np.concatenate([indices for _, indices in matches])) > 1


def assert_same_cloud(actual, expected):
    np.testing.assert_array_equal(actual.positions, expected.positions)
    np.testing.assert_equal(actual.fields, expected.fields)
    assert actual.tolerance == expected.tolerance
