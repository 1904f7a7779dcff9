"""Time whole processes, startup included, against the classical peers; and the Python API once it is loaded."""

import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from common import (
    DENOISE_VARIANTS,
    PCCLEAN,
    Rows,
    build_peer_command,
    create_parser,
    get_data_directory,
    measure_median_seconds,
    print_table,
    run_process,
    run_sections,
    tune_peer,
)
from peers import PEERS
from punet import load_timing_mesh, make_timing_cloud

import pcclean
from pcclean.geometry.knn import query_knn

TUNING_POINT_COUNT = 25_000
LARGE_CLOUD_COMMANDS = [
    "denoise",
    "denoise |",
    "denoise --outliers remove",
    "denoise --fast",
    "denoise --model ounet",
    "upsample --ratio 4",
    "upsample --ratio 16",
]
"""A command that ends in | runs in a pipe."""
COLUMNS = ["seconds", "output points per second"]


def estimate_p2f(points: np.ndarray) -> float:
    """Return the mean distance from up to 20,000 of `points` to the timing mesh, in units of 1e-3."""
    return 1e3 * load_timing_mesh().compute_distances(points[:: len(points) // 20_000 + 1]).mean()


def tune_peers_on_crops(points: np.ndarray, peers: Iterable[str]) -> list[tuple[str, int]]:
    """Return each of `peers` with its most accurate parameter on ten crops of `points`."""
    crops = points[np.unique(query_knn(points, points[:10], TUNING_POINT_COUNT // 10)[1])]
    return [(peer, tune_peer(peer, [crops], lambda outputs: estimate_p2f(outputs[0]))[1]) for peer in peers]


def iter_process_rows(
    input_path: Path,
    commands: list[str],
    options: Namespace,
    peers: Sequence[tuple[str, int]] = (),
    compute_error: Callable[[np.ndarray], float] | None = None,
) -> Rows:
    """Yield the time, throughput and optional error of each of `commands` and `peers` on `input_path`."""
    with tempfile.TemporaryDirectory() as directory:
        output_path, actions = Path(directory, f"out{input_path.suffix}"), {}
        for command in commands:
            arguments = [*PCCLEAN, *command.rstrip("|").split(), "--device", options.device]
            if command.endswith("|"):
                actions[f"`{command.rstrip('| ')}` in a pipe"] = partial(
                    run_process, arguments, input_path, output_path
                )
            else:
                arguments += [str(input_path), "-o", str(output_path), "--overwrite"]
                actions[f"`{command}`"] = partial(run_process, arguments)
        for peer, parameter in peers:
            arguments = build_peer_command(peer, parameter, input_path, output_path)
            actions[f"{peer} ({parameter})"] = partial(run_process, arguments)
        for label, action in actions.items():
            seconds = measure_median_seconds(action, options.repeats)
            output = pcclean.read(output_path).positions
            error_cells = [f"{compute_error(output):.3f}"] if compute_error else []
            yield [label, f"{seconds:.1f}", f"{len(output) / seconds:,.0f}", *error_cells]


def print_process_table(
    title: str, points: np.ndarray, commands: list[str], peers: list[tuple[str, int]], options: Namespace
) -> None:
    """Time `commands` and `peers` on a PLY file of `points`, which are samples of the timing mesh."""
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "in.ply")
        pcclean.write(points, input_path)
        rows = iter_process_rows(input_path, commands, options, peers, estimate_p2f)
        print_table(title, ["", *COLUMNS, "P2F x1e-3"], rows)


def benchmark_processes(options: Namespace) -> None:
    cases = {5000: ["denoise", "upsample --ratio 16"], 10_000: ["denoise"], 400_000: LARGE_CLOUD_COMMANDS}
    for point_count, commands in cases.items():
        points = make_timing_cloud(point_count)
        peers = tune_peers_on_crops(points, options.peers) if point_count > TUNING_POINT_COUNT else []
        print_process_table(f"{point_count:,} points", points, commands, peers, options)
    print(f"\n--help: {measure_median_seconds(partial(run_process, [*PCCLEAN, '--help']), 5):.2f} s")


def repeat_scan(name: str) -> np.ndarray:
    """Return copies of a real scan side by side, each in its own row order, with about 2,000,000 points in all."""
    cloud = pcclean.read(get_data_directory() / "scans" / name)
    points = cloud.positions[cloud.valid] - np.nanmin(cloud.positions, 0)
    step = (1.1 * points[:, 0].max(), 0, 0)
    return np.concatenate([points + np.multiply(step, index) for index in range(round(2_000_000 / len(points)))])


def benchmark_scans(options: Namespace) -> None:
    """Time real scans, whose coherent row order makes MLS three times as fast as on shuffled points."""
    for name in ("indoor_800k.laz", "airborne_farmland_700k.laz", "with-truth/kinect_table.ply"):
        with tempfile.TemporaryDirectory() as directory:
            input_path, points = Path(directory, "in.ply"), repeat_scan(name)
            pcclean.write(points, input_path)
            commands, peers = ["denoise", "denoise |", "denoise --fast"], [("Open3D MLS", 90), ("Open3D MLS", 27)]
            rows = iter_process_rows(input_path, commands, options, peers)
            print_table(f"{name}, repeated to {len(points):,} points", ["", *COLUMNS], rows)


def benchmark_frames(options: Namespace) -> None:
    """Time a loop over depth frames of about 100,000 points."""
    cloud = pcclean.read(get_data_directory() / "scans/realsense_desk.ply")
    actions = {
        f"`{name}`": partial(pcclean.denoise, cloud.positions, device=options.device, **keywords)
        for name, keywords in DENOISE_VARIANTS.items()
    }
    for action in actions.values():
        action()  # Loads the weights.
    rows = ([name, f"{measure_median_seconds(action, options.repeats):.2f}"] for name, action in actions.items())
    print_table(f"Python, per frame of {len(cloud):,} points", ["", "seconds"], rows)


def benchmark_python(options: Namespace) -> None:
    cases: list[tuple[str, Callable[..., np.ndarray], list[int]]] = [
        ("denoise", pcclean.denoise, [5000, 400_000, 4_000_000] if options.device == "cuda" else [5000, 400_000]),
        ("denoise, fast", partial(pcclean.denoise, fast=True), [400_000]),
        ("upsample, 16x", partial(pcclean.upsample, ratio=16), [5000, 100_000]),
    ]

    def iter_rows() -> Rows:
        for label, function, point_counts in cases:
            for point_count in point_counts:
                action = partial(function, make_timing_cloud(point_count), device=options.device)
                output_count = len(action())  # This call also loads the weights.
                seconds = measure_median_seconds(action, options.repeats)
                yield [label, f"{point_count:,}", f"{seconds:.3g}", f"{output_count / seconds:,.0f}"]

    print_table("Python, once loaded", ["", "input points", *COLUMNS], iter_rows())


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--device", default="cpu")
    run_sections(parser, benchmark_scans, benchmark_frames, benchmark_processes, benchmark_python)
