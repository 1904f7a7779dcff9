"""Conversion of any exception to a one-line message that names the file and the cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

from pcclean.cli.process import exit_if_signaled
from pcclean.errors import PccleanError, SchedulerError

_PARAMETER_NAME = re.compile(r"(?:^|(?<=^specify )|(?<= or )|(?<= requires ))\w+")
_OUT_OF_MEMORY_MESSAGE = re.compile(
    # torch raises RuntimeError for a failed allocation, with a message that depends on the device and the platform.
    r"out of memory|not enough memory|can(?:'t|not) allocate memory(?! in static TLS)|bad[ _]alloc"
    # The loaders of Linux and Windows raise ImportError or OSError for a library that does not fit.
    r"|failed to map segment|cannot map zero-fill pages|paging file is too small",
    re.IGNORECASE,
)


class UsageError(PccleanError):
    """The command line is invalid, so no input is processed."""


class JobError(PccleanError):
    """One file failed. The message starts with its name."""


@contextmanager
def wrap_errors(file_name: Path | str) -> Iterator[None]:
    """Re-raise an exception as a `JobError` for `file_name`, so that a batch can continue with the next input."""
    try:
        yield
    except JobError, UsageError, SchedulerError, BrokenPipeError:
        raise
    except Exception as error:
        # Errors from readers and writers already start with the file name.
        raise JobError(f"{file_name}: {describe_error(error).removeprefix(f'{file_name}: ')}") from error
    finally:
        exit_if_signaled()


@contextmanager
def convert_to_usage_error(config_type: type | None = None) -> Iterator[None]:
    """Re-raise a `PccleanError` from option validation as a `UsageError`.

    Where the message names a field of the dataclass `config_type`, it names the corresponding flag instead.
    """
    try:
        yield
    except PccleanError as error:
        flags = (
            {field.name: "--" + field.name.replace("_", "-") for field in fields(config_type)} if config_type else {}
        )
        raise UsageError(_PARAMETER_NAME.sub(lambda match: flags.get(match[0], match[0]), str(error))) from error


def is_out_of_memory(error: Exception) -> bool:
    # The messages of pcclean's own errors and of file errors contain arbitrary file names.
    if isinstance(error, PccleanError) or getattr(error, "filename", None):
        return False
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY_MESSAGE.search(str(error)))


def describe_error(error: Exception) -> str:
    """Return the cause of `error` as one line."""
    if isinstance(error, PccleanError):
        return str(error)
    if is_out_of_memory(error):
        return "out of memory"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"unexpected {type(error).__name__}: {' '.join(str(error).split())}"
