"""Read the scans of an E57 file into one cloud in the file's coordinate frame."""

import math
import struct
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pye57 import libe57

from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.field_names import NORMAL_FIELDS, resolve_field_group
from pcclean.formats import WarningCallback
from pcclean.formats.binary import ByteSource, make_count_error
from pcclean.formats.conversion import make_unique_name
from pcclean.formats.crs import apply_crs, parse_crs_text
from pcclean.formats.e57.elements import Number, open_image_file, read_element
from pcclean.formats.e57.header import (
    CARTESIAN,
    COLORS,
    DIRECTION_FIELD,
    INVALID_STATES,
    SPHERICAL,
    E57Header,
    Limits,
    Scan,
)
from pcclean.formats.e57.limits import LIMIT_STRUCTURES, map_to_common_limits, unify_limits
from pcclean.formats.precision import can_cast_exactly, get_finite_range
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder, get_chunk_row_count
from pcclean.storage.temporary import TemporaryStore, open_temporary_path, wrap_temporary_file_errors

_MAX_BUFFER_ROWS = 1 << 18
_STATE_COLUMN = "/state"
"""The invalid state of the coordinates that each scan uses, while reading. No E57 name contains a slash."""
_ONLY_DIRECTION_IS_VALID = 1
_INVALID_FLAGS = dict.fromkeys(COLORS, "isColorInvalid") | {"intensity": "isIntensityInvalid"}


def read(source: ByteSource, builder: StoredCloudBuilder, format: str | None, warn: WarningCallback) -> StoredCloud:
    if len(source) < 48 or struct.unpack("<Q", source[16:24])[0] > len(source):
        raise FormatError("truncated file: it is shorter than its header declares")
    with _open_as_path(source) as path:
        try:
            with open_image_file(path, "r") as file:
                return _read_file(file, builder, warn)
        except libe57.E57Exception as error:
            raise FormatError(f"corrupt file: {str(error).strip().splitlines()[0]}") from error
        except KeyError as error:
            raise FormatError(f"corrupt file: the element {error.args[0]} is missing") from error
        except UnicodeDecodeError as error:
            raise FormatError("corrupt file: a string is not UTF-8") from error


@contextmanager
def _open_as_path(source: ByteSource) -> Iterator[str]:
    """Yield a path to the bytes of `source`: libE57Format reads only from a path that is encodable as UTF-8."""
    if source.path and str(source.path).isprintable():
        yield str(source.path)
        return
    with open_temporary_path() as path:
        with wrap_temporary_file_errors(), Path(path).open("wb") as copy:
            copy.writelines(source.iter_blocks())
        yield path


def _read_file(file: Any, builder: StoredCloudBuilder, warn: WarningCallback) -> StoredCloud:
    elements = read_element(file.root(), TemporaryStore())
    scans = [Scan(structure) for structure in elements.pop("data3D").children]
    names = _collect_field_names(scans, warn)
    scan_field = make_unique_name("scan", names) if len(scans) > 1 else None
    if scan_field:
        warn(f"{len(scans)} scans are merged at their registered poses; the field {scan_field} is the index of each")
    data_ranges: list[dict[str, Limits]] = [{} for _ in scans]
    # The library's reader must be closed before the file.
    with closing(_iter_chunks(file, scans, names, scan_field, data_ranges)) as chunks:
        builder.extend(chunks)
    cloud = _mask_invalid_points(builder.build())

    fields, limits = dict(cloud.fields), {}
    for name in LIMIT_STRUCTURES:
        common, scans = unify_limits(name, scans, data_ranges, warn)
        if common:
            limits[name] = common
        if common and scan_field and any(name in scan.limits for scan in scans):
            fields[name] = map_to_common_limits(name, fields[name], fields[scan_field], scans, common)
    for index, ranges in enumerate(data_ranges):
        if ranges.get(SPHERICAL[1], (0, 0))[1] > math.pi + 1e-3:
            scans[index] = replace(scans[index], min_azimuth=0.0)
    viewpoints = np.array([scan.get_viewpoint() for scan in scans])
    header = E57Header(
        format="e57",
        elements=elements,
        scans=tuple(scans),
        extensions={file.extensionsPrefix(index): file.extensionsUri(index) for index in range(file.extensionsCount())},
        limits=limits,
        intensity_limits=limits.get("intensity"),
        viewpoints=viewpoints if np.isfinite(viewpoints).any() else None,
        scan_field=scan_field,
    )
    return replace(
        cloud, fields=fields, header=apply_crs(header, [parse_crs_text(elements.get("coordinateMetadata", ""))])
    )


def _collect_field_names(scans: list[Scan], warn: WarningCallback) -> list[str]:
    for scan in scans:
        if unsupported := [name for name, element in scan.prototype.items() if not isinstance(element, Number)]:
            raise FormatError(f"non-numeric point fields are not supported: {', '.join(unsupported)}")
    names_by_scan = [[name for name in scan.element_names if name not in scan.coordinate_names] for scan in scans]
    names = list(dict.fromkeys(chain(*names_by_scan)))
    partial_names = [name for name in names if not all(name in scan_names for scan_names in names_by_scan)]
    if partial_names := [name for name in partial_names if name not in INVALID_STATES.values()]:
        warn(f"these fields are set to 0 in the scans that lack them: {', '.join(partial_names)}")
    return names


