"""Select the LAS point format for a cloud, and adapt its fields to the dimensions of that format."""

import struct
from dataclasses import replace

import laspy
import numpy as np

from pcclean.cloud import Header
from pcclean.field_names import HIGH_NOISE, LOW_NOISE, OUTLIER_FIELD, resolve_field_names
from pcclean.formats import DataLossWarning, WarningCallback
from pcclean.formats.conversion import convert_color_depth, get_color_field_names, is_scalar, make_unique_name
from pcclean.formats.intensity import infer_intensity_range, rescale_intensity
from pcclean.formats.las.dimensions import AXES, fits_dimension
from pcclean.formats.las.header import PROJECTION_USER_ID, WKT_KEY, LasHeader, Vlr
from pcclean.formats.precision import get_finite_range, get_max_magnitude, is_integer_in_range
from pcclean.storage.chunked import ChunkedArray, StoredCloud

type Fields = dict[str, ChunkedArray]

_MAX_INTENSITY = 65535
_DEGREES_PER_SCAN_ANGLE_STEP = 0.006
_UNCLASSIFIED = 1
# Week time exceeds one week in a flight that continues past the end of its week.
_MAX_WEEK_TIME = 8 * 86_400
# The maximum value of each dimension that point formats 6 and later widen or add.
_LEGACY_MAXIMA = {"classification": 31, "return_number": 7, "number_of_returns": 7, "overlap": 0, "scanner_channel": 0}
_COPC_POINT_FORMATS = {0: 6, 1: 6, 2: 7, 3: 7, 4: 6, 5: 7, 6: 6, 7: 7, 8: 8, 9: 6, 10: 8}
_BLOCK_SIZE_1_4, _IDENTIFICATION_BYTES, _GLOBAL_ENCODING_OFFSET, _MINOR_VERSION_OFFSET = 375, 94, 6, 25
_TIME_OFFSET_OFFSET = 391
_WKT_MASK, _TIME_OFFSET_MASK = 1 << 4, 1 << 6


def convert_to_las_schema(cloud: StoredCloud, warn: WarningCallback, *, allow_legacy: bool) -> tuple[LasHeader, Fields]:
    """Return a LAS 1.4 header for a non-LAS `cloud`, and its fields under standard dimension names where they fit.

    With `allow_legacy`, a cloud whose fields come from point formats 0 to 3 gets such a format again.
    """
    cloud = convert_color_depth(cloud, 16, warn)
    fields, resolved_names = dict(cloud.fields), resolve_field_names(cloud.fields)
    has_color = bool(get_color_field_names(cloud))
    if allow_legacy and _fits_legacy_format({name: fields[alias] for name, alias in resolved_names.items()}):
        format_id = 2 * has_color + ("gps_time" in resolved_names)
    else:
        format_id = 6 if not has_color else 8 if "nir" in resolved_names else 7
        if "scan_angle" not in resolved_names:
            _convert_scan_angle(fields, resolved_names.get("scan_angle_rank", ""))
    for dimension in laspy.PointFormat(format_id).dimensions:
        name = resolved_names.get(dimension.name, dimension.name)
        if name in fields and dimension.name not in AXES:
            _assign_dimension(fields, name, dimension, cloud.header, warn)
    _classify_outliers(fields, cloud)
    # Returns are numbered from 1, and readers filter on them.
    fields.setdefault("return_number", _make_constant_column(cloud, 1))
    fields.setdefault("number_of_returns", fields["return_number"])
    wkt = cloud.header.wkt if cloud.header else None
    header = LasHeader(
        format="las",
        minor_version=4,
        point_format=format_id,
        scales=(1e-3,) * 3,
        offsets=(0.0,) * 3,
        vlrs=(_make_wkt_vlr(wkt),) if wkt else (),
        has_standard_gps_time="gps_time" in fields and _is_standard_gps_time(fields["gps_time"]),
    )
    return header, fields


def convert_to_copc_schema(header: LasHeader, fields: Fields, warn: WarningCallback) -> tuple[LasHeader, Fields]:
    """Return `header` and `fields` in LAS 1.4 with point format 6, 7 or 8 and a WKT CRS, as COPC requires."""
    fields, format_id, vlrs = dict(fields), _COPC_POINT_FORMATS[header.point_format], header.vlrs
    if format_id != header.point_format:
        warn(f"point format {header.point_format} is written as {format_id}, which COPC supports")
    if header.point_format < 6 and "scan_angle" not in fields:
        _convert_scan_angle(fields, "scan_angle_rank")
    if header.wkt and not header.find_payloads(WKT_KEY):
        vlrs = (*(vlr for vlr in vlrs if vlr.key[0] != PROJECTION_USER_ID), _make_wkt_vlr(header.wkt))
    elif header.crs and not header.wkt:
        warn(
            DataLossWarning(f"the coordinate system ({header.crs}) cannot be converted to WKT, which COPC readers need")
        )
    block = bytearray(header.block[:_IDENTIFICATION_BYTES].ljust(_BLOCK_SIZE_1_4, b"\0"))
    (encoding,) = struct.unpack_from("<H", block, _GLOBAL_ENCODING_OFFSET)
    if header.minor_version >= 5 and encoding & _TIME_OFFSET_MASK and "gps_time" in fields:
        # LAS 1.5 states its offset from GPS time in millions of seconds; that of LAS 1.4 is 1e9 seconds.
        shift = struct.unpack_from("<H", header.block, _TIME_OFFSET_OFFSET)[0] * 1e6 - 1e9
        fields["gps_time"] = fields["gps_time"].map(lambda chunk: chunk + shift)
    struct.pack_into("<H", block, _GLOBAL_ENCODING_OFFSET, encoding & ~_TIME_OFFSET_MASK | _WKT_MASK)
    block[_MINOR_VERSION_OFFSET] = 4
    return replace(header, minor_version=4, point_format=format_id, vlrs=vlrs, block=bytes(block), padding=b""), fields


