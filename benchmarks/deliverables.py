"""Write real scans as COPC and E57, and check the files with PDAL, which must be on PATH."""

import json
import os
import subprocess
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
from common import Rows, create_parser, get_data_directory, measure_seconds, print_table, run_sections

from pcclean.formats import read, write

SCANS = ("airborne_farmland_700k.laz", "airborne_autzen.laz", "terrestrial_lone_star.copc.laz", "realsense_desk.ply")
QUERY_COUNT = 3


def compute_pdal_statistics(path: Path, *options: str) -> tuple[int, np.ndarray]:
    """Return the count and the mean position of the points that PDAL reads from `path`."""
    command = ["pdal", "info", "--stats", "--dimensions", "X,Y,Z", *options, str(path)]
    # PDAL also reports the bounds in WGS 84, for which PROJ would download datum grids.
    output = subprocess.check_output(command, env=os.environ | {"PROJ_NETWORK": "OFF"})
    statistics = json.loads(output)["stats"]["statistic"]
    return statistics[0]["count"], np.array([axis["average"] for axis in statistics])


def matches_pdal(path: Path, expected: np.ndarray, *options: str) -> bool:
    """Return whether PDAL reads as many points as `expected` (N, 3) has, with their mean to the digits it prints."""
    point_count, mean = compute_pdal_statistics(path, *options)
    return point_count == len(expected) and np.allclose(mean, expected.mean(axis=0), rtol=1e-9, atol=1e-8)


def measure_scans(directory: Path) -> Rows:
    rng = np.random.default_rng(0)
    for name in SCANS:
        cloud = read(get_data_directory() / "scans" / name)
        laz_path, copc_path, e57_path = paths = [directory / f"out.{suffix}" for suffix in ("laz", "copc.laz", "e57")]
        seconds = [measure_seconds(partial(write, cloud, path), time.process_time) for path in paths]
        positions, correct_count = read(laz_path).positions, 0
        for _ in range(QUERY_COUNT):
            quantiles = rng.uniform((0, 0.7), (0.3, 1))
            low, high = np.quantile(positions, quantiles, axis=0) + np.pi * 1e-7
            bounds = ",".join(map(str, np.column_stack([low, high]).tolist()))
            expected = positions[((low <= positions) & (positions <= high)).all(axis=1)]
            correct_count += matches_pdal(copc_path, expected, f"--readers.copc.bounds=({bounds})")
        yield [
            name,
            f"{len(cloud):,}",
            *(f"{value:.2f}" for value in seconds),
            f"{correct_count} of {QUERY_COUNT}",
            "yes" if matches_pdal(e57_path, cloud.positions) else "no",
        ]


def benchmark_pdal(arguments: Namespace) -> None:
    header = ["scan", "points", "LAZ", "COPC", "E57", "correct COPC queries", "PDAL reads the E57"]
    with tempfile.TemporaryDirectory() as directory:
        print_table("CPU seconds to write, and checks with PDAL", header, measure_scans(Path(directory)))


if __name__ == "__main__":
    run_sections(create_parser(__doc__), benchmark_pdal)
