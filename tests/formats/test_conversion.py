"""Properties of every format, and conversion between formats."""

import io
from dataclasses import replace

import laspy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pcclean.cloud import Header, PointCloud
from pcclean.errors import FormatError
from pcclean.formats.registry import WRITABLE_FORMATS

DISTINCT_FORMATS = ["ply", "las", "laz", "xyz", "csv", "pcd"]
COLOR_FORMATS = [name for name in WRITABLE_FORMATS if name != "bin"]
NON_FINITE = st.sampled_from([np.nan, np.inf, -np.inf])


@st.composite
def clouds(draw, coordinates):
    count = draw(st.integers(0, 12))
    types = draw(st.lists(st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"]), max_size=4))
    fields = {f"value{index}": draw(arrays(code, count)) for index, code in enumerate(types)}
    return PointCloud(draw(arrays("f8", (count, 3), elements=coordinates)), fields)


def assert_same_fields(actual, cloud):
    for name, values in cloud.fields.items():
        np.testing.assert_array_equal(actual.fields[name].astype(values.dtype), values)


@pytest.mark.parametrize("format", ["ply", "xyz", "csv", "pcd"])
@given(cloud=clouds(st.floats() | st.floats(-1e7, 1e7) | st.integers(-9, 9).map(float) | NON_FINITE))
def test_round_trip_is_exact(encode, decode, format, cloud):
    actual = decode(encode(cloud, format))
    np.testing.assert_array_equal(actual.positions, cloud.positions)
    assert_same_fields(actual, cloud)
    np.testing.assert_array_equal(decode(encode(actual)).positions, cloud.positions)


@pytest.mark.parametrize("format", ["las", "laz"])
@given(cloud=clouds(st.floats(-1, 1)), size=st.sampled_from([1e-3, 1, 1e4, 1e9]), origin=st.sampled_from([0, -7e6]))
def test_las_round_trip_is_within_scale(encode, decode, format, cloud, size, origin):
    cloud = replace(cloud, positions=cloud.positions * size + origin)
    actual = decode(encode(cloud, format))
    np.testing.assert_allclose(actual.positions, cloud.positions, rtol=0, atol=size * 1e-8 + abs(origin) * 1e-14)
    assert_same_fields(actual, cloud)


@pytest.fixture(scope="module")
def small_files(colored_cloud, encode):
    cloud = colored_cloud.take(range(20)).with_field("depth", np.linspace(0, 1, 20))
    files = {format: encode(cloud, format) for format in [*DISTINCT_FORMATS, "pts"]}
    faces = b"element face 2\nproperty list uchar int vertex_indices\nend_header\n"
    start, _, rows = files["ply"].partition(b"end_header\n")
    files["mesh"] = start + faces + rows + b"\3" + bytes(12) + b"\4" + bytes(16)
    text = files["xyz"].partition(b"\n")[2]
    files["ascii"] = start.replace(b"binary_little_endian", b"ascii") + faces + text + b"3 0 1 2\n4 0 1 2 3\n"
    return files


@pytest.mark.parametrize("name", ["ply", "mesh", "las", "laz", "pcd"])
def test_read_rejects_binary_file_truncated_at_any_offset(small_files, decode, name):
    data = small_files[name]
    for size in range(0, len(data), 3):
        with pytest.raises(FormatError):
            decode(data[:size], "ply" if name == "mesh" else name)


@pytest.mark.parametrize("name", [*DISTINCT_FORMATS, "pts", "mesh", "ascii"])
@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.floats(0, 1),
            st.integers(0, 3),
            st.binary(max_size=2) | st.sampled_from(list(b'09-.,;"# \n\xff')).map(lambda code: bytes([code])),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_read_accepts_corrupt_file_or_raises_one_line_error(small_files, encode, decode, name, edits):
    data = bytearray(small_files[name])
    for fraction, length, replacement in edits:
        start = int(fraction * len(data))
        data[start : start + length] = replacement
    try:
        encode(decode(bytes(data)))
    except FormatError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("source", COLOR_FORMATS)
@pytest.mark.parametrize("target", COLOR_FORMATS)
def test_conversion_preserves_positions_and_colors(colored_cloud, encode, decode, source, target):
    actual = decode(encode(decode(encode(colored_cloud, source), source), target), target)
    np.testing.assert_allclose(actual.positions, colored_cloud.positions, rtol=0, atol=2e-9)
    if source in ("las", "laz", "copc") and target == "pts":
        assert list(actual.fields)[:4] == ["intensity", "red", "green", "blue"]
    depth = 257 if target in ("las", "laz", "copc") else 1
    if target == "e57" and source in ("las", "laz", "copc"):
        depth = 257
    for name, values in colored_cloud.fields.items():
        actual_name = f"color{name.title()}" if target == "e57" else name
        np.testing.assert_array_equal(actual.fields[actual_name], values.astype(int) * depth)


@pytest.mark.parametrize(
    ("values", "dtype", "exact"),
    [
        ([0, 128, 255], "u2", True),
        ([0, 128 * 256, 255 * 256], "u2", True),
        ([0, 128 * 257, 65535], "u2", True),
        ([0, 33000, 65535], "u2", False),
        ([0, 128 / 255, 1], "f4", True),
        ([0, 128, 255], "f4", True),
    ],
)
def test_conversion_infers_color_depth_from_range(encode, decode, values, dtype, exact):
    fields = {f"diffuse_{name}": np.array(values, dtype) for name in ("red", "green", "blue")}
    cloud, warnings = PointCloud(np.eye(3), fields, Header(format="e57")), []
    np.testing.assert_array_equal(
        decode(encode(cloud, "ply", warnings)).fields["red"], np.uint8([0, 128, 255]), strict=True
    )
    assert (not warnings) == exact
    assert (laspy.read(encode(cloud, "las")).red >> 8).tolist() == [0, 128, 255]


def test_conversion_warns_about_unsupported_content(encode, decode):
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.vlrs.extend([laspy.VLR("LASF_Projection", 2112, "", b'PROJCS["Grid"]\0'), laspy.VLR("maker", 1, "", b"a")])
    stream, warnings = io.BytesIO(), []
    laspy.LasData(header).write(stream)
    encode(decode(stream.getvalue()), "ply", warnings)
    encode(decode("# site 4\nx,y,z,code,point id\n1,2,3,kerb,1\n"), "ply", warnings)
    assert warnings == [
        "PLY does not support the coordinate system (Grid), 1 variable-length records",
        "PLY does not support the comments and title lines",
        "PLY does not support the field code",
        "field point id is written as point_id",
    ]


@pytest.mark.parametrize("format", DISTINCT_FORMATS)
def test_write_stores_int64_boolean_and_vector_fields(encode, decode, format):
    ids = np.array([1, 2**62 + 1, 3])
    cloud = PointCloud(np.eye(3), {"id": ids, "outlier": ids > 2, "pair": np.eye(3)[:, :2], "x": ids % 5})
    fields = decode(encode(cloud, format)).fields
    actual = fields["id"] if format != "ply" else fields["id_high"].astype(int) << 32 | fields["id_low"]
    assert actual.tolist() == ids.tolist()
    assert fields["outlier"].tolist() == [0, 1, 1]
    assert (fields["pair"][:, 1] if format == "pcd" else fields["pair_1"]).tolist() == [0, 1, 0]
    assert fields["x_2"].tolist() == (ids % 5).tolist()


MESH = "ply\nformat ascii 1.0\nelement vertex 4\nproperty float x\nproperty float y\nproperty float z\n"
MESH += "element face 2\nproperty list uchar int vertex_indices\nend_header\n" + "1 2 3\n" * 4 + "3 0 1 2\n3 1 2 3\n"


@pytest.mark.parametrize("dropped_indices", [[], [0], [1, 2]])
@pytest.mark.parametrize("data", [MESH, "2\n1 2 3\n4 5 6\n2\n7 8 9\n# here\n1 5 9\n"], ids=["faces", "scans"])
def test_header_without_rows_matches_take(data, dropped_indices, encode, decode):
    cloud = decode(data)
    expected = cloud.take(np.delete(np.arange(4), dropped_indices))
    header = cloud.header.without_rows(np.array(dropped_indices, int), 4)
    assert encode(PointCloud(expected.positions, expected.fields, header)) == encode(expected)
