"""Write a cloud as E57: each point returns to its scan, in that scan's frame, coordinate system and types."""

import io
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pye57 import libe57

from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.field_names import NORMAL_FIELDS, get_computed_field_names, resolve_field_group
from pcclean.formats import DataLossWarning, WarningCallback
from pcclean.formats.conversion import flatten_fields, rename_fields, select_storable_fields
from pcclean.formats.e57.elements import (
    Number,
    Structure,
    Table,
    Vector,
    contains_table,
    open_image_file,
    write_children,
    write_element,
)
from pcclean.formats.e57.field_types import encode_values, select_field_type
from pcclean.formats.e57.grid import compute_line_groups, has_unique_grid_cells
from pcclean.formats.e57.header import (
    CARTESIAN,
    COLORS,
    DIRECTION_FIELD,
    GRID_INDICES,
    INVALID_STATES,
    SPHERICAL,
    E57Header,
    Scan,
    map_range,
)
from pcclean.formats.e57.schema import convert_to_e57_schema
from pcclean.formats.precision import get_finite_range, get_max_magnitude, is_integer_in_range
from pcclean.storage.chunked import ChunkedArray, StoredCloud
from pcclean.storage.partition import partition_cloud, store_columns
from pcclean.storage.temporary import TemporaryStore, open_temporary_path, wrap_temporary_file_errors

_BUFFER_ROWS = 1 << 14
_INVALID = 2
_STANDARD_NAMES = (
    *CARTESIAN, *SPHERICAL, *COLORS, *GRID_INDICES, *INVALID_STATES.values(),
    *("returnIndex", "returnCount", "timeStamp", "intensity"),
    *("isIntensityInvalid", "isColorInvalid", "isTimeStampInvalid"),
)  # fmt: skip
_NORMAL_NAMES = ("nor:normalX", "nor:normalY", "nor:normalZ")
_EXTENSIONS = {"nor": "http://www.libe57.org/E57_NOR_surface_normals.txt", "pcclean": "urn:pcclean:fields"}
_BOUND_NAMES = {
    "cartesianBounds": dict(zip("xyz", CARTESIAN, strict=True)),
    "sphericalBounds": {"range": SPHERICAL[0], "elevation": SPHERICAL[2]},
}
_GROUPS_ELEMENT = "pointGroupingSchemes"


@dataclass
class _Warnings:
    """Passes each distinct warning on once, although it may arise in every scan."""

    warn: WarningCallback
    seen: set[str] = field(default_factory=set)

    def __call__(self, message: str) -> None:
        if message not in self.seen:
            self.seen.add(message)
            self.warn(message)


def encode(cloud: StoredCloud, format: str, warn: WarningCallback) -> Iterator[bytes]:
    cloud, header = (
        (cloud, cloud.header)
        if isinstance(cloud.header, E57Header) and cloud.header.scans
        else convert_to_e57_schema(cloud)
    )
    cloud = _select_fields(cloud, header, warn)
    with open_temporary_path() as path:
        with wrap_temporary_file_errors():
            try:
                with open_image_file(path, "w") as file:
                    _write_file(file, cloud, header, _Warnings(warn))
            except libe57.E57Exception as error:
                cause = str(error).strip().splitlines()[0]
                if "failed" in cause:
                    raise OSError(cause) from error
                raise FormatError(f"cannot be written as E57: {cause}") from error
        with Path(path).open("rb") as stream:
            yield from iter(partial(stream.read, io.DEFAULT_BUFFER_SIZE), b"")


