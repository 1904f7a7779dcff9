"""The byte layout of a LAS file. Every count is validated against the file size before use."""

import io
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import BinaryIO

import laspy
import numpy as np
from laspy.header import GpsTimeType

from pcclean import __version__
from pcclean.errors import FormatError
from pcclean.formats.binary import ByteSource, iter_record_chunks, make_count_error, require_end, require_records
from pcclean.formats.las.compression import decompress_points, write_points
from pcclean.formats.las.header import COPC_INFO_KEY, LASZIP_KEY, WAVEFORMS_KEY, LasHeader, Vlr
from pcclean.storage.temporary import open_temporary_file, wrap_temporary_file_errors

# Byte offsets in the header block.
_GLOBAL_ENCODING_OFFSET, _MINOR_VERSION_OFFSET, _HEADER_SIZE_OFFSET = 6, 25, 94
_VLR_COUNT_OFFSET, _LEGACY_COUNTS_OFFSET, _SCALES_OFFSET = 100, 107, 131
_WAVEFORM_START_OFFSET, _EVLR_START_OFFSET, _GPS_TIME_OFFSET = 227, 235, 391
# The size of the header block, indexed by minor version.
_BLOCK_SIZES = (227, 227, 227, 235, 375, 393)
_COMPRESSED_MASK = 0xC0
_INTERNAL_WAVEFORMS_MASK = 0b10


def read_file(source: ByteSource) -> tuple[LasHeader, Iterator[np.ndarray]]:
    """Return the header of `source`, and its point records in at least one uint8 chunk (N, record_bytes)."""
    data = source[: _BLOCK_SIZES[-1]]
    if len(data) < _BLOCK_SIZES[0]:
        raise FormatError("truncated file: the header is incomplete")
    minor_version = data[_MINOR_VERSION_OFFSET]
    if data[_MINOR_VERSION_OFFSET - 1] != 1 or minor_version >= len(_BLOCK_SIZES):
        raise FormatError(f"LAS {data[_MINOR_VERSION_OFFSET - 1]}.{minor_version} is not a supported version")
    block_size, start, vlr_count, format_byte, record_bytes, point_count = struct.unpack_from(
        "<HIIBHI", data, _HEADER_SIZE_OFFSET
    )
    if not _BLOCK_SIZES[minor_version] <= block_size <= start <= len(source):
        raise FormatError(f"truncated file or invalid header: point data offset {start} is out of range")
    point_format = format_byte & ~_COMPRESSED_MASK
    if point_format not in laspy.supported_point_formats() or record_bytes < laspy.PointFormat(point_format).size:
        raise FormatError(f"invalid header: there is no point format {point_format} of {record_bytes} bytes")
    scales_and_offsets = struct.unpack_from("<6d", data, _SCALES_OFFSET)
    if not all(abs(value) < 1e100 for value in scales_and_offsets) or min(map(abs, scales_and_offsets[:3])) < 1e-100:
        raise FormatError(f"invalid header: scales {scales_and_offsets[:3]}, offsets {scales_and_offsets[3:]}")
    vlrs, padding_start = _read_vlrs(source, block_size, start, vlr_count, is_extended=False)

    end, evlr_count = len(source), 0
    if minor_version >= 4:
        end, evlr_count, point_count_64 = struct.unpack_from("<QIQ", data, _EVLR_START_OFFSET)
        point_count = point_count_64 or point_count
    if minor_version >= 3 and not evlr_count:
        (end,) = struct.unpack_from("<Q", data, _WAVEFORM_START_OFFSET)
        evlr_count = int(end > 0 and bool(data[_GLOBAL_ENCODING_OFFSET] & _INTERNAL_WAVEFORMS_MASK))
    if evlr_count and end < start:
        raise FormatError(f"invalid header: EVLR offset {end} precedes point data offset {start}")
    vlrs += _read_vlrs(source, end, len(source), evlr_count, is_extended=True)[0]
    end = end if evlr_count else len(source)

    is_copc = any(vlr.key == COPC_INFO_KEY for vlr in vlrs)
    header = LasHeader(
        format=("copc" if is_copc else "laz") if format_byte & _COMPRESSED_MASK else "las",
        minor_version=minor_version,
        point_format=point_format,
        scales=scales_and_offsets[:3],
        offsets=scales_and_offsets[3:],
        vlrs=tuple(vlrs),
        block=source[:block_size],
        padding=source[padding_start:start],
    )
    if format_byte & _COMPRESSED_MASK:
        chunks = decompress_points(source, start, end, header, point_count, record_bytes)
    else:
        require_records(end - start, record_bytes, point_count, "points")
        if end - start - point_count * record_bytes >= record_bytes:
            require_end(source, start + point_count * record_bytes, end, point_count, "points")
        chunks = iter_record_chunks(source, start, np.dtype((np.uint8, record_bytes)), point_count, "points")
    return replace(header, vlrs=tuple(vlr for vlr in vlrs if vlr.key != LASZIP_KEY)), chunks


