"""KITTI and nuScenes `.bin` scans: rows of little-endian float32 without a header."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pcclean.cloud import Header
from pcclean.errors import FormatError
from pcclean.formats import DataLossWarning, WarningCallback
from pcclean.formats.binary import ByteSource, iter_record_chunks, pack_records
from pcclean.formats.column_option import ColumnOption, are_column_numbers, parse_columns
from pcclean.formats.conversion import is_scalar
from pcclean.formats.intensity import infer_intensity_range, rescale_intensity
from pcclean.formats.matrix import name_matrix_columns, split_matrix
from pcclean.formats.precision import compute_float32_error, get_finite_range, is_integer_in_range
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder

_DTYPE = np.dtype("<f4")
_KITTI_NAMES = ("x", "y", "z", "intensity")
_NUSCENES_NAMES = (*_KITTI_NAMES, "ring")
_SAMPLE_BYTES = 1 << 18
_MIN_SAMPLE_VALUES = 400
_MAX_ROW_LENGTH = 12
_MAX_RELATIVE_ERROR = 1e-5
"""The largest acceptable rounding error of float32, as a fraction of the cloud's extent."""


@dataclass(frozen=True, eq=False, kw_only=True)
class KittiHeader(Header):
    column_names: tuple[str, ...] = _KITTI_NAMES
    axes: tuple[int, ...] = (0, 1, 2)


def read(
    source: ByteSource,
    builder: StoredCloudBuilder,
    format: str | None,
    warn: WarningCallback,
    columns: ColumnOption | None = None,
) -> StoredCloud:
    entries = None if columns is None else parse_columns(columns)
    names = ("",) * len(entries) if entries and not are_column_numbers(entries) else _detect_columns(source)
    row_dtype = np.dtype([("values", _DTYPE, (len(names),))])
    if len(source) % row_dtype.itemsize:
        raise _make_layout_error(f"its {len(source)} bytes are not whole rows of {len(names)} float32 values")
    axes, column_names = name_matrix_columns(names, entries)
    header = KittiHeader(
        format="bin",
        is_float32=True,
        geographic_evidence=axes.geographic_evidence,
        column_names=column_names,
        axes=tuple(axes.indices),
    )
    chunks = iter_record_chunks(source, 0, row_dtype, len(source) // row_dtype.itemsize, "points")
    builder.extend(split_matrix(rows["values"], column_names, axes.indices) for rows in chunks)
    return builder.build(header)


def encode(cloud: StoredCloud, format: str, warn: WarningCallback) -> Iterator[bytes]:
    _require_float32_precision(cloud)
    header = cloud.header if isinstance(cloud.header, KittiHeader) else KittiHeader(format="bin")
    fields = {name: values for name, values in cloud.fields.items() if is_scalar(values)}
    if header is not cloud.header and "intensity" in fields:
        source_range = infer_intensity_range(fields["intensity"], cloud.header)
        fields["intensity"] = rescale_intensity(fields["intensity"], source_range, (0, 1))
        if source_range != (0, 1):
            warn(f"intensity is rescaled from {source_range[0]:g}..{source_range[1]:g} to KITTI's 0..1")
    field_names = [name for index, name in enumerate(header.column_names) if index not in header.axes]
    if omitted := [name for name in cloud.fields if name not in fields or name not in field_names]:
        warn(DataLossWarning(f"BIN has no column for {', '.join(omitted)}"))
    zeros = cloud.positions.map(lambda chunk: np.zeros(len(chunk), _DTYPE))
    columns = [
        cloud.axes[header.axes.index(index)] if index in header.axes else fields.get(name, zeros)
        for index, name in enumerate(header.column_names)
    ]
    yield b""
    yield from pack_records(columns, [_DTYPE] * len(columns))


def _detect_columns(source: ByteSource) -> tuple[str, ...]:
    """Return KITTI's or nuScenes's column names, and raise if the values repeat with another period."""
    sample = source[:_SAMPLE_BYTES]
    values = np.frombuffer(sample, _DTYPE, len(sample) // _DTYPE.itemsize).astype(np.float64)
    # Arbitrary bytes have exponents over the whole range of float32.
    if len(values) and np.mean(np.isfinite(values) & (np.abs(values) > 1e12)) > 0.1:
        raise FormatError("not a point cloud in BIN format: the data is not little-endian float32 coordinates")
    values = np.nan_to_num(values, posinf=0, neginf=0)
    period = 4
    if len(values) >= _MIN_SAMPLE_VALUES:
        # Values of one column are closer to each other than to those of other columns.
        differences = {lag: np.abs(values[lag:] - values[:-lag]).mean() for lag in range(3, _MAX_ROW_LENGTH + 1)}
        threshold = 1.1 * min(differences.values())
        if min(differences[4], differences[8]) > threshold:
            period = next(lag for lag, difference in differences.items() if difference <= threshold)
    rings = values[4::5]
    has_rings = len(source) % 20 == 0 and is_integer_in_range(rings, 0, 255)
    if has_rings and (period % 5 == 0 or len(source) % 16 or not is_integer_in_range(values, -np.inf, np.inf)):
        return _NUSCENES_NAMES
    if period % 4:
        raise _make_layout_error(f"its rows seem to have {period} values, not KITTI's 4")
    return _KITTI_NAMES


def _make_layout_error(cause: str) -> FormatError:
    return FormatError(
        f"truncated file or unknown layout: {cause}: name every column with --columns, such as x,y,z,intensity,time"
    )


def _require_float32_precision(cloud: StoredCloud) -> None:
    if cloud.header and cloud.header.is_float32:
        return
    scaled_axes = list(zip(cloud.axes, cloud.axis_scales, strict=True))
    error = max(compute_float32_error(values) * scale for values, scale in scaled_axes)
    extent = max(np.diff(get_finite_range(values)).item() * scale for values, scale in scaled_axes)
    if extent > 0 and error > max(cloud.tolerance / 2, _MAX_RELATIVE_ERROR * extent):
        raise FormatError(f"BIN stores float32, which would move points by up to {error:.2g}: write NPY, PLY or LAZ")
