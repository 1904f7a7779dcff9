import numpy as np
import pytest

from pcclean.cloud import PointCloud, as_cloud
from pcclean.errors import InputError


@pytest.mark.parametrize("positions", [np.zeros(3), np.zeros((4, 2)), np.zeros((3, 4)), [["a", "b", "c"]], None])
def test_as_cloud_rejects_invalid_positions(positions):
    with pytest.raises(InputError, match="positions"):
        as_cloud(positions)


def test_with_field_rejects_wrong_row_count():
    with pytest.raises(InputError, match="label"):
        as_cloud(np.zeros((4, 3))).with_field("label", [1, 2])


def test_take_accepts_masks_and_indices():
    cloud = PointCloud(np.arange(12).reshape(4, 3), {"id": np.arange(4)})
    assert cloud.positions.dtype == np.float64
    assert cloud.take([True, False, True, False]).fields["id"].tolist() == [0, 2]
    assert cloud.take([3, 0]).positions[:, 0].tolist() == [9, 0]
    assert len(cloud.take([])) == 0
    with pytest.raises(InputError):
        cloud.take([4])


def test_valid_excludes_non_finite_points():
    assert as_cloud([[0, 0, 0], [0, np.nan, 0], [0, 0, np.inf]]).valid.tolist() == [True, False, False]
