import io
from dataclasses import replace

import laspy
import numpy as np
import pyproj
import pytest

from pcclean.attributes.coordinates import AmbiguousCoordinatesError
from pcclean.attributes.frame import GeographicFrame, find_local_frame, get_distance_unit
from pcclean.cloud import METER, Header, PointCloud
from pcclean.errors import InputError
from pcclean.formats import read, write
from pcclean.storage.chunked import StoredCloud

US_FOOT = 1200 / 3937


def make_box(origin, size):
    return np.random.default_rng(0).random((2000, 3)) * size + origin


def make_terrain(origin, size):
    x, y, _ = make_box(0, 1).T
    return np.column_stack([x, y, (2 + np.sin(7 * x) + np.cos(5 * y)) / 4]) * size + origin


def store(positions, header=None):
    return StoredCloud.from_cloud(PointCloud(positions, header=header))


def classify(positions, header=None):
    try:
        return "geographic" if isinstance(find_local_frame(store(positions, header)), GeographicFrame) else "linear"
    except AmbiguousCoordinatesError as error:
        return "ambiguous" if "--coordinates" in str(error) else None


def make_las_cloud(positions, record, scales=(1e-7, 1e-7, 1e-3)):
    header = laspy.LasHeader(version="1.2", point_format=0)
    header.scales, header.offsets = np.array(scales), positions[0].round()
    header.vlrs.append(record)
    las, stream = laspy.LasData(header), io.BytesIO()
    las.x, las.y, las.z = positions.T
    las.write(stream)
    return read(io.BytesIO(stream.getvalue()))


def make_geotiff_vlr(*keys):
    entries = [1, 1, 0, len(keys), *(number for key, value in keys for number in (key, 0, 1, value))]
    return laspy.VLR("LASF_Projection", 34735, "", np.array(entries, "<u2").tobytes())


def make_wkt_vlr(code, version="WKT1_GDAL"):
    return laspy.VLR("LASF_Projection", 2112, "", pyproj.CRS(code).to_wkt(version).encode() + b"\0")


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        pytest.param(make_box((-94.68, 31.03, 39), (0.02, 0.01, 39)), "geographic", id="forest"),
        pytest.param(make_box((151.2, -33.8, 0), (0.5, 0.5, 900)), "geographic", id="mountains"),
        pytest.param(make_terrain((11, 46, 400), (1, 1, 1800)), "geographic", id="one-degree tile"),
        pytest.param(make_terrain((5, 52, 0), (1, 1, 80)), "geographic", id="lowland tile"),
        pytest.param(make_terrain((5, 52, 0), (1, 1, 20)), "ambiguous", id="flat tile"),
        pytest.param(make_box((45, 60, 0), (0.05, 0.05, 20)), "ambiguous", id="thin pole"),
        pytest.param(make_box((5.1, 52.3, 0), (0.02, 0.02, 1)), "ambiguous", id="distant rod"),
        pytest.param(
            np.round(make_box((5.1, 52.3, 0), (0.02, 0.02, 1)) * (1e8, 1e8, 100)) / (1e8, 1e8, 100),
            "geographic",
            id="decimals",
        ),
        pytest.param(make_box((45, 60, 0), (0.2, 0.2, 20)), "linear", id="pole"),
        pytest.param(make_box((45, 60, 1), (0.002, 0.002, 0.003)), "linear", id="small object"),
        pytest.param(make_box((-0.005, -0.005, 0), (0.01, 0.01, 30)), "linear", id="wire at the origin"),
        pytest.param(np.linspace((10, 20, 0), (10.3, 20.2, 30), 500), "linear", id="leaning wire"),
        pytest.param(make_box((10, 20, 0), (0.01, 5, 5)), "linear", id="wall"),
        pytest.param(make_box((10, 20, 0), (0, 0, 5)), "linear", id="vertical line"),
        pytest.param(make_box((665_000, 5_648_000, 0), (0.01, 0.01, 30)), "linear", id="UTM wire"),
        pytest.param(make_terrain((10, 20, 0), (30, 30, 10)), "linear", id="local terrain"),
    ],
)
def test_find_local_frame_classifies_values(positions, expected):
    assert classify(positions) == expected


def test_find_local_frame_rejects_header_that_contradicts_values():
    geographic = Header(format="las", geographic_evidence="the coordinate system is WGS 84")
    assert classify(make_box((10, 20, 0), (30, 30, 5)), geographic) == "ambiguous"
    assert classify(make_box((5e5, 5e6, 0), (30, 30, 5)), geographic) == "linear"
    assert classify(make_box((10, 20, 0), (1e-3, 1e-3, 9)), Header(format="las", horizontal_unit=METER)) == "ambiguous"


def test_coordinates_option_overrides_detection():
    cloud = store(make_box((45, 60, 0), (0.05, 0.05, 20)))
    assert find_local_frame(cloud, "linear") is None
    assert find_local_frame(cloud, "geographic").longitude_axis == 0
    assert find_local_frame(cloud, "latlon").longitude_axis == 1
    with pytest.raises(InputError, match="out of range"):
        find_local_frame(store(make_box((5e5, 5e6, 0), 10)), "geographic")