def _iter_chunks(
    file: Any, scans: list[Scan], names: list[str], scan_field: str | None, data_ranges: list[dict[str, Limits]]
) -> Generator[PointCloud]:
    """Yield the points of all `scans`, and record in `data_ranges` the ranges that their interpretation depends on."""
    has_states = any(name in names for name in INVALID_STATES.values())
    for scan_index, (scan, ranges) in enumerate(zip(scans, data_ranges, strict=True)):
        with closing(_read_columns(file, file.root()["data3D"][scan_index]["points"], scan)) as chunks:
            for columns in chunks:
                for name in (*LIMIT_STRUCTURES, SPHERICAL[1]):
                    if name in scan.prototype:
                        low, high = get_finite_range(_select_valid_values(scan, columns, name))
                        previous = ranges.get(name, (np.inf, -np.inf))
                        ranges[name] = min(low, previous[0]), max(high, previous[1])
                positions = _transform_to_file_frame(scan, columns)
                zeros = np.zeros(len(positions), np.uint8)
                fields = {name: _downcast(columns[name]) if name in columns else zeros for name in names}
                if has_states:
                    fields[_STATE_COLUMN] = fields.get(INVALID_STATES[scan.coordinate_names], zeros).copy()
                if scan_field:
                    fields[scan_field] = np.full(len(positions), scan_index, np.int32)
                yield PointCloud(positions, fields)


def _select_valid_values(scan: Scan, columns: dict[str, np.ndarray], name: str) -> np.ndarray:
    """Return the column `name` without the placeholders of invalid points, colors and intensities."""
    flag_names = (INVALID_STATES[scan.coordinate_names], _INVALID_FLAGS.get(name))
    flags = [columns[flag_name] for flag_name in flag_names if flag_name in columns]
    return columns[name][~np.any(flags, axis=0)] if flags else columns[name]


def _mask_invalid_points(cloud: StoredCloud) -> StoredCloud:
    """Return `cloud` with NaN positions for its invalid points, whose stored directions move to a field."""
    fields = dict(cloud.fields)
    states = fields.pop(_STATE_COLUMN, None)
    if states is None or not any(chunk.any() for chunk in states):
        return replace(cloud, fields=fields)
    if any((chunk == _ONLY_DIRECTION_IS_VALID).any() for chunk in states):
        fields[DIRECTION_FIELD] = cloud.positions.map(
            lambda chunk, state: np.where(state[:, None] == _ONLY_DIRECTION_IS_VALID, chunk, np.nan), states
        )
    positions = cloud.positions.map(lambda chunk, state: np.where(state[:, None] == 0, chunk, np.nan), states)
    return replace(cloud, positions=positions, fields=fields)


def _transform_to_file_frame(scan: Scan, columns: dict[str, np.ndarray]) -> np.ndarray:
    """Return the positions (N, 3) in `columns`, transformed by the pose of `scan`. Normals are rotated in place."""
    if scan.coordinate_names == CARTESIAN:
        positions = np.stack([columns[name] for name in CARTESIAN], axis=1, dtype=np.float64)
    else:
        distance, azimuth, elevation = (columns[name] for name in SPHERICAL)
        # A point without a range still has a direction.
        is_direction = columns.get(INVALID_STATES[SPHERICAL], 0) == _ONLY_DIRECTION_IS_VALID
        distance = np.where(is_direction & ~(distance > 0), 1.0, distance)
        horizontal_distance = distance * np.cos(elevation)
        positions = np.column_stack(
            [horizontal_distance * np.cos(azimuth), horizontal_distance * np.sin(azimuth), distance * np.sin(elevation)]
        )
    rotation, translation = scan.get_pose()
    if rotation is not None:
        positions = positions @ rotation.T
        if normals := resolve_field_group(NORMAL_FIELDS, columns):
            is_double = scan.prototype[scan.element_names[normals[0]]].kind == "double"
            rotated = np.column_stack([columns[name] for name in normals]) @ rotation.T
            columns.update(zip(normals, rotated.T.astype("f8" if is_double else "f4", order="C"), strict=True))
    return positions + translation if translation.any() else positions


def _read_columns(file: Any, points: Any, scan: Scan) -> Generator[dict[str, np.ndarray]]:
    """Yield all fields of a scan in at least one fixed-size chunk, so a corrupt count allocates nothing.

    The arrays are reused for the next chunk.
    """
    buffer_rows = min(_MAX_BUFFER_ROWS, get_chunk_row_count(8 * len(scan.prototype)))
    arrays, buffers = {}, libe57.VectorSourceDestBuffer()
    for name, element_name in scan.element_names.items():
        arrays[name] = np.empty(buffer_rows, "q" if scan.prototype[element_name].kind == "integer" else "d")
        buffers.append(libe57.SourceDestBuffer(file, element_name, arrays[name], buffer_rows, True, True))
    if not points.childCount():
        yield {name: array[:0] for name, array in arrays.items()}
        return
    read_count = 0
    with closing(points.reader(buffers)) as reader:
        while count := reader.read():
            read_count += count
            yield {name: array[:count] for name, array in arrays.items()}
    if read_count != points.childCount():
        raise make_count_error(points.childCount(), read_count, "points")


def _downcast(values: np.ndarray) -> np.ndarray:
    """Copy `values` to the smallest dtype that represents them exactly, since E57 fields have no fixed dtype."""
    dtypes = ("f4",) if values.dtype.kind == "f" else ("u1", "u2", "i4")
    return values.astype(next((dtype for dtype in dtypes if can_cast_exactly(values, np.dtype(dtype))), values.dtype))
