import io
from dataclasses import replace

import numpy as np
import pytest

from pcclean.errors import FormatError

pypcd4 = pytest.importorskip("pypcd4")

ENCODINGS = pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
ASCII_PCD = """# a comment
VERSION .7
FIELDS x y z _ rgb histogram
SIZE 4 4 4 1 4 2
TYPE F F F U F I
COUNT 1 1 1 2 1 3
WIDTH 2
HEIGHT 1
POINTS 2
DATA ascii
1 2 3 0 0 4281545523 1 2 3
nan nan nan 0 0 4294901760 4 5 -6
"""


def make_organized_pcd(encoding):
    """Return a 4 x 3 organized cloud with one non-finite point, encoded by pypcd4."""
    positions = np.arange(36, dtype="f4").reshape(3, 12) / 8
    positions[:, 5] = np.nan
    colors = np.arange(12, dtype="u4") * 0x030201
    cloud = pypcd4.PointCloud.from_points([*positions, colors], ("x", "y", "z", "rgba"), ("f4", "f4", "f4", "u4"))
    cloud.metadata = cloud.metadata.derive(width=4, height=3, viewpoint=(1, 2, 3, 0, 1, 0, 0))
    stream = io.BytesIO()
    cloud.save(stream, pypcd4.Encoding(encoding))
    return stream.getvalue()


def read_with_pypcd4(data):
    return pypcd4.PointCloud.from_fileobj(io.BytesIO(data))


@ENCODINGS
def test_pcd_round_trips_organized_cloud(encode, decode, encoding):
    cloud = decode(make_organized_pcd(encoding))
    assert [cloud.fields[name][2] for name in ("red", "green", "blue")] == [6, 4, 2]
    expected, actual = read_with_pypcd4(make_organized_pcd(encoding)), read_with_pypcd4(encode(cloud))
    assert actual.metadata == expected.metadata
    np.testing.assert_array_equal(actual.numpy(), expected.numpy())


def test_take_makes_cloud_unorganized(encode, decode):
    warnings = []
    written = read_with_pypcd4(encode(decode(make_organized_pcd("binary")).take(range(6)), warnings=warnings)).metadata
    assert (written.width, written.height) == (6, 1)
    assert "organized" in warnings[0]


@ENCODINGS
@pytest.mark.parametrize("count", [0, 2])
def test_pcd_round_trips_padding_array_fields_and_packed_color(encode, decode, assert_same_cloud, encoding, count):
    cloud = decode(ASCII_PCD)
    assert cloud.fields["red"].tolist() == [0x33, 0xFF]
    assert cloud.fields["histogram"].tolist() == [[1, 2, 3], [4, 5, -6]]
    cloud = replace(cloud, header=replace(cloud.header, encoding=pypcd4.Encoding(encoding))).take(range(count))
    assert encode(cloud).startswith(b"# a comment\n")
    assert_same_cloud(decode(encode(cloud)), cloud)


def test_read_accepts_legacy_header(decode):
    assert decode("COLUMNS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS 1\nDATA ascii\n1 2 3\n").positions.tolist() == [
        [1, 2, 3]
    ]


def test_write_uses_pcl_field_names(colored_cloud, encode):
    cloud = colored_cloud
    for name in ("nx", "ny", "nz"):
        cloud = cloud.with_field(name, np.ones(300, "f4"))
    written = read_with_pypcd4(encode(cloud, "pcd"))
    assert set(written.fields) == {"x", "y", "z", "rgb", "normal_x", "normal_y", "normal_z"}
    np.testing.assert_array_equal(written.decode_rgb(written.pc_data["rgb"])[:, 0], colored_cloud.fields["red"])


@ENCODINGS
def test_read_rejects_wrong_point_count(decode, encoding):
    data = (
        make_organized_pcd(encoding)
        .replace(b"POINTS 12", b"POINTS 3000000000")
        .replace(b"WIDTH 4", b"WIDTH 1000000000")
    )
    with pytest.raises(FormatError, match="declares 3000000000 points but the file holds 12"):
        decode(data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1 2 3 0", "1 b 3 0", "line 11"),
        ("WIDTH 2", "WIDTH two", "invalid WIDTH line"),
        ("SIZE 4 4 4", "SIZE 4 four 4", "invalid SIZE line"),
        ("DATA ascii", "DATA zip", "invalid DATA line"),
        ("WIDTH 2", "WIDTH 3", "POINTS is 2, but WIDTH x HEIGHT is 3 x 1"),
        ("x y z", "a b c", "not a point cloud"),
    ],
)
def test_read_reports_cause_of_invalid_file(decode, old, new, message):
    with pytest.raises(FormatError, match=message):
        decode(ASCII_PCD.replace(old, new))


def make_color_pcd(cells):
    rows = "".join(f"{index} 0 0 {cell}\n" for index, cell in enumerate(cells))
    return f"FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F F\nPOINTS {len(cells)}\nDATA ascii\n{rows}"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["4.2108e+06", "4808000"], [128, 128, 224]),
        (["-1.8775526e+38", "nan"], [13, 64, 0x59]),
        (["5.900588e-39", "0"], [64, 64, 112]),
        (["4281545523", "4294901760"], [51, 51, 51]),
    ],
)
def test_ascii_color_keeps_its_value_and_text(encode, decode, cells, expected):
    cloud = decode(make_color_pcd(cells))
    assert list(cloud.fields) == ["red", "green", "blue"]
    assert [values[0] for values in cloud.fields.values()] == expected
    text = encode(cloud).decode()
    assert "TYPE F F F F" in text
    assert [line.split()[3] for line in text.splitlines()[-2:]] == cells


def test_ascii_color_is_declared_unsigned_if_its_float_is_nan(encode, decode):
    cloud = decode(make_color_pcd(["-1.8775526e+38"])).with_field("red", np.array([200], "u1"))
    assert read_with_pypcd4(encode(cloud)).pc_data["rgb"].item() == 0xFFC84059


@pytest.mark.parametrize(
    "header",
    [
        "FIELDS X Y Z RGB\nSIZE 4 4 4 4\nTYPE F F F U",
        "fields x y z rgb\nsize 4 4 4 4\ntype f f f u",
        "FIELDS x y z _ rgb _\nSIZE 4 4 4 1 4 1\nTYPE F F F U U U\nCOUNT 1 1 1 0 1 0",
    ],
)
def test_read_accepts_header_variants(encode, decode, assert_same_cloud, header):
    cloud = decode(f"{header}\nPOINTS 1\nDATA ascii\n1 2 3 66051\n")
    assert cloud.positions.tolist() == [[1, 2, 3]]
    assert [values[0] for values in cloud.fields.values()] == [1, 2, 3]
    assert encode(cloud).endswith(b"\n1 2 3 66051\n")
    assert_same_cloud(decode(encode(cloud)), cloud)


def test_header_has_viewpoint_and_grid(decode):
    cloud = decode(make_organized_pcd("binary"))
    assert cloud.header.viewpoints.tolist() == [[1, 2, 3]]
    assert cloud.header.is_organized
    assert not cloud.take(range(6)).header.is_organized
    assert decode(ASCII_PCD).header.viewpoints is None