@pytest.mark.parametrize(
    ("record", "name", "z_scale"),
    [
        (make_geotiff_vlr((1024, 2), (2048, 4326)), "EPSG:4326", 1),
        (make_geotiff_vlr((3072, 4326)), "EPSG:4326", 1),
        (make_geotiff_vlr((1024, 2), (2048, 4269), (4099, 9003)), "EPSG:4269", US_FOOT),
        (make_wkt_vlr(4326, "WKT2_2015"), "WGS 84", 1),
        (make_wkt_vlr(4979, "WKT2_2019"), "WGS 84", 1),
        (make_wkt_vlr("EPSG:4269+6360"), "NAD83 + NAVD88 height (ftUS)", US_FOOT),
    ],
)
def test_geographic_crs_gives_metric_frame(record, name, z_scale):
    cloud = make_las_cloud(make_box((11, 46, 0), (0.01, 0.01, 0)), record)
    frame = find_local_frame(StoredCloud.from_cloud(cloud))
    assert (cloud.header.crs, get_distance_unit(cloud.header, frame)) == (name, "metre")
    assert isinstance(frame, GeographicFrame)
    assert frame.z_scale == pytest.approx(z_scale)


@pytest.mark.parametrize(
    ("record", "unit", "z_scale"),
    [
        (make_geotiff_vlr((1024, 1), (2048, 4326), (3072, 32632)), "metre", None),
        (make_geotiff_vlr((3072, 2263)), "US survey foot", None),
        (make_geotiff_vlr((3072, 2263), (4099, 9001)), "US survey foot", 1 / US_FOOT),
        (make_geotiff_vlr((3072, 32618), (4096, 6360)), "metre", US_FOOT),
        (make_geotiff_vlr((3072, 32118), (3076, 9003), (4096, 5703), (4099, 9003)), "US survey foot", None),
        (make_wkt_vlr("EPSG:32618+6360"), "metre", US_FOOT),
        (make_wkt_vlr(4978), "metre", None),
        (laspy.VLR("LASF_Projection", 2112, "", b'PROJCS["truncated",GEOG'), None, None),
    ],
)
def test_vertical_unit_is_scaled_to_horizontal_unit(record, unit, z_scale):
    cloud = make_las_cloud(make_box((5e5, 4e6, 0), 10), record, (0.01,) * 3)
    frame = find_local_frame(StoredCloud.from_cloud(cloud))
    assert get_distance_unit(cloud.header, frame) == unit
    assert (frame and frame.z_scale) == pytest.approx(z_scale)
    if unit:
        axes = pyproj.CRS(cloud.header.wkt).axis_info
        assert axes[0].unit_name == unit
        assert axes[-1].unit_conversion_factor / axes[0].unit_conversion_factor == pytest.approx(z_scale or 1)


@pytest.mark.parametrize("origin", [(11, 46), (-70, -55), (179.995, 0), (250, 10), (30, 89.9), (-33, 151)])
def test_geographic_frame_is_metric_and_invertible(origin):
    positions = make_box((*origin, 0), (0.01, 0.01, 50))
    if origin[0] < 180:
        positions[:, 0] = (positions[:, 0] + 180) % 360 - 180
    frame = find_local_frame(store(positions), "geographic")
    local = frame.project(positions)
    longitudes, latitudes = positions[:, frame.longitude_axis], positions[:, 1 - frame.longitude_axis]
    expected = pyproj.Geod(ellps="WGS84").line_lengths(longitudes, latitudes)
    np.testing.assert_allclose(np.linalg.norm(np.diff(local[:, :2], axis=0), axis=1), expected, rtol=1e-4)
    np.testing.assert_allclose(frame.unproject(local, positions), positions, rtol=0, atol=1e-10)


@pytest.mark.parametrize("format", ["las", "xyz", "ply"])
def test_leave_restores_unmoved_points_and_writes_small_displacements(format):
    cloud = make_las_cloud(make_box((11, 46, 0), (0.01, 0.01, 50)), make_geotiff_vlr((3072, 4326)))
    frame = find_local_frame(stored := StoredCloud.from_cloud(cloud))
    local = frame.enter(stored).materialize()
    local.positions[1000:] += 0.002
    output = frame.leave(StoredCloud.from_cloud(replace(local, tolerance=0.002)), cloud.header).materialize()
    assert list(output.fields) == list(cloud.fields)
    np.testing.assert_array_equal(output.positions[:1000], cloud.positions[:1000])
    write(output, stream := io.BytesIO(), format=format)
    written = read(io.BytesIO(stream.getvalue()))
    np.testing.assert_allclose(frame.project(written.positions), local.positions, rtol=0, atol=3e-4)
    assert format != "las" or written.header.scales[2] == 0.001
