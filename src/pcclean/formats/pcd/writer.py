"""Encode a cloud as PCD, in the encoding of its input file."""

import math
import struct
from collections.abc import Iterable, Iterator
from functools import partial

import lzf
import numpy as np
from pypcd4 import Encoding, MetaData

from pcclean.errors import FormatError
from pcclean.field_names import NORMAL_FIELDS, resolve_field_group
from pcclean.formats import WarningCallback
from pcclean.formats.ascii.formatter import Column, WriteDialect, encode_text, format_rows
from pcclean.formats.ascii.source_text import split_source_text
from pcclean.formats.binary import pack_records
from pcclean.formats.conversion import convert_color_depth, get_color_field_names, rename_fields, select_storable_fields
from pcclean.formats.pcd.colors import pack_colors, survives_float_text
from pcclean.formats.pcd.header import PACKED_COLOR_FIELDS, PADDING_FIELD, PcdHeader, find_field
from pcclean.formats.precision import select_position_decimals, select_position_dtype
from pcclean.storage.chunked import ChunkedArray, StoredCloud, split_columns

_PCL_NORMAL_FIELDS = ("normal_x", "normal_y", "normal_z")


def encode(cloud: StoredCloud, format: str, warn: WarningCallback) -> Iterator[bytes]:
    cloud, source_text = split_source_text(cloud)
    header = cloud.header if isinstance(cloud.header, PcdHeader) else PcdHeader(format="pcd")
    is_ascii = header.encoding == Encoding.ASCII
    columns = dict(zip(header.axis_names, cloud.axes, strict=True)) | _convert_to_pcl_fields(cloud, header, warn)
    columns = {name: columns[name] for name in (*header.dtypes, *columns) if name in columns}
    # PCL's point types read only float32 coordinates.
    requested_dtype = np.result_type(*(header.dtypes.get(axis, np.float32) for axis in header.axis_names))
    position_dtype = select_position_dtype(cloud, requested_dtype, warn, is_text=is_ascii)
    dtypes = [position_dtype if name in header.axis_names else values.dtype for name, values in columns.items()]
    color_name = find_field(columns, PACKED_COLOR_FIELDS)
    if is_ascii and color_name and columns[color_name].dtype == np.float32:
        if header.has_integer_colors:
            columns[color_name] = columns[color_name].map(lambda chunk: chunk.view(np.uint32))
        elif not survives_float_text(columns[color_name]):
            # PCL writes TYPE U for the same reason.
            columns[color_name] = columns[color_name].map(lambda chunk: chunk.view(np.uint32))
            dtypes[list(columns).index(color_name)] = np.dtype(np.uint32)
            source_text.pop(color_name, None)
    height = header.height if len(cloud) % header.height == 0 else 1
    metadata = MetaData.model_validate(
        {
            "fields": list(columns),
            "size": [dtype.itemsize for dtype in dtypes],
            "type": [dtype.kind.upper() for dtype in dtypes],
            "count": [values.shape[1] if values.ndim == 2 else 1 for values in columns.values()],
            "points": len(cloud),
            "width": len(cloud) // height,
            "height": height,
            "viewpoint": header.viewpoint,
            "data": header.encoding,
        }
    )
    dtypes = [dtype.newbyteorder("<") for dtype in dtypes]
    blocks: Iterable[bytes]
    if is_ascii:
        blocks = _format_points(cloud, columns, source_text, header)
    elif header.encoding == Encoding.BINARY:
        blocks = pack_records(list(columns.values()), dtypes)
    else:
        blocks = _compress_fields(list(columns.values()), dtypes)
    yield encode_text("".join(f"{comment}\n" for comment in header.comments) + metadata.compose_header())
    yield from blocks


def _compress_fields(columns: list[ChunkedArray], dtypes: list[np.dtype]) -> list[bytes]:
    """Compress `columns` in column-major order as a single LZF block, which must be built in memory."""
    columns = [values.astype(dtype) for values, dtype in zip(columns, dtypes, strict=True)]
    if sum(math.prod(values.shape) * values.dtype.itemsize for values in columns) >= 2**31:
        raise FormatError("compressed PCD supports at most 2 GB of point data: write PLY or LAZ instead")
    data = b"".join(chunk.tobytes() for values in columns for chunk in values)
    # LZF fails unless the output buffer is large enough for incompressible data.
    compressed = lzf.compress(data, len(data) + len(data) // 16 + 64) if data else b""
    return [struct.pack("<II", len(compressed), len(data)), compressed]


def _format_points(
    cloud: StoredCloud, columns: dict[str, ChunkedArray], source_text: dict[str, ChunkedArray], header: PcdHeader
) -> Iterator[bytes]:
    text_columns = []
    for name, values in columns.items():
        if name in header.axis_names:
            axis = header.axis_names.index(name)
            decimals = select_position_decimals(cloud, axis, header.decimals[axis], was_text=True)
            text_columns.append(Column(values, decimals))
        elif name in source_text and values.ndim == 1:
            text_columns.append(Column(values, source_text=source_text[name]))
        else:
            text_columns += map(Column, split_columns(values))
    return format_rows(text_columns, WriteDialect())


def _convert_to_pcl_fields(cloud: StoredCloud, header: PcdHeader, warn: WarningCallback) -> dict[str, ChunkedArray]:
    """Return the fields of `cloud` as PCL expects them: color packed into one field, and normals under PCL's names."""
    channels = [] if find_field(cloud.fields, PACKED_COLOR_FIELDS) else get_color_field_names(cloud)
    if not channels or channels[0] in header.dtypes:
        fields = select_storable_fields(cloud.fields, "iuf", "pcd", warn)
    else:
        fields = select_storable_fields(convert_color_depth(cloud, 8, warn).fields, "iuf", "pcd", warn)
        has_alpha = "alpha" in fields and fields["alpha"].dtype == np.uint8 and fields["alpha"].ndim == 1
        name = find_field(header.dtypes, PACKED_COLOR_FIELDS) or ("rgba" if has_alpha else "rgb")
        padding = cloud.positions.map(lambda chunk: np.full(len(chunk), header.color_padding_byte))
        red, *other_channels = (*map(fields.pop, channels), fields.pop("alpha") if has_alpha else padding)
        dtype = header.dtypes.get(name, np.dtype(np.uint32 if has_alpha else np.float32))
        fields[name] = red.map(partial(pack_colors, dtype=dtype), *other_channels)
    if not header.dtypes:
        pcl_names = dict(zip(resolve_field_group(NORMAL_FIELDS, fields), _PCL_NORMAL_FIELDS, strict=False))
        fields = {pcl_names.get(name, name): values for name, values in fields.items()}
    fields = {name: values for name, values in fields.items() if values.shape[1:] != (0,)}
    return rename_fields(
        fields, r"\s" if header.dtypes else r"[^A-Za-z0-9_.-]", (*header.axis_names, PADDING_FIELD), warn
    )
