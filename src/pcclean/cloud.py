"""The in-memory point cloud that readers, models and writers share, and its file header."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pcclean.errors import InputError


@dataclass(frozen=True)
class Unit:
    """The unit of a coordinate. `size` is in meters, or in degrees if it is angular."""

    name: str
    size: float
    is_angular: bool = False


METER, DEGREE = Unit("metre", 1.0), Unit("degree", 1.0, is_angular=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Header:
    """A file's contents other than its points. Each format subclasses it with what a lossless rewrite needs."""

    format: str
    crs: str | None = None
    """The name of the coordinate reference system."""
    wkt: str | None = None
    """The CRS definition as well-known text, if the file has one."""
    horizontal_unit: Unit | None = None
    vertical_unit: Unit | None = None
    """The units of x and y and of z, if the file declares them."""
    geographic_evidence: str | None = None
    """A description of the metadata that marks x and y as longitude and latitude, if there is any."""
    viewpoints: np.ndarray | None = None
    """The sensor position (S, 3) of each scan, in the cloud's coordinates. NaN for a scan whose position is unknown."""
    scan_field: str | None = None
    """The name of the field with each point's index into `viewpoints`. None if there is one scan."""
    is_organized: bool = False
    """Whether the rows are the pixels of a grid."""
    intensity_limits: tuple[float, float] | None = None
    """The range that the file declares for the intensity field."""
    is_float32: bool = False
    """Whether the file stores its positions as float32."""
    pending_warnings: tuple[str, ...] = ()
    """Warnings about content lost through a change of rows, reported when the cloud is written."""

    @property
    def is_las(self) -> bool:
        return self.format in ("las", "laz", "copc")

    def with_rows(self, indices: np.ndarray, point_count: int) -> Self:
        """Return the header for the points at `indices`, out of the `point_count` points that it describes."""
        return self

    def without_rows(self, dropped_indices: np.ndarray, point_count: int) -> Self:
        """Return the header after removing `dropped_indices` (ascending, possibly empty) from `point_count` points.

        Equivalent to `with_rows` of the remaining indices, but allocates no index per point unless there are faces.
        """
        return self

    def with_new_points(self, point_count: int) -> Self:
        """Return the header for `point_count` new points that do not correspond to the original rows."""
        return self

    def convert_to_common_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the chunked `fields` without this format's own conventions, for writing in another format."""
        return fields

    def list_format_specific_metadata(self) -> list[str]:
        """Return descriptions of the contents that only this format supports."""
        return []


@dataclass(frozen=True, eq=False)
class PointCloud:
    """Positions (N, 3) in float64, named fields of N rows each, and the header of the source file."""

    positions: np.ndarray
    fields: dict[str, np.ndarray] = field(default_factory=dict)
    header: Header | None = None
    tolerance: float = 0.0
    """The maximum quantization step for writing positions. Set by denoising and upsampling; 0 requires exact values."""
    axis_scales: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """The length of one unit of x, y and z in the unit of `tolerance`, such as about 111,000 for degrees."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "positions", _validate_positions(self.positions))
        object.__setattr__(self, "fields", {name: np.asarray(values) for name, values in self.fields.items()})
        for name, values in self.fields.items():
            if not isinstance(name, str) or not name:
                raise InputError(f"field name must be a non-empty string, got {name!r}")
            if values.ndim not in (1, 2) or len(values) != len(self):
                raise InputError(f"field {name} has shape {values.shape}, expected ({len(self)},) or ({len(self)}, K)")

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        return f"PointCloud({len(self)} points, fields={list(self.fields)})"

    @property
    def valid(self) -> np.ndarray:
        """The boolean mask (N,) of points whose three coordinates are finite."""
        is_finite = np.isfinite(self.positions)
        return is_finite[:, 0] & is_finite[:, 1] & is_finite[:, 2]

    def take(self, rows: ArrayLike) -> PointCloud:
        """Return the points that `rows`, a mask or indices, selects. Faces and grids in the header are updated."""
        indices = np.asarray(rows)
        try:
            indices = np.arange(len(self))[indices if indices.size else slice(0)].reshape(-1)
        except IndexError as error:
            raise InputError(f"rows is not a valid selection from {len(self)} points: {error}") from error
        if np.array_equal(indices, np.arange(len(self))):
            return self
        return replace(select_rows(self, indices), header=self.header and self.header.with_rows(indices, len(self)))

    def with_field(self, name: str, values: ArrayLike) -> PointCloud:
        """Return a cloud in which the field `name` is added or replaced with `values`."""
        return replace(self, fields={**self.fields, name: np.asarray(values)})


def as_cloud(cloud: PointCloud | ArrayLike) -> PointCloud:
    """Wrap an (N, 3) array in a PointCloud without fields. A PointCloud is returned unchanged."""
    return cloud if isinstance(cloud, PointCloud) else PointCloud(_validate_positions(cloud))


def _validate_positions(values: ArrayLike) -> np.ndarray:
    try:
        positions = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"positions must be an (N, 3) array of numbers: {error}") from error
    if positions.ndim != 2 or positions.shape[1] != 3:
        raise InputError(f"positions must have shape (N, 3), got {positions.shape}")
    return positions


def select_rows(cloud: PointCloud, rows: slice | np.ndarray) -> PointCloud:
    """Return the points that `rows` selects. Unlike with `take`, the header still describes the entire cloud."""
    indices = np.flatnonzero(rows) if isinstance(rows, np.ndarray) and rows.dtype == bool else rows

    def select(values: np.ndarray) -> np.ndarray:
        # For (N, K) arrays, `take` is several times as fast as indexing, but it copies one that is not contiguous.
        if isinstance(indices, np.ndarray) and values.flags.c_contiguous:
            return values.take(indices, 0)
        return values[indices]

    fields = {name: select(values) for name, values in cloud.fields.items()}
    return replace(cloud, positions=select(cloud.positions), fields=fields)
