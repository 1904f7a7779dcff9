"""Adjacent files that are processed as one cloud."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from tiling.scenes import SMALL_TILES, make_noisy_plane

import pcclean
from pcclean.cloud import PointCloud
from pcclean.config import DEFAULT_TILING
from pcclean.errors import InputError
from pcclean.formats import read_stored
from pcclean.geometry.knn import query_knn
from pcclean.inference import denoise as tile_denoising
from pcclean.outcome import TileResult


def write_parts(directory, cloud, labels):
    """Write the points of `cloud` with each of `labels` to a file, and return the mask of each path."""
    masks = {directory / f"{label}.ply": labels == label for label in np.unique(labels)}
    for path, mask in masks.items():
        pcclean.write(cloud.take(mask), path)
    return masks


def process_mosaic(process, paths, **options):
    with pcclean.Mosaic(paths) as mosaic:
        return [process(pcclean.read(path), neighbors=mosaic.get_neighbors(path), **options) for path in paths]


@pytest.fixture
def recorded_tiles(monkeypatch):
    """The tiles that `denoise` would have run its network on."""
    tiles = []

    def record_tile(tile, *_):
        tiles.append(tile)
        zeros = np.zeros(len(tile.cloud))
        columns = {"position": tile.cloud.positions, "displacement": zeros, "is_outlier": zeros > 0}
        return TileResult(tile.drop_halo(columns), 0.0, "cpu")

    monkeypatch.setattr(tile_denoising, "denoise_tile", record_tile)
    return tiles


def test_denoised_edges_differ_from_uncut_cloud_no_more_than_the_interior(tmp_path):
    points = make_noisy_plane(12_000)
    offsets = points[:, :2] - 12_000**0.5 / 2
    masks = write_parts(tmp_path, PointCloud(points), (offsets > 0) @ (1, 2))
    expected, at_edge = pcclean.denoise(points, fast=True), np.abs(offsets).min(axis=1) < 1.5

    def compute_edge_ratio(outputs):
        differences = np.empty(len(points))
        for mask, output in zip(masks.values(), outputs, strict=True):
            differences[mask] = np.linalg.norm(output.positions - expected[mask], axis=1)
        return differences[at_edge].mean() / differences[~at_edge].mean()

    assert compute_edge_ratio(process_mosaic(pcclean.denoise, masks, fast=True)) < 1.2
    assert compute_edge_ratio([pcclean.denoise(pcclean.read(path), fast=True) for path in masks]) > 1.2


def test_upsampled_files_neither_overlap_nor_leave_a_gap(tmp_path):
    points = np.indices((30, 40, 1)).reshape(3, -1).T + np.random.default_rng(0).normal(0, (0, 0, 0.05), (1200, 3))
    masks = write_parts(tmp_path, PointCloud(points), (points[:, 0] > 14.5).astype(int))
    left, right = (output.positions for output in process_mosaic(pcclean.upsample, masks, ratio=8))
    assert len(left) == len(right) == 4800
    counts = np.histogram(np.vstack([left, right])[:, 0], [10, 11, 12, 13, 14, 15, 16, 17, 18, 19])[0]
    assert counts[4] == pytest.approx(np.median(counts), rel=0.15)
    assert np.mean(left[:, 0] > 14.8) + np.mean(right[:, 0] < 14.2) < 0.003


@pytest.mark.parametrize("tiling", [DEFAULT_TILING, SMALL_TILES], ids=["single tile", "tiled"])
def test_halo_follows_a_diagonal_edge(tmp_path, tiling, recorded_tiles):
    points = make_noisy_plane(30_000)
    masks = write_parts(tmp_path, PointCloud(points), (points[:, 0] > points[:, 1]).astype(int))
    process_mosaic(pcclean.denoise, masks, tiling=tiling)
    for tile in recorded_tiles:
        assert tile.total_point_count == len(points)
        core = tile.cloud.positions[: tile.core_count]
        # A radius of ten spacings contains about 300 points.
        actual, expected = (query_knn(source, core[::20], 300)[0][:, -1] for source in (tile.cloud.positions, points))
        assert np.mean(actual == expected) > 0.97
        assert len(tile.cloud) < tile.core_count + 8000


def test_halo_of_geographic_files_is_measured_in_meters(tmp_path, recorded_tiles):
    points = make_noisy_plane(8000)
    degrees = points / (95_470, 110_870, 1) + (-94.68, 31.03, 39)
    process_mosaic(pcclean.denoise, write_parts(tmp_path, PointCloud(degrees), (points[:, 0] > 45).astype(int)))
    x, core_count = recorded_tiles[0].cloud.positions[:, 0], recorded_tiles[0].core_count
    assert 0 < x[core_count:].min() - x[:core_count].max() < 0.1
    assert 13 < np.median(x[core_count:] - x[:core_count].max()) * 2 < 20


def test_halo_keeps_its_own_fields_and_copies_missing_ones(tmp_path, recorded_tiles):
    points = make_noisy_plane(2000)
    is_left, paths = points[:, 0] < 22, [tmp_path / "left.ply", tmp_path / "right.ply"]
    left = PointCloud(points, {"intensity": np.full(2000, 5, np.uint16), "classification": np.full(2000, 2, np.uint8)})
    pcclean.write(left.take(is_left), paths[0])
    pcclean.write(replace(left, fields={"Class": np.full(2000, 6, np.uint8)}).take(~is_left), paths[1])
    process_mosaic(pcclean.denoise, paths)
    halo = recorded_tiles[0].cloud.take(np.arange(len(recorded_tiles[0].cloud)) >= is_left.sum())
    assert {name: set(values) for name, values in halo.fields.items()} == {"classification": {6}, "intensity": {5}}


def test_only_adjacent_files_are_read_again_and_only_once(tmp_path, recorded_tiles):
    points, read_counts = make_noisy_plane(5000) * (5, 0.2, 1), Counter()
    paths = list(write_parts(tmp_path, PointCloud(points), (points[:, 0] // 71).astype(int)))
    with pcclean.Mosaic(paths, lambda path: read_counts.update([path]) or read_stored(path)) as mosaic:
        neighbors = [mosaic.get_neighbors(path) for path in paths]
        assert not read_counts
        for index in (0, 2):
            pcclean.denoise(pcclean.read(paths[index]), neighbors=neighbors[index])
        with pytest.raises(InputError, match="not one of the mosaic's 5 files"):
            mosaic.get_neighbors(tmp_path / "other.ply")
    assert [read_counts[path] for path in paths] == [1, 2, 1, 2, 1]


def test_unreadable_and_empty_files_do_not_fail_their_neighbors(tmp_path, recorded_tiles):
    paths, outcomes = [tmp_path / name for name in ("corrupt.ply", "missing.ply", "empty.ply", "valid.ply")], []
    paths[0].write_bytes(b"ply\nformat")
    pcclean.write(np.full((5, 3), np.nan), paths[2])
    pcclean.write(make_noisy_plane(100), paths[3])
    with pcclean.Mosaic(paths) as mosaic:
        for path in paths[2:]:
            pcclean.denoise(pcclean.read(path), neighbors=mosaic.get_neighbors(path), on_done=outcomes.append)
    assert outcomes[1].notes == (f"2 of the mosaic's files, such as {paths[0]}, could not be used as neighbors",)
