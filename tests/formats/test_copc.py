import io

import laspy
import numpy as np
import pyproj
import pytest

from pcclean.cloud import PointCloud
from pcclean.formats import read_stored
from pcclean.formats.las import copc
from pcclean.storage import chunked


@pytest.fixture(autouse=True)
def small_nodes(monkeypatch):
    monkeypatch.setattr(copc, "MAX_LEAF_POINTS", 200)
    monkeypatch.setattr(copc, "GRID_SIZE", 8)


@pytest.fixture(scope="module")
def legacy_file():
    """Return a LAS 1.2 file with GeoTIFF keys, in which gps_time identifies each of 5000 points."""
    header = laspy.LasHeader(version="1.2", point_format=3)
    header.scales, header.offsets = np.full(3, 0.01), np.array([5e5, 5e6, 0])
    header.add_crs(pyproj.CRS(32632))
    header.add_extra_dim(laspy.ExtraBytesParams("width", "f4"))
    header.global_encoding.gps_time_type = laspy.header.GpsTimeType.STANDARD
    las, rng = laspy.LasData(header), np.random.default_rng(0)
    las.X, las.Y, las.Z = (rng.random((5000, 3)) * (30_000, 20_000, 3000)).astype("i4").T
    las.gps_time, las.scan_angle_rank, las.width = np.arange(5000.0), rng.integers(-30, 30, 5000), rng.random(5000)
    las.classification, las.withheld = rng.integers(0, 32, 5000), rng.integers(0, 2, 5000)
    las.write(stream := io.BytesIO())
    return stream.getvalue()


def test_copc_upgrades_legacy_file_without_loss(encode, decode, legacy_file):
    data = encode(decode(legacy_file), "copc")
    expected, actual = laspy.read(legacy_file), laspy.read(data, laz_backend=laspy.LazBackend.Laszip)
    assert (data[377:381], actual.point_format.id, str(actual.header.version)) == (b"copc", 7, "1.4")
    assert actual.header.parse_crs().to_epsg() == 32632
    assert (actual.header.global_encoding.wkt, actual.header.global_encoding.gps_time_type) == (True, 1)
    np.testing.assert_array_equal([actual.header.mins, actual.header.maxs], [expected.xyz.min(0), expected.xyz.max(0)])
    actual = actual[np.argsort(actual.gps_time)]
    for name in ("x", "y", "z", "classification", "withheld", "width"):
        np.testing.assert_array_equal(np.array(actual[name]), np.array(expected[name]))
    np.testing.assert_allclose(actual.scan_angle * 0.006, expected.scan_angle_rank, atol=0.003)


def test_spatial_query_returns_the_points_in_its_bounds(encode, decode, legacy_file):
    cloud, rng = decode(legacy_file), np.random.default_rng(1)
    reader = laspy.CopcReader(io.BytesIO(encode(cloud, "copc")))
    assert (reader.copc_info.gps_min, reader.copc_info.gps_max) == (0, 4999)
    assert 0 < len(reader.query(level=0)) < len(reader.query(level=range(2))) < len(reader.query()) == 5000
    for _ in range(10):
        corners = np.sort(cloud.positions[rng.integers(0, 5000, 2)], axis=0)
        is_inside = ((corners[0] <= cloud.positions) & (cloud.positions <= corners[1])).all(axis=1)
        assert sorted(reader.query(laspy.Bounds(*corners)).gps_time) == np.flatnonzero(is_inside).tolist()


def test_copc_input_is_written_as_copc_independently_of_chunk_size(encode, decode, legacy_file, monkeypatch):
    data, warnings = encode(decode(legacy_file), "copc"), []
    expected = encode(decode(data), warnings=warnings)
    assert (decode(expected).header.format, expected.count(b"copc\0"), warnings) == ("copc", 2, [])
    monkeypatch.setattr(chunked, "CHUNK_ROWS", 300)
    with read_stored(io.BytesIO(data)) as cloud:
        assert encode(cloud) == expected


@pytest.mark.parametrize("point_count", [0, 1, 1000])
def test_copc_stores_empty_clouds_and_duplicates(encode, decode, point_count):
    data = encode(PointCloud(np.ones((point_count, 3))), "copc")
    assert len(decode(data)) == len(laspy.CopcReader(io.BytesIO(data)).query()) == point_count


def test_copc_converts_user_defined_geotiff_projection_to_wkt(encode, decode):
    # The parameters of EPSG:2263, a Lambert conformal conic projection in US survey feet.
    parameters = {3078: 41 + 2 / 60, 3079: 40 + 40 / 60, 3084: -74, 3085: 40 + 10 / 60, 3086: 984_250, 3087: 0}
    codes = {1024: 1, 2048: 4269, 3072: 32767, 3075: 8, 3076: 9003}
    keys = [(key, 0, 1, code) for key, code in codes.items()] + [
        (key, 34736, 1, index) for index, key in enumerate(parameters)
    ]
    header = laspy.LasHeader(version="1.2", point_format=0)
    header.vlrs.append(
        laspy.VLR("LASF_Projection", 34735, "", np.array([(1, 1, 0, len(keys)), *keys], "<u2").tobytes())
    )
    header.vlrs.append(laspy.VLR("LASF_Projection", 34736, "", np.array([*parameters.values()], "<f8").tobytes()))
    laspy.LasData(header).write(stream := io.BytesIO())
    crs = laspy.read(encode(decode(stream.getvalue()), "copc")).header.parse_crs()
    np.testing.assert_allclose(pyproj.Proj(crs)(-73.9, 40.7), pyproj.Proj("EPSG:2263")(-73.9, 40.7), rtol=0, atol=1e-3)