def write_las(
    stream: BinaryIO,
    header: LasHeader,
    point_format: laspy.PointFormat,
    points: Iterable[laspy.PackedPointRecord],
    *,
    compress: bool,
) -> tuple[LasHeader, laspy.LasHeader]:
    """Write all but the EVLRs to `stream`. Return `header` with every written record, and the written header block."""
    written_header = write_points(stream, make_laspy_header(header, point_format), points, compress)
    # laspy adds the LASzip VLR, so this entry is only counted.
    return replace(header, vlrs=(Vlr(*LASZIP_KEY, b"", b""),) * compress + header.vlrs), written_header


def encode_file(
    write_body: Callable[[BinaryIO], tuple[LasHeader, laspy.LasHeader]], *, in_memory: bool
) -> Iterator[bytes]:
    """Yield the file that `write_body` writes, like `write_las`. It is buffered: its header depends on all points."""
    with nullcontext(io.BytesIO()) if in_memory else open_temporary_file() as stream:
        with wrap_temporary_file_errors():
            header, written_header = write_body(stream)
            file = ByteSource(stream)
        block = bytearray(file[: _BLOCK_SIZES[header.minor_version]])
        struct.pack_into("<I", block, _VLR_COUNT_OFFSET, sum(not vlr.is_extended for vlr in header.vlrs))
        _restore_header_fields(block, header, written_header)
        evlr_blocks = _encode_evlrs(block, len(file), header)
        yield bytes(block)
        yield from file.iter_blocks(len(block))
        yield from evlr_blocks


def make_laspy_header(header: LasHeader, point_format: laspy.PointFormat) -> laspy.LasHeader:
    # LAS 1.0 to 1.2 share one layout, so laspy writes 1.2 and _restore_header_fields restores the version.
    minor_version = max(header.minor_version, 2)
    laspy_header = laspy.LasHeader(version=f"1.{minor_version}", point_format=6 if minor_version >= 4 else 0)
    try:
        laspy_header.point_format = point_format
    except laspy.LaspyException as error:
        raise FormatError(f"LAS 1.{header.minor_version} does not allow point format {header.point_format}") from error
    laspy_header.vlrs.clear()
    laspy_header.scales, laspy_header.offsets = np.array(header.scales), np.array(header.offsets)
    laspy_header.generating_software = f"pcclean {__version__}"
    laspy_header.global_encoding.wkt = True
    laspy_header.global_encoding.gps_time_type = GpsTimeType(int(header.has_standard_gps_time))
    laspy_header.extra_header_bytes = header.block[_BLOCK_SIZES[minor_version] :]
    laspy_header.extra_vlr_bytes = b"".join(vlr.encode() for vlr in header.vlrs if not vlr.is_extended) + header.padding
    return laspy_header


def _read_vlrs(source: ByteSource, start: int, end: int, vlr_count: int, is_extended: bool) -> tuple[list[Vlr], int]:
    """Return `vlr_count` records read between `start` and `end`, and the offset after the last one."""
    header_struct = Vlr.get_header_struct(is_extended)
    vlrs: list[Vlr] = []
    for _ in range(vlr_count):
        payload_start = start + header_struct.size
        fields = header_struct.unpack(source[start:payload_start]) if payload_start <= end else (0,) * 5
        reserved, user_id, record_id, payload_bytes, description = fields
        start = payload_start + payload_bytes
        if start > end:
            raise make_count_error(vlr_count, len(vlrs), "EVLRs" if is_extended else "VLRs")
        vlrs.append(Vlr(user_id, record_id, description, source[payload_start:start], is_extended, reserved))
    return vlrs, start


def _restore_header_fields(block: bytearray, header: LasHeader, written_header: laspy.LasHeader) -> None:
    """Restore the source's IDs, version, names and date in `block`, and the legacy point counts if it had them."""
    if not header.block:
        return
    block[:_HEADER_SIZE_OFFSET] = header.block[:_HEADER_SIZE_OFFSET]
    if header.minor_version >= 5:
        block[_GPS_TIME_OFFSET : _GPS_TIME_OFFSET + 2] = header.block[_GPS_TIME_OFFSET : _GPS_TIME_OFFSET + 2]
    if (
        header.minor_version >= 4
        and any(header.block[_LEGACY_COUNTS_OFFSET : _LEGACY_COUNTS_OFFSET + 4])
        and written_header.point_count < 2**32
    ):
        counts_by_return = written_header.number_of_points_by_return[:5]
        struct.pack_into("<6I", block, _LEGACY_COUNTS_OFFSET, written_header.point_count, *counts_by_return)


def _encode_evlrs(block: bytearray, file_size: int, header: LasHeader) -> list[bytes]:
    """Return the encoded EVLRs to append at offset `file_size`, and write their offsets into `block`."""
    evlrs = [vlr for vlr in header.vlrs if vlr.is_extended]
    if evlrs and header.minor_version >= 4:
        struct.pack_into("<QI", block, _EVLR_START_OFFSET, file_size, len(evlrs))
    encoded: list[bytes] = []
    for vlr in evlrs:
        if vlr.key == WAVEFORMS_KEY or header.minor_version == 3:
            struct.pack_into("<Q", block, _WAVEFORM_START_OFFSET, file_size + sum(map(len, encoded)))
        encoded.append(vlr.encode())
    return encoded
