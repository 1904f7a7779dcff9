"""Map a cloud's fields to and from the dimensions of a LAS point format."""

from collections.abc import Iterator

import laspy
import numpy as np

from pcclean.errors import FormatError
from pcclean.formats.binary import make_record_dtype
from pcclean.formats.conversion import (
    is_scalar,
)
from pcclean.formats.precision import can_cast_exactly, is_integer_in_range
from pcclean.storage.chunked import ChunkedArray, get_chunk_row_count, iter_row_chunks

AXES = ("X", "Y", "Z")


def read_standard_dimensions(
    records: np.ndarray, point_format: laspy.PointFormat
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Return the int32 coordinates and the other standard dimensions of uint8 `records` (N, record_bytes)."""
    array = records[:, : point_format.size].view(point_format.dtype())[:, 0]
    points = laspy.PackedPointRecord(array, point_format)
    fields = {name: np.array(points[name]) for name in point_format.dimension_names if name not in AXES}
    return [array[axis] for axis in AXES], fields


def pack_points(
    quantized: list[ChunkedArray], fields: dict[str, ChunkedArray], format_id: int, extra_columns: list[ChunkedArray]
) -> tuple[laspy.PointFormat, Iterator[laspy.PackedPointRecord]]:
    """Return point format `format_id` extended by the bytes of `extra_columns`, and the packed points in chunks."""
    point_format = laspy.PointFormat(format_id)
    columns = dict(zip(AXES, quantized, strict=True))
    for dimension in point_format.dimensions:
        if dimension.name in fields and dimension.name not in AXES and len(quantized[0]):
            # laspy would wrap values that do not fit.
            if not fits_dimension(dimension, fields[dimension.name]):
                raise FormatError(f"{dimension.name} has values outside the range of LAS point format {format_id}")
            columns[dimension.name] = fields[dimension.name].astype(dimension.dtype or np.uint8)
    extra_dtype = make_record_dtype([(values.dtype, values.shape[1:]) for values in extra_columns])
    if point_format.size + extra_dtype.itemsize > 65535:
        raise FormatError("LAS supports at most 65535 bytes per point")
    if extra_byte_count := extra_dtype.itemsize:
        point_format.add_extra_dimension(
            laspy.ExtraBytesParams("extra", f"{extra_byte_count}u1" if extra_byte_count > 1 else "u1")
        )

    def pack_chunk(chunks: list[np.ndarray]) -> laspy.PackedPointRecord:
        points = laspy.PackedPointRecord.zeros(len(chunks[0]), point_format)
        for name, values in zip(columns, chunks, strict=False):
            points[name] = values
        if extra_byte_count:
            extra = points.array.view(np.uint8).reshape(len(points), -1)[:, -extra_byte_count:].view(extra_dtype)[:, 0]
            for index, values in enumerate(chunks[len(columns) :]):
                extra[str(index)] = values
        return points

    return point_format, map(
        pack_chunk, iter_row_chunks([*columns.values(), *extra_columns], get_chunk_row_count(point_format.size))
    )


def fits_dimension(dimension: laspy.DimensionInfo, values: ChunkedArray) -> bool:
    if not is_scalar(values):
        return False
    return (
        can_cast_exactly(values, dimension.dtype)
        if dimension.dtype
        else is_integer_in_range(values, 0, 2**dimension.num_bits - 1)
    )
