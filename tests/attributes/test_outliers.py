"""How outlier flags are written, and where viewpoints come from."""

import io

import laspy
import numpy as np
import pytest

import pcclean
from pcclean.attributes.viewpoint import get_viewpoints
from pcclean.cloud import Header, PointCloud
from pcclean.storage.chunked import StoredCloud

LOW_ROW, HIGH_ROW = 820, 1230


def make_grid():
    """Return a level grid of 40 x 50 points, with one point far below it and one far above."""
    positions = np.column_stack([*np.divmod(np.arange(2000.0), 50), np.zeros(2000)]) + 1000
    positions[[LOW_ROW, HIGH_ROW], 2] += -30, 60
    return positions


def flag_las_file(tmp_path, point_format, classes):
    """Return laspy's reading of the flagged grid, which had `classes` in `point_format`."""
    source = laspy.create(point_format=point_format)
    source.xyz, source.classification = make_grid(), classes
    source.write(tmp_path / "in.las")
    flagged = pcclean.denoise(pcclean.read(tmp_path / "in.las"), strength=0, outliers="flag")
    pcclean.write(flagged, tmp_path / "out.las")
    return laspy.read(io.BytesIO((tmp_path / "out.las").read_bytes()))


@pytest.mark.parametrize(("point_format", "high_class"), [(3, 7), (6, 18)])
def test_flag_sets_las_noise_classes_and_keeps_assigned_classes(tmp_path, point_format, high_class):
    classes = np.where(np.arange(2000) < 1000, 2, 6).astype(np.uint8)
    output = flag_las_file(tmp_path, point_format, classes)
    np.testing.assert_array_equal(output["original_classification"], classes)
    classes[[LOW_ROW, HIGH_ROW]] = 7, high_class
    np.testing.assert_array_equal(output.classification, classes)


def test_flag_adds_no_dimension_to_unclassified_las(tmp_path):
    output = flag_las_file(tmp_path, 6, np.ones(2000, np.uint8))
    assert list(output.point_format.extra_dimension_names) == []
    assert np.flatnonzero(np.asarray(output.classification) != 1).tolist() == [LOW_ROW, HIGH_ROW]


def test_denoise_keeps_input_fields_with_result_names():
    fields = {name: np.arange(2000) for name in ("outlier", "outlier_score", "displacement")}
    options, outcomes = {"outliers": "flag", "outlier_score": True, "displacement": True}, []
    result = pcclean.denoise(PointCloud(make_grid(), fields), strength=0, on_done=outcomes.append, **options)
    np.testing.assert_equal({name: result.fields[name] for name in fields}, fields)
    assert np.flatnonzero(result.fields["outlier_2"]).tolist() == [LOW_ROW, HIGH_ROW]
    assert all(f"{name}_2" in result.fields and f"{name}_2" in " ".join(outcomes[0].notes) for name in fields)


def test_remove_writes_nan_and_keeps_grid_of_organized_cloud(tmp_path):
    header = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 50\nHEIGHT 40\nPOINTS 2000\nDATA binary\n"
    (tmp_path / "in.pcd").write_bytes(header.encode() + make_grid().astype("<f4").tobytes())
    result = pcclean.denoise(pcclean.read(tmp_path / "in.pcd"), strength=0, outliers="remove")
    pcclean.write(result, tmp_path / "out.pcd")
    expected = make_grid()
    expected[[LOW_ROW, HIGH_ROW]] = np.nan
    np.testing.assert_array_equal(pcclean.read(tmp_path / "out.pcd").positions, expected)
    assert b"WIDTH 50\nHEIGHT 40\n" in (tmp_path / "out.pcd").read_bytes()


def test_get_viewpoints_prefers_option_and_indexes_header_by_scan():
    table = np.array([[1.0, 2, 3], [np.nan] * 3, [4, 5, 6]])
    header = Header(format="e57", viewpoints=table, scan_field="scan")

    def get_positions(fields, viewpoint=None, header=header):
        viewpoints = get_viewpoints(StoredCloud.from_cloud(PointCloud(np.zeros((4, 3)), fields, header)), viewpoint)
        return None if viewpoints is None else viewpoints.materialize()

    np.testing.assert_array_equal(get_positions({"scan": np.array([2, 0, 1, 9])}), table[[2, 0, 1, 1]])
    np.testing.assert_array_equal(get_positions({}, (7, 8, 9)), [[7, 8, 9]] * 4)
    assert get_positions({}) is None
    assert get_positions({}, header=None) is None
