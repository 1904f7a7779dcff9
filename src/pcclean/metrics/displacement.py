"""Displacement and outlier statistics of a run.

Every run computes these, so they are separate from `statistics`, whose imports are slow.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pcclean.outcome import Outcome


@dataclass(frozen=True)
class DisplacementStats:
    """The three lengths are None if the cloud has no finite point."""

    median: float | None
    p95: float | None
    max: float | None
    outlier_count: int


def summarize_displacements(
    outcomes: Iterable[Outcome], row_count: int, sample_size: int = 2_000_000
) -> DisplacementStats:
    """Summarize the `outcomes` of the consecutive chunks of a cloud with `row_count` rows.

    Above `sample_size` rows, the quantiles are those of a random sample of about that size.
    """
    rng, samples, max_displacement, outlier_count = np.random.default_rng(0), [], 0.0, 0
    for outcome in outcomes:
        displacements = outcome.moved[np.isfinite(outcome.moved)]
        is_sampled = rng.random(len(displacements)) * row_count < sample_size
        is_sampled[:1] = True  # Keeps the sample non-empty when almost all points are non-finite.
        samples.append(displacements[is_sampled])
        max_displacement = max(max_displacement, float(displacements.max(initial=0)))
        outlier_count += int(np.count_nonzero(outcome.outliers))
    sample = np.concatenate(samples)
    if not len(sample):
        return DisplacementStats(None, None, None, outlier_count)
    median, p95 = np.quantile(sample, [0.5, 0.95]).tolist()
    return DisplacementStats(median, p95, max_displacement, outlier_count)
