"""Measure time and peak memory as the cloud grows, and the error at tile and patch boundaries.

The clouds are random points on rolling terrain. Inputs, outputs and temporary files all go to TMPDIR.
"""

import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from common import DENOISE_VARIANTS, PCCLEAN, Rows, create_parser, print_table, run_sections

import pcclean
from pcclean.config import DEFAULT_TILING, DeviceName, TilingConfig
from pcclean.geometry.knn import query_knn
from pcclean.geometry.morton import UniquePoints
from pcclean.inference.patches import partition_into_patches
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder
from pcclean.storage.temporary import TemporaryStore
from pcclean.tiling.partition import KdPartition
from pcclean.tiling.store import CloudSample, TileStore

COMMANDS = [*DENOISE_VARIANTS, "denoise --outliers remove", "upsample --ratio 4", "upsample --ratio 16"]
BOUNDARY_WIDTH = 2.0
"""In spacings, which are the unit of length: the terrain has one point per unit area."""
STRIP_POINT_COUNT = 250_000
# Tiles and patches of the default size have so few boundary points that sampling error would dominate.
SMALL_TILE_SIZE, SMALL_PATCH_SIZE = 15_000, 12_000
WAVE_VECTORS, AMPLITUDES = np.array([[0.21, 0.07], [-0.05, 0.13], [0.023, 0.031]]), np.array([1.0, 2.0, 5.0])


class Measurement(NamedTuple):
    """The `distances` (N,) of one metric, measured at `positions` (N, 3)."""

    label: str
    positions: np.ndarray
    distances: np.ndarray


def evaluate_terrain(xy: np.ndarray) -> np.ndarray:
    """Return the terrain points (N, 3) at `xy` (N, 2)."""
    return np.column_stack([xy, np.sin(xy @ WAVE_VECTORS.T) @ AMPLITUDES])


def compute_terrain_distances(points: np.ndarray) -> np.ndarray:
    """Return the first-order distances (N,) from `points` (N, 3) to the terrain."""
    gradients = (np.cos(points[:, :2] @ WAVE_VECTORS.T) * AMPLITUDES) @ WAVE_VECTORS
    return np.abs(points[:, 2] - evaluate_terrain(points[:, :2])[:, 2]) / np.sqrt(1 + np.square(gradients).sum(1))


def make_survey_cloud(point_count: int, sigma: float) -> StoredCloud:
    """Return a square of noisy terrain, ordered in flight strips, with intensity and classification fields."""
    rng, side = np.random.default_rng(0), point_count**0.5
    with StoredCloudBuilder() as builder:
        for start in range(0, point_count, STRIP_POINT_COUNT):
            row_count = min(STRIP_POINT_COUNT, point_count - start)
            xy = rng.uniform((0, start / side), (side, (start + row_count) / side), (row_count, 2))
            fields: dict[str, np.ndarray] = {
                "intensity": rng.integers(0, 4096, row_count, np.uint16),
                "classification": np.full(row_count, 2, np.uint8),
            }
            builder.append(pcclean.PointCloud(evaluate_terrain(xy) + rng.normal(0, sigma, (row_count, 3)), fields))
        return builder.build(None, sigma / 100)


def measure_process(command: list[str]) -> tuple[float, int]:
    """Run `command`, and return its wall time in seconds and its peak resident memory in bytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def iter_growth_rows(options: Namespace) -> Rows:
    cases = [(millions, "ply", options.commands) for millions in options.millions]
    cases += [(options.laz, "laz", options.commands[:1])] if options.laz else []
    for millions, extension, commands in cases:
        point_count = round(millions * 1e6)
        with tempfile.TemporaryDirectory() as directory:
            input_path, output_path = Path(directory, f"in.{extension}"), Path(directory, f"out.{extension}")
            with make_survey_cloud(point_count, options.noise) as cloud:
                pcclean.write(cloud, input_path)
            arguments = [str(input_path), "-o", str(output_path), "--overwrite", "--quiet", "--device", options.device]
            for command in commands:
                seconds, peak_bytes = measure_process([*PCCLEAN, *command.split(), *arguments])
                cells = f"{seconds:.1f}", f"{point_count / seconds:,.0f}", f"{peak_bytes / 2**30:.2f}"
                yield [f"`{command}`", f"{point_count:,}", extension.upper(), *cells]


def find_tile_boundary_points(partition: KdPartition, points: np.ndarray) -> np.ndarray:
    """Return the mask (N,) of `points` (N, 3) that lie within `BOUNDARY_WIDTH` of more than one tile."""
    matches = partition.query_boxes(points, np.full(len(points), BOUNDARY_WIDTH))
    return np.bincount(np.concatenate([indices for _, indices in matches])) > 1


def find_patch_boundary_points(points: np.ndarray) -> np.ndarray:
    """Return the mask (N,) of `points` (N, 3) that lie in a patch's halo of width `BOUNDARY_WIDTH`."""
    cloud = NormalizedPoints(UniquePoints.from_positions(points), torch.device("cpu"))
    is_boundary = torch.zeros(len(cloud), dtype=torch.bool)
    for patch in partition_into_patches(cloud.points, cloud.spacing, SMALL_PATCH_SIZE, BOUNDARY_WIDTH):
        is_boundary[patch.indices[~patch.is_core]] = True
    return cloud.scatter_to_rows(is_boundary)


