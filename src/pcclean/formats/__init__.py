"""Read and write point clouds. A format's module and its library are imported on first use."""

# Without this, `inspect.signature` would fail on the names that only type checkers import.
from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from itertools import chain
from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO

from pcclean.errors import FormatError
from pcclean.formats.registry import (
    FORMATS,
    Format,
    detect_format,
    get_format_by_extension,
    get_format_by_name,
    select_output_format,
)
from pcclean.storage.atomic import open_atomic

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from pcclean.cloud import PointCloud
    from pcclean.storage.chunked import StoredCloud

__all__ = ["DataLossWarning", "WarningCallback", "read", "read_stored", "write"]

WarningCallback = Callable[[str], None]
PathOrStream = str | PathLike[str] | BinaryIO
ColumnOption = str | Sequence[str | int] | None


class DataLossWarning(str):
    """A warning that content of the input is missing from the output. The commands print it even with --quiet."""


_MODULES_WITH_COLUMNS = ("text", "kitti", "npy")
_STANDARD_STREAM_LABELS = {"<stdin>": "standard input", "<stdout>": "standard output"}


def read(
    source: PathOrStream,
    *,
    format: str | None = None,
    columns: ColumnOption = None,
    note: WarningCallback | None = None,
) -> PointCloud:
    """Read a point cloud from `source`, a path or a binary stream, which may be a pipe.

    The file signature determines the format; `format` or the extension gives the expected one. `note` is called with
    a warning for any content that is skipped. `columns` selects x, y and z in text, KITTI and NumPy files; other
    formats ignore it. The message of a FormatError starts with the file name.
    """
    from pcclean.formats.ascii.source_text import detach_source_text

    with (
        _wrap_read_errors(source),
        _read_cloud(source, format, columns, note or _ignore_warning, in_memory=True) as cloud,
    ):
        return detach_source_text(cloud.materialize())


def read_stored(
    source: PathOrStream,
    *,
    format: str | None = None,
    columns: ColumnOption = None,
    note: WarningCallback | None = None,
) -> StoredCloud:
    """Read `source` like `read`, but in bounded memory. The caller must close the returned cloud."""
    with _wrap_read_errors(source):
        return _read_cloud(source, format, columns, note or _ignore_warning, in_memory=False)


def write(
    cloud: StoredCloud | PointCloud | ArrayLike,
    target: PathOrStream,
    *,
    format: str | None = None,
    note: WarningCallback | None = None,
) -> None:
    """Write `cloud`, or an (N, 3) array, atomically to a path, or to a binary stream, which may be a pipe.

    `format` defaults to that of the extension for a path, and to the cloud's source format for a stream. `note` is
    called with a warning for any content that the format does not support. A closed pipe raises BrokenPipeError.
    """
    from pcclean.cloud import as_cloud
    from pcclean.formats.conversion import prepare_for_format
    from pcclean.storage.chunked import StoredCloud

    stored = cloud if isinstance(cloud, StoredCloud) else StoredCloud.from_cloud(as_cloud(cloud))
    warn = note or _ignore_warning
    path = target if isinstance(target, str | PathLike) else None
    output_format = select_output_format(path, format, stored.header.format if stored.header else None)
    converted = prepare_for_format(stored, output_format, warn)
    with closing(_import_format_module(output_format).encode(converted, output_format.name, warn)) as blocks:
        try:
            # Encoders validate before their first block, so a pipe receives nothing from a rejected cloud.
            first_block = next(blocks)
        except FormatError as error:
            raise FormatError(f"{_get_label(target)}: {error}") from error
        _write_blocks(chain([first_block], blocks), target)


@contextmanager
def _wrap_read_errors(source: PathOrStream) -> Iterator[None]:
    import numpy as np

    try:
        # A signaling NaN is valid data in a file.
        with np.errstate(invalid="ignore"):
            yield
    except OSError as error:
        raise FormatError(f"{_get_label(source)}: cannot be read: {error.strerror or error}") from error
    except MemoryError as error:
        raise FormatError(f"{_get_label(source)}: not enough memory to read the file") from error
    except FormatError as error:
        raise FormatError(f"{_get_label(source)}: {error}") from error


def _read_cloud(
    source: PathOrStream, format_name: str | None, columns: ColumnOption, warn: WarningCallback, in_memory: bool
) -> StoredCloud:
    from pcclean.formats.binary import open_source
    from pcclean.storage.chunked import StoredCloudBuilder

    if format_name:
        expected: Format | None = get_format_by_name(format_name)
    else:
        expected = get_format_by_extension(source) if isinstance(source, str | PathLike) else None
    with StoredCloudBuilder(in_memory=in_memory) as builder, open_source(source, in_memory) as data:
        detected = detect_format(data, expected)
        format = detected or FORMATS["xyz"]
        options = {"columns": columns} if columns is not None and format.module in _MODULES_WITH_COLUMNS else {}
        cloud: StoredCloud = _import_format_module(format).read(
            data, builder, detected and detected.name, warn, **options
        )
        return cloud


def _write_blocks(blocks: Iterable[bytes], target: PathOrStream) -> None:
    if isinstance(target, str | PathLike):
        with open_atomic(target) as stream:
            stream.writelines(blocks)
        return
    try:
        for block in blocks:
            _write_all(memoryview(block), target)
        target.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FormatError(f"{_get_label(target)}: cannot be written: {error.strerror or error}") from error


def _write_all(remaining: memoryview, stream: BinaryIO) -> None:
    # An unbuffered stream may perform a partial write.
    while len(remaining):
        remaining = remaining[stream.write(remaining) :]


def _import_format_module(format: Format) -> ModuleType:
    return import_module(f"{__name__}.{format.module}")


def _get_label(file: PathOrStream) -> str:
    """Return the name of `file` for error messages."""
    if isinstance(file, str | PathLike):
        return str(file)
    name = getattr(file, "name", None)
    return _STANDARD_STREAM_LABELS.get(name, name) if isinstance(name, str) else "stream"


def _ignore_warning(message: str) -> None:
    """Discard `message`; the default for `note`."""
