"""`pcclean downsample`"""

from dataclasses import asdict
from typing import Annotated

from typer import Option

import pcclean
from pcclean.cli.batch.errors import convert_to_usage_error
from pcclean.cli.batch.runner import CommandSpec, clean_inputs
from pcclean.cli.options import BatchOptions, expand_options
from pcclean.config import DownsampleConfig


@expand_options
def downsample(
    options: BatchOptions,
    *,
    spacing: Annotated[
        float | None, Option("--spacing", metavar="D", help="The minimum distance between points, in the file's units.")
    ] = None,
    point_count: Annotated[
        int | None, Option("--points", metavar="N", help="The exact output point count, instead of a spacing.")
    ] = None,
) -> None:
    """Keep an evenly spaced subset of the points.

    \b
    Examples:
      pcclean downsample scan.laz --spacing 0.05      writes scan_downsampled.laz
      pcclean downsample frames/ --points 16384 -o sparse/
      cat scan.ply | pcclean downsample --spacing 2 | pcclean denoise > clean.ply

    The kept rows are unchanged and in their original order. No two are closer than the spacing, and every dropped
    point is closer than that to one of them.
    """
    with convert_to_usage_error(DownsampleConfig):
        config = DownsampleConfig(spacing=spacing, points=point_count, coordinates=options.coordinates)
    spec = CommandSpec(
        clean=lambda cloud, **kwargs: pcclean.downsample(cloud, **asdict(config), **kwargs),
        settings={"command": "downsample", **asdict(config)},
        output_suffix="_downsampled",
        format_summary=lambda summary: f"downsampled {summary.format_point_counts()}",
    )
    clean_inputs(spec, options)