def _select_fields(cloud: StoredCloud, header: E57Header, warn: WarningCallback) -> StoredCloud:
    """Return `cloud` with scalar numeric fields whose names are valid in XML."""
    fields = flatten_fields(select_storable_fields(cloud.fields, "iuf", "e57", warn), keep=[DIRECTION_FIELD])
    for name, values in fields.items():
        if values.dtype == np.uint64 and not is_integer_in_range(values, 0, 2**63 - 1):
            warn(DataLossWarning(f"{name} is rounded to float64, because E57 has no unsigned 64-bit integers"))
            fields[name] = values.astype(np.float64)
    scan_field = header.scan_field
    if scan_field and not (scan_field in fields and is_integer_in_range(fields[scan_field], 0, len(header.scans) - 1)):
        raise FormatError(
            f"the field {scan_field} must have each point's scan index, from 0 to {len(header.scans) - 1}"
        )
    source_names = {name for scan in header.scans for name in scan.element_names}
    added = {name: values for name, values in fields.items() if name not in source_names}
    # A name that starts with a digit gets an underscore in front.
    added = rename_fields(added, r"[^A-Za-z0-9_.-]|^(?=[0-9.-])", source_names, warn)
    return replace(cloud, fields={name: values for name, values in fields.items() if name in source_names} | added)


def _write_file(file: Any, cloud: StoredCloud, header: E57Header, warn: WarningCallback) -> None:
    for prefix, uri in ({"": libe57.E57_V1_0_URI} | header.extensions).items():
        file.extensionsAdd(prefix, uri)
    write_children(file, file.root(), _drop_tables(header.elements, warn))
    scans_node = write_element(file, Vector([]), lambda node: file.root().set("data3D", node))
    with TemporaryStore(spooled=cloud.is_in_memory) as store:
        clouds = partition_cloud(cloud, header.scan_field, len(header.scans), store) if header.scan_field else [cloud]
        for scan, scan_cloud in zip(header.scans, clouds, strict=True):
            with TemporaryStore(spooled=cloud.is_in_memory) as scan_store:
                _write_scan(file, scans_node, _ScanEncoder(scan, header, scan_cloud, scan_store, warn))


