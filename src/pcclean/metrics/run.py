"""The metrics of one run: its input, its output as written, and the change between them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from pcclean.geometry.mesh import Mesh
from pcclean.metrics.change import Change, measure_change, replace_targets, summarize_change, summarize_lengths
from pcclean.metrics.chunked_index import ChunkedIndex
from pcclean.metrics.displacement import DisplacementStats
from pcclean.metrics.double_walls import DoubleWall, detect_double_wall
from pcclean.metrics.pairing import find_nearest, pair_by_fields, pair_nearest, pair_rows
from pcclean.metrics.projection import ProjectedIndex, project_cloud
from pcclean.metrics.quality import list_double_wall_warnings, list_shift_warnings, list_smoothing_warnings
from pcclean.metrics.statistics import Metrics, describe_double_wall, evaluate_index
from pcclean.outcome import Outcome
from pcclean.storage.chunked import StoredCloud

_REORDERING_FORMATS = ("copc", "e57")
_NEAREST_PAIRING_WARNING = (
    "unpaired rows: the existing output has other rows than the input, so dZ and displacement are measured to the "
    "nearest output point: they understate the change, and include the distance of removed outliers"
)


@dataclass(frozen=True, eq=False)
class RunResult:
    """What is known only to the process that computed an output."""

    output: StoredCloud
    """The output before it was rounded and reordered for its format."""
    outcomes: Iterable[Outcome]
    """Those of the consecutive chunks of the input. They must support repeated iteration."""
    displacement_stats: DisplacementStats
    seconds: float
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class RunSummary:
    metrics: Metrics
    change: Change | None
    double_wall: DoubleWall | None


def summarize_run(
    before: ProjectedIndex,
    after: ProjectedIndex,
    result: RunResult | None,
    *,
    command: str = "denoise",
    reference: ChunkedIndex | None = None,
    mesh: Mesh | None = None,
) -> RunSummary:
    """Measure a run of `command` from `before` to `after`, the file as written. All arguments are in one frame.

    Without `result`, for the output of an earlier run, the metrics that the two files do not determine are None.
    """
    metrics: Metrics = {
        stage: evaluate_index(index, reference, mesh) if index.valid_count else evaluate_index(index)
        for stage, index in (("before", before), ("after", after))
    }
    metrics["after"]["unit"] = before.unit  # Also if the output's format stores no CRS.
    has_change = command != "downsample" and before.valid_count and after.valid_count
    change = _measure_run_change(before, after, result, command) if has_change else None
    metrics |= _describe_result(result, change)
    double_wall = detect_double_wall(before)
    metrics |= summarize_change(change) if change else {}
    metrics["double_wall"] = describe_double_wall(before, double_wall)

    warnings = list_shift_warnings(change, metrics["before"]["spacing"] or 0, before.unit) if change else []
    warnings += list_double_wall_warnings(metrics["double_wall"], before.unit) + list_smoothing_warnings(metrics)
    if command == "denoise" and change and change.method == "nearest":
        warnings.append(_NEAREST_PAIRING_WARNING)
    return RunSummary(metrics | {"warnings": warnings}, change, double_wall)


def _describe_result(result: RunResult | None, change: Change | None) -> Metrics:
    if result is None:
        lengths = summarize_lengths(change.sample, change.extremes) if change else None
        unknown = dict.fromkeys(("outliers", "noise_scale", "seconds", "device"))
        return {"displacement": lengths or dict.fromkeys(("median", "p95", "max")), **unknown, "notes": []}
    stats, outcome = result.displacement_stats, next(iter(result.outcomes))
    return {
        "displacement": {"median": stats.median, "p95": stats.p95, "max": stats.max},
        "outliers": stats.outlier_count,
        "noise_scale": outcome.noise_scale,
        "seconds": float(result.seconds),
        "device": outcome.device,
        "notes": list(result.notes),
    }


def _measure_run_change(
    before: ProjectedIndex, after: ProjectedIndex, result: RunResult | None, command: str
) -> Change:
    outcomes, pairing = result.outcomes if result else None, None
    if command == "denoise":
        header = after.cloud.header
        if not (header and header.format in _REORDERING_FORMATS):
            pairing = pair_rows(before.cloud, after.cloud, outcomes)
        if not pairing and result:
            pairing = pair_rows(before.cloud, project_cloud(result.output, before.frame), outcomes)
            if pairing:
                return _round_change(measure_change(before.cloud, pairing, outcomes), after)
        pairing = pairing or pair_by_fields(before.cloud, after.cloud)
    return measure_change(before.cloud, pairing or pair_nearest(before.cloud, after), outcomes)


def _round_change(change: Change, written: ChunkedIndex) -> Change:
    """Return `change` with each unrounded output position replaced by the nearest point of `written`."""
    sample, extremes = (
        replace_targets(pairs, find_nearest(written, pairs.positions + pairs.offsets))
        for pairs in (change.sample, change.extremes)
    )
    return replace(change, sample=sample, extremes=extremes)
