"""The local frame in which a cloud is processed if its three coordinates are not in one linear unit."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pcclean.attributes.coordinates import are_coordinates_geographic, compute_robust_bounds
from pcclean.cloud import DEGREE, METER, Header, PointCloud
from pcclean.errors import InputError
from pcclean.storage.chunked import StoredCloud
from pcclean.storage.temporary import DiskList, TemporaryStore

SOURCE_POSITION_FIELD = "_source_position"
"""The field in which a cloud carries its original positions while it is in a local frame."""

_MAX_SAMPLE_POINTS = 20_000
# WGS 84. Other ellipsoids differ by 0.01%, which only scales the frame: the inverse is exact for any of them.
_SEMI_MAJOR_AXIS, _SQUARED_ECCENTRICITY = 6_378_137.0, 6.69437999014e-3
_MAX_ROUNDING_ERROR = 1e-7
"""A point that is within this distance of its projected source position has not been displaced."""


@dataclass(frozen=True)
class LocalFrame:
    """A frame with the file's x and y, and z multiplied by `z_scale` to have their unit."""

    z_scale: float

    @property
    def axis_scales(self) -> tuple[float, float, float]:
        """The length in the frame of one unit of the file's x, y and z."""
        return (1.0, 1.0, self.z_scale)

    def project(self, positions: np.ndarray) -> np.ndarray:
        """Return the file's `positions` (N, 3) in the frame."""
        return positions * self.axis_scales

    def unproject(self, positions: np.ndarray, source_positions: np.ndarray) -> np.ndarray:
        """Invert `project` for `positions` (N, 3), each of which is near that row of the file's `source_positions`."""
        return positions / self.axis_scales

    def project_cloud(self, cloud: StoredCloud) -> StoredCloud:
        """Return a view of `cloud` in the frame, for measuring. It shares the storage of `cloud`."""
        header = cloud.header
        if header and header.viewpoints is not None:
            header = replace(header, viewpoints=self.project(header.viewpoints))
        return replace(cloud, positions=cloud.positions.map(self.project), header=header, axis_scales=(1.0, 1.0, 1.0))

    def enter(self, cloud: StoredCloud) -> StoredCloud:
        """Return `project_cloud` of `cloud` with the extra field that `leave` needs."""
        return replace(self.project_cloud(cloud), fields=cloud.fields | {SOURCE_POSITION_FIELD: cloud.positions})

    def leave(self, cloud: StoredCloud, source_header: Header | None) -> StoredCloud:
        """Return the processed `cloud` in the file's coordinates. A point that was not displaced is restored exactly.

        `source_header` is the header of the cloud that was passed to `enter`.
        """
        fields, header = dict(cloud.fields), cloud.header
        positions = cloud.positions.map(self._restore_positions, fields.pop(SOURCE_POSITION_FIELD))
        # Writers read the positions many times, so they are computed once.
        chunks: list[np.ndarray] | DiskList[np.ndarray] = [] if cloud.is_in_memory else DiskList(TemporaryStore())
        for chunk in positions:
            chunks.append(chunk)
        positions = replace(positions, load_chunks=chunks.__iter__)
        if header and source_header:
            header = replace(header, viewpoints=source_header.viewpoints)
        return replace(cloud, positions=positions, fields=fields, header=header, axis_scales=self.axis_scales)

    def _restore_positions(self, positions: np.ndarray, source_positions: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            is_displaced = (np.abs(positions - self.project(source_positions)) > _MAX_ROUNDING_ERROR).any(axis=1)
            return np.where(is_displaced[:, None], self.unproject(positions, source_positions), source_positions)


@dataclass(frozen=True)
class GeographicFrame(LocalFrame):
    """A stereographic projection to meters east and north of a center, which also suits poles and the antimeridian.

    Its scale is correct to 0.1% within 100 km of the center. A point that has no valid latitude projects to NaN.
    """

    longitude: float
    latitude: float
    """The center, in radians."""
    radians_per_unit: float
    longitude_axis: int

    @property
    def axis_scales(self) -> tuple[float, float, float]:
        # A degree of longitude is at most as long as one of latitude.
        length = _SEMI_MAJOR_AXIS * self.radians_per_unit
        return (length, length, self.z_scale)

    def project(self, positions: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            longitudes = positions[:, self.longitude_axis] * self.radians_per_unit - self.longitude
            latitudes = positions[:, 1 - self.longitude_axis] * self.radians_per_unit
            latitudes[(np.abs(latitudes) > math.pi / 2 + 1e-12) | (np.abs(longitudes) > 4 * math.pi)] = np.nan
            cosines, sines = np.cos(latitudes), np.sin(latitudes)
            up, north = self._rotate(cosines * np.cos(longitudes), sines, -self.latitude)
            east_radius, north_radius = self._get_radii()
            x, y = 2 * east_radius * cosines * np.sin(longitudes) / (1 + up), 2 * north_radius * north / (1 + up)
            return self._join_axes(x, y, positions[:, 2] * self.z_scale)

    def unproject(self, positions: np.ndarray, source_positions: np.ndarray) -> np.ndarray:
        east_radius, north_radius = self._get_radii()
        x = positions[:, self.longitude_axis] / (2 * east_radius)
        y = positions[:, 1 - self.longitude_axis] / (2 * north_radius)
        # The direction from the Earth's center is proportional to (2x, 2y, 1 - x² - y²) in east, north and up.
        outward, polar = self._rotate(1 - x * x - y * y, 2 * y, self.latitude)
        longitudes = self.longitude + np.arctan2(2 * x, outward)
        # Keep the source's convention: -180 to 180, or 0 to 360.
        source_longitudes = source_positions[:, self.longitude_axis] * self.radians_per_unit
        longitudes += math.tau * np.rint((source_longitudes - longitudes) / math.tau)
        latitudes = np.arctan2(polar, np.hypot(2 * x, outward))
        return self._join_axes(
            longitudes / self.radians_per_unit, latitudes / self.radians_per_unit, positions[:, 2] / self.z_scale
        )

    def _get_radii(self) -> tuple[float, float]:
        """Return the ellipsoid's radii of curvature at the center, toward the east and toward the north."""
        factor = 1 - _SQUARED_ECCENTRICITY * math.sin(self.latitude) ** 2
        east_radius = _SEMI_MAJOR_AXIS / math.sqrt(factor)
        return east_radius, east_radius * (1 - _SQUARED_ECCENTRICITY) / factor

    def _join_axes(self, east: np.ndarray, north: np.ndarray, up: np.ndarray) -> np.ndarray:
        """Stack the columns in the file's order, in which its normals are too."""
        return np.column_stack([north, east, up] if self.longitude_axis else [east, north, up])

    @staticmethod
    def _rotate(first: np.ndarray, second: np.ndarray, angle: float) -> tuple[np.ndarray, np.ndarray]:
        cosine, sine = math.cos(angle), math.sin(angle)
        return cosine * first - sine * second, sine * first + cosine * second


def find_local_frame(cloud: StoredCloud, coordinates: str = "auto") -> LocalFrame | None:
    """Return the frame in which to process `cloud`, or None if its coordinates are already in one linear unit.

    `coordinates` is "linear", "geographic" (x is longitude, unless only y can be), "latlon" (x is latitude) or "auto",
    which raises `AmbiguousCoordinatesError` if neither the header nor the values decide.
    """
    header = cloud.header or Header(format="")
    horizontal_unit, vertical_unit = header.horizontal_unit, header.vertical_unit
    sample = np.empty((0, 3)) if coordinates == "linear" else _sample_finite_positions(cloud)
    if len(sample) and (coordinates != "auto" or are_coordinates_geographic(sample, header)):
        unit = horizontal_unit if horizontal_unit and horizontal_unit.is_angular else DEGREE
        return _make_geographic_frame(sample, unit.size, (vertical_unit or METER).size, coordinates == "latlon")
    if horizontal_unit is None or vertical_unit is None or horizontal_unit.is_angular:
        return None
    z_scale = vertical_unit.size / horizontal_unit.size
    # The international foot and the US survey foot differ by two millionths, which affects no result.
    return None if math.isclose(z_scale, 1, rel_tol=1e-4) else LocalFrame(z_scale)


def get_distance_unit(header: Header | None, frame: LocalFrame | None) -> str | None:
    """Return the name of the unit of distances in a cloud that has `header` and `frame`, or None if it is unknown."""
    if isinstance(frame, GeographicFrame):
        return METER.name
    unit = header.horizontal_unit if header else None
    return unit.name if unit and not unit.is_angular else None


def _sample_finite_positions(cloud: StoredCloud) -> np.ndarray:
    sample = cloud.positions.take_every(1 + len(cloud) // _MAX_SAMPLE_POINTS)
    return sample[PointCloud(sample).valid]


def _make_geographic_frame(
    sample: np.ndarray, degrees_per_unit: float, z_scale: float, is_latitude_first: bool
) -> GeographicFrame:
    x_magnitude, y_magnitude = np.abs(compute_robust_bounds(sample)[:, :2]).max(axis=0) * degrees_per_unit
    longitude_axis = int(is_latitude_first or y_magnitude > 90)
    if max(x_magnitude, y_magnitude) > 360 or (x_magnitude if longitude_axis else y_magnitude) > 90:
        raise InputError(f"x and y reach {x_magnitude:g} and {y_magnitude:g}, out of range for geographic coordinates")
    radians_per_unit = math.radians(degrees_per_unit)
    # The median of each axis is within the cloud's bounds, also if they straddle the antimeridian.
    center = np.percentile(sample[:, :2], 50, axis=0, method="nearest") * radians_per_unit
    longitude, latitude = float(center[longitude_axis]), float(center[1 - longitude_axis])
    return GeographicFrame(z_scale, longitude, latitude, radians_per_unit, longitude_axis)