class _ScanEncoder:
    """The `columns` of one scan by element name, in the scan's frame, and the `elements` that describe them."""

    def __init__(
        self, scan: Scan, header: E57Header, cloud: StoredCloud, store: TemporaryStore, warn: WarningCallback
    ) -> None:
        self._scan, self._header, self._cloud, self._warn = scan, header, cloud, warn
        self._rotation, self._translation = scan.get_pose()
        self._normal_names = resolve_field_group(NORMAL_FIELDS, cloud.fields)
        self._element_names = self._select_element_names()
        self._has_invalid_points = not all(np.isfinite(chunk).all() for chunk in cloud.positions)
        self.columns = store_columns(map(self._convert_chunk, cloud.parts()), store)
        self.elements = {
            name: child for name, child in scan.elements.items() if name not in ("points", _GROUPS_ELEMENT)
        }
        self.elements = _drop_tables(self.elements, warn)
        if header.has_new_points and not has_unique_grid_cells(self.columns):
            warn(
                DataLossWarning("the grid's rowIndex and columnIndex are omitted, because the points no longer fit it")
            )
            self.columns = {name: values for name, values in self.columns.items() if name not in GRID_INDICES}
            self.elements.pop("indexBounds", None)
        schemes = scan.elements.get(_GROUPS_ELEMENT)
        self.groups = compute_line_groups(schemes, self.columns) if schemes else None
        if self.groups:
            self.elements[_GROUPS_ELEMENT] = self.groups[0]
        elif schemes and len(cloud):
            warn("the line groups are omitted, because the points are not stored line by line")
        self.prototype = {name: self._select_type(name, values) for name, values in self.columns.items()}
        self._update_bounds()
        self.elements["points"] = Table(self.prototype)

    def _select_element_names(self) -> dict[str, str]:
        """Return the element name of each field that this scan stores."""
        own_names, fields = self._scan.element_names, self._cloud.fields
        source_names = {name: element for scan in self._header.scans for name, element in scan.element_names.items()}
        normal_elements = dict(zip(self._normal_names, _NORMAL_NAMES, strict=False))
        has_normals = any(chunk.any() for name in self._normal_names for chunk in fields[name])
        interpolated_names = get_computed_field_names(fields) - set(self._normal_names)
        names = {name: element for name, element in own_names.items() if name in fields}
        for name in fields:
            if name in own_names or name in (self._header.scan_field, DIRECTION_FIELD):
                continue
            if name not in source_names:
                names[name] = normal_elements.get(name, name if name in _STANDARD_NAMES else f"pcclean:{name}")
            # The reader filled this field of other scans with zeros.
            elif (
                has_normals
                if name in normal_elements
                else name not in interpolated_names and any(map(np.any, fields[name]))
            ):
                names[name] = source_names[name]
        return names

    def _convert_chunk(self, chunk: PointCloud) -> dict[str, np.ndarray]:
        scan, fields, positions = self._scan, dict(chunk.fields), chunk.positions
        is_valid = chunk.valid
        has_direction = np.zeros(len(chunk), bool)
        if self._has_invalid_points:
            directions = fields.get(DIRECTION_FIELD, np.full(3, np.nan))
            has_direction = ~is_valid & np.isfinite(directions).all(axis=-1)
            placeholders = np.where(has_direction[:, None], directions, self._translation)
            positions = np.where(is_valid[:, None], positions, placeholders)
        local = positions - self._translation
        if self._rotation is not None:
            local = local @ self._rotation
            if self._normal_names:
                normals = np.column_stack([fields[name] for name in self._normal_names]) @ self._rotation
                fields.update(zip(self._normal_names, normals.T, strict=True))
        for name, limits in scan.limits.items():
            if name in fields:
                fields[name] = map_range(fields[name], self._header.limits[name], limits)
        columns = {element: fields[name] for name, element in self._element_names.items()}

        coordinates = dict(zip(CARTESIAN, local.T, strict=True)) if scan.coordinate_names == CARTESIAN else {}
        if scan.coordinate_names == SPHERICAL:
            coordinates = self._convert_to_spherical(local)
        elif self._cloud.tolerance and all(name in columns for name in SPHERICAL):
            # A scan may store both kinds of coordinates, which must agree after processing.
            spherical = self._convert_to_spherical(local)
            coordinates |= {name: np.where(is_valid, values, columns[name]) for name, values in spherical.items()}
        state_name = INVALID_STATES[scan.coordinate_names]
        if self._has_invalid_points or state_name in columns:
            columns[state_name] = np.where(is_valid, 0, _INVALID - has_direction).astype(np.uint8)
        columns = coordinates | {name: values for name, values in columns.items() if name not in coordinates}
        return {name: columns[name] for name in scan.prototype if name in columns} | columns

    def _convert_to_spherical(self, local: np.ndarray) -> dict[str, np.ndarray]:
        x, y, z = local.T
        horizontal_distances, azimuths = np.hypot(x, y), np.arctan2(y, x)
        azimuths[azimuths < self._scan.min_azimuth - 1e-9] += math.tau
        return dict(
            zip(
                SPHERICAL,
                (np.hypot(horizontal_distances, z), azimuths, np.arctan2(z, horizontal_distances)),
                strict=True,
            )
        )

    def _select_type(self, name: str, values: ChunkedArray) -> Number:
        source_type = self._scan.prototype.get(name)
        if name in (*CARTESIAN, *SPHERICAL) and source_type:
            return self._select_coordinate_type(name, values, source_type)
        field_name = next((field_name for field_name, element in self._element_names.items() if element == name), "")
        is_normal = field_name in self._normal_names
        is_computed = self._cloud.tolerance > 0 and field_name in get_computed_field_names(self._cloud.fields)
        if is_normal and source_type is None and self._cloud.fields[field_name].dtype == np.float32:
            source_type = Number("single")
        # Rotating and rescaling are not exact, and computed values are rounded to the type that they had.
        may_round = is_computed or (is_normal and self._rotation is not None) or field_name in self._scan.limits
        return select_field_type(values, source_type, math.inf if may_round else 0.0)

    def _select_coordinate_type(self, name: str, values: ChunkedArray, source_type: Number) -> Number:
        is_angle = name in SPHERICAL[1:]
        magnitude = get_max_magnitude(self.columns[SPHERICAL[0]] if is_angle else values)
        max_step = self._cloud.axis_tolerances[CARTESIAN.index(name) if name in CARTESIAN else 2]
        # The error of transforming to the file's frame and back.
        is_transformed = self._rotation is not None or self._translation.any() or name in SPHERICAL
        eps = 1e-14 * (magnitude + np.abs(self._translation).max()) if is_transformed else 0.0
        if is_angle:
            max_step, eps = max_step / (magnitude or 1), max(eps, 1e-12)
        selected = select_field_type(values, source_type, max_step, eps)
        if selected.kind == "scaled" and selected.scale != source_type.scale:
            self._warn(
                f"the scale changes from {source_type.scale:g} to {selected.scale:g} to represent the new positions"
            )
        elif selected.kind != source_type.kind:
            self._warn("positions are written as float64, because their type cannot represent them")
        return selected

    def _update_bounds(self) -> None:
        """Set the bounds of the scan to those of its valid points."""
        states = self.columns.get(INVALID_STATES[self._scan.coordinate_names])
        for bounds_name, names in _BOUND_NAMES.items():
            is_present = bounds_name in self.elements or bounds_name == "cartesianBounds"
            if not is_present or not all(name in self.columns for name in names.values()):
                continue
            bounds = dict(self.elements.get(bounds_name, {}))
            for prefix, name in names.items():
                values, field_type = self.columns[name], self.prototype[name]
                if states is not None and self._has_invalid_points:
                    values = values.map(lambda chunk, state: np.where(state == 0, chunk, np.nan), states)
                low, high = get_finite_range(values)
                extremes = encode_values(np.array([low, high] if low <= high else [0.0, 0.0]), field_type)
                for suffix, extreme in zip(("Minimum", "Maximum"), extremes.tolist(), strict=True):
                    bounds[prefix + suffix] = Number("double", extreme * field_type.scale + field_type.offset)
            self.elements[bounds_name] = bounds


