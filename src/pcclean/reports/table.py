"""Format metrics as rows of plain text, for the terminal and the HTML report.

The CLI imports this module at startup, so it must not import numpy or rich at module level.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from pcclean.metrics.labels import format_class, format_coordinate

if TYPE_CHECKING:
    from rich.table import Table

    from pcclean.metrics.statistics import Metrics

_STAGES = ("before", "after")
_LABELS = {
    "invalid": "Non-finite points",
    "bounds.min": "Minimum x, y, z",
    "bounds.max": "Maximum x, y, z",
    "crs": "CRS",
    "evenness": "Evenness (1 is best)",
    "noise": "Estimated noise",
    "chamfer": "Chamfer (squared)",
    "f_score": "F-score",
    "threshold": "F-score threshold",
    "p2f": "P2F",
    "p2m": "P2M (squared)",
    "displacement.median": "Displacement, median",
    "displacement.p95": "Displacement, 95%",
    "displacement.max": "Displacement, maximum",
    "dz.mean": "dZ, mean",
    "dz.p05": "dZ, 5%",
    "dz.median": "dZ, median",
    "dz.p95": "dZ, 95%",
    "double_wall.fraction": "Double wall, fraction",
    "double_wall.gap": "Double wall, gap",
    "double_wall.position": "Double wall, position",
}
_UNTABULATED_KEYS = (*_STAGES, "classes", "pairing", "settings", "version", "skipped", "warnings")
_CLASS_KEYS = (
    "points",
    "dz.mean",
    "dz.p05",
    "dz.median",
    "dz.p95",
    "displacement.median",
    "displacement.p95",
    "displacement.max",
    "outliers",
)
_OVERVIEW_KEYS = ("input", "unit", "points", "noise", "chamfer", "p2f", "dz.mean", "displacement.p95", "outliers")
_MAX_CRS_LENGTH = 80


def build_table(metrics: Metrics) -> Table:
    """Return a rich table of the `metrics` from `describe_cloud`, `compare` or `summarize_run`."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    headings, rows = tabulate_metrics(metrics)
    table = Table(box=box.SIMPLE_HEAD, show_header=any(headings), show_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def tabulate_metrics(metrics: Metrics) -> tuple[list[str], list[list[str]]]:
    """Return headings and rows. A row is a label followed by one value, or by the values before and after."""
    stages = {stage: dict(flatten_metrics(metrics[stage])) for stage in _STAGES if stage in metrics}
    values_by_key = {key: [other.get(key) for other in stages.values()] for stage in stages.values() for key in stage}
    rows = [
        [_format_label(key), *_format_stage_values(key, values)]
        for key, values in values_by_key.items()
        if any(map(_has_value, values))
    ]
    # Metrics of the whole run go in the last column.
    padding = [""] * (len(stages) - 1)
    run_metrics = flatten_metrics({key: value for key, value in metrics.items() if key not in _UNTABULATED_KEYS})
    rows += [
        [_format_label(key), *padding, _format_value(key, value)] for key, value in run_metrics if _has_value(value)
    ]
    return ["", *([stage.capitalize() for stage in stages] or [""])], rows


def tabulate_overview(records: Sequence[Metrics]) -> tuple[list[str], list[list[str]]]:
    """Return headings, and a row of the main metrics for each of a batch's `records`."""
    flat_records = [dict(flatten_metrics(record)) for record in records]
    present_keys = {key for record in flat_records for key, value in record.items() if _has_value(value)}
    headings = {
        key: f"{_format_label(name)} {stage * (name != 'unit')}".strip()
        for name in _OVERVIEW_KEYS
        for stage in ("", *_STAGES)
        if (key := f"{stage}.{name}" if stage else name) in present_keys and key != "after.unit"
    }
    rows = [[_format_value(key, record.get(key)) for key in headings] for record in flat_records]
    return list(headings.values()), rows


def tabulate_classes(metrics: Metrics, displacement: Metrics) -> tuple[list[str], list[list[str]]]:
    """Return headings, and a row of the change of a run in each class and in all points.

    `displacement` is that of all points after rounding, like those of the classes.
    """
    groups = {format_class(int(name)): values for name, values in metrics["classes"].items()}
    point_count = metrics["before"]["points"] - metrics["before"]["invalid"]
    groups["All points"] = metrics | {"points": point_count, "displacement": displacement}
    flat_groups = {name: dict(flatten_metrics(values)) for name, values in groups.items()}
    rows = [[name, *(_format_value(key, values[key]) for key in _CLASS_KEYS)] for name, values in flat_groups.items()]
    return ["Input class", *map(_format_label, _CLASS_KEYS)], rows


def tabulate_settings(metrics: Metrics) -> list[list[str]]:
    """Return a row for the version, each option and the chosen noise scale of a run."""
    chosen = {"noise scale chosen": metrics["noise_scale"]}
    settings = {"pcclean version": metrics["version"], **metrics["settings"], **chosen}
    return [[name.replace("_", " "), _format_value(name, value)] for name, value in settings.items()]


def replace_non_finite(value: Any) -> Any:
    """Return `value` with None for every NaN and infinity in it, which JSON cannot represent."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flatten_metrics(metrics: Metrics, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every leaf value of `metrics` with its dotted key path."""
    for key, value in metrics.items():
        if isinstance(value, dict):
            yield from flatten_metrics(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def escape_control_characters(text: str) -> str:
    """Replace control characters and undecodable bytes, which file and field names may contain, by escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def escape_formula(text: str) -> str:
    """Escape `text` so that a spreadsheet does not evaluate it as a formula."""
    text = escape_control_characters(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _has_value(value: Any) -> bool:
    return value is not None and value != []


def _format_label(key: str) -> str:
    return _LABELS.get(key) or escape_control_characters(key.replace("_", " ").replace(".", ", ").capitalize())


def _format_stage_values(key: str, values: list[Any]) -> list[str]:
    """Format the `values` before and after, without repeating an unchanged field list or CRS name."""
    if key in ("fields", "crs") and values[1:] == values[:1]:
        return [_format_value(key, values[0]), "unchanged"]
    return [_format_value(key, value) for value in values]


def _format_value(key: str, value: Any) -> str:
    if not _has_value(value):
        return "-"
    if isinstance(value, list):
        return ("; " if key == "notes" else ", ").join(_format_value(key, item) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        if key.startswith(("bounds", "double_wall.position", "viewpoint")):
            return format_coordinate(value)
        if key.startswith("dz"):
            return f"{value:+.3g}" if value else "0"
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    text = escape_control_characters(str(value))
    return text[:_MAX_CRS_LENGTH] + "..." if key == "crs" and len(text) > _MAX_CRS_LENGTH else text
