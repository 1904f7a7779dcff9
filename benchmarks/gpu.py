"""Time the kNN search, the Python API and training on a GPU, with generated inputs. gpu_check.py runs every section.

To exercise this script without a GPU, pass --device cpu --scale 0.002.
"""

import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from common import DENOISE_VARIANTS, create_parser, measure_seconds, print_table, run_sections
from torch.profiler import ProfilerActivity, profile

import pcclean
from pcclean.geometry.gpu_knn import GpuKdTree
from pcclean.geometry.gpu_search import is_triton_usable
from pcclean.geometry.knn import query_knn
from pcclean.networks.device import select_device
from pcclean.networks.weights import get_bundled_weights_path, load_network, read_weights

MIN_POINT_COUNT = 300
NOISE_SPACINGS = 0.5
REPEAT_BUDGET_SECONDS = 1.5
PROFILE_ROW_COUNT = 10
failed_rows: list[str] = []


def compute_terrain_height(points: np.ndarray) -> np.ndarray:
    """Return the height of a rolling terrain with terraces under `points`. The unit is the point spacing."""
    height = 12 * np.sin(points[:, 0] / 47) * np.cos(points[:, 1] / 31)
    return height + 3 * np.tanh(20 * np.sin(points[:, 0] / 90 + points[:, 1] / 140))


@cache
def generate_scan(point_count: int) -> np.ndarray:
    """Return a noisy, uniformly random scan of the terrain."""
    rng = np.random.default_rng(0)
    points = rng.random((point_count, 3)) * point_count**0.5
    points[:, 2] = compute_terrain_height(points)
    return points + rng.normal(0, NOISE_SPACINGS, points.shape)


def get_scan(point_count: int, options: Namespace) -> np.ndarray:
    return generate_scan(max(MIN_POINT_COUNT, round(point_count * options.scale)))