def are_outliers_classified(fields: Fields) -> bool:
    """Return whether every outlier has a noise class, so that the outlier field needs no extra byte."""
    if not all(name in fields and is_scalar(fields[name]) for name in (OUTLIER_FIELD, "classification")):
        return False
    chunks = zip(fields[OUTLIER_FIELD], fields["classification"], strict=True)
    return all(((flags == 0) | ((flags == 1) & _is_noise(classes))).all() for flags, classes in chunks)


def _fits_legacy_format(fields: Fields) -> bool:
    """Return whether the canonically named `fields` have a scan angle rank, and nothing that needs point format 6."""
    if "scan_angle_rank" not in fields or "nir" in fields:
        return False
    ranges = {name: (0, maximum) for name, maximum in _LEGACY_MAXIMA.items()} | {"scan_angle_rank": (-128, 127)}
    return all(
        is_integer_in_range(values, *ranges[name])
        for name, values in fields.items()
        if name in ranges and is_scalar(values)
    )


def _convert_scan_angle(fields: Fields, rank_name: str) -> None:
    """Replace the field `rank_name`, in degrees, with the scan angle of point formats 6 and later, if it is valid."""
    if rank_name not in fields or not is_scalar(fields[rank_name]):
        return
    angles = fields[rank_name].astype(np.float64).map(lambda chunk: np.rint(chunk / _DEGREES_PER_SCAN_ANGLE_STEP))
    if is_integer_in_range(angles, -30_000, 30_000):
        del fields[rank_name]
        fields["scan_angle"] = angles.astype(np.int16)


def _assign_dimension(
    fields: Fields,
    name: str,
    dimension: laspy.DimensionInfo,
    source_header: Header | None,
    warn: WarningCallback,
) -> None:
    """Rename the field `name` to `dimension`. Values that do not fit it are kept in original_<dimension>."""
    values = fields.pop(name)
    intensity_limits = source_header.intensity_limits if source_header else None
    is_intensity = dimension.name == "intensity" and is_scalar(values)
    if fits_dimension(dimension, values) and (not is_intensity or intensity_limits in (None, (0, _MAX_INTENSITY))):
        fields[dimension.name] = values
        return
    original_name = make_unique_name(f"original_{dimension.name}", fields)
    fields[original_name] = values
    if is_intensity:
        rescaled = rescale_intensity(values, infer_intensity_range(values, source_header), (0, _MAX_INTENSITY))
        fields["intensity"] = rescaled.map(np.rint).astype(np.uint16)
        warn(f"{name} is scaled to LAS's 0 to {_MAX_INTENSITY}, and its original values are kept in {original_name}")
    else:
        warn(f"{name} does not fit the LAS dimension of that name, and is kept in {original_name}")


def _classify_outliers(fields: Fields, cloud: StoredCloud) -> None:
    """Give flagged outliers a noise class. Assigned classes that this replaces are kept in original_classification."""
    flags = fields.get(OUTLIER_FIELD)
    if flags is None or not is_scalar(flags) or not is_integer_in_range(flags, 0, 1):
        return
    classes = fields.get("classification", _make_constant_column(cloud, 0))
    is_replaced = flags.map(lambda chunk, previous: (chunk != 0) & ~_is_noise(previous), classes)
    if any((previous[mask] > _UNCLASSIFIED).any() for mask, previous in zip(is_replaced, classes, strict=True)):
        fields[make_unique_name("original_classification", fields)] = classes.astype(np.uint8)
    fields["classification"] = is_replaced.map(lambda mask, previous: np.where(mask, LOW_NOISE, previous), classes)


def _is_noise(classes: np.ndarray) -> np.ndarray:
    return (classes == LOW_NOISE) | (classes == HIGH_NOISE)


def _is_standard_gps_time(times: ChunkedArray) -> bool:
    """Return whether `times` cannot be seconds of a week, which makes them adjusted standard GPS time."""
    return get_max_magnitude(times) > _MAX_WEEK_TIME or get_finite_range(times)[0] < 0


def _make_wkt_vlr(wkt: str) -> Vlr:
    return Vlr(*WKT_KEY, b"", wkt.encode() + b"\0")


def _make_constant_column(cloud: StoredCloud, value: int) -> ChunkedArray:
    return cloud.positions.map(lambda chunk: np.full(len(chunk), value, np.uint8))
