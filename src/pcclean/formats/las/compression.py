"""Compress and decompress LAZ with lazrs, which is faster, or with LASzip where lazrs is incorrect."""

import struct
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, BinaryIO

import laspy
import laszip
import lazrs
import numpy as np

from pcclean.errors import FormatError
from pcclean.formats.binary import ByteSource, make_count_error
from pcclean.formats.las.header import LASZIP_KEY, LasHeader
from pcclean.storage.chunked import get_chunk_row_count

# lazrs corrupts the waveform fields of these point formats if a file has several scanner channels.
_LAZRS_CORRUPTED_FORMATS = (9, 10)
# lazrs labels the waveform fields of these in a way that LASzip, and so most other programs, rejects.
_LAZRS_MISLABELED_FORMATS = (4, 5)
_UNCHUNKED, _LAYERED = 1, 3
# The number of compression layers by point format. Each extra byte adds one.
_LAYER_COUNTS = {6: 9, 7: 10, 8: 11, 9: 10, 10: 12}
# An upper bound on the bytes that the arithmetic decoder leaves unread at the end of a chunk.
_MAX_UNREAD_BYTES = 16
_VARIABLE_CHUNK_SIZE = 2**32 - 1
_MAX_BUFFER_BYTES = 1 << 26
_ITEMS_OFFSET = 34
# lazrs decodes only these versions of the items of a chunked file, apart from waveform packets, which have only one.
_LAZRS_ITEM_VERSIONS = (2, 3)
_WAVE_PACKET_ITEM = 9


def write_points(
    stream: BinaryIO, laspy_header: laspy.LasHeader, chunks: Iterable[laspy.PackedPointRecord], compress: bool
) -> laspy.LasHeader:
    """Write `chunks` to `stream` as a LAS or LAZ file, and return the written header, which has the point counts."""
    needs_laszip = laspy_header.point_format.id in (*_LAZRS_CORRUPTED_FORMATS, *_LAZRS_MISLABELED_FORMATS)
    backend = None if not compress else laspy.LazBackend.Laszip if needs_laszip else laspy.LazBackend.LazrsParallel
    with open_compressor_thread() as call:
        writer = call(laspy.LasWriter, stream, laspy_header, do_compress=compress, laz_backend=backend, closefd=False)
        for chunk in chunks:
            call(writer.write_points, chunk)
        call(writer.close)
    return writer.header


@contextmanager
def open_compressor_thread() -> Iterator[Callable[..., Any]]:
    """Yield a function that calls its first argument with the others in a thread, and waits for the result.

    SIGINT is handled in the main thread, where the compressors would report it as a stream error.
    """
    try:
        with ThreadPoolExecutor(1) as executor:
            yield lambda *arguments, **options: executor.submit(*arguments, **options).result()
    except (lazrs.LazrsError, laszip.LaszipError) as error:
        # The compressors fail only on a stream error, and they discard its cause.
        raise OSError("writing the compressed points failed") from error


def decompress_points(
    source: ByteSource, start: int, end: int, header: LasHeader, point_count: int, record_bytes: int
) -> Iterator[np.ndarray]:
    """Yield the point records between offsets `start` and `end` in at least one uint8 chunk (N, `record_bytes`)."""
    laszip_vlr = b"".join(header.find_payloads(LASZIP_KEY)[:1])
    if len(laszip_vlr) < _ITEMS_OFFSET:
        raise FormatError("corrupt file: the points are compressed, but the LASzip VLR is missing")
    with _wrap_decompression_errors(point_count):
        decoder = _make_decoder(source, start, end, laszip_vlr, header.point_format, point_count, record_bytes)
    chunk_rows = get_chunk_row_count(record_bytes)
    for index in range(0, point_count or 1, chunk_rows):
        records = np.empty(min(chunk_rows, point_count - index) * record_bytes, np.uint8)
        if point_count:
            with _wrap_decompression_errors(point_count):
                decoder(records)
        yield records.reshape(-1, record_bytes)


@contextmanager
def _wrap_decompression_errors(point_count: int) -> Iterator[None]:
    try:
        yield
    except FormatError, MemoryError, KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # A panic in lazrs is not an Exception.
        raise FormatError(
            f"truncated or corrupt file: {point_count} points cannot be decompressed ({error})"
        ) from error


def _make_decoder(
    source: ByteSource, start: int, end: int, laszip_vlr: bytes, point_format: int, point_count: int, record_bytes: int
) -> Callable[[np.ndarray], None]:
    """Return a function that fills a buffer with the next point records."""
    if struct.unpack_from("<H", laszip_vlr)[0] == _UNCHUNKED:
        return laszip.LasUnZipper(source.get_stream_at(0)).decompress_into
    if not point_count and end - start <= 16:
        return lambda buffer: None
    if lazrs.LazVlr(laszip_vlr).item_size() != record_bytes:
        raise FormatError("corrupt file: the header and the LASzip VLR disagree on the point record length")
    max_chunk_points = _validate_chunk_table(source, start, end, laszip_vlr, point_format, point_count, record_bytes)
    if (point_format in _LAZRS_CORRUPTED_FORMATS or not _can_lazrs_decode(laszip_vlr)) and point_count:
        return laszip.LasUnZipper(source.get_stream_at(0)).decompress_into
    # The parallel decoder allocates a buffer for an entire chunk.
    decoder = (
        lazrs.ParLasZipDecompressor
        if max_chunk_points * record_bytes <= _MAX_BUFFER_BYTES
        else lazrs.LasZipDecompressor
    )
    return decoder(source.get_stream_at(start), laszip_vlr).decompress_many


