"""`pcclean downsample --spacing` beside PDAL's filters.sample, which must be on PATH.

quality: the count, the variation of the nearest-neighbor distances and the gaps, on real scans.
speed: whole processes, LAZ to LAZ and PLY to PLY, on scans that are repeated side by side.
"""

import resource
import shutil
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    PCCLEAN,
    Rows,
    create_parser,
    get_data_directory,
    measure_seconds,
    print_table,
    run_process,
    run_sections,
)

import pcclean
from pcclean.geometry.knn import query_knn
from pcclean.storage.chunked import concatenate_clouds

SPACINGS = {
    "indoor_800k.laz": (0.03, 0.2),
    "airborne_farmland_700k.laz": (0.5, 3),
    "terrestrial_lone_star.copc.laz": (0.2,),
    "mobile_lille_street.ply": (0.1,),
    "realsense_desk.ply": (0.01,),
}
PDAL_WRITER_OPTIONS = {".laz": "--writers.las.forward=all", ".ply": "--writers.ply.storage_mode=little endian"}


def build_commands(input_path: Path, output_path: Path, spacing: float) -> dict[str, list[str]]:
    paths = [str(input_path), "-o", str(output_path)]
    return {
        "pcclean": [*PCCLEAN, "downsample", *paths, "--overwrite", "--spacing", str(spacing)],
        "PDAL": [
            *("pdal", "translate", "-i", *paths, "-f", "filters.sample"),
            f"--filters.sample.radius={spacing}",
            PDAL_WRITER_OPTIONS[output_path.suffix],
        ],
    }


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def benchmark_quality(_: Namespace) -> None:
    def iter_rows(directory: str) -> Rows:
        for name, spacings in SPACINGS.items():
            input_path = get_data_directory() / "scans" / name
            points, output_path = pcclean.read(input_path).positions, Path(directory, "output" + input_path.suffix)
            for spacing in spacings:
                for tool, command in build_commands(input_path, output_path, spacing).items():
                    run_process(command)
                    kept = pcclean.read(output_path).positions
                    distances = query_knn(kept, kept, 2)[0][:, 1] / spacing
                    gaps = query_knn(kept, points, 1)[0] / spacing
                    lower, upper = np.quantile(distances, [0.25, 0.75])
                    metrics = (
                        distances.min(),
                        lower / upper,
                        distances.std() / distances.mean(),
                        gaps.mean(),
                        gaps.max(),
                    )
                    yield [name, f"{spacing:g}", tool, f"{len(kept):,}", *(f"{value:.3f}" for value in metrics)]

    header = ["scan", "spacing", "tool", "points", "min distance", "evenness", "variation", "mean gap", "max gap"]
    with tempfile.TemporaryDirectory() as directory:
        print_table("Downsampling, with distances in spacings", header, iter_rows(directory))


def write_repeated_scan(name: str, point_count: int, path: Path) -> int:
    """Write copies of the scan `name` side by side, with about `point_count` points in all. Return the exact count."""
    scan = pcclean.read(get_data_directory() / "scans" / name)
    offset = np.array([np.ceil(np.ptp(scan.positions[:, 0])), 0, 0])
    copies = [
        pcclean.PointCloud(scan.positions + index * offset, scan.fields, scan.header)
        for index in range(max(1, round(point_count / len(scan))))
    ]
    pcclean.write(concatenate_clouds(copies), path)
    return len(copies) * len(scan)


def benchmark_speed(options: Namespace) -> None:
    def iter_rows(directory: str) -> Rows:
        for name in options.scans:
            input_path, output_path = (Path(directory, stem + Path(name).suffix) for stem in ("input", "output"))
            point_count = write_repeated_scan(name, options.points, input_path)
            for spacing in SPACINGS[name]:
                cells = []
                for command in build_commands(input_path, output_path, spacing).values():
                    cpu_start = get_child_cpu_seconds()
                    wall_seconds = measure_seconds(partial(run_process, command))
                    cells.append(f"{wall_seconds:.2f} ({get_child_cpu_seconds() - cpu_start:.2f})")
                yield [name, f"{point_count:,}", f"{spacing:g}", *cells]

    header = ["scan", "points", "spacing", "pcclean", "PDAL"]
    with tempfile.TemporaryDirectory() as directory:
        print_table("Downsampling, wall seconds (CPU seconds)", header, iter_rows(directory))


if __name__ == "__main__":
    if not shutil.which("pdal"):
        print("Skipped: pdal is not on PATH.")
        sys.exit()
    parser = create_parser(__doc__)
    parser.add_argument("--points", type=int, default=2_000_000, help="the approximate point count for speed")
    default_scans = ["indoor_800k.laz", "airborne_farmland_700k.laz", "realsense_desk.ply"]
    parser.add_argument("--scans", nargs="+", choices=SPACINGS, default=default_scans, help="the scans for speed")
    run_sections(parser, benchmark_quality, benchmark_speed)
