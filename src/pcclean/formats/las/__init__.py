"""LAS, LAZ and COPC. laspy packs and compresses the points; all other records are preserved byte for byte."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import laspy
import numpy as np

from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.field_names import OUTLIER_FIELD
from pcclean.formats import DataLossWarning, WarningCallback
from pcclean.formats.binary import ByteSource
from pcclean.formats.crs import apply_crs
from pcclean.formats.las.container import encode_file, read_file, write_las
from pcclean.formats.las.copc import write_copc
from pcclean.formats.las.dimensions import AXES, pack_points, read_standard_dimensions
from pcclean.formats.las.extra_bytes import pack_extra_dimensions, read_extra_dimensions, replace_no_data
from pcclean.formats.las.header import LasHeader
from pcclean.formats.las.quantization import quantize_positions
from pcclean.formats.las.schema import are_outliers_classified, convert_to_copc_schema, convert_to_las_schema
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder


def read(source: ByteSource, builder: StoredCloudBuilder, format: str | None, warn: WarningCallback) -> StoredCloud:
    header, chunks = read_file(source)
    point_format = laspy.PointFormat(header.point_format)
    for records in chunks:
        quantized, fields = read_standard_dimensions(records, point_format)
        extra_descriptors, extra_fields = read_extra_dimensions(records[:, point_format.size :], header, fields)
        positions = np.empty((len(records), 3))
        for axis in range(3):
            positions[:, axis] = quantized[axis] * header.scales[axis] + header.offsets[axis]
        builder.append(PointCloud(positions, fields | extra_fields))
    cloud = builder.build(apply_crs(replace(header, extra_descriptors=extra_descriptors), header.parse_crs_records()))
    extra_columns = {name: replace_no_data(cloud.fields[name], data) for name, data in extra_descriptors.items()}
    return replace(cloud, fields=cloud.fields | extra_columns)


def encode(cloud: StoredCloud, format: str, warn: WarningCallback) -> Iterator[bytes]:
    if not all(np.isfinite(chunk).all() for chunk in cloud.positions):
        input_count, cloud = len(cloud), cloud.drop_non_finite()
        omitted_count = input_count - len(cloud)
        warn(DataLossWarning(f"{format.upper()} does not support non-finite points: {omitted_count} are omitted"))
    if isinstance(cloud.header, LasHeader):
        header, fields = cloud.header.drop_spatial_index(warn, is_rebuilt=format == "copc"), dict(cloud.fields)
        if OUTLIER_FIELD not in header.extra_descriptors and are_outliers_classified(fields):
            del fields[OUTLIER_FIELD]
        if format == "copc":
            header, fields = convert_to_copc_schema(header, fields, warn)
    else:
        header, fields = convert_to_las_schema(cloud, warn, allow_legacy=format != "copc")
    if len(cloud) >= 2**32 and header.minor_version < 4:
        raise FormatError(f"LAS 1.{header.minor_version} supports at most {2**32 - 1} points, got {len(cloud)}")
    standard_names = set(laspy.PointFormat(header.point_format).dimension_names)
    header, quantized = quantize_positions(cloud, header, warn)
    extra_fields = {name: values for name, values in fields.items() if name not in standard_names or name in AXES}
    header, extra_columns = pack_extra_dimensions(
        extra_fields, header, standard_names, warn, is_processed=bool(cloud.tolerance)
    )
    point_format, points = pack_points(quantized, fields, header.point_format, extra_columns)
    write = (
        partial(write_copc, quantized=quantized) if format == "copc" else partial(write_las, compress=format == "laz")
    )
    yield from encode_file(lambda stream: write(stream, header, point_format, points), in_memory=cloud.is_in_memory)
