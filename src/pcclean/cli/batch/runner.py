"""The per-input loop, and the batches that run on it: `measure_inputs` and `clean_inputs`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import typer

from pcclean.cli import terminal
from pcclean.cli.batch.errors import JobError, UsageError, wrap_errors
from pcclean.cli.batch.inputs import STANDARD_STREAM, Input, find_inputs
from pcclean.cli.batch.outputs import Job, OutputValidator, exclude_previous_outputs, plan_jobs
from pcclean.cli.options import BatchOptions
from pcclean.cli.process import EXIT_FAILURE
from pcclean.errors import SchedulerError

if TYPE_CHECKING:
    from pcclean.cli.batch.evaluation import Evaluator
    from pcclean.cli.batch.stages import CleanFunction, JobSummary
    from pcclean.storage.chunked import StoredCloud

_Status = Literal["done", "skipped", "failed"]


@dataclass(frozen=True, kw_only=True)
class CommandSpec:
    """What differs between the commands that write clouds."""

    clean: Callable[..., StoredCloud]
    """Calls the API function with the command's own options."""
    prepare_input: Callable[[StoredCloud, str], StoredCloud] = lambda cloud, format_name: cloud
    """Adapts a cloud to the format of its output, before `clean`."""
    load_model: Callable[[], int] | None = None
    """Called once if any job is pending. It returns the number of workers that can run the model."""
    model_paths: tuple[Path | None, ...] = ()
    """The files that `load_model` reads, which no output may replace."""
    is_mosaic: bool = False
    settings: dict[str, Any]
    """The name of the command under `command`, and the options that affect its result, for the report."""
    output_suffix: str
    format_summary: Callable[[JobSummary], str]


@dataclass(frozen=True)
class _StatusRecord:
    """The result of one input."""

    status: _Status
    details: dict[str, Any]
    """The keys of the JSON line that follow `input` and `status`."""


def measure_inputs(
    inputs: Sequence[Input],
    measure: Callable[[str, StoredCloud], dict[str, Any]],
    *,
    as_json: bool,
    evaluator: Evaluator | None = None,
) -> None:
    """Print the metrics that `measure(name, cloud)` returns for each input, then write the report of `evaluator`."""

    def measure_input(index: int) -> _StatusRecord:
        source = inputs[index]
        warnings: list[str] = []
        with wrap_errors(source.name), source.read_cloud(warnings.append) as cloud:
            metrics = measure(source.name, cloud)
        terminal.print_warnings(source.name, warnings + metrics["warnings"])
        if not as_json:
            terminal.print_table(source.name, metrics)
        return _StatusRecord("done", metrics)

    _process_inputs(inputs, measure_input, evaluator, as_json=as_json)


def clean_inputs(spec: CommandSpec, options: BatchOptions) -> None:
    """Validate the whole batch, load the network once, then clean, write and report each input."""
    jobs, validator = _plan_batch(spec, options)
    for job in jobs:
        if job.error:
            terminal.print_error(job.error)

    has_pending_job = any(job.is_pending for job in jobs)
    has_reported_job = options.report_path and any(job.is_skipped for job in jobs)
    evaluator = _create_evaluator(spec, options, validator) if has_pending_job or has_reported_job else None
    worker_count = spec.load_model() if has_pending_job and spec.load_model else 1

    from pcclean.cli.batch.stages import prefetch_jobs, write_and_evaluate

    def run_job(index: int) -> _StatusRecord:
        job = jobs[index]
        if job.error:  # Already printed above.
            return _StatusRecord("failed", {"error": job.error})
        if job.is_skipped:
            if not options.quiet:
                terminal.print_message(f"{job.input.name}: skipped, because {job.output_path} exists")
            if evaluator:
                evaluator.evaluate_skipped(job)
            return _StatusRecord("skipped", {"output": str(job.output_path)})
        name = job.input.path.name if job.input.path else job.input.name
        label = name if len(jobs) == 1 else f"{index + 1}/{len(jobs)} {name}"
        with terminal.open_progress_bar(label, quiet=options.quiet) as progress:
            pending_output = fetch_output(job, progress)
        summary = write_and_evaluate(pending_output, validator, evaluator)
        terminal.print_warnings(job.input.name, summary.warnings, quiet=options.quiet)
        if not options.quiet:
            _print_summary(job, summary, spec, options)
        return _StatusRecord("done", {"output": str(job.output_path), **summary.metrics})

    with _open_clean_function(spec, options, jobs) as clean, prefetch_jobs(jobs, clean, worker_count) as fetch_output:
        _process_inputs(
            [job.input for job in jobs],
            run_job,
            evaluator,
            as_json=options.as_json,
            quiet=options.quiet,
            print_totals=len(jobs) > 1,
        )


