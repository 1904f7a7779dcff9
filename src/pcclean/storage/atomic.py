"""Atomic file replacement."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pcclean.errors import FormatError
from pcclean.storage.temporary import PROC_FD_DIRECTORY


def path_exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, raise on ENAMETOOLONG, ELOOP and permission errors."""
    try:
        path.stat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a stream whose contents replace the file at `path` when the block exits without an exception.

    Until then an existing file is unchanged. An OSError is raised as a FormatError that names `path`.
    """
    try:
        target = Path(path)
        if path_exists(target) and not target.is_file():
            # A device or a named pipe cannot be replaced, only written to.
            with target.open("wb") as stream:
                yield stream
        else:
            with _open_staged(target.resolve()) as stream:
                yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        raise FormatError(f"{path}: cannot be written: {error.strerror or error}") from error


@contextmanager
def _open_staged(target: Path) -> Iterator[BinaryIO]:
    temporary_path = target.with_name(f".pcclean-{secrets.token_hex(8)}.tmp")
    anonymous_file = _open_anonymous_file(target.parent)
    try:
        with anonymous_file or temporary_path.open("x+b") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if anonymous_file and not path_exists(target):
                _link_anonymous_file(anonymous_file, target)
                return
            if anonymous_file:
                _link_anonymous_file(anonymous_file, temporary_path)
        if path_exists(target):
            temporary_path.chmod(stat.S_IMODE(target.stat().st_mode))
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _open_anonymous_file(directory: Path) -> BinaryIO | None:
    """Open an O_TMPFILE file in `directory`, which even SIGKILL cannot leak. Return None where that is unsupported."""
    if hasattr(os, "O_TMPFILE") and PROC_FD_DIRECTORY.is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    return None


def _link_anonymous_file(anonymous_file: BinaryIO, path: Path) -> None:
    # os.link follows the descriptor's symlink only if it is given a directory descriptor.
    directory_fd = os.open(PROC_FD_DIRECTORY, os.O_RDONLY)
    try:
        os.link(str(anonymous_file.fileno()), path, src_dir_fd=directory_fd)
    finally:
        os.close(directory_fd)