def format_height_error(points: np.ndarray) -> str:
    sample = points[:: len(points) // 100_000 + 1]
    return f"{np.median(np.abs(sample[:, 2] - compute_terrain_height(sample))):.4f}"


def measure_action[Result](action: Callable[[], Result], options: Namespace) -> tuple[Result, float, float]:
    """Return the result of `action`, the seconds of its first call, and the median seconds of up to five more."""
    results, durations = [], []

    def run_action() -> None:
        results[:] = [action()]
        if options.device == "cuda":
            torch.cuda.synchronize()

    first_seconds = measure_seconds(run_action)
    while len(durations) < 5 and sum(durations) < REPEAT_BUDGET_SECONDS:
        durations.append(measure_seconds(run_action))
    return results[0], first_seconds, float(np.median(durations))


def print_measurements(title: str, header: list[str], rows: Iterable[tuple[str, Callable[[], list[str]]]]) -> None:
    """Print a table of (label, measurement) `rows`. A measurement that raises is reported, and the others still run."""

    def measure_row(label: str, measure: Callable[[], list[str]]) -> list[str]:
        try:
            return [label, *measure()]
        except Exception as error:
            traceback.print_exc(-4)
            failed_rows.append(label)
            return [label, f"failed: {type(error).__name__}"]

    print_table(title, header, (measure_row(*row) for row in rows))


def benchmark_knn(options: Namespace) -> None:
    device = select_device(options.device)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    start_time, has_triton = time.perf_counter(), is_triton_usable(device)
    print(
        f"{name}, torch {torch.__version__}; Triton: {has_triton}, checked in {time.perf_counter() - start_time:.1f} s"
    )
    if device.type == "cuda" and not has_triton:
        failed_rows.append("Triton self-check")

    def measure_search(point_count: int, dtype: torch.dtype, k: int) -> list[str]:
        points = torch.from_numpy(get_scan(point_count, options)).to(device, dtype)
        actual, first_seconds, seconds = measure_action(lambda: query_knn(points, points, k)[0], options)
        expected, _, torch_seconds = measure_action(lambda: GpuKdTree(points).query_knn(points, k)[0], options)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
        return [f"{len(points):,}", *(f"{1e3 * value:.1f}" for value in (first_seconds, seconds, torch_seconds))]

    cases = [(10_000, torch.float32, 16), *((1_000_000, torch.float32, k) for k in (1, 16))]
    cases += [(1_000_000, torch.float64, 9), (100_000, torch.float64, 65)]
    rows = ((f"{dtype}, k={k}", partial(measure_search, count, dtype, k)) for count, dtype, k in cases)
    print_measurements("Index and query, in ms", ["search", "points", "first", "later", "torch search"], rows)


def benchmark_timing(options: Namespace) -> None:
    def measure_command(command: Callable[..., np.ndarray], point_count: int) -> list[str]:
        points = get_scan(point_count, options)
        if options.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        output, first_seconds, seconds = measure_action(partial(command, points, device=options.device), options)
        peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if options.device == "cuda" else ""
        times = f"{first_seconds:.2f}", f"{seconds:.3f}", f"{len(output) / seconds:,.0f}"
        return [f"{len(points):,}", *times, format_height_error(output), peak]

    commands = {name: partial(pcclean.denoise, **settings) for name, settings in DENOISE_VARIANTS.items()}
    commands["upsample"] = pcclean.upsample
    cases = [("denoise", count) for count in (5_000, 80_000, 1_000_000, 10_000_000)]
    cases += [("upsample", 5_000), ("upsample", 20_000), ("denoise --model ounet", 80_000)]
    cases += [("denoise --fast", 10_000_000), ("upsample", 1_000_000)]
    header = ["command", "points", "first s", "later s", "output points/s", "error", "peak GiB"]
    rows = ((name, partial(measure_command, commands[name], count)) for name, count in cases)
    print_measurements("The Python API. The error is the median height error, in spacings", header, rows)


def benchmark_profile(options: Namespace) -> None:
    points, is_cuda = get_scan(2_000_000, options), options.device == "cuda"
    denoise = partial(pcclean.denoise, points, device=options.device, jobs=None if is_cuda else 1)
    denoise()
    wall_seconds = measure_seconds(denoise)
    with profile(activities=[ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU]) as profiler:
        denoise()
    attribute = "self_device_time_total" if is_cuda else "self_cpu_time_total"
    events = sorted((getattr(event, attribute), event.count, event.key) for event in profiler.key_averages())
    events = [event for event in reversed(events) if event[0]]
    busy_seconds, call_count = sum(event[0] for event in events) / 1e6, sum(event[1] for event in events)
    title = f"denoise of {len(points):,} points: {wall_seconds:.3f} s, {busy_seconds:.3f} s in {call_count:,} kernels"
    rows = (
        [name.removeprefix("void ").replace("at::native::", "")[:70], count, f"{total / 1e3:.1f}"]
        for total, count, name in events[:PROFILE_ROW_COUNT]
    )
    print_table(title, ["kernel", "calls", "ms"], rows)


def compare_variant(name: str, enable_variant: Callable[[], object], options: Namespace) -> None:
    """Time `denoise` before and after `enable_variant`, and print how far that moves the output points."""
    denoise = partial(pcclean.denoise, get_scan(2_000_000, options), device=options.device)
    outputs = []

    def measure_denoise(prepare: Callable[[], object]) -> list[str]:
        prepare()
        output, first_seconds, seconds = measure_action(denoise, options)
        outputs.append(output)
        difference = np.quantile(np.linalg.norm(output - outputs[0], axis=1), 0.99)
        return [f"{first_seconds:.2f}", f"{seconds:.3f}", format_height_error(output), f"{difference:.1e}"]

    rows = [("default", partial(measure_denoise, lambda: None)), (name, partial(measure_denoise, enable_variant))]
    header = ["variant", "first s", "later s", "error", "99th percentile difference"]
    print_measurements(f"denoise of {len(denoise.args[0]):,} points; lengths in spacings", header, rows)


def benchmark_tf32(options: Namespace) -> None:
    try:
        compare_variant("TF32", partial(torch.set_float32_matmul_precision, "high"), options)
    finally:
        torch.set_float32_matmul_precision("highest")


def benchmark_compile(options: Namespace) -> None:
    def compile_networks() -> None:
        # `load_network` caches, so these are the modules that `denoise` runs. Modules of one class share their code.
        for fast in (False, True):
            for refiner in load_network("pd-refiner", None, options.device, fast).refiners:
                for module in (*refiner.strengthening.attentions, refiner.position_update):
                    module.compile(dynamic=True, backend="inductor" if options.device == "cuda" else "eager")

    compare_variant("torch.compile", compile_networks, options)


def benchmark_training(options: Namespace) -> None:
    from pcclean.training.trainer import TrainingConfig, train_network

    def measure_run() -> list[str]:
        with tempfile.TemporaryDirectory() as directory:
            config = TrainingConfig(
                "pd-refiner",
                Path(directory, "weights.safetensors"),
                start_path=get_bundled_weights_path("pd-refiner"),
                minutes=0.5 * min(1, options.scale),
                device=options.device,
            )
            seconds = measure_seconds(partial(train_network, config, print))
            metadata = read_weights(Path(f"{config.output_path}.resume"), "pd-refiner").training
        return [f"{60 * config.minutes:.0f}", f"{seconds:.0f}", metadata["step_count"], metadata["batch_size"]]

    header = ["network", "requested s", "actual s", "steps", "batch size"]
    print_measurements("Training, start-up included", header, [("pd-refiner", measure_run)])


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scale", type=float, default=1.0, help="the factor on all point counts (default: 1)")
    sections = benchmark_knn, benchmark_timing, benchmark_profile, benchmark_tf32, benchmark_training, benchmark_compile
    run_sections(parser, *sections)
    sys.exit(f"Failed: {', '.join(failed_rows)}" if failed_rows else 0)
