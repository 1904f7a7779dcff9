import numpy as np
import pytest
import torch

from pcclean.training.validation import compute_trimmed_mean, get_validation_patch_count


def test_trimmed_mean_ignores_outlying_and_inapplicable_patches():
    values = np.array([2.0, 4.0] * 8 + [-50, -60, 1e6, np.nan] + [0] * 30)
    assert compute_trimmed_mean(values) == 3
    assert compute_trimmed_mean(np.zeros(3)) == 0


def test_trimmed_mean_reports_divergence():
    assert np.isnan(compute_trimmed_mean(np.array([1.0] * 7 + [np.nan] * 3)))


@pytest.mark.parametrize(("minutes", "device", "expected"), [(0.1, "cpu", 3), (60, "cpu", 240), (10, "cuda", 240)])
def test_patch_count_grows_with_minutes_up_to_a_limit(minutes, device, expected):
    assert get_validation_patch_count(minutes, torch.device(device)) == expected
