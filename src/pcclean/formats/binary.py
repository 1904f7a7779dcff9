"""Random access to an input's bytes, and fixed-size binary records."""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pcclean.errors import FormatError
from pcclean.storage import chunked
from pcclean.storage.chunked import ArrayOrChunked, get_chunk_row_count, iter_row_chunks
from pcclean.storage.temporary import open_temporary_file, wrap_temporary_file_errors

_BLOCK_BYTES = 1 << 20


class ByteSource:
    """A seekable stream that supports slicing like `bytes`. `path` is its file, or None for any other stream."""

    def __init__(self, stream: BinaryIO, path: Path | None = None) -> None:
        self._stream = stream
        self._size = stream.seek(0, io.SEEK_END)
        self.path = path

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, byte_range: slice) -> bytes:
        start, stop, _ = byte_range.indices(self._size)
        data = self.get_stream_at(start).read(max(0, stop - start))
        if len(data) < stop - start:
            raise OSError("the file was truncated during the read")
        return data

    def get_stream_at(self, offset: int) -> BinaryIO:
        """Return the underlying stream, positioned at `offset`. The next slice moves that position."""
        self._stream.seek(offset)
        return self._stream

    def iter_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """Iterate over the bytes from `start` to `stop` in blocks of bounded size."""
        stop = self._size if stop is None else stop
        return (self[offset : min(offset + _BLOCK_BYTES, stop)] for offset in range(start, stop, _BLOCK_BYTES))


@contextmanager
def open_source(source: str | PathLike[str] | BinaryIO, in_memory: bool) -> Iterator[ByteSource]:
    """Open a path, or the remainder of a stream, for random access.

    A pipe is copied first: to a temporary file if it exceeds one chunk, unless `in_memory` is set.
    """
    with ExitStack() as stack:
        path = Path(source) if isinstance(source, str | PathLike) else None
        stream = stack.enter_context(Path(source).open("rb")) if isinstance(source, str | PathLike) else source
        # Other streams, such as gzip's, may implement seek by reading from the start again.
        if isinstance(stream, io.BufferedReader | io.BytesIO) and stream.seekable() and not stream.tell():
            yield ByteSource(stream, path)
            return
        copy = io.BytesIO() if in_memory else stack.enter_context(open_temporary_file(chunked.CHUNK_BYTES))
        while block := stream.read(_BLOCK_BYTES):
            with wrap_temporary_file_errors():
                copy.write(block)
                copy.flush()
        yield ByteSource(copy)


def require_records(available_bytes: int, record_bytes: int, record_count: int, label: str) -> None:
    """Raise FormatError if `record_count` records exceed `available_bytes`, so a corrupt count allocates nothing."""
    available_count = max(0, available_bytes) // record_bytes
    if record_count > available_count:
        raise make_count_error(record_count, available_count, label)


def read_records(source: ByteSource, start: int, dtype: np.dtype, record_count: int, label: str) -> np.ndarray:
    """Read `record_count` records of `dtype` from offset `start`. `label` names them in an error."""
    require_records(len(source) - start, dtype.itemsize, record_count, label)
    return np.frombuffer(source[start : start + record_count * dtype.itemsize], dtype, record_count)


def iter_record_chunks(
    source: ByteSource, start: int, dtype: np.dtype, record_count: int, label: str
) -> Iterator[np.ndarray]:
    """Yield the records that `read_records` would return, in at least one chunk."""
    require_records(len(source) - start, dtype.itemsize, record_count, label)
    chunk_rows = get_chunk_row_count(dtype.itemsize)
    for index in range(0, record_count or 1, chunk_rows):
        yield read_records(source, start + index * dtype.itemsize, dtype, min(chunk_rows, record_count - index), label)


def make_count_error(declared_count: int, actual_count: int, label: str) -> FormatError:
    cause = "truncated file or invalid header" if declared_count > actual_count else "invalid header"
    return FormatError(f"{cause}: the header declares {declared_count} {label} but the file holds {actual_count}")


def require_end(source: ByteSource, start: int, stop: int, declared_count: int, label: str) -> None:
    """Raise FormatError unless `start` to `stop` is padding: other bytes are records that `declared_count` omits."""
    if any(block.strip(b"\0\r\n\t \x1a") for block in source.iter_blocks(start, stop)):
        raise FormatError(f"invalid header: {stop - start} more bytes follow the {declared_count} declared {label}")


def to_native_byte_order(values: np.ndarray) -> np.ndarray:
    """Return a contiguous, writable copy of `values` in native byte order."""
    return values.astype(values.dtype.newbyteorder("="), order="C")


def make_record_dtype(columns: Sequence[tuple[np.dtype, tuple[int, ...]]]) -> np.dtype:
    """Return a packed structured dtype for `columns` of (dtype, shape), with each field named by its index."""
    return np.dtype([(str(index), dtype, shape) for index, (dtype, shape) in enumerate(columns)])


def pack_records(columns: Sequence[ArrayOrChunked], dtypes: Sequence[np.dtype]) -> Iterator[bytes]:
    """Yield the rows of `columns`, cast to `dtypes`, as blocks of packed records."""
    record_dtype = make_record_dtype([(dtype, values.shape[1:]) for dtype, values in zip(dtypes, columns, strict=True)])
    for chunks in iter_row_chunks(columns):
        records = np.empty(len(chunks[0]), record_dtype)
        for index, values in enumerate(chunks):
            records[str(index)] = values
        yield records.tobytes()