def measure_denoising(points: np.ndarray, device: DeviceName, tiling: TilingConfig) -> Iterator[Measurement]:
    for command, keywords in DENOISE_VARIANTS.items():
        output = pcclean.denoise(points, device=device, tiling=tiling, **keywords)
        yield Measurement(f"`{command}`, point to surface", points, compute_terrain_distances(output))


def measure_upsampling(points: np.ndarray, device: DeviceName, tiling: TilingConfig) -> Iterator[Measurement]:
    query_samples = evaluate_terrain(np.random.default_rng(1).uniform(0, len(points) ** 0.5, (len(points), 2)))
    # At these ratios, upsampling uses the same partition as denoising.
    for ratio in (4, 16):
        label, output = f"`upsample --ratio {ratio}`", pcclean.upsample(points, ratio, device=device, tiling=tiling)
        yield Measurement(f"{label}, point to surface", output, compute_terrain_distances(output))
        yield Measurement(f"{label}, surface to point", query_samples, query_knn(output, query_samples, 1)[0][:, 0])
        yield Measurement(f"{label}, nearest neighbor", output, query_knn(output, output, 2)[0][:, 1])


def make_tiling_config(tile_size: int) -> TilingConfig:
    """Return a configuration with `tile_size` input points per tile for every model, up to a ratio of 16."""
    return replace(
        DEFAULT_TILING,
        single_tile_size=tile_size,
        tile_size=tile_size,
        ounet_tile_size=tile_size,
        single_output_tile_size=16 * tile_size,
        output_tile_size=16 * tile_size,
    )


def compare_boundary(
    result: Measurement, is_boundary: np.ndarray, control: Measurement, is_control_boundary: np.ndarray
) -> list[str]:
    """Compare boundary with interior distances. `control` has no boundary, so it shows the sampling error."""
    boundary, interior = result.distances[is_boundary].mean(), result.distances[~is_boundary].mean()
    control_ratio = control.distances[is_control_boundary].mean() / control.distances[~is_control_boundary].mean()
    differences = f"{boundary / interior - 1:+.1%}", f"{control_ratio - 1:+.1%}"
    return [result.label, f"{is_boundary.sum():,}", f"{boundary:.4f}", f"{interior:.4f}", *differences]


def benchmark_growth(options: Namespace) -> None:
    header = ["", "input points", "format", "seconds", "input points per second", "peak GiB"]
    print_table("Whole processes", header, iter_growth_rows(options))


def benchmark_boundaries(options: Namespace) -> None:
    with make_survey_cloud(round(options.boundary_millions * 1e6), options.noise) as cloud:
        points = cloud.materialize().positions
    with TemporaryStore() as store:
        sample = CloudSample(StoredCloud.from_cloud(pcclean.PointCloud(points)), attrgetter("valid"))
        tiles = TileStore(sample, store, SMALL_TILE_SIZE)
        if len(tiles) < 2:
            sys.exit(f"--boundary-millions is too small: {len(points):,} points fit in one tile")
        partition = tiles.partition
    single_tile, small_tiles = make_tiling_config(len(points)), make_tiling_config(SMALL_TILE_SIZE)
    denoise_controls = list(measure_denoising(points, options.device, single_tile))
    upsample_controls = list(measure_upsampling(points, options.device, single_tile))

    def iter_tile_rows() -> Rows:
        for measure, controls in ((measure_denoising, denoise_controls), (measure_upsampling, upsample_controls)):
            for result, control in zip(measure(points, options.device, small_tiles), controls, strict=True):
                is_boundary = find_tile_boundary_points(partition, result.positions)
                is_control_boundary = find_tile_boundary_points(partition, control.positions)
                yield compare_boundary(result, is_boundary, control, is_control_boundary)

    def iter_patch_rows() -> Rows:
        is_boundary = find_patch_boundary_points(points)
        results = measure_denoising(points, options.device, replace(single_tile, patch_size=SMALL_PATCH_SIZE))
        for result, control in zip(results, denoise_controls, strict=True):
            yield compare_boundary(result, is_boundary, control, is_boundary)

    header = ["", "boundary points", "boundary", "interior", "difference", "difference in the control"]
    for label, rows in (("tile", iter_tile_rows()), ("patch", iter_patch_rows())):
        print_table(f"Mean distances within {BOUNDARY_WIDTH:g} spacings of a {label} boundary", header, rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--millions", type=float, nargs="*", default=[1, 10], help="the PLY sizes to time")
    parser.add_argument("--commands", nargs="+", default=COMMANDS, help="the commands to time at each size")
    parser.add_argument("--laz", type=float, metavar="MILLIONS", help="also time the first command on a LAZ file")
    parser.add_argument("--boundary-millions", type=float, default=0.5, help="the cloud size for `boundaries`")
    parser.add_argument("--noise", type=float, default=0.5, help="the noise's standard deviation, in spacings")
    parser.add_argument("--device", default="cpu")
    # `growth` runs first, because a child process inherits its parent's peak memory.
    run_sections(parser, benchmark_growth, benchmark_boundaries)
