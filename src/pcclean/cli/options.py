"""The arguments and options that several commands share. Flags are explicit, so parameter names are free to change."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pcclean.config import DEFAULT_OUTLIER_THRESHOLD, CoordinateMode, DeviceName, NormalMode
from pcclean.formats.registry import FORMATS, WRITABLE_FORMATS

# Inputs and the output are strings, because Path does not distinguish - from ./-, or out from out/.
InputsArgument = Annotated[
    list[str] | None,
    Argument(metavar="INPUT", help="Files or directories. With - or none, standard input.", show_default=False),
]
OutputOption = Annotated[
    str | None,
    Option(
        "--output",
        "-o",
        metavar="OUT",
        help="A file, a directory (one that exists or ends in /), or - for standard output.",
    ),
]
FormatOption = Annotated[
    str | None,
    Option(
        "--format",
        metavar="NAME",
        autocompletion=lambda: list(WRITABLE_FORMATS),
        help=f"The output format: {', '.join(WRITABLE_FORMATS)}.",
    ),
]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]
SkipExistingOption = Annotated[
    bool, Option("--skip-existing", help="Skip inputs whose output exists, to resume a batch.")
]
ReferenceOption = Annotated[
    Path | None, Option("--reference", metavar="CLEAN", help="A ground-truth cloud to measure against.")
]
MeshOption = Annotated[
    Path | None, Option("--mesh", metavar="MESH", help="A PLY, OBJ, OFF or STL mesh to measure against.")
]
ReportOption = Annotated[
    Path | None, Option("--report", metavar="FILE", help="Write the metrics to a .html, .json or .csv file.")
]
JsonOption = Annotated[bool, Option("--json", help="Print the metrics as JSON, one line per input.")]
QuietOption = Annotated[bool, Option("--quiet", "-q", help="Print only errors.")]
DeviceOption = Annotated[DeviceName, Option("--device", help="The device that runs the network.")]
WeightsOption = Annotated[
    Path | None, Option("--weights", metavar="FILE", help="Weights to use instead of the bundled ones.")
]
JobsOption = Annotated[
    int | None, Option("--jobs", min=1, max=4096, metavar="N", help="The number of cores to use; all by default.")
]
SchedulerOption = Annotated[
    str | None,
    Option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address, such as tcp://host:8786."),
]
NormalsOption = Annotated[
    NormalMode, Option("--normals", help="Keep the normals, update them to the new surface, or estimate new ones.")
]
ViewpointOption = Annotated[
    str | None, Option("--viewpoint", metavar="X,Y,Z", help="The sensor position, if the file does not store it.")
]
OutlierThresholdOption = Annotated[
    float, Option("--outlier-threshold", metavar="T", help="From 0 to 1. A lower threshold finds more outliers.")
]
NoiseScaleOption = Annotated[
    float | None,
    Option("--noise-scale", metavar="DISTANCE", help="Bumps up to this width are noise; automatic by default."),
]
MosaicOption = Annotated[
    bool, Option("--mosaic", help="The inputs are adjacent tiles: clean each with its neighbors, so no seam shows.")
]
RecursiveOption = Annotated[
    bool, Option("--recursive", "-r", help="Include subdirectories; an output directory mirrors their tree.")
]
InputFormatOption = Annotated[
    str | None,
    Option(
        "--input-format",
        metavar="NAME",
        autocompletion=lambda: list(FORMATS),
        help="The format of an input that has neither a signature nor an extension, such as piped KITTI data (bin).",
    ),
]
ColumnsOption = Annotated[
    str | None,
    Option(
        "--columns",
        metavar="X,Y,Z",
        help="The columns of a text, .bin or .npy file that hold x, y and z: three names, three numbers counted from 1,"
        " or a name for every column (time,x,y,z,intensity).",
    ),
]
CoordinatesOption = Annotated[
    CoordinateMode,
    Option(
        "--coordinates",
        help="Whether x and y are longitude and latitude (geographic), the reverse (latlon), or in a linear unit."
        " Distances in a geographic file are in meters.",
    ),
]

_LEADING_PARAMETERS = ("input_names", "output_name")


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """The options of every command that reads clouds."""

    input_names: InputsArgument = None
    recursive: RecursiveOption = False
    input_format_name: InputFormatOption = None
    columns: ColumnsOption = None
    coordinates: CoordinatesOption = "auto"


@dataclass(frozen=True, kw_only=True)
class BatchOptions(InputOptions):
    """The options of every command that writes clouds."""

    output_name: OutputOption = None
    format_name: FormatOption = None
    overwrite: OverwriteOption = False
    skip_existing: SkipExistingOption = False
    reference_path: ReferenceOption = None
    mesh_path: MeshOption = None
    report_path: ReportOption = None
    as_json: JsonOption = False
    quiet: QuietOption = False
    thread_count: JobsOption = None


@dataclass(frozen=True, kw_only=True)
class NetworkOptions(BatchOptions):
    """The options common to `denoise` and `upsample`."""

    normal_mode: NormalsOption = "update"
    viewpoint: ViewpointOption = None
    outlier_threshold: OutlierThresholdOption = DEFAULT_OUTLIER_THRESHOLD
    noise_scale: NoiseScaleOption = None
    is_mosaic: MosaicOption = False
    device: DeviceOption = "auto"
    weights_path: WeightsOption = None
    scheduler_address: SchedulerOption = None


def expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Expose to typer the fields of the dataclass that is the type of the first parameter of `command`."""
    options_parameter, *command_parameters = inspect.signature(command).parameters.values()
    options_type = options_parameter.annotation
    shared_parameters = inspect.signature(options_type).parameters

    @wraps(command)
    def wrapper(**kwargs: Any) -> None:
        command(options_type(**{name: kwargs.pop(name) for name in shared_parameters}), **kwargs)

    parameters = sorted(
        [*command_parameters, *shared_parameters.values()],
        key=lambda parameter: parameter.name not in _LEADING_PARAMETERS,
    )
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
