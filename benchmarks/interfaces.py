"""Time each format and the metrics from the command line, in a pipe and in Python, on small and large clouds."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import trimesh
from common import (
    PCCLEAN,
    Rows,
    create_parser,
    get_data_directory,
    measure_median_seconds,
    print_table,
    run_process,
    run_sections,
)
from formats import EXTENSIONS, add_random_colors, write_input_file
from punet import load_timing_mesh, make_timing_cloud

import pcclean
from pcclean.metrics.statistics import describe_cloud

SCAN_NAME = "indoor_800k.laz"
HEADER = ["", "command line", "pipe", "Python"]


def time_actions(repeat_count: int, *actions: Callable[[], object]) -> list[str]:
    return [f"{measure_median_seconds(action, repeat_count):.2f}" for action in actions]


def denoise_file(input_path: Path, output_path: Path) -> None:
    pcclean.write(pcclean.denoise(pcclean.read(input_path), fast=True), output_path)


def iter_denoise_rows(cloud: pcclean.PointCloud, repeat_count: int) -> Rows:
    command = [*PCCLEAN, "denoise", "--fast"]
    for label in EXTENSIONS:
        with tempfile.TemporaryDirectory() as directory:
            input_path = write_input_file(cloud, label, directory)
            output_path = input_path.with_name(f"out_{input_path.name}")
            run_on_files = partial(run_process, [*command, str(input_path), "-o", str(output_path), "--overwrite"])
            run_in_pipe = partial(run_process, command, input_path, output_path)
            run_in_python = partial(denoise_file, input_path, output_path)
            yield [label, *time_actions(repeat_count, run_on_files, run_in_pipe, run_in_python)]


def iter_metric_rows(point_count: int, repeat_count: int) -> Rows:
    with tempfile.TemporaryDirectory() as directory:
        input_path, reference_path, mesh_path = (Path(directory, name) for name in ("in.ply", "clean.ply", "mesh.off"))
        mesh = load_timing_mesh()
        pcclean.write(make_timing_cloud(point_count), input_path)
        pcclean.write(mesh.sample_points(point_count, np.random.default_rng(1))[0], reference_path)
        trimesh.Trimesh(mesh.vertices, mesh.faces).export(mesh_path)
        read_input = partial(pcclean.read, input_path)
        cases: list[tuple[str, list[Path], Callable[[], object]]] = [
            ("info", [], lambda: describe_cloud(read_input())),
            (
                "metrics --reference",
                [reference_path],
                lambda: pcclean.compare(read_input(), pcclean.read(reference_path)),
            ),
            ("metrics --mesh", [mesh_path], lambda: pcclean.compare(read_input(), mesh=mesh)),
        ]
        for name, option_values, run_in_python in cases:
            command = [*PCCLEAN, *name.split(), *map(str, option_values)]
            run_on_file = partial(run_process, [*command, str(input_path)])
            run_in_pipe = partial(run_process, command, input_path)
            yield [f"`{name}`", *time_actions(repeat_count, run_on_file, run_in_pipe, run_in_python)]


def benchmark_formats(options: Namespace) -> None:
    for point_count in options.points:
        # Scaled to a diameter of 100 m, so that three decimals are millimeters.
        cloud = add_random_colors(50 * make_timing_cloud(point_count), np.random.default_rng(0))
        title = f"Seconds for `denoise --fast`, {point_count:,} points"
        print_table(title, HEADER, iter_denoise_rows(cloud, options.repeats))
    cloud = pcclean.read(get_data_directory() / "scans" / SCAN_NAME)
    print_table(f"Seconds for `denoise --fast`, {SCAN_NAME}", HEADER, iter_denoise_rows(cloud, options.repeats))


def benchmark_metrics(options: Namespace) -> None:
    for point_count in options.points:
        print_table(f"Seconds for {point_count:,} points", HEADER, iter_metric_rows(point_count, options.repeats))


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--points", type=int, nargs="+", default=[5000, 400_000, 10_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    run_sections(parser, benchmark_formats, benchmark_metrics)
