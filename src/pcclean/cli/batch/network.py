"""The part of a batch that only the commands with a network have."""

import logging
from typing import TYPE_CHECKING, Any

from pcclean.cli.batch.errors import UsageError
from pcclean.cli.options import NetworkOptions
from pcclean.cli.process import import_torch
from pcclean.cli.terminal import format_count
from pcclean.config import ModelName, OutlierMode

if TYPE_CHECKING:
    from pcclean.cli.batch.stages import JobSummary

_OUTLIER_ACTION_LABELS = {"keep": "kept (--outliers remove drops them)", "flag": "flagged", "remove": "removed"}


def get_common_arguments(options: NetworkOptions) -> dict[str, Any]:
    """Return the fields of `CommonConfig`."""
    return {
        "normals": options.normal_mode,
        "viewpoint": _parse_viewpoint(options.viewpoint),
        "outlier_threshold": options.outlier_threshold,
        "noise_scale": options.noise_scale,
        "coordinates": options.coordinates,
    }


def _parse_viewpoint(text: str | None) -> tuple[float, ...] | None:
    """Return the coordinates in the value of --viewpoint. The command's configuration validates their range."""
    if text is None:
        return None
    try:
        x, y, z = map(float, text.split(","))
    except ValueError:
        raise UsageError(f"--viewpoint must be three comma-separated numbers, such as 0,0,1.5, got {text!r}") from None
    return x, y, z


def get_network_arguments(options: NetworkOptions) -> dict[str, Any]:
    """Return the keyword arguments of `denoise` and `upsample` that select the weights and the device."""
    return {"device": options.device, "weights": options.weights_path, "scheduler": options.scheduler_address}


def get_network_settings(options: NetworkOptions) -> dict[str, Any]:
    """Return the shared options that affect the result, for the report."""
    return {"weights": str(options.weights_path) if options.weights_path else None, "mosaic": options.is_mosaic}


def load_model(options: NetworkOptions, model_name: ModelName, *, fast: bool = False) -> int:
    """Load the network, locally or on the cluster, and return the number of workers that can run it."""
    import_torch()
    model_arguments = model_name, options.weights_path, options.device, fast
    if options.scheduler_address is None:
        from pcclean.networks.weights import load_network

        load_network(*model_arguments)
        return 1
    from pcclean.pipeline.dask_runner import check_cluster
    from pcclean.pipeline.runner import ModelSpec

    # Dask logs a traceback for each failure, which is also reported as a one-line error.
    logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
    return check_cluster(ModelSpec(*model_arguments), options.scheduler_address)


def format_inference_clauses(summary: JobSummary, outlier_mode: OutlierMode) -> list[str]:
    """Return the clauses of the summary line that give the noise scale, if one was chosen, and the outlier count."""
    outlier_count = summary.displacement_stats.outlier_count
    action = _OUTLIER_ACTION_LABELS[outlier_mode] if outlier_count else "found"
    noise_clauses = [] if summary.noise_scale is None else [f"noise scale {summary.noise_scale:.3g}"]
    return [*noise_clauses, f"{format_count(outlier_count, 'outlier')} {action}"]
