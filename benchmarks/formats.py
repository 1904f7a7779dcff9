"""Measure the time and peak memory of reading and writing colored points in each format.

The memory section needs Linux.
"""

import re
import shutil
import subprocess
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from common import Rows, create_parser, measure_seconds, print_table, run_sections

from pcclean.attributes.transfer import replace_positions
from pcclean.cloud import PointCloud
from pcclean.formats import read, read_stored, write

EXTENSIONS = {
    "binary PLY": "ply",
    "LAS": "las",
    "XYZ": "xyz",
    "CSV": "csv",
    "ASCII PLY": "ply",
    "LAZ": "laz",
    "COPC": "copc.laz",
    "binary PCD": "pcd",
    "E57": "e57",
}
"""The file extension of each format label."""
EXTRA_MODULES = {"pcd": "pypcd4", "e57": "pye57"}


def add_random_colors(positions: np.ndarray, rng: np.random.Generator) -> PointCloud:
    """Return a cloud with `positions` (N, 3), rounded to three decimals, and random 8-bit colors."""
    colors = {name: rng.integers(0, 256, len(positions), np.uint8) for name in ("red", "green", "blue")}
    return PointCloud(positions.round(3), colors)


def make_terrain(point_count: int) -> PointCloud:
    """Return colored rolling terrain at map coordinates, with millimeter precision."""
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0, 300, (2, point_count))
    z = 240 + 5 * np.sin(x / 20) * np.cos(y / 30)
    return add_random_colors(np.column_stack([x + 665_000, y + 5_648_000, z]), rng)


def write_input_file(cloud: PointCloud, label: str, directory: str) -> Path:
    """Write `cloud` to `directory` in the format `label`, and return the path."""
    path = Path(directory, f"in.{EXTENSIONS[label]}")
    write(cloud, path)
    if label == "ASCII PLY":
        # `write` produces ASCII PLY only from ASCII PLY, so join a PLY header and the rows of an XYZ file.
        write(cloud, path.with_suffix(".xyz"))
        with path.open("r+b") as ply_file, path.with_suffix(".xyz").open("rb") as xyz_file:
            header = ply_file.read(4096).partition(b"end_header\n")[0].replace(b"binary_little_endian", b"ascii")
            ply_file.truncate(ply_file.seek(0))
            ply_file.write(header + b"end_header\n")
            if xyz_file.peek().startswith(b"#"):
                xyz_file.readline()
            shutil.copyfileobj(xyz_file, ply_file)
    return path


def iter_format_rows(point_count: int, measure_file: Callable[[Path], list[str]]) -> Rows:
    """Yield each format's label, followed by the cells that `measure_file` returns for a file in that format."""
    cloud = make_terrain(point_count)
    for label, extension in EXTENSIONS.items():
        if extension in EXTRA_MODULES and not find_spec(EXTRA_MODULES[extension]):
            yield [label, f"needs the {extension} extra"]
            continue
        with tempfile.TemporaryDirectory() as directory:
            yield [label, *measure_file(write_input_file(cloud, label, directory))]


def read_pipe(path: Path) -> None:
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as process:
        read(process.stdout)  # type: ignore[arg-type]


def write_pipe(cloud: PointCloud) -> None:
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        write(cloud, process.stdin)  # type: ignore[arg-type]


def measure_io_seconds(path: Path, options: Namespace) -> list[str]:
    """Time reading `path` and writing its points, displaced as by denoising, as a file and through a pipe."""
    cloud = read(path)
    displacements = np.random.default_rng(1).normal(0, 0.02, cloud.positions.shape)
    displaced = replace_positions(cloud, cloud.positions + displacements)
    actions: list[Callable[[], object]] = [
        partial(read, path),
        partial(read_pipe, path),
        partial(write, displaced, path.with_name(f"out_{path.name}")),
        partial(write_pipe, displaced),
    ]
    clock = time.perf_counter if options.wall else time.process_time
    durations = (min(measure_seconds(action, clock) for _ in range(options.repeats)) for action in actions)
    return [f"{seconds * 1e6 / options.points:.2f}" for seconds in durations]


def read_peak_mebibytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_copy_memory(path: Path) -> list[str]:
    """Return this process's peak memory in MiB after reading `path` in chunks, and after writing it back."""
    with read_stored(path) as cloud:
        read_peak = read_peak_mebibytes()
        write(cloud, path.with_name(f"out_{path.name}"))
    return [f"{read_peak:.0f}", f"{read_peak_mebibytes():.0f}"]


def benchmark_speed(options: Namespace) -> None:
    header = ["format", "read file", "read pipe", "write file", "write pipe"]
    rows = iter_format_rows(options.points, partial(measure_io_seconds, options=options))
    print_table("Seconds per million points", header, rows)


def benchmark_memory(options: Namespace) -> None:
    # Each file gets a new process, because the peak never decreases.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
        rows = iter_format_rows(options.points, lambda path: executor.submit(measure_copy_memory, path).result())
        print_table(f"Peak MiB for {options.points:,} points", ["format", "read", "read and write"], rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--wall", action="store_true", help="measure wall time instead of this process's CPU time")
    run_sections(parser, benchmark_speed, benchmark_memory)
