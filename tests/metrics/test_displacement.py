import numpy as np
import pytest

from pcclean.metrics.displacement import DisplacementStats, summarize_displacements
from pcclean.outcome import Outcome


def test_summarize_displacements_samples_only_the_quantiles():
    outcomes = [Outcome(chunk, chunk > 0.99, "cpu") for chunk in np.split(np.linspace(0, 1, 100_000), 10)]
    expected = DisplacementStats(pytest.approx(0.5, abs=0.03), pytest.approx(0.95, abs=0.02), 1, 1000)
    assert summarize_displacements(outcomes, 100_000, sample_size=5000) == expected
