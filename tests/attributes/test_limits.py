"""Bounds on displacements that follow from a cloud's fields."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pcclean.attributes.limits import clamp_by_fields
from pcclean.cloud import Header, PointCloud, Unit


def make_splats(log_scales, quaternions):
    fields = {f"scale_{axis}": values for axis, values in enumerate(log_scales.T)}
    fields |= {f"rot_{index}": values for index, values in enumerate(quaternions.T)}
    return PointCloud(np.zeros((len(log_scales), 3)), fields)


def test_clamp_by_fields_bounds_mahalanobis_distance_of_splats():
    log_scales, displacements, quaternions = np.split(np.random.default_rng(0).normal(size=(500, 10)), [3, 6], axis=1)
    actual = clamp_by_fields(make_splats(log_scales, quaternions), displacements)
    rotations = Rotation.from_quat(quaternions, scalar_first=True)
    before, after = (
        np.linalg.norm(rotations.inv().apply(vectors) / np.exp(log_scales), axis=1)
        for vectors in (displacements, actual)
    )
    np.testing.assert_allclose(after, before.clip(max=0.95))


@pytest.mark.parametrize(
    ("log_scales", "quaternion"), [([0, 0], [1, 0, 0, 0]), ([0, np.nan, 0], [1, 0, 0, 0]), ([0, 0, 0], [0, 0, 0, 0])]
)
def test_clamp_by_fields_freezes_flat_and_invalid_splats(log_scales, quaternion):
    splats = make_splats(np.array([log_scales], float), np.array([quaternion], float))
    assert not clamp_by_fields(splats, np.full((1, 3), 0.1)).any()


@pytest.mark.parametrize(
    ("return_count", "unit", "expected"), [(2, None, 0.12), (2, Unit("foot", 0.3048), 0.12 / 0.3048), (1, None, 1)]
)
def test_clamp_by_fields_bounds_lidar_ground(return_count, unit, expected):
    fields = {"classification": np.array([2, 6]), "number_of_returns": np.array([1, return_count])}
    cloud = PointCloud(np.zeros((2, 3)), fields, Header(format="las", horizontal_unit=unit))
    np.testing.assert_allclose(clamp_by_fields(cloud, np.eye(3)[[2, 2]])[:, 2], [expected, 1])


def test_clamp_by_fields_allows_for_float32_rounding():
    splats = make_splats(np.log([[1, 1, 1e-8], [1, 1, 1e-3]]), np.eye(4)[[0, 0]])
    splats = PointCloud(np.ones((2, 3)), splats.fields, Header(format="ply", is_float32=True))
    np.testing.assert_allclose(clamp_by_fields(splats, np.eye(3)[[0, 0]])[:, 0], [0, 0.95], atol=1e-3)
