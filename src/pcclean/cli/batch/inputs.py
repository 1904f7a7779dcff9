"""Expansion of command-line arguments to input files and pipes."""

import os
import stat
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pcclean import formats
from pcclean.cli.batch.errors import JobError, UsageError, convert_to_usage_error, describe_error, wrap_errors
from pcclean.cli.options import InputOptions
from pcclean.errors import InputError
from pcclean.formats.column_option import parse_columns
from pcclean.formats.registry import get_format_by_extension, get_format_by_name

if TYPE_CHECKING:
    from pcclean.storage.chunked import StoredCloud

STANDARD_STREAM = "-"


@dataclass(frozen=True)
class Input:
    path: Path | None
    """None for standard input."""
    is_pipe: bool = False
    """True for standard input or another pipe, such as the shell's <(...), which has no default output path."""
    subdirectory: Path | None = None
    """For a file that was found in a directory argument, its parent relative to that directory."""
    format_name: str | None = None
    columns: str | None = None
    error: str | None = None
    """Why the input is unreadable, if that is known before reading it."""

    @property
    def from_directory(self) -> bool:
        return self.subdirectory is not None

    @property
    def name(self) -> str:
        return str(self.path or "standard input")

    def read_cloud(self, on_warning: Callable[[str], None]) -> StoredCloud:
        if self.error:
            raise JobError(self.error)
        return formats.read_stored(
            self.path or sys.stdin.buffer, format=self.format_name, columns=self.columns, note=on_warning
        )


def find_inputs(options: InputOptions, excluded_paths: Iterable[Path | str | None] = ()) -> list[Input]:
    """Return the files, pipes and directory contents that `options` names, in order and without duplicates.

    The search of a directory skips the files and subdirectories in `excluded_paths`, which the command writes.
    """
    if not options.input_names and sys.stdin.isatty():
        raise UsageError("specify a file or a directory, or pipe a point cloud to standard input")
    with convert_to_usage_error():
        if options.input_format_name is not None:
            get_format_by_name(options.input_format_name)
        if options.columns is not None:
            parse_columns(options.columns)
    resolved_exclusions = {os.path.realpath(path) for path in excluded_paths if path}
    list_directory = partial(_list_directory, recursive=options.recursive, excluded_paths=resolved_exclusions)
    inputs_by_path: dict[Path | None, Input] = {}
    for name in options.input_names or [STANDARD_STREAM]:
        for source in _expand_argument(name, list_directory):
            path = source.path and resolve_parent(source.path)
            if path not in inputs_by_path or not source.from_directory:
                inputs_by_path[path] = replace(source, format_name=options.input_format_name, columns=options.columns)
    return list(inputs_by_path.values())


def resolve_parent(path: Path) -> Path:
    """Canonicalize `path` except for its last component: a symlink is a separate input with its own output."""
    return path.parent.resolve() / path.name


def _expand_argument(name: str, list_directory: Callable[[Path], list[Input]]) -> list[Input]:
    if name == STANDARD_STREAM:
        return [Input(None, is_pipe=True)]
    if not name:
        # Usually an unset shell variable, which Path would interpret as the current directory.
        raise UsageError("an input path is empty")
    path = Path(name)
    try:
        with wrap_errors(path):
            mode = path.stat().st_mode
            return list_directory(path) if stat.S_ISDIR(mode) else [Input(path, is_pipe=not stat.S_ISREG(mode))]
    except JobError as error:
        return [Input(path, error=str(error))]


def _list_directory(root: Path, *, recursive: bool, excluded_paths: set[str]) -> list[Input]:
    """Return the point cloud files in `root` in name order, each directory's before those of its subdirectories."""
    inputs = []

    def add_error(error: OSError) -> None:
        inputs.append(Input(Path(error.filename), error=f"{error.filename}: {describe_error(error)}"))

    def select_names(directory: Path, names: list[str]) -> list[str]:
        # Hidden files include the ._scan.ply that macOS writes next to each file on a non-native file system.
        resolved = directory.resolve()
        return sorted(name for name in names if not name.startswith(".") and str(resolved / name) not in excluded_paths)

    # Symlinks to directories are not followed, because they may form a cycle.
    for directory, subdirectory_names, file_names in root.walk(on_error=add_error):
        subdirectory_names[:] = select_names(directory, subdirectory_names) if recursive else []
        for name in select_names(directory, file_names):
            if get_format_by_extension(name) and not (directory / name).is_dir():
                inputs.append(Input(directory / name, subdirectory=directory.relative_to(root)))
    if not inputs:
        scope = " or its subdirectories" if recursive else " (--recursive also searches its subdirectories)"
        raise InputError(f"no point cloud files in this directory{scope}")
    return inputs
