"""The two stages of a cleaning job: read and clean, which can be prefetched, then write and evaluate."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from threading import Event
from typing import TYPE_CHECKING, Any

from pcclean import formats
from pcclean.cli.batch.errors import wrap_errors
from pcclean.cli.batch.outputs import Job, OutputValidator, is_device
from pcclean.cli.terminal import format_count
from pcclean.errors import InputError
from pcclean.formats.registry import select_output_format
from pcclean.metrics.displacement import DisplacementStats, summarize_displacements
from pcclean.outcome import Outcome, ProgressCallback
from pcclean.parallel import open_thread_pool, submit_ahead, wait_with_polling
from pcclean.storage.chunked import StoredCloud
from pcclean.storage.temporary import DiskList, TemporaryStore

if TYPE_CHECKING:
    from pcclean.cli.batch.evaluation import Evaluator

_MAX_PREFETCH_FILES = 16
_MAX_PREFETCH_FILE_BYTES = 1 << 25
"""A larger file has enough tiles to occupy the workers, and several such files at once would need too much memory."""

CleanFunction = Callable[..., StoredCloud]
"""A command's API function. It takes an `Input`, its cloud, the output's format name, `progress` and `on_done`."""


@dataclass(frozen=True)
class PendingOutput:
    """A cleaned cloud that has not been written yet."""

    job: Job
    input_cloud: StoredCloud
    output_cloud: StoredCloud
    outcomes: DiskList[Outcome]
    format_name: str
    warnings: list[str]
    elapsed_seconds: float
    resources: ExitStack
    """Closing it frees the clouds and the outcomes."""


@dataclass(frozen=True)
class JobSummary:
    """The statistics of a finished job, which outlive its clouds."""

    input_point_count: int
    output_point_count: int
    displacement_stats: DisplacementStats
    elapsed_seconds: float
    warnings: tuple[str, ...]
    metrics: dict[str, Any]
    noise_scale: float | None

    def format_point_counts(self) -> str:
        input_count = format_count(self.input_point_count, "point")
        return f"{input_count} to {self.output_point_count:,} in {self.elapsed_seconds:.1f} s"


@contextmanager
def prefetch_jobs(
    jobs: Sequence[Job], clean: CleanFunction, worker_count: int
) -> Iterator[Callable[[Job, ProgressCallback], PendingOutput]]:
    """Yield a function that returns the cleaned cloud of a job. Call it once for each pending job of `jobs`, in order.

    Small files are cleaned ahead on threads, because they have too few tiles to occupy `worker_count` cluster workers.
    Large files, and all files if `worker_count` is 1, are cleaned in the calling thread when they are requested.
    """
    max_in_flight = min(2 * worker_count - 1, _MAX_PREFETCH_FILES)
    if max_in_flight == 1:
        yield partial(_read_and_clean, clean)
        return

    completed_fractions: dict[Job, float] = {}
    cancelled = Event()

    def record_progress(job: Job, fraction: float) -> None:
        if cancelled.is_set():
            raise CancelledError
        completed_fractions[job] = fraction

    def prefetch_if_small(job: Job) -> PendingOutput | None:
        return _read_and_clean(clean, job, partial(record_progress, job)) if _is_small_file(job) else None

    def fetch_output(job: Job, progress: ProgressCallback) -> PendingOutput:
        future = next(futures)
        wait_with_polling(future, lambda: progress(completed_fractions.get(job, 0.0)))
        pending = future.result() or _read_and_clean(clean, job, progress)
        progress(1.0)
        return pending

    with open_thread_pool(max_in_flight) as pool:
        pending_jobs = (job for job in jobs if job.is_pending)
        futures = submit_ahead(lambda job: pool.submit(prefetch_if_small, job), pending_jobs, lambda: max_in_flight)
        try:
            yield fetch_output
        finally:
            cancelled.set()


def _read_and_clean(clean: CleanFunction, job: Job, progress: ProgressCallback) -> PendingOutput:
    """Read and clean the input of `job` without modifying any file. Raise a `JobError` on failure."""
    start_time = time.perf_counter()
    warnings: list[str] = []
    with wrap_errors(job.input.name), ExitStack() as resources:
        input_cloud = resources.enter_context(job.input.read_cloud(warnings.append))
        format_name = _select_format_name(job, input_cloud)
        outcomes = DiskList[Outcome](resources.enter_context(TemporaryStore()))
        progress(0.0)
        output_cloud = resources.enter_context(
            clean(job.input, input_cloud, format_name, progress=progress, on_done=outcomes.append)
        )
        progress(1.0)
        warnings += next(iter(outcomes)).notes
        elapsed_seconds = time.perf_counter() - start_time
        return PendingOutput(
            job, input_cloud, output_cloud, outcomes, format_name, warnings, elapsed_seconds, resources.pop_all()
        )


def write_and_evaluate(pending: PendingOutput, validator: OutputValidator, evaluator: Evaluator | None) -> JobSummary:
    """Write `pending`, compute its statistics and free its clouds. Raise a `JobError` on failure."""
    job, input_cloud, output_cloud, warnings = pending.job, pending.input_cloud, pending.output_cloud, pending.warnings
    start_time = time.perf_counter()
    with pending.resources:
        if job.output_path:
            validator.prepare_path(job.output_path)
        with wrap_errors(job.output_name):
            destination = job.output_path or sys.stdout.buffer
            formats.write(output_cloud, destination, format=pending.format_name, note=warnings.append)
        elapsed_seconds = pending.elapsed_seconds + time.perf_counter() - start_time

        # Evaluate after writing, so that running out of memory here does not lose the output.
        metrics = {}
        with wrap_errors(f"{job.output_name}: written, but not measured"):
            stats = summarize_displacements(pending.outcomes, len(input_cloud))
            if evaluator:
                metrics = evaluator.evaluate_run(pending, stats, elapsed_seconds)
                warnings += metrics["warnings"]
        noise_scale = next(iter(pending.outcomes)).noise_scale
        return JobSummary(
            len(input_cloud), len(output_cloud), stats, elapsed_seconds, tuple(warnings), metrics, noise_scale
        )


def _is_small_file(job: Job) -> bool:
    path = job.input.path
    with suppress(OSError):  # A missing file is reported when it is read.
        return bool(path and not job.input.is_pipe and path.stat().st_size <= _MAX_PREFETCH_FILE_BYTES)
    return False


def _select_format_name(job: Job, cloud: StoredCloud) -> str:
    file_path = job.output_path if job.output_path and not is_device(job.output_path) else None
    output_format = select_output_format(file_path, job.format_name, cloud.header.format if cloud.header else None)
    if job.output_path is None and output_format.module != "text" and sys.stdout.isatty():
        raise InputError(
            f"cannot write {output_format.name.upper()} to a terminal: specify a file with -o, or redirect the output"
        )
    # Detect a missing optional dependency before cleaning.
    import_module(f"pcclean.formats.{output_format.module}")
    return output_format.name
