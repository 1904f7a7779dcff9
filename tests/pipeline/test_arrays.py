"""Arrays and tensors as the input and output of the Python API."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from tiling.scenes import make_noisy_plane

import pcclean
from pcclean.errors import InputError

denoise_fast = partial(pcclean.denoise, fast=True)


@pytest.mark.parametrize("shape", [(600, 3), (600, 5), (20, 30, 3), (20, 30, 4)])
@pytest.mark.parametrize("convert", [np.asarray, lambda values: torch.tensor(values, requires_grad=True)])
def test_denoise_preserves_shape_type_and_extra_columns(shape, convert):
    rows = np.hstack([make_noisy_plane(600), np.arange(1200).reshape(600, 2)])[:, : shape[-1]].astype(np.float32)
    array = convert(rows.reshape(shape))
    output = denoise_fast(array)
    assert (type(output), output.dtype, output.shape) == (type(array), array.dtype, shape)
    expected = np.hstack([denoise_fast(pcclean.PointCloud(rows[:, :3])).positions, rows[:, 3:]]).astype(np.float32)
    np.testing.assert_array_equal(np.asarray(output).reshape(rows.shape), expected)
    assert (expected[:, :3] != rows[:, :3]).any()


@pytest.mark.parametrize(("convert", "dtype"), [(np.asarray, np.float64), (torch.tensor, torch.float64)])
def test_integer_input_returns_float64(convert, dtype):
    assert denoise_fast(convert((100 * make_noisy_plane(100)).astype(np.int32))).dtype == dtype


def test_masked_values_are_missing_points():
    array = np.ma.masked_array(make_noisy_plane(100))
    array[3] = np.ma.masked
    assert np.flatnonzero(np.isnan(denoise_fast(array)[:, 0])).tolist() == [3]


def test_outlier_removal_keeps_a_grid_and_shortens_a_list():
    rows = np.hstack([make_noisy_plane(600, noise=0.1), np.ones((600, 1))])
    rows[35, 2] = 200
    grid, shortened = (denoise_fast(array, outliers="remove") for array in (rows.reshape(20, 30, 4), rows))
    np.testing.assert_array_equal(grid[1, 5], [np.nan, np.nan, np.nan, 1])
    np.testing.assert_array_equal(grid[np.isfinite(grid[..., 0])], shortened)


@pytest.mark.parametrize("ratio", [1, 2])
def test_upsample_returns_rows_with_the_nearest_extra_columns(ratio):
    points = make_noisy_plane(600, noise=0.1)
    output = pcclean.upsample(torch.tensor(np.hstack([points, points[:, :1]])).reshape(20, 30, 4), ratio)
    assert output.shape == (600 * ratio, 4)
    assert (output[:, 0] - output[:, 3]).abs().max() < 2.5


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((50,), "shape"),
        ((50, 2), "shape"),
        ((2, 2, 2, 3), "shape"),
        ((3, 500), "transpose"),
        ((3, 48, 64), "transpose"),
    ],
)
def test_invalid_shape_is_rejected(shape, message):
    with pytest.raises(InputError, match=message):
        denoise_fast(np.zeros(shape))


@pytest.mark.parametrize("options", [{"outliers": "flag"}, {"outlier_score": True}, {"normals": "estimate"}])
def test_options_that_add_fields_reject_an_array(options):
    with pytest.raises(InputError, match="pass a PointCloud"):
        denoise_fast(np.zeros((50, 3)), **options)


def test_errors_module_is_available_after_import():
    subprocess.run([sys.executable, "-c", "import pcclean; pcclean.errors.InputError"], check=True)
