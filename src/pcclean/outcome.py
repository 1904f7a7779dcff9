"""The per-point results of `denoise` and `upsample`, other than the output cloud."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

ProgressCallback = Callable[[float], None]
"""Called with the completed fraction of the work, from 0 to 1."""

Columns = dict[str, np.ndarray]
"""Named arrays with one row per point."""


class PointClass(IntEnum):
    """The class of a point. Where two classifiers disagree, the higher value takes precedence."""

    SURFACE = 0
    NON_SURFACE = 1
    """A real point that lies on no surface, such as foliage or a wire."""
    OUTLIER = 2


@dataclass(frozen=True, eq=False)
class Outcome:
    """The result of a run. Each array has one entry per input row."""

    moved: np.ndarray
    """The point's displacement, or its distance from the upsampled surface; NaN for a non-finite point."""
    outliers: np.ndarray
    """True for an outlier."""
    device: str
    notes: tuple[str, ...] = ()
    """Warnings for the user."""
    noise_scale: float | None = None
    """The median width up to which bumps were treated as noise, in the cloud's units; None if none was chosen."""


OutcomeCallback = Callable[[Outcome], None]


def concatenate_outcomes(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the outcome of a whole cloud from the `outcomes` of its chunks."""
    return replace(
        outcomes[0],
        moved=np.concatenate([outcome.moved for outcome in outcomes]),
        outliers=np.concatenate([outcome.outliers for outcome in outcomes]),
    )


@dataclass(frozen=True, eq=False)
class TileResult:
    """What inference on one tile returns to the pipeline."""

    columns: Columns
    """Results for the tile's core rows: `displacement`, `is_outlier` and any that the command adds."""
    tolerance: float
    """The `PointCloud.tolerance` of the tile's output, or 0 if it has none."""
    device: str
    components: Columns | None = None
    """The tile's connected components of normals, from which their orientation is made consistent across tiles."""
