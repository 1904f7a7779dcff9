"""`pcclean upsample`"""

from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

import pcclean
from pcclean.cli.batch.errors import convert_to_usage_error
from pcclean.cli.batch.network import (
    format_inference_clauses,
    get_common_arguments,
    get_network_arguments,
    get_network_settings,
    load_model,
)
from pcclean.cli.batch.runner import CommandSpec, clean_inputs
from pcclean.cli.options import (
    NetworkOptions,
    expand_options,
)
from pcclean.config import OutlierMode, UpsampleConfig

if TYPE_CHECKING:
    from pcclean.cli.batch.stages import JobSummary
    from pcclean.storage.chunked import StoredCloud


@expand_options
def upsample(
    options: NetworkOptions,
    *,
    ratio: Annotated[
        float | None, Option("--ratio", metavar="R", help="Output points per input point; 4 by default.")
    ] = None,
    point_count: Annotated[
        int | None, Option("--points", metavar="N", help="The exact output point count, instead of a ratio.")
    ] = None,
    spacing: Annotated[
        float | None,
        Option(
            "--spacing", metavar="D", help="The distance between output points in the file's units, instead of a ratio."
        ),
    ] = None,
    outlier_mode: Annotated[Literal["keep", "remove"], Option("--outliers", help="How to handle outliers.")] = "keep",
) -> None:
    """Generate a denser, uniform cloud on the same surface.

    \b
    Examples:
      pcclean upsample scan.ply                      writes scan_upsampled.ply, 4 times the points
      pcclean upsample scan.laz --ratio 2.5 -o dense.laz
      pcclean upsample part.ply --spacing 0.2 --normals estimate
      pcclean upsample scans/ --points 1000000 -o dense/
      cat sparse.xyz | pcclean upsample --ratio 16 > dense.xyz

    Noisy input is also denoised. New points take their fields from their neighbors: colors and intensity are
    interpolated; classes, IDs and times are copied.
    """
    with convert_to_usage_error(UpsampleConfig):
        config = UpsampleConfig(
            ratio=ratio,
            points=point_count,
            spacing=spacing,
            outliers=outlier_mode,
            **get_common_arguments(options),
        )
    spec = CommandSpec(
        clean=lambda cloud, **kwargs: pcclean.upsample(
            cloud, **asdict(config), **get_network_arguments(options), **kwargs
        ),
        prepare_input=_add_synthetic_flag,
        load_model=partial(load_model, options, "ounet"),
        is_mosaic=options.is_mosaic,
        model_paths=(options.weights_path,),
        settings={"command": "upsample", **asdict(config), **get_network_settings(options)},
        output_suffix="_upsampled",
        format_summary=partial(_format_summary, outlier_mode),
    )
    clean_inputs(spec, options)


def _add_synthetic_flag(cloud: StoredCloud, format_name: str) -> StoredCloud:
    """Give `cloud` a cleared `synthetic` flag if it has none and its output is LAS, so that new points can set it."""
    import numpy as np

    from pcclean.field_names import resolve_field_names
    from pcclean.formats.registry import FORMATS

    if FORMATS[format_name].module != "las" or "synthetic" in resolve_field_names(cloud.fields):
        return cloud
    flags = cloud.positions.map(lambda positions: np.zeros(len(positions), np.uint8))
    return replace(cloud, fields=cloud.fields | {"synthetic": flags})


def _format_summary(outlier_mode: OutlierMode, summary: JobSummary) -> str:
    clauses = [f"upsampled {summary.format_point_counts()}"]
    stats = summary.displacement_stats
    if stats.median is not None:
        clauses.append(f"distance from input to new surface {stats.median:.3g} (median), {stats.max:.3g} (max)")
    return "; ".join([*clauses, *format_inference_clauses(summary, outlier_mode)])
