"""Measure the detection of double walls and the cost of a report, for docs/metrics.md."""

import tempfile
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
from common import Rows, create_parser, print_table, run_sections

from pcclean.metrics.double_walls import detect_double_wall
from pcclean.metrics.projection import ProjectedIndex
from pcclean.metrics.run import summarize_run
from pcclean.reports.preview import Scene
from pcclean.reports.writer import Report

WALL_POINT_COUNT = 20_000
NOISE_SPACINGS = (0.05, 0.2, 0.5)
GAP_TO_NOISE_RATIOS = (0, 3, 4, 5, 10, 20, 40)


def make_plane(point_count: int, noise: float, rng: np.random.Generator) -> np.ndarray:
    """Return a horizontal square with one point per unit area."""
    return np.column_stack([rng.random((point_count, 2)) * point_count**0.5, rng.normal(0, noise, point_count)])


def benchmark_double_walls(_: Namespace) -> None:
    rng = np.random.default_rng(0)

    def measure_gap(noise: float, gap_to_noise: float) -> str:
        points = make_plane(WALL_POINT_COUNT, noise, rng)
        points[::2, 2] += gap_to_noise * noise
        with ProjectedIndex(points, None) as index:
            double_wall = detect_double_wall(index)
        return f"{double_wall.gap / noise:.1f}" if double_wall else "none"

    rows = ([str(noise), *(measure_gap(noise, ratio) for ratio in GAP_TO_NOISE_RATIOS)] for noise in NOISE_SPACINGS)
    print_table("Reported gap over noise", ["noise in spacings", *map(str, GAP_TO_NOISE_RATIOS)], rows)


def benchmark_report_cost(_: Namespace) -> None:
    def iter_rows(path: Path) -> Rows:
        for point_count in (10_000, 1_000_000):
            points = make_plane(point_count, 0.2, np.random.default_rng(0))
            start = time.process_time()
            with ProjectedIndex(points, None) as before, ProjectedIndex(points * (1, 1, 0.1), None) as after:
                summary = summarize_run(before, after, None)
                measured = time.process_time()
                report = Report(path)
                report.add("plane", summary.metrics, Scene(before, after, change=summary.change))
                report.write()
            yield [f"{point_count:,}", f"{measured - start:.1f}", f"{time.process_time() - measured:.1f}"]

    with tempfile.TemporaryDirectory() as directory:
        print_table("CPU seconds", ["points", "metrics", "HTML page"], iter_rows(Path(directory, "report.html")))


if __name__ == "__main__":
    run_sections(create_parser(__doc__), benchmark_double_walls, benchmark_report_cost)