def _write_scan(file: Any, scans_node: Any, encoder: _ScanEncoder) -> None:
    registered = {file.extensionsPrefix(index) for index in range(file.extensionsCount())}
    for prefix, uri in _EXTENSIONS.items():
        if prefix not in registered and any(name.startswith(f"{prefix}:") for name in encoder.prototype):
            file.extensionsAdd(prefix, uri)
    node = write_element(file, encoder.elements, scans_node.append)
    _write_records(file, node["points"], encoder.prototype, encoder.columns)
    if encoder.groups:
        schemes, records = encoder.groups
        groups_node = node[_GROUPS_ELEMENT]["groupingByLine"]["groups"]
        _write_records(file, groups_node, schemes["groupingByLine"]["groups"].prototype, records)


def _write_records(file: Any, node: Any, prototype: dict[str, Number], columns: dict[str, ChunkedArray]) -> None:
    """Write `columns` to the CompressedVector `node` in calls of a fixed size, which determines the packets."""
    arrays = {name: np.empty(_BUFFER_ROWS, "q" if prototype[name].is_integer else "d") for name in columns}
    buffers = libe57.VectorSourceDestBuffer()
    for name, array in arrays.items():
        buffers.append(libe57.SourceDestBuffer(file, name, array, _BUFFER_ROWS, True, False))
    with closing(node.writer(buffers)) as writer:
        row_count = 0
        for chunks in zip(*columns.values(), strict=True):
            start = 0
            while count := min(len(chunks[0]) - start, _BUFFER_ROWS - row_count):
                for (name, array), chunk in zip(arrays.items(), chunks, strict=True):
                    array[row_count : row_count + count] = encode_values(chunk[start : start + count], prototype[name])
                start, row_count = start + count, row_count + count
                if row_count == _BUFFER_ROWS:
                    writer.write(row_count)
                    row_count = 0
        if row_count or not len(next(iter(columns.values()))):
            writer.write(row_count)


def _drop_tables(structure: Structure, warn: WarningCallback) -> Structure:
    """Return `structure` without the extension elements that have records, which the reader does not keep."""
    if omitted := [name for name, child in structure.items() if contains_table(child)]:
        warn(DataLossWarning(f"these elements of an E57 extension are omitted: {', '.join(omitted)}"))
    return {name: child for name, child in structure.items() if name not in omitted}
