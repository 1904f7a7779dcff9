"""Selection and validation of output paths, before any input is read."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pcclean.cli.batch.errors import JobError, UsageError, convert_to_usage_error, wrap_errors
from pcclean.cli.batch.inputs import STANDARD_STREAM, Input, resolve_parent
from pcclean.errors import InputError
from pcclean.formats.registry import (
    FORMATS,
    get_format_by_extension,
    get_output_extension,
    select_output_format,
    split_extension,
)
from pcclean.storage.atomic import path_exists


@dataclass(frozen=True)
class Job:
    """An input and its output."""

    input: Input
    output_path: Path | None
    """None for standard output."""
    format_name: str | None
    """None selects the format by extension or, for a pipe, the input's format."""
    error: str | None = None
    is_skipped: bool = False

    @property
    def output_name(self) -> str:
        return str(self.output_path or "standard output")

    @property
    def is_pending(self) -> bool:
        return not (self.error or self.is_skipped)


class OutputValidator:
    """Rejects an output path that the command reads, and any other existing file unless `overwrite` is set."""

    def __init__(self, inputs: Iterable[Input], other_input_paths: Iterable[Path | None], *, overwrite: bool) -> None:
        self._overwrite = overwrite
        self._input_file_ids: set[tuple[int, int]] = set()
        for path in [*(source.path or Path("/dev/stdin") for source in inputs), *filter(None, other_input_paths)]:
            with suppress(OSError):  # A missing file is reported when it is read.
                self._input_file_ids.add(_get_file_id(path))

    def is_input(self, path: Path) -> bool:
        """Return whether the command reads the file at `path`, under any name."""
        return path.is_file() and _get_file_id(path) in self._input_file_ids

    def validate_path(self, path: Path) -> None:
        """Raise a `JobError` unless writing to `path` is both allowed and possible."""
        with wrap_errors(path):
            if self.is_input(path):
                raise InputError("is also an input, and inputs are never overwritten: choose another path")
            if path.is_dir():
                raise InputError("is a directory")
            if is_device(path):
                return
            if path_exists(path) and not self._overwrite:
                raise InputError("already exists: add --overwrite to replace it")
            directory = next(parent for parent in path.absolute().parents if parent.exists())
            if not directory.is_dir():
                raise InputError(f"{directory} is not a directory")
            if not os.access(directory, os.W_OK | os.X_OK):
                raise InputError(f"directory {directory} is not writable")

    def prepare_path(self, path: Path) -> None:
        """Validate `path` again, since processing may have taken hours, and create its directory."""
        self.validate_path(path)
        with wrap_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)


def is_device(path: Path) -> bool:
    """Return whether `path` is a character device or a named pipe, where writing overwrites nothing."""
    return path.is_char_device() or path.is_fifo()


def exclude_previous_outputs(inputs: list[Input], suffix: str, *, skip_existing: bool) -> list[Input]:
    """Exclude scan_denoised.ply if scan.ply is also an input, so that a rerun does not process its own outputs.

    A file that was named explicitly is excluded only with `skip_existing`, because `*.ply` also matches the outputs.
    """

    def get_stem_key(path: Path, suffix: str = "") -> tuple[Path, str]:
        return resolve_parent(path).parent, split_extension(path)[0] + suffix

    output_keys = {get_stem_key(source.path, suffix) for source in inputs if source.path and not source.error}
    return [
        source
        for source in inputs
        if not (source.path and (source.from_directory or skip_existing) and get_stem_key(source.path) in output_keys)
    ]


def plan_jobs(
    inputs: list[Input],
    output_name: str | None,
    *,
    suffix: str,
    format_name: str | None,
    validator: OutputValidator,
    skip_existing: bool,
) -> list[Job]:
    """Return one job per input. `output_name` is the value of -o, and `suffix` is appended to default file stems."""
    if format_name is not None:
        with convert_to_usage_error():
            format_name = select_output_format(None, format_name).name
    output_paths = _select_output_paths(inputs, output_name, suffix, format_name)
    jobs = [Job(source, path, format_name, source.error) for source, path in zip(inputs, output_paths, strict=True)]
    if sum(job.is_pending and job.output_path is None for job in jobs) > 1:
        raise UsageError("standard output accepts only one cloud: specify a directory with -o")
    return [_validate_job(job, validator, skip_existing) for job in _reject_collisions(jobs)]


def _get_file_id(path: Path) -> tuple[int, int]:
    stat_result = path.stat()
    return stat_result.st_dev, stat_result.st_ino


def _select_output_paths(
    inputs: list[Input], output_name: str | None, suffix: str, format_name: str | None
) -> list[Path | None]:
    def get_default_name(path: Path) -> str:
        extension = FORMATS[format_name].extensions[0] if format_name else get_output_extension(path)
        return split_extension(path)[0] + suffix + extension

    if output_name is None:
        return [
            None if source.is_pipe or not source.path else source.path.parent / get_default_name(source.path)
            for source in inputs
        ]
    if output_name in (STANDARD_STREAM, "/dev/stdout"):
        return [None] * len(inputs)
    if not output_name:
        raise UsageError("the path after -o is empty")
    output_path = Path(output_name)
    with wrap_errors(output_path):
        is_directory = output_name.endswith(("/", os.sep)) or output_path.is_dir()
    if is_directory:
        if any(source.is_pipe for source in inputs):
            raise UsageError("piped input has no file name to use in a directory: specify a file with -o")
        return [
            source.path and output_path / (source.subdirectory or "") / get_default_name(source.path)
            for source in inputs
        ]
    if len(inputs) > 1:
        raise UsageError(f"{len(inputs)} inputs cannot be written to one file: for a directory, use -o {output_name}/")
    _validate_extension(output_path, format_name)
    return [output_path]


def _validate_extension(path: Path, format_name: str | None) -> None:
    if is_device(path):
        return
    if not format_name and not path.suffix:
        raise UsageError(f"{path} has no extension: add one or --format, or for a directory use -o {path}/")
    with convert_to_usage_error():
        selected = select_output_format(path, format_name)
    implied = get_format_by_extension(path)
    # A .txt file may contain any text dialect, but a .ply file that contains LAS would mislead other programs.
    if implied and implied != selected and not implied.module == selected.module == "text":
        raise UsageError(f"--format {format_name} contradicts the extension of {path}")


def _reject_collisions(jobs: list[Job]) -> list[Job]:
    """Fail every job that shares its output path, since accepting the first would depend on the input order."""
    jobs_by_output = defaultdict(list)
    for job in jobs:
        if job.is_pending and job.output_path:
            jobs_by_output[job.output_path.resolve()].append(job)
    errors = {
        job: f"{job.input.name}: would share {job.output_path} with {other.input.name}: run each with its own -o"
        for group in jobs_by_output.values()
        for job, other in zip(group, group[1:] + group[:1], strict=True)
        if other is not job
    }
    return [replace(job, error=errors[job]) if job in errors else job for job in jobs]


def _validate_job(job: Job, validator: OutputValidator, skip_existing: bool) -> Job:
    """Return `job`, marked as skipped or failed if its output must not be written."""
    if job.error or not job.output_path:
        return job
    try:
        with wrap_errors(job.output_path):
            if skip_existing and job.output_path.is_file() and not validator.is_input(job.output_path):
                return replace(job, is_skipped=True)
        validator.validate_path(job.output_path)
    except JobError as error:
        return replace(job, error=str(error))
    return job