def _can_lazrs_decode(laszip_vlr: bytes) -> bool:
    (item_count,) = struct.unpack_from("<H", laszip_vlr, _ITEMS_OFFSET - 2)
    items = struct.iter_unpack("<3H", laszip_vlr[_ITEMS_OFFSET : _ITEMS_OFFSET + 6 * item_count])
    return all(version in _LAZRS_ITEM_VERSIONS or item_type == _WAVE_PACKET_ITEM for item_type, _, version in items)


def _validate_chunk_table(
    source: ByteSource, start: int, end: int, laszip_vlr: bytes, point_format: int, point_count: int, record_bytes: int
) -> int:
    """Validate `point_count` against the chunk table, and return the point count of the largest chunk."""
    table_offset = struct.unpack("<q", source[start : start + 8])[0] if start + 8 <= end else end
    if table_offset == -1:
        # A writer that could not seek stores the table's offset at the end of the file.
        (table_offset,) = struct.unpack("<q", source[-8:])
    if (
        not start < table_offset <= end - 8
        or struct.unpack("<4xI", source[table_offset : table_offset + 8])[0]
        > 1 + (table_offset - start) // record_bytes
    ):
        raise FormatError("truncated or corrupt file: the LAZ chunk table is missing")
    chunks = lazrs.read_chunk_table(source.get_stream_at(start), lazrs.LazVlr(laszip_vlr))
    if sum(length for _, length in chunks) > table_offset - start:
        raise FormatError("truncated or corrupt file: the LAZ chunks exceed the file size")
    ends = start + 8 + np.cumsum([length for _, length in chunks], dtype=np.int64)
    # An empty file may still have one chunk, too short for a point.
    nonempty_chunks = [
        (chunk_points, range(stop - length, stop))
        for (chunk_points, length), stop in zip(chunks, ends, strict=True)
        if length >= record_bytes
    ]
    counts = [chunk_points for chunk_points, _ in nonempty_chunks]
    if struct.unpack_from("<H", laszip_vlr)[0] == _LAYERED:
        counts = [_read_layered_point_count(source, chunk, point_format, record_bytes) for _, chunk in nonempty_chunks]
    elif nonempty_chunks and struct.unpack_from("<I", laszip_vlr, 12)[0] != _VARIABLE_CHUNK_SIZE:
        # With a fixed chunk size, the table does not store the point count of the last chunk.
        preceding_count = sum(counts[:-1])
        if not preceding_count < point_count <= sum(counts) or _has_more_points(
            source, nonempty_chunks[-1][1], laszip_vlr, point_count - preceding_count, record_bytes
        ):
            raise FormatError(f"invalid header: the LAZ chunks do not contain the {point_count} points declared")
        counts[-1] = point_count - preceding_count
    if sum(counts) != point_count:
        raise make_count_error(point_count, sum(counts), "points")
    return max((chunk_points for chunk_points, _ in nonempty_chunks), default=0)


def _read_layered_point_count(source: ByteSource, chunk: range, point_format: int, record_bytes: int) -> int:
    """Return the point count of a `chunk` (formats 6 to 10). Validate its layer sizes, or lazrs may abort."""
    layer_count = _LAYER_COUNTS[point_format] + record_bytes - laspy.PointFormat(point_format).size
    point_count, *lengths = struct.unpack(
        f"<{1 + layer_count}I",
        source[chunk.start + record_bytes : min(chunk.stop, chunk.start + record_bytes + 4 * (1 + layer_count))],
    )
    if sum(lengths) > len(chunk):
        raise FormatError("corrupt file: a compressed chunk is shorter than its layers")
    return int(point_count)


def _has_more_points(source: ByteSource, chunk: range, laszip_vlr: bytes, point_count: int, record_bytes: int) -> bool:
    """Return whether `point_count` points decode without the last bytes of `chunk`, which implies that it has more."""
    if len(chunk) <= record_bytes + _MAX_UNREAD_BYTES or point_count * record_bytes > _MAX_BUFFER_BYTES:
        return False
    if not _can_lazrs_decode(laszip_vlr):
        return False
    truncated = source[chunk.start : chunk.stop - _MAX_UNREAD_BYTES]
    try:
        lazrs.decompress_points_with_chunk_table(
            truncated, laszip_vlr, bytearray(point_count * record_bytes), [(point_count, len(truncated))]
        )
    except lazrs.LazrsError:
        return False
    return True