@contextmanager
def _open_clean_function(spec: CommandSpec, options: BatchOptions, jobs: Sequence[Job]) -> Iterator[CleanFunction]:
    """Yield `spec.clean` with its shared arguments bound. In a mosaic, skipped inputs are neighbors too."""

    def clean(cloud: StoredCloud, format_name: str, **kwargs: Any) -> StoredCloud:
        return spec.clean(spec.prepare_input(cloud, format_name), jobs=options.thread_count, **kwargs)

    if not spec.is_mosaic:
        yield lambda _, *args, **kwargs: clean(*args, **kwargs)
        return
    from pcclean.tiling.mosaic import Mosaic

    inputs = {job.input.path: job.input for job in jobs if job.input.path}
    # An input's warnings are printed when it is cleaned.
    with Mosaic(inputs, lambda path: inputs[Path(path)].read_cloud(lambda warning: None)) as mosaic:
        yield lambda source, *args, **kwargs: clean(*args, neighbors=mosaic.get_neighbors(source.path), **kwargs)


def _process_inputs(
    inputs: Sequence[Input],
    process: Callable[[int], _StatusRecord],
    evaluator: Evaluator | None,
    *,
    as_json: bool,
    quiet: bool = False,
    print_totals: bool = False,
) -> None:
    """Call `process` with each index of `inputs`, write the report, and exit with status 1 if any input failed.

    A `JobError` from `process` fails only that input. A `SchedulerError` also ends the batch.
    """
    status_counts, is_aborted = Counter[_Status](), False
    for index, source in enumerate(inputs):
        try:
            record = process(index)
        except (JobError, SchedulerError) as error:
            is_aborted = isinstance(error, SchedulerError)
            terminal.print_error(str(error))
            record = _StatusRecord("failed", {"error": str(error)})
        status_counts[record.status] += 1
        if evaluator and record.status == "failed":
            evaluator.add_failure(source.name, record.details["error"])
        if as_json:
            input_name = str(source.path or STANDARD_STREAM)
            terminal.print_json({"input": input_name, "status": record.status, **record.details})
        if is_aborted:
            break

    if evaluator and (report_path := evaluator.write_report()) and not quiet:
        terminal.print_message(f"wrote {report_path}")
    if print_totals and not (quiet or is_aborted):
        terminal.print_message(", ".join(f"{status_counts[status]} {status}" for status in get_args(_Status)))
    if status_counts["failed"]:
        raise typer.Exit(EXIT_FAILURE)


def _plan_batch(spec: CommandSpec, options: BatchOptions) -> tuple[list[Job], OutputValidator]:
    if options.overwrite and options.skip_existing:
        raise UsageError("specify --overwrite or --skip-existing, not both")
    all_inputs = find_inputs(options, excluded_paths=[options.output_name, options.report_path])
    inputs = exclude_previous_outputs(all_inputs, spec.output_suffix, skip_existing=options.skip_existing)
    if spec.is_mosaic and any(source.is_pipe for source in inputs):
        raise UsageError("--mosaic requires files, because it reads each input more than once")
    other_input_paths = options.reference_path, options.mesh_path, *spec.model_paths
    validator = OutputValidator(inputs, other_input_paths, overwrite=options.overwrite)
    jobs = plan_jobs(
        inputs,
        options.output_name,
        suffix=spec.output_suffix,
        format_name=options.format_name,
        validator=validator,
        skip_existing=options.skip_existing,
    )
    if options.as_json and any(job.output_path is None for job in jobs):
        raise UsageError("the cloud and --json cannot share standard output: specify a file with -o, or use --report")
    output_paths = (job.output_path.resolve() for job in jobs if job.output_path)
    if options.report_path and options.report_path.resolve() in output_paths:
        raise UsageError(f"{options.report_path} cannot be both the report and an output cloud")
    if len(inputs) < len(all_inputs) and not options.quiet:
        excluded = terminal.format_count(len(all_inputs) - len(inputs), "previous output")
        terminal.print_message(f"note: {excluded} (*{spec.output_suffix}) excluded from the inputs")
    return jobs, validator


def _create_evaluator(spec: CommandSpec, options: BatchOptions, validator: OutputValidator) -> Evaluator | None:
    """Return an evaluator, or None if no option needs metrics."""
    if not (options.as_json or options.report_path or options.reference_path or options.mesh_path):
        return None
    from pcclean.cli.batch.evaluation import Evaluator

    return Evaluator(
        validator,
        reference_path=options.reference_path,
        mesh_path=options.mesh_path,
        report_path=options.report_path,
        thread_count=options.thread_count,
        coordinates=options.coordinates,
        settings=spec.settings,
        is_resuming=options.skip_existing,
    )


def _print_summary(job: Job, summary: JobSummary, spec: CommandSpec, options: BatchOptions) -> None:
    if (options.reference_path or options.mesh_path) and not options.as_json:
        terminal.print_table(job.input.name, summary.metrics | {"notes": []}, to_stderr=True)
    terminal.print_message(f"{job.input.name}: {spec.format_summary(summary)}; wrote {job.output_name}")
