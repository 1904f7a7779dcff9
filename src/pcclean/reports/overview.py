"""The overview of a batch: the ranking of its inputs, and the map of their bounds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pcclean.metrics.labels import format_length
from pcclean.metrics.statistics import Metrics

_MAP_SIZE = 1000
_MIN_TILE_SIZE = 4
_SCORE_LABELS = {"displacement": "Displacement, 95%", "p2f": "P2F", "chamfer": "Chamfer", "noise": "Estimated noise"}


def get_input_metrics(record: Metrics) -> Metrics:
    """Return the statistics of the input cloud in the `record` of a run or of a single cloud."""
    metrics: Metrics = record.get("before", record)
    return metrics


def summarize_warnings(record: Metrics) -> list[str]:
    """Return the distinct topics of the warnings in `record`, which precede their colons."""
    return list(dict.fromkeys(warning.partition(":")[0] for warning in record.get("warnings", ())))


def compute_severity(record: Metrics) -> tuple[int, float]:
    """Return a key that is larger for a worse input: its number of warning topics, then its score."""
    return len(summarize_warnings(record)), _get_score(record)[1]


def build_tile_map(records: Sequence[Metrics]) -> dict[str, Any] | None:
    """Return an SVG rectangle for the bounds of each of `records`, shaded by score, or None for fewer than two."""
    bounded = {number: record for number, record in enumerate(records, 1) if get_input_metrics(record).get("bounds")}
    if len(bounded) < 2:
        return None
    bounds = [get_input_metrics(record)["bounds"] for record in bounded.values()]
    # SVG's y axis points down.
    boxes: np.ndarray = np.sort(np.array([(box["min"][:2], box["max"][:2]) for box in bounds]) * (1, -1), axis=1)
    boxes -= boxes[:, 0].min(axis=0)
    boxes *= _MAP_SIZE / (boxes.max() or 1)
    sizes = (boxes[:, 1] - boxes[:, 0]).clip(min=_MIN_TILE_SIZE)
    label, max_score = max(map(_get_score, bounded.values()), key=lambda score: score[1])
    tiles = [
        {
            "number": number,
            "name": record["input"],
            "rectangle": rectangle,
            "opacity": round(0.05 + 0.9 * _get_score(record)[1] / (max_score or 1), 2),
            "has_warning": bool(record.get("warnings")),
        }
        for (number, record), rectangle in zip(
            bounded.items(), np.hstack([boxes[:, 0], sizes]).round(1).tolist(), strict=True
        )
    ]
    units = {get_input_metrics(record).get("unit") for record in bounded.values()}
    return {
        "size": (boxes[:, 0] + sizes).max(axis=0).round(1).tolist(),
        "tiles": tiles[::-1],  # The worst is drawn last, on top.
        "label": label,
        "max_score": format_length(max_score, units.pop() if len(units) == 1 and label != "Chamfer" else None),
    }


def _get_score(record: Metrics) -> tuple[str, float]:
    """Return the label and value of the first metric of `_SCORE_LABELS` that `record` has."""
    values = record | {"displacement": record.get("displacement", {}).get("p95")}
    return next(((label, values[key]) for key, label in _SCORE_LABELS.items() if values.get(key) is not None), ("", 0))
