"""Options, limits and their validation. This module imports no numpy, so that `--help` stays fast."""

import math
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from pcclean.errors import InputError

if TYPE_CHECKING:
    import numpy as np

# Plain aliases, because typer does not resolve `type` statements.
ModelName = Literal["pd-refiner", "ounet"]
DeviceName = Literal["auto", "cpu", "cuda"]
OutlierMode = Literal["keep", "flag", "remove"]
NormalMode = Literal["keep", "update", "estimate"]
CoordinateMode = Literal["auto", "geographic", "latlon", "linear"]
Normalization = Literal["none", "sphere", "box"]

MAX_RATIO = 10_000
MAX_POINTS = 500_000_000
MAX_COORDINATE = 1e100
MIN_POINTS = 32
"""The minimum number of unique points that define a surface."""
DEFAULT_RATIO = 4
DEFAULT_OUTLIER_THRESHOLD = 0.5
RESUME_SUFFIX = ".resume"


@dataclass(frozen=True, kw_only=True)
class CommonConfig:
    """The validated options that `pcclean.denoise` and `pcclean.upsample` share."""

    normals: NormalMode = "update"
    viewpoint: tuple[float, ...] | None = None
    outlier_threshold: float = DEFAULT_OUTLIER_THRESHOLD
    noise_scale: float | None = None
    coordinates: CoordinateMode = "auto"

    def __post_init__(self) -> None:
        _validate_choice("normals", self.normals, get_args(NormalMode))
        _validate_choice("coordinates", self.coordinates, get_args(CoordinateMode))
        _validate_fraction("outlier_threshold", self.outlier_threshold)
        validate_distance("noise_scale", self.noise_scale)
        if self.viewpoint is not None:
            object.__setattr__(self, "viewpoint", _convert_viewpoint(self.viewpoint))


@dataclass(frozen=True)
class DenoiseConfig(CommonConfig):
    """The validated options of `pcclean.denoise`."""

    model: ModelName = "pd-refiner"
    fast: bool = False
    outliers: OutlierMode = "keep"
    strength: float = 1.0
    max_move: float | None = None
    classes: tuple[int, ...] | None = None
    displacement: bool = False
    outlier_score: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_choice("model", self.model, get_args(ModelName))
        _validate_choice("outliers", self.outliers, get_args(OutlierMode))
        _validate_fraction("strength", self.strength)
        if self.fast and self.model != "pd-refiner":
            raise InputError(f"fast requires model pd-refiner, got {self.model!r}")
        if self.max_move is not None and not self.max_move >= 0:
            raise InputError(f"max_move must be >= 0, got {self.max_move:g}")

    @property
    def is_detection_only(self) -> bool:
        """Whether the run only finds outliers, which needs neither a network nor torch."""
        return (self.strength == 0 or self.max_move == 0) and self.normals != "estimate"


@dataclass(frozen=True, kw_only=True)
class UpsampleConfig(CommonConfig):
    """The validated options of `pcclean.upsample`."""

    ratio: float | None = None
    points: int | None = None
    spacing: float | None = None
    outliers: OutlierMode = "keep"

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_choice("outliers", self.outliers, ("keep", "remove"))
        validate_upsample_target(self.ratio, self.points, self.spacing)


@dataclass(frozen=True, kw_only=True)
class DownsampleConfig:
    """The validated options of `pcclean.downsample`."""

    spacing: float | None = None
    points: int | None = None
    coordinates: CoordinateMode = "auto"

    def __post_init__(self) -> None:
        _validate_choice("coordinates", self.coordinates, get_args(CoordinateMode))
        validate_upsample_target(None, self.points, self.spacing)
        if self.spacing is None and self.points is None:
            raise InputError("specify spacing or points")


@dataclass(frozen=True, kw_only=True)
class TilingConfig:
    """Tile and patch sizes, in points. Results depend on them, so the defaults are the same on every CPU.

    A GPU multiplies the defaults in proportion to its memory.
    """

    single_tile_size: int = 500_000
    """A cloud with at most this many rows is one tile, kept in memory."""
    tile_size: int = 250_000
    """The maximum core size of a tile of a larger cloud, up to sampling error, and the row count of a chunk."""
    ounet_tile_size: int = 100_000
    """The maximum core size for OUNet, which takes several times PD-Refiner's memory per point."""
    single_output_tile_size: int = 2_000_000
    """As `single_tile_size`, for the points that `upsample` generates."""
    output_tile_size: int = 1_600_000
    """As `tile_size`, for the points that `upsample` generates."""
    patch_size: int = 64_000
    """The maximum core size of a patch of input points on a CPU."""
    output_patch_size: int = 50_000
    """As `patch_size`, for the points that `upsample` generates."""

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if not size >= 1:
                raise InputError(f"{name} must be >= 1, got {size}")


DEFAULT_TILING = TilingConfig()


def validate_upsample_target(ratio: float | None, points: int | None, spacing: float | None = None) -> None:
    """Raise `InputError` if more than one of `ratio`, `points` and `spacing` is given, or if one is out of range."""
    names = [name for name, value in (("ratio", ratio), ("points", points), ("spacing", spacing)) if value is not None]
    if len(names) > 1:
        raise InputError(f"specify {names[0]} or {names[1]}, not both")
    validate_distance("spacing", spacing)
    if ratio is not None and not 0 < ratio <= MAX_RATIO:
        raise InputError(f"ratio must be > 0 and <= {MAX_RATIO:,}, got {ratio:g}")
    if points is not None and not (isinstance(points, Integral) and 0 < points <= MAX_POINTS):
        raise InputError(f"points must be an integer from 1 to {MAX_POINTS:,}, got {points:,}")


def validate_distance(name: str, distance: float | None) -> None:
    """Raise `InputError` unless `distance`, the value of the parameter `name`, is None or positive and finite."""
    if distance is not None and not 0 < distance < math.inf:
        raise InputError(f"{name} must be a finite distance > 0, got {distance:g}")


def _validate_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def _validate_fraction(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise InputError(f"{name} must be from 0 to 1, got {value:g}")


def _convert_viewpoint(viewpoint: tuple[float, ...]) -> tuple[float, ...]:
    """Return `viewpoint`, which may be any sequence of three finite numbers, as a tuple of floats."""
    try:
        coordinates = () if isinstance(viewpoint, str) else tuple(map(float, viewpoint))
    except TypeError, ValueError:
        coordinates = ()
    if len(coordinates) != 3 or not all(abs(value) <= MAX_COORDINATE for value in coordinates):
        raise InputError(f"viewpoint must be three finite numbers x, y and z, got {viewpoint!r}")
    return coordinates


def validate_coordinate_range(positions: np.ndarray) -> None:
    """Raise `InputError` if squared distances between the finite `positions` (N, 3) could overflow."""
    magnitude = max(positions.max(initial=0), -positions.min(initial=0))
    if magnitude > MAX_COORDINATE:
        raise InputError(f"a coordinate is too large: its magnitude must be <= {MAX_COORDINATE:g}, got {magnitude:g}")


def validate_minutes(minutes: float) -> None:
    """Raise `InputError` unless the training duration `minutes` is positive and finite."""
    if not 0 < minutes < math.inf:
        raise InputError(f"minutes must be a finite number > 0, got {minutes:g}")


def get_resume_path(weights_path: Path) -> Path:
    """Return the path of the checkpoint that resumes the training run that wrote `weights_path`."""
    return Path(f"{weights_path}{RESUME_SUFFIX}")
