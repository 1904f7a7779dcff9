"""Warnings about a result whose metrics could be mistaken for a success."""

from typing import Any

import numpy as np

from pcclean.metrics.change import NO_CLASS, Change, PointPairs
from pcclean.metrics.labels import format_class, format_coordinate, format_length

_MIN_SHIFT_POINTS = 20
_MIN_SHIFT_TO_DISPLACEMENT = 1 / 3
"""The mean offset over the mean displacement: about 0 if noise is removed, and 1 if all points move one way."""
_MIN_SHIFT_TO_SPACING = 0.02
_MIN_SHIFT_STANDARD_ERRORS = 4
_MIN_SMOOTHING_DISPLACEMENT = 1.0
"""The 95th percentile of displacement, in spacings, from which a lower noise estimate may come from a changed shape."""


def find_class_shifts(change: Change, spacing: float) -> dict[int, np.ndarray]:
    """Return the mean offset (3,) of each class whose points moved one way, largest class first."""
    classes = [point_class for point_class, _ in change.class_counts.most_common() if point_class != NO_CLASS]
    shifts = {key: _find_shift(change.sample[change.sample.classes == key], spacing) for key in classes}
    return {point_class: shift for point_class, shift in shifts.items() if shift is not None}


def list_shift_warnings(change: Change, spacing: float, unit: str | None) -> list[str]:
    """Return a warning for each class, or else for the whole cloud, whose points moved one way."""
    if shifts := find_class_shifts(change, spacing):
        return [_format_shift(f"class {format_class(key)}", shift, unit) for key, shift in shifts.items()]
    shift = _find_shift(change.sample, spacing)
    return [] if shift is None else [_format_shift("the cloud", shift, unit)]


def list_double_wall_warnings(double_wall: dict[str, Any] | None, unit: str | None) -> list[str]:
    if double_wall is None:
        return []
    position = ", ".join(map(format_coordinate, double_wall["position"]))
    return [
        f"double wall: {double_wall['fraction']:.0%} of the surface has two parallel layers about "
        f"{format_length(double_wall['gap'], unit)} apart, such as at ({position}). Unless the object is that thin, "
        "the passes are misregistered: register them again, since denoising does not align them"
    ]


def list_smoothing_warnings(metrics: dict[str, Any]) -> list[str]:
    """Return a warning if a run without ground truth lowered the noise estimate by moving points far."""
    before, after, displacement = metrics["before"], metrics["after"], metrics["displacement"]["p95"]
    if "chamfer" in after or "p2f" in after or None in (before["noise"], after["noise"], displacement):
        return []
    if after["noise"] >= before["noise"] or displacement < _MIN_SMOOTHING_DISPLACEMENT * before["spacing"]:
        return []
    noise_before, noise_after, p95 = (
        format_length(length, before["unit"]) for length in (before["noise"], after["noise"], displacement)
    )
    return [
        f"smoother is not more accurate: the noise estimate fell from {noise_before} to {noise_after}, but 5% of the "
        f"points moved more than {p95}. Check the result against control points, --reference or --mesh"
    ]


def _find_shift(pairs: PointPairs, spacing: float) -> np.ndarray | None:
    """Return the mean offset (3,) of `pairs`, or None unless it is both significant and a large part of the change."""
    if len(pairs) < _MIN_SHIFT_POINTS:
        return None
    shift = pairs.offsets.mean(axis=0)
    length = np.linalg.norm(shift)
    standard_error = np.sqrt(pairs.offsets.var(axis=0).sum() / len(pairs))
    threshold = max(
        _MIN_SHIFT_TO_DISPLACEMENT * pairs.lengths.mean(),
        _MIN_SHIFT_TO_SPACING * spacing,
        _MIN_SHIFT_STANDARD_ERRORS * standard_error,
    )
    return shift if length > threshold else None


def _format_shift(name: str, shift: np.ndarray, unit: str | None) -> str:
    length = float(np.linalg.norm(shift))
    if abs(shift[2]) > 0.9 * length:
        movement = f"{'rose' if shift[2] > 0 else 'sank'} by {format_length(abs(shift[2]), unit)}"
    else:
        movement = (
            f"moved by {format_length(length, unit)} in the direction ({', '.join(f'{x / length:.2f}' for x in shift)})"
        )
    return f"systematic shift: {name} {movement} on average"
