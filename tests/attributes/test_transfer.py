import numpy as np
import pytest

from pcclean.attributes.selection import select_points
from pcclean.attributes.transfer import interpolate_fields, replace_positions
from pcclean.cloud import Header, PointCloud
from pcclean.errors import InputError

LAS_HEADER = Header(format="laz")
GRID = np.stack(np.meshgrid(np.arange(20.0), np.arange(20.0), [0.0]), -1).reshape(-1, 3)


def make_cloud_with_normals(positions, normals, names=("nx", "ny", "nz")):
    return PointCloud(positions, dict(zip(names, np.array(normals, "f4").T, strict=True)))


def get_normals(cloud):
    return np.column_stack(list(cloud.fields.values()))


@pytest.mark.parametrize("names", [("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z"), ("Nx", "Ny", "Nz")])
def test_interpolate_fields_interpolates_normals_and_preserves_their_length(names):
    def make_cylinder(points):
        return np.column_stack([np.cos(points[:, 0] / 5), points[:, 1] / 5, np.sin(points[:, 0] / 5)])

    sources, targets = make_cylinder(GRID), make_cylinder(GRID[(GRID < 19).all(1)] + 0.5)
    actual = get_normals(interpolate_fields(make_cloud_with_normals(sources, sources * [-2, 0, -2], names), targets))
    np.testing.assert_allclose(actual, targets * [-2, 0, -2], atol=0.01)
    assert actual.dtype == np.float32


def test_interpolate_fields_takes_normals_from_the_face_that_a_point_lies_on():
    plate = np.vstack([GRID, GRID + np.array([0.5, 0, 0.2])])
    cloud = make_cloud_with_normals(plate, [[0, 0, -1]] * 400 + [[0, 0, 1]] * 400)
    actual = get_normals(interpolate_fields(cloud, np.array([[5.5, 5, 0], [5, 5, 0.2]])))
    assert actual.tolist() == [[0, 0, -1], [0, 0, 1]]


def test_interpolate_fields_preserves_placeholder_normals():
    assert not get_normals(interpolate_fields(make_cloud_with_normals(GRID, GRID * 0), GRID + 0.3)).any()


def test_replace_positions_rejects_different_point_count():
    with pytest.raises(InputError, match="must have 400 points, got 5"):
        replace_positions(PointCloud(GRID), GRID[:5])


def test_interpolate_fields_interpolates_only_color_and_intensity():
    step_values = np.where(GRID[:, 0] < 10, 0, 200)
    names = ["R", "G", "B", "scalar_Intensity", "classification", "gps_time", "tree_id"]
    cloud = PointCloud(GRID, {name: step_values.astype("u1" if len(name) == 1 else "f8") for name in names})
    fields = interpolate_fields(cloud, np.array([[9.45, 5.5, 0], [10, 5, 0], [2.5, 2.5, 0]])).fields
    for name in names[:4]:
        assert 80 < fields[name][0] < 100
        assert fields[name][1:].tolist() == [200, 0]
        assert fields[name].dtype == cloud.fields[name].dtype
    for name in names[4:]:
        assert fields[name].tolist() == [0, 200, 0]


@pytest.mark.parametrize("chunk_points", [1, 100])
def test_interpolate_fields_ignores_non_finite_points(chunk_points, monkeypatch):
    monkeypatch.setattr("pcclean.attributes.transfer._CHUNK_POINTS", chunk_points)
    cloud = PointCloud(np.concatenate([[[np.nan] * 3], GRID]), {"intensity": [99] + [10] * 400})
    assert interpolate_fields(cloud, GRID[:3] + 0.1).fields["intensity"].tolist() == [10] * 3


def test_select_points_excludes_non_finite_noise_withheld_and_other_classes():
    positions = GRID[:6].copy()
    positions[0] = np.nan
    fields = {"classification": [2, 2, 7, 18, 2, 6], "withheld": [0, 0, 0, 0, 1, 0]}
    assert np.flatnonzero(select_points(PointCloud(positions, fields, LAS_HEADER), None)).tolist() == [1, 5]
    assert np.flatnonzero(select_points(PointCloud(positions, fields, LAS_HEADER), {2})).tolist() == [1]
    labeled_cloud = PointCloud(positions, {"Label": fields["classification"]})
    assert np.flatnonzero(select_points(labeled_cloud, [7])).tolist() == [2]
    with pytest.raises(InputError, match="class"):
        select_points(PointCloud(positions), [2])
