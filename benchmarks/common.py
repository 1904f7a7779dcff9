"""Code shared by all benchmarks: section dispatch, table printing, timing and running processes.

It imports neither torch nor scipy, which would inflate the peak memory that formats.py measures.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from peers import PEERS

import pcclean

type Clouds = list[np.ndarray]
type Rows = Iterator[list[str]]

PCCLEAN = [sys.executable, "-m", "pcclean"]
CGAL_PYTHON = Path(__file__).parents[1] / ".venv/cgal/bin/python"
DENOISE_VARIANTS: dict[str, dict[str, Any]] = {
    "denoise": {},
    "denoise --fast": {"fast": True},
    "denoise --model ounet": {"model": "ounet"},
}
"""Each command line, with the equivalent keyword arguments of `pcclean.denoise`."""
_TIME_BUDGET_SECONDS = 30


def create_parser(description: str | None) -> ArgumentParser:
    """Return an argument parser whose help preserves the line breaks of `description`."""
    return ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)


def run_sections(parser: ArgumentParser, *sections: Callable[[Namespace], None]) -> None:
    """Run the `sections` named on the command line, or all. The function `benchmark_NAME` is the section NAME."""
    by_name = {section.__name__.removeprefix("benchmark_"): section for section in sections}
    parser.add_argument("sections", nargs="*", choices=list(by_name), help="the sections to run (default: all)")
    options = parser.parse_args()
    for name in options.sections or by_name:
        by_name[name](options)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row as soon as `rows` yields it."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def get_data_directory() -> Path:
    """Return the directory in PCCLEAN_DATA, or exit with a message if it does not contain the benchmark data."""
    directory = os.environ.get("PCCLEAN_DATA")
    if not directory or not Path(directory, "punet").is_dir():
        print("Skipped: set PCCLEAN_DATA to the data directory described in docs/benchmarks.md.")
        sys.exit()
    return Path(directory)


def measure_seconds(action: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Call `action` once and return its duration on `clock`."""
    start = clock()
    action()
    return clock() - start


def measure_median_seconds(action: Callable[[], object], repeat_count: int) -> float:
    """Return the median wall time of `repeat_count` calls of `action`, or of those that start within 30 seconds."""
    durations: list[float] = []
    while len(durations) < repeat_count and sum(durations) < _TIME_BUDGET_SECONDS:
        durations.append(measure_seconds(action))
    return statistics.median(durations)


def run_process(command: list[str], stdin_path: Path | str = os.devnull, stdout_path: Path | str = os.devnull) -> None:
    """Run `cat stdin_path | command | cat > stdout_path`, so that `command` gets real, non-seekable pipes."""
    script = 'cat "$1" | "${@:3}" | cat > "$2"'
    arguments = ["bash", "-o", "pipefail", "-c", script, "bash", str(stdin_path), str(stdout_path), *command]
    result = subprocess.run(arguments, stderr=subprocess.PIPE, text=True)
    if result.returncode:
        raise RuntimeError(f"{command} exited with status {result.returncode}:\n{result.stderr}")


def run_pcclean(clouds: Clouds, command: str) -> Clouds:
    """Return the outputs of one batch run of `pcclean COMMAND` on `clouds`."""
    with tempfile.TemporaryDirectory() as directory:
        for index, cloud in enumerate(clouds):
            pcclean.write(cloud, Path(directory, f"{index:03}.ply"))
        subprocess.run([*PCCLEAN, *command.split(), directory, "-o", f"{directory}/out/", "--quiet"], check=True)
        return [pcclean.read(path).positions for path in sorted(Path(directory, "out").iterdir())]


def build_peer_command(peer: str, parameter: int, *paths: Path) -> list[str]:
    """Return the command line that runs `peer`. `paths` alternates between input and output files."""
    python = CGAL_PYTHON if peer.startswith("CGAL") else sys.executable
    return list(map(str, [python, Path(__file__).with_name("peers.py"), peer, parameter, *paths]))


def run_peer(clouds: Clouds, peer: str, parameter: int) -> Clouds:
    """Return the outputs of `peer` with `parameter` on `clouds`."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.ply") for index in range(2 * len(clouds))]
        for cloud, input_path in zip(clouds, paths[::2], strict=True):
            pcclean.write(cloud, input_path)
        run_process(build_peer_command(peer, parameter, *paths))
        return [pcclean.read(output_path).positions for output_path in paths[1::2]]


def tune_peer(peer: str, clouds: Clouds, compute_error: Callable[[Clouds], float]) -> tuple[float, int]:
    """Return the lowest error of `peer` on `clouds` and its parameter, by local search from the middle candidate."""
    candidates = PEERS[peer][1]
    error_at = cache(lambda index: compute_error(run_peer(clouds, peer, candidates[index])))
    best_index = len(candidates) // 2 - 1
    for step in (1, -1):
        while 0 <= best_index + step < len(candidates) and error_at(best_index + step) < error_at(best_index):
            best_index += step
    return error_at(best_index), candidates[best_index]
