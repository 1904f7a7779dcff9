"""`pcclean denoise`"""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

import pcclean
from pcclean.cli.batch.errors import UsageError, convert_to_usage_error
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
from pcclean.cli.terminal import format_count
from pcclean.config import DenoiseConfig, ModelName, OutlierMode

if TYPE_CHECKING:
    from pcclean.cli.batch.stages import JobSummary

_LAS_CLASSES = range(256)


@expand_options
def denoise(
    options: NetworkOptions,
    *,
    model_name: Annotated[ModelName, Option("--model", help="The denoising network.")] = "pd-refiner",
    fast: Annotated[bool, Option("--fast", help="Trade a little accuracy for speed (pd-refiner only).")] = False,
    outlier_mode: Annotated[
        OutlierMode, Option("--outliers", help="How to handle outliers; in LAS, flag sets class 7 or 18.")
    ] = "keep",
    add_outlier_score: Annotated[
        bool, Option("--outlier-score", help="Add a field with each point's outlier score, from 0 to 1.")
    ] = False,
    strength: Annotated[
        float,
        Option("--strength", metavar="S", help="The fraction of each displacement to apply; 0 only finds outliers."),
    ] = 1.0,
    max_displacement: Annotated[
        float | None,
        Option("--max-move", metavar="DISTANCE", help="The maximum displacement, in the file's units."),
    ] = None,
    class_list: Annotated[
        str | None, Option("--classes", metavar="LIST", help="Denoise only these LAS classes, such as 2,6.")
    ] = None,
    add_displacement: Annotated[
        bool, Option("--displacement", help="Add a field with each point's displacement.")
    ] = False,
) -> None:
    """Move noisy points back onto the surface.

    \b
    Examples:
      pcclean denoise scan.laz                       writes scan_denoised.laz
      pcclean denoise scan.ply --outliers remove     also removes outliers
      pcclean denoise scan.laz --strength 0 --outliers flag
      pcclean denoise tile.laz --classes 2,6 --max-move 0.05
      pcclean denoise scans/ -o clean/ --skip-existing --report survey.csv
      cat scan.xyz | pcclean denoise > clean.xyz

    The output has the same rows in the same order, with every other field unchanged. No settings are needed:
    the scale comes from the point spacing.
    """
    classes = None if class_list is None else _parse_classes(class_list)
    with convert_to_usage_error(DenoiseConfig):
        config = DenoiseConfig(
            model=model_name,
            fast=fast,
            outliers=outlier_mode,
            strength=strength,
            max_move=max_displacement,
            classes=classes,
            displacement=add_displacement,
            outlier_score=add_outlier_score,
            **get_common_arguments(options),
        )
    spec = CommandSpec(
        clean=lambda cloud, **kwargs: pcclean.denoise(
            cloud, **asdict(config), **get_network_arguments(options), **kwargs
        ),
        load_model=None if config.is_detection_only else partial(load_model, options, model_name, fast=fast),
        is_mosaic=options.is_mosaic,
        model_paths=(options.weights_path,),
        settings={"command": "denoise", **asdict(config), **get_network_settings(options)},
        output_suffix="_denoised",
        format_summary=partial(_format_summary, config),
    )
    clean_inputs(spec, options)


def _parse_classes(class_list: str) -> tuple[int, ...]:
    tokens = [token.strip() for token in class_list.split(",")]
    if not all(token.isdecimal() and int(token) in _LAS_CLASSES for token in tokens):
        raise UsageError(f"--classes must be comma-separated integers from 0 to 255, such as 2,6, got {class_list!r}")
    return tuple(map(int, tokens))


def _format_summary(config: DenoiseConfig, summary: JobSummary) -> str:
    verb = "examined" if config.is_detection_only else "denoised"
    clauses = [f"{verb} {format_count(summary.input_point_count, 'point')} in {summary.elapsed_seconds:.1f} s"]
    stats = summary.displacement_stats
    if stats.median is not None and not config.is_detection_only:
        clauses.append(f"displacement {stats.median:.3g} (median), {stats.max:.3g} (max)")
    clauses += format_inference_clauses(summary, config.outliers)
    if summary.output_point_count != summary.input_point_count:
        clauses.append(f"{format_count(summary.output_point_count, 'point')} left")
    return "; ".join(clauses)
