"""Anonymous temporary files, which even SIGKILL cannot leak, and containers of objects stored in them."""

import os
import pickle
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self, cast

from pcclean.errors import PccleanError

PROC_FD_DIRECTORY = Path("/proc/self/fd")
_MAX_SPOOLED_BYTES = 1 << 24


@contextmanager
def wrap_temporary_file_errors() -> Iterator[None]:
    """Re-raise an OSError in the block as a PccleanError that names the temporary directory."""
    try:
        yield
    except OSError as error:
        raise PccleanError(
            f"cannot write to the temporary directory {tempfile.gettempdir()}: {error.strerror or error}: "
            "free disk space there, or set TMPDIR to a directory with enough space"
        ) from error


@contextmanager
def open_temporary_file(max_memory_bytes: int = 0) -> Iterator[BinaryIO]:
    """Open an anonymous temporary file, which stays in memory until it exceeds `max_memory_bytes`."""
    with wrap_temporary_file_errors():
        factory = (
            partial(tempfile.SpooledTemporaryFile, max_memory_bytes) if max_memory_bytes else tempfile.TemporaryFile
        )
        file = factory()
    try:
        yield cast(BinaryIO, file)
    finally:
        # close() retries the buffered write that failed on a full disk.
        with suppress(OSError):
            file.close()


@contextmanager
def open_temporary_path() -> Iterator[str]:
    """Yield the path of a temporary file, for a library that takes no stream. On Linux the file is still anonymous."""
    with ExitStack() as stack:
        if PROC_FD_DIRECTORY.is_dir():
            yield str(PROC_FD_DIRECTORY / str(stack.enter_context(open_temporary_file()).fileno()))
            return
        with wrap_temporary_file_errors():
            directory = stack.enter_context(tempfile.TemporaryDirectory())
        yield str(Path(directory, "file"))


class TemporaryStore:
    """A thread-safe, append-only store of pickled objects in a temporary file, keyed by byte offset.

    A store that is not closed explicitly is closed when it is garbage collected.
    """

    def __init__(self, *, spooled: bool = True) -> None:
        self._exit_stack, self._lock = ExitStack(), threading.Lock()
        self._file = self._exit_stack.enter_context(open_temporary_file(_MAX_SPOOLED_BYTES if spooled else 0))
        weakref.finalize(self, self._exit_stack.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._exit_stack.close()

    def put(self, item: object) -> int:
        """Append `item` and return its offset."""
        with self._lock, wrap_temporary_file_errors():
            offset = self._file.seek(0, os.SEEK_END)
            # Pickle is safe because no other user can open the file. Protocol 5 writes arrays without a copy.
            pickle.dump(item, self._file, protocol=5)
            self._file.flush()
        return offset

    def get(self, offset: int) -> Any:
        """Load the object that `put` stored at `offset`."""
        with self._lock, wrap_temporary_file_errors():
            self._file.seek(offset)
            return pickle.load(self._file)


class DiskList[Item]:
    """An append-only list whose items are in `store`, which other lists may share."""

    def __init__(self, store: TemporaryStore) -> None:
        self._store, self._offsets = store, array("q")

    def __iter__(self) -> Iterator[Item]:
        return map(self._store.get, self._offsets)

    def append(self, item: Item) -> None:
        self._offsets.append(self._store.put(item))
