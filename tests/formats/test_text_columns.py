"""Select the coordinate columns of a text file."""

import io

import numpy as np
import pytest

from pcclean.attributes.transfer import interpolate_fields
from pcclean.errors import FormatError
from pcclean.formats import read

POINT_COUNT = 400
RANDOM = np.random.default_rng(0)
ROW, COLUMN = np.divmod(np.arange(POINT_COUNT), 20)
LOCAL = np.round(np.column_stack([COLUMN / 10 + 2, ROW / 10, ROW / 50 + 1]) + RANDOM.normal(0, 0.02, (400, 3)), 3)
MAP = np.round(LOCAL + np.array([512_300, 5_274_100, 420]), 3)
TIME = 245_380 + np.arange(POINT_COUNT) / 1000
BYTES = RANDOM.integers(0, 256, (POINT_COUNT, 3))
FLOATS = np.round(RANDOM.uniform(0, 90, (POINT_COUNT, 3)), 3)
NORMALS = FLOATS / np.linalg.norm(FLOATS, axis=1, keepdims=True)
RASTER = np.column_stack([ROW + 0.5, COLUMN + 0.5, FLOATS[:, 0]])
INTEGER_RASTER = np.column_stack([ROW + 512_300, COLUMN + 5_274_100, FLOATS[:, 0]])


def format_table(columns, pattern, header=""):
    stream = io.StringIO()
    np.savetxt(stream, np.column_stack(columns), pattern, header=header, comments="")
    return stream.getvalue()


def read_text(text, columns):
    return read(io.BytesIO(text.encode()), columns=columns)


@pytest.mark.parametrize(
    ("before", "positions", "after", "pattern"),
    [
        ([ROW, COLUMN], LOCAL, [BYTES], "%d %d %.3f %.3f %.3f %d %d %d"),
        ([ROW, COLUMN], LOCAL, [], "%.3f"),
        ([TIME], MAP, [BYTES[:, 0]], "%.6f %.3f %.3f %.3f %d"),
        ([TIME], MAP, [], "%.3f"),
        ([TIME - 245_380], LOCAL, [], "%.6f %.3f %.3f %.3f"),
        ([TIME + 1.7e9], LOCAL, [], "%.3f"),
        ([np.arange(POINT_COUNT), TIME], LOCAL, [], "%d %.6f %.3f %.3f %.3f"),
        ([TIME, ROW], LOCAL, [], "%.6f %d %.3f %.3f %.3f"),
        ([BYTES[:, 0]], LOCAL, [], "%d %.3f %.3f %.3f"),
        ([], MAP, [TIME], "%.3f"),
        ([], RASTER, [FLOATS[:, 1]], "%.3f"),
        ([], INTEGER_RASTER, [FLOATS[:, 1:]], "%d %d %.3f %.3f %.3f"),
        ([], BYTES, [NORMALS], "%d %d %d %.5f %.5f %.5f"),
        ([], LOCAL[np.argsort(LOCAL[:, 0])], [NORMALS], "%.3f"),
    ],
)
def test_read_finds_unnamed_coordinates(decode, before, positions, after, pattern):
    warnings = []
    cloud = decode(format_table([*before, positions, *after], pattern), warnings=warnings)
    np.testing.assert_array_equal(cloud.positions, positions)
    assert len(warnings) == bool(before)


@pytest.mark.parametrize(
    ("before", "positions", "pattern", "option"),
    [
        ([TIME - 245_380], LOCAL, "%.3f", "2,3,4"),
        ([ROW, COLUMN], FLOATS, "%d %d %.3f %.3f %.3f", "3,4,5"),
    ],
)
def test_read_rejects_ambiguous_columns_until_selected(decode, before, positions, pattern, option):
    text = format_table([*before, positions], pattern)
    with pytest.raises(FormatError, match=f"--columns 1,2,3 or --columns {option}"):
        decode(text)
    np.testing.assert_array_equal(read_text(text, option).positions, positions)


@pytest.mark.parametrize(
    "header",
    [
        '"laser_id","azimuth","distance_m","Points_m_XYZ:0","Points_m_XYZ:1","Points_m_XYZ:2"',
        "# frame num: 0\n# TIMESTAMP (ns), DESTAGGERED IMAGE COLUMN, RANGE (mm), X1 (m), Y1 (m), Z1 (m)",
        "accel_x,accel_y,accel_z,hit.x,hit.y,hit.z",
        "normalX,normalY,normalZ,worldX,worldY,worldZ",
        "ring,azimuth,range,u,v,w",
    ],
)
def test_read_finds_named_coordinates(encode, decode, header):
    text = format_table([BYTES, LOCAL], "%d,%d,%d,%.3f,%.3f,%.3f", header)
    cloud = decode(text)
    np.testing.assert_array_equal(cloud.positions, LOCAL)
    assert encode(cloud).decode() == text


def test_read_reports_second_named_position(decode):
    warnings = []
    decode(format_table([LOCAL, MAP], "%.3f", "X1 Y1 Z1 X2 Y2 Z2"), warnings=warnings)
    assert "X2, Y2, Z2 are left unchanged" in warnings[0]


def test_read_rejects_polar_measurements(decode):
    with pytest.raises(FormatError, match="--columns"):
        decode(format_table([FLOATS], "%.3f,%.3f,%.3f", "range,azimuth,vertical_angle"))


@pytest.mark.parametrize(
    ("header", "columns", "field_name"),
    [
        ("", (3, 4, 2), "column_1"),
        ("", "quality,z,x,y", "quality"),
        ("q up right forward", "right,forward,up", "q"),
        ("q Y X Z", "3, 4, 2", "q"),
    ],
)
def test_columns_option_selects_coordinates(encode, header, columns, field_name):
    text = format_table([FLOATS[:, 0], LOCAL[:, [2, 0, 1]]], "%.3f", header)
    cloud = read_text(text, columns)
    np.testing.assert_array_equal(cloud.positions, LOCAL)
    assert list(cloud.fields) == [field_name]
    assert encode(cloud).decode() == text


def test_columns_option_marks_geographic_coordinates():
    cloud = read_text("47.5 11.25 900\n", "lat,lon,z")
    assert cloud.positions.tolist() == [[11.25, 47.5, 900]]
    assert cloud.header.geographic_evidence


@pytest.mark.parametrize(
    ("columns", "message"),
    [("1,2", "three"), ("0,1,2", "from 1"), ("1,1,2", "different"), ("2,3,4", "only 3"), ("x,y,w", "columns x, y, z")],
)
def test_columns_option_rejects_invalid_value(columns, message):
    with pytest.raises(FormatError, match=message):
        read_text("x,y,z\n1.5,2.5,3.5\n", columns)


@pytest.mark.parametrize(("header", "indices"), [("i x y z", [ROW * 20 + COLUMN]), ("i j x y z", [ROW, COLUMN])])
def test_index_column_is_not_interpolated(encode, decode, header, indices):
    cloud = decode(format_table([*indices, LOCAL], "%d " * len(indices) + "%.3f %.3f %.3f", header))
    upsampled = interpolate_fields(cloud, LOCAL + 0.02)
    nearest = np.linalg.norm(upsampled.positions[:, None] - LOCAL, axis=2).argmin(axis=1)
    header_line, *lines = encode(upsampled).decode().splitlines()
    assert header_line == header
    np.testing.assert_array_equal(np.loadtxt(lines)[:, 0], indices[0][nearest])
