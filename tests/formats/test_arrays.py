"""NumPy `.npy` and KITTI `.bin` files."""

import io

import numpy as np
import pytest

from pcclean.errors import FormatError
from pcclean.formats import DataLossWarning, read, read_stored
from pcclean.storage import chunked

VALUES = np.random.default_rng(0).uniform(1, 50, (300, 6)).astype("f4")
RECORDS = np.rec.fromarrays([np.arange(300), *VALUES[:, :3].T, ["a"] * 300], names="id,x,y,z,tag").view(np.ndarray)
NESTED = np.array([(row[:3], row[3:]) for row in VALUES], [("xyz", "f4", 3), ("feature", "f4", 3)])


def save_array(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def make_scan(column_count):
    """Return a rotating scan of 400 points with intensity and ring, cut to `column_count` columns."""
    angles = np.linspace(0, 6, 400)
    columns = [20 * np.cos(angles), 20 * np.sin(angles), angles - 2, angles / 6, np.arange(400) % 32, angles + 70]
    return np.column_stack(columns[:column_count]).astype("<f4")


@pytest.mark.parametrize(
    "array",
    [
        VALUES[:, :3].copy(),
        VALUES.astype("f8"),
        VALUES.astype(">f4"),
        np.asfortranarray(VALUES),
        VALUES.T.copy(),
        VALUES.T,
        VALUES[:, :3].reshape(20, 15, 3),
        RECORDS,
        RECORDS.reshape(20, 15),
        NESTED,
    ],
    ids=lambda array: str(array.shape),
)
def test_npy_round_trips_in_chunks(monkeypatch, encode, array):
    monkeypatch.setattr(chunked, "CHUNK_ROWS", 64)
    with read_stored(io.BytesIO(save_array(array))) as cloud:
        assert not cloud.is_in_memory
        np.testing.assert_array_equal(cloud.positions.materialize(), VALUES[:, :3])
        np.testing.assert_array_equal(np.load(io.BytesIO(encode(cloud))), array, strict=True)


def test_npy_grid_is_flattened_when_rows_are_removed(encode, decode):
    warnings = []
    cloud = decode(save_array(VALUES.reshape(20, 15, 6)))
    assert cloud.header.is_organized
    np.testing.assert_array_equal(np.load(io.BytesIO(encode(cloud.take(range(7)), warnings=warnings))), VALUES[:7])
    assert "no longer a grid" in warnings[0]


def test_npy_appends_new_field_as_column(encode, decode):
    cloud = decode(save_array(VALUES)).with_field("outlier", np.ones(300, bool))
    expected = np.column_stack([VALUES, np.ones(300, "f4")])
    np.testing.assert_array_equal(np.load(io.BytesIO(encode(cloud))), expected, strict=True)


def test_npy_keeps_large_integers_in_structured_array(colored_cloud, encode):
    cloud = colored_cloud.with_field("time", np.arange(300) + 2**60)
    np.testing.assert_array_equal(np.load(io.BytesIO(encode(cloud, "npy")))["time"], cloud.fields["time"])


def test_npy_columns_option_selects_coordinates(encode):
    cloud = read(io.BytesIO(save_array(VALUES)), columns="2,3,4")
    np.testing.assert_array_equal(cloud.positions, VALUES[:, 1:4])
    assert encode(cloud) == save_array(VALUES)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (save_array(np.array([{}], object)), "pickled"),
        (save_array(VALUES[:, :2]), "not a point cloud"),
        (save_array(VALUES.astype(complex)), "not a point cloud"),
        (save_array(np.zeros(3, [("a", "f4")])), "no numeric fields x, y and z"),
        (save_array(VALUES)[:-24], "declares 300 points but the file holds 299"),
        (save_array(VALUES) * 2, "more bytes follow"),
        (save_array(VALUES)[:40], "invalid header"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_npy_reports_cause_of_invalid_file(decode, data, message):
    with pytest.raises(FormatError, match=message):
        decode(data)


@pytest.mark.parametrize("names", [["intensity"], ["intensity", "ring"]])
def test_bin_round_trips_kitti_and_nuscenes(monkeypatch, encode, names):
    monkeypatch.setattr(chunked, "CHUNK_ROWS", 64)
    scan = make_scan(3 + len(names))
    with read_stored(io.BytesIO(scan.tobytes()), format="bin") as cloud:
        assert list(cloud.fields) == names
        np.testing.assert_array_equal(cloud.positions.materialize(), scan[:, :3])
        assert encode(cloud) == scan.tobytes()


@pytest.mark.parametrize("columns", ["x,y,z", "x,y,z,intensity,ring,time"])
def test_bin_needs_column_names_for_other_layouts(decode, columns):
    scan = make_scan(columns.count(",") + 1)
    with pytest.raises(FormatError, match=f"{scan.shape[1]} values.*--columns"):
        decode(scan.tobytes(), "bin")
    cloud = read(io.BytesIO(scan.tobytes()), format="bin", columns=columns)
    np.testing.assert_array_equal(cloud.positions, scan[:, :3])


@pytest.mark.parametrize("data", [make_scan(4).tobytes()[:-4], np.random.default_rng(0).bytes(1600)], ids=len)
def test_bin_rejects_truncated_or_other_data(decode, data):
    with pytest.raises(FormatError, match=r"truncated|not a point cloud"):
        decode(data, "bin")


def test_bin_rescales_intensity_and_reports_omitted_fields(encode, decode):
    warnings = []
    data = encode(decode("x,y,z,intensity,label\n1,2,3,255,7\n4,5,6,0,8\n"), "bin", warnings)
    assert np.frombuffer(data, "<f4").tolist() == [1, 2, 3, 1, 4, 5, 6, 0]
    assert [warning for warning in warnings if isinstance(warning, DataLossWarning)] == ["BIN has no column for label"]


def test_bin_rejects_map_coordinates(colored_cloud, encode):
    with pytest.raises(FormatError, match="float32"):
        encode(colored_cloud, "bin")
