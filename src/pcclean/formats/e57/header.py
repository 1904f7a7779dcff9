"""The scans and other metadata of an E57 file, and the frames and value ranges in which their points are stored."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from pcclean.cloud import Header
from pcclean.errors import FormatError
from pcclean.formats.e57.elements import Number, Structure
from pcclean.storage.chunked import ChunkedArray

type Limits = tuple[float, float]

CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
COLORS = ("colorRed", "colorGreen", "colorBlue")
_GPS_TIME_ADJUSTMENT = 1e9
GRID_INDICES = ("rowIndex", "columnIndex")
INVALID_STATES = {CARTESIAN: "cartesianInvalidState", SPHERICAL: "sphericalInvalidState"}
DIRECTION_FIELD = "invalidPosition"
"""The stored position of a point whose state says that only its direction is meaningful. NaN for other points."""


@dataclass(frozen=True, eq=False)
class Scan:
    elements: Structure
    """The Data3D structure, whose `points` is a Table."""
    limits: dict[str, Limits] = field(default_factory=dict)
    """The stored range of each field whose values were mapped to the range that all scans share."""
    min_azimuth: float = -math.pi
    """The lower bound of the scan's convention for azimuths: -π, or 0."""

    @property
    def prototype(self) -> dict[str, Number]:
        return self.elements["points"].prototype

    @property
    def element_names(self) -> dict[str, str]:
        """The prototype's names by field name, which lacks an extension's prefix: normalX for nor:normalX."""
        names: dict[str, str] = {}
        for element_name in self.prototype:
            name = re.sub(r"^[^:]+:", "", element_name)
            names[element_name if name in names or name in self.prototype else name] = element_name
        return names

    @property
    def coordinate_names(self) -> tuple[str, str, str]:
        for names in (CARTESIAN, SPHERICAL):
            if all(name in self.prototype for name in names):
                return names
        raise FormatError("not a point cloud: a scan has neither Cartesian nor spherical coordinates")

    def get_pose(self) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the rotation matrix, or None for the identity, and the translation from the scan to the file."""
        pose = self.elements.get("pose", {})
        translation = np.zeros(3)
        if "translation" in pose:
            translation = np.array([pose["translation"][axis].scaled_value for axis in "xyz"])
        quaternion = [pose["rotation"][name].scaled_value for name in "xyzw"] if "rotation" in pose else [0.0] * 4
        # Some writers fill an unknown pose with zeros.
        if not any(quaternion[:3]):
            return None, translation
        from scipy.spatial.transform import Rotation

        return Rotation.from_quat(quaternion).as_matrix(), translation

    def get_viewpoint(self) -> np.ndarray:
        """Return the scanner's position, or NaN for a scan that looks like an exported merged cloud."""
        rotation, translation = self.get_pose()
        is_structured = any(name in self.prototype for name in (SPHERICAL[0], *GRID_INDICES))
        return translation if is_structured or rotation is not None or translation.any() else np.full(3, np.nan)


@dataclass(frozen=True, eq=False, kw_only=True)
class E57Header(Header):
    elements: Structure
    """The root's children other than data3D."""
    scans: tuple[Scan, ...]
    extensions: dict[str, str] = field(default_factory=dict)
    """The URI of each namespace prefix."""
    limits: dict[str, Limits] = field(default_factory=dict)
    """The range of the color and intensity fields in all scans, where the file declares one."""
    has_new_points: bool = False

    def with_new_points(self, point_count: int) -> Self:
        return replace(self, has_new_points=True)

    def list_format_specific_metadata(self) -> list[str]:
        image_count = len(self.elements["images2D"].children) if "images2D" in self.elements else 0
        return ["the scan descriptions"] + [f"{image_count} image{'s' * (image_count > 1)}"] * bool(image_count)

    def convert_to_common_fields(self, fields: dict[str, ChunkedArray]) -> dict[str, ChunkedArray]:
        converted = {}
        has_color_limits = all(name in self.limits and name in fields for name in COLORS)
        is_8_bit = has_color_limits and all(
            self.limits[name] == (0, 255) and fields[name].dtype.kind in "iu" for name in COLORS
        )
        for name, values in fields.items():
            if name == "returnIndex" and "return_number" not in fields:
                converted["return_number"] = values.map(lambda chunk: chunk.astype(np.int32) + 1)
            elif name == "returnCount":
                # It is 0 in a scan that lacks it.
                converted[name] = values.map(lambda chunk: np.maximum(chunk, 1))
            elif name in COLORS and has_color_limits and not is_8_bit:
                converted[name] = _normalize_color(values, self.limits[name])
            elif name != DIRECTION_FIELD:
                converted[name] = values
        if "timeStamp" in fields and "gps_time" not in fields and (offsets := self._get_time_offsets()) is not None:
            times = fields["timeStamp"].astype(np.float64)
            if self.scan_field in fields:
                converted["gps_time"] = times.map(lambda chunk, index: chunk + offsets[index], fields[self.scan_field])
            elif len(offsets) == 1:
                converted["gps_time"] = times.map(lambda chunk: chunk + offsets[0])
        return converted

    def _get_time_offsets(self) -> np.ndarray | None:
        """Return the adjusted standard GPS time at which each scan's timeStamp is 0, or None if any is unknown."""
        starts = [scan.elements.get("acquisitionStart", {}).get("dateTimeValue") for scan in self.scans]
        if not all(isinstance(start, Number) and start.scaled_value > 0 for start in starts):
            return None
        return np.array([start.scaled_value for start in starts]) - _GPS_TIME_ADJUSTMENT


def map_range(values: np.ndarray, source: Limits | tuple[np.ndarray, np.ndarray], target: Limits) -> np.ndarray:
    """Map `values` linearly from the range `source`, which may differ per value, to the range `target`."""
    low, high = map(np.asarray, source)
    scale = (target[1] - target[0]) / (high - low)
    return (values.astype(np.float64) - low) * scale + target[0]


def _normalize_color(values: ChunkedArray, limits: Limits) -> ChunkedArray:
    return values.map(lambda chunk: map_range(chunk, limits, (0, 1)).clip(0, 1))
