import io
import pickle
from dataclasses import replace

import laspy
import numpy as np
import pytest

from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.formats import DataLossWarning, read_stored
from pcclean.storage import chunked

pye57 = pytest.importorskip("pye57")
libe57 = pye57.libe57

IMAGE = bytes(range(256)) * 5000
POINT_COUNT = 600


@pytest.fixture(scope="module")
def two_scans(tmp_path_factory):
    """Return an E57 file with two scans of the same three points, the second rotated 90 degrees and translated."""
    path = tmp_path_factory.mktemp("e57") / "scans.e57"
    scan = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), np.eye(3), strict=True))
    scan |= {name: np.array([10, 20, 250], np.uint8) for name in ("colorRed", "colorGreen", "colorBlue")}
    scan |= {"intensity": np.array([0, 0.5, 1], "f4"), "cartesianInvalidState": np.array([0, 0, 2], np.int8)}
    with pye57.E57(str(path), mode="w") as file:
        file.write_scan_raw(scan)
        file.write_scan_raw(scan, rotation=np.sqrt([0.5, 0, 0, 0.5]), translation=np.array([5e5, 0, 0]))
    return path.read_bytes()


def test_read_merges_scans_at_registered_poses(decode, two_scans):
    warnings = []
    cloud = decode(two_scans, warnings=warnings)
    assert cloud.valid.tolist() == [True, True, False] * 2
    expected = [[1, 0, 0], [0, 1, 0], [5e5, 1, 0], [5e5 - 1, 0, 0]]
    np.testing.assert_allclose(cloud.positions[cloud.valid], expected, rtol=0, atol=1e-9)
    assert cloud.fields["scan"].tolist() == [0, 0, 0, 1, 1, 1]
    assert "2 scans" in warnings[0]


def test_write_converts_e57_to_ply_with_canonical_names(encode, decode, two_scans):
    cloud = decode(encode(decode(two_scans), "ply"))
    assert cloud.header.format == "ply"
    assert cloud.fields["red"].tolist() == [10, 20, 250] * 2
    assert cloud.fields["intensity"].tolist() == [0, 0.5, 1] * 2


def test_read_rejects_truncated_and_corrupt_files(decode, two_scans):
    with pytest.raises(FormatError, match="truncated"):
        decode(two_scans[:-1024])
    with pytest.raises(FormatError, match="corrupt"):
        decode(two_scans[:-500] + bytes(500))


def test_read_stored_splits_scans_into_chunks(decode, two_scans, assert_same_cloud, tmp_path, monkeypatch):
    expected = decode(two_scans)
    (tmp_path / "scans.e57").write_bytes(two_scans)
    monkeypatch.setattr(chunked, "CHUNK_ROWS", 2)
    with read_stored(tmp_path / "scans.e57") as cloud:
        assert max(map(len, cloud.parts())) == 2
        assert_same_cloud(cloud.materialize(), expected)


def add_elements(file, parent, elements):
    """Add a dict to the structure `parent`: str, int, float, bytes, dict and list become the E57 types."""
    for name, value in elements.items():
        makers = {str: libe57.StringNode, int: libe57.IntegerNode, float: libe57.FloatNode}
        if isinstance(value, dict | list):
            node = libe57.StructureNode(file) if isinstance(value, dict) else libe57.VectorNode(file, True)
        else:
            node = libe57.BlobNode(file, len(value)) if isinstance(value, bytes) else makers[type(value)](file, value)
        parent.append(node) if isinstance(parent, libe57.VectorNode) else parent.set(name, node)
        if isinstance(value, bytes):
            node.write(bytearray(value), 0, len(value))
        elif isinstance(value, dict | list):
            add_elements(file, node, value if isinstance(value, dict) else dict(enumerate(value)))


def add_records(file, parent, name, columns):
    """Add the CompressedVector `name`, in which each column is (type node, values)."""
    prototype, buffers = libe57.StructureNode(file), libe57.VectorSourceDestBuffer()
    arrays = {key: np.array(values, "d") for key, (_, values) in columns.items()}
    for key, (node, values) in columns.items():
        prototype.set(key, node)
        buffers.append(libe57.SourceDestBuffer(file, key, arrays[key], len(values), True, True))
    parent.set(name, records := libe57.CompressedVectorNode(file, prototype, libe57.VectorNode(file, True)))
    writer = records.writer(buffers)
    writer.write(len(values))
    writer.close()


def make_limits(names, maximum):
    return {f"{name}{end}": bound for name in names for end, bound in (("Minimum", 0 * maximum), ("Maximum", maximum))}


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """Return an E57 with an image, a gridded spherical scan, and a Cartesian scan with other limits and fields."""
    path, rng, rows = tmp_path_factory.mktemp("e57") / "survey.e57", np.random.default_rng(0), np.arange(POINT_COUNT)
    file, colors = libe57.ImageFile(str(path), "w"), ("colorRed", "colorGreen", "colorBlue")
    file.extensionsAdd("", libe57.E57_V1_0_URI)
    file.extensionsAdd("nor", "http://www.libe57.org/E57_NOR_surface_normals.txt")
    scans = [
        {
            "guid": f"scan {index}",
            "sensorVendor": "Müller",
            "acquisitionStart": {"dateTimeValue": 1.35e9 + 100 * index},
            "pose": {
                "rotation": {"w": 0.6, "x": 0.0, "y": 0.8 * index, "z": 0.8 * (1 - index)},
                "translation": {"x": 5e5 + index, "y": 5e6, "z": 100.0},
            },
            "colorLimits": make_limits(colors, (255, 65535)[index]),
            "intensityLimits": make_limits(["intensity"], (1.0, 2047)[index]),
        }
        for index in range(2)
    ]
    scans[0]["pointGroupingSchemes"] = {"groupingByLine": {"idElementName": "columnIndex"}}
    image = {"associatedData3DGuid": "scan 1", "visualReferenceRepresentation": {"jpegImage": IMAGE}}
    root = {"formatName": "ASTM E57 3D Imaging Data File", "guid": "file", "versionMajor": 1, "versionMinor": 0}
    add_elements(file, file.root(), root | {"coordinateMetadata": "EPSG:32632", "data3D": scans, "images2D": [image]})

    def integer(maximum, values=None):
        return libe57.IntegerNode(file, 0, 0, maximum), np.linspace(
            0, maximum, POINT_COUNT
        ).round() if values is None else values

    def single(low, high):
        return libe57.FloatNode(file, 0.0, libe57.E57_SINGLE), rng.uniform(low, high, POINT_COUNT).astype("f4")

    def scaled(low, high, scale):
        return libe57.ScaledIntegerNode(file, 0, -(10**7), 10**7, scale), rng.uniform(low, high, POINT_COUNT)

    first, second = (file.root()["data3D"][index] for index in range(2))
    columns = {"sphericalRange": scaled(2, 9, 1e-3), "sphericalAzimuth": scaled(0, 6.28, 1e-6)}
    columns |= {"sphericalElevation": single(-1, 1), "sphericalInvalidState": integer(2, rows % 50 == 1)}
    columns |= {"timeStamp": integer(599)}
    columns |= {"rowIndex": integer(19, rows % 20), "columnIndex": integer(29, rows // 20)}
    add_records(file, first, "points", columns | {name: integer(255) for name in colors} | {"intensity": single(0, 1)})
    groups = {"idElementValue": integer(29, range(30)), "startPointIndex": integer(600, range(0, 600, 20))}
    add_records(
        file, first["pointGroupingSchemes"]["groupingByLine"], "groups", groups | {"pointCount": integer(20, [20] * 30)}
    )
    columns = {f"cartesian{axis}": single(-9, 9) for axis in "XYZ"} | {name: integer(65535) for name in colors}
    columns |= {f"nor:normal{axis}": scaled(-1, 1, 1e-3) for axis in "XYZ"}
    columns |= {"intensity": integer(2047), "returnIndex": integer(2, rows % 3), "returnCount": integer(3, [3] * 600)}
    add_records(file, second, "points", columns)
    file.close()
    return path.read_bytes()


def read_records(file, node):
    prototype, buffers = libe57.StructureNode(node.prototype()), libe57.VectorSourceDestBuffer()
    columns = {prototype[index].elementName(): np.zeros(node.childCount()) for index in range(prototype.childCount())}
    if node.childCount():
        for name, array in columns.items():
            buffers.append(libe57.SourceDestBuffer(file, name, array, len(array), True, True))
        reader = node.reader(buffers)
        reader.read()
        reader.close()
    return columns


@pytest.fixture
def dump(tmp_path):
    """Return a function that reads every value of an E57 with the library alone, keyed by its path in the tree."""

    def visit(file, node, result):
        if isinstance(node, libe57.CompressedVectorNode):
            result |= {f"{node.pathName()}/{name}": values for name, values in read_records(file, node).items()}
        elif isinstance(node, libe57.StructureNode | libe57.VectorNode):
            for index in range(node.childCount()):
                visit(file, node[index], result)
        else:
            result[node.pathName()] = bytes(node.read_buffer()) if isinstance(node, libe57.BlobNode) else node.value()
        return result

    def dump(data):
        (tmp_path / "dump.e57").write_bytes(data)
        file = libe57.ImageFile(str(tmp_path / "dump.e57"), "r")
        result = visit(file, file.root(), {})
        file.close()
        return result

    return dump


def test_e57_round_trips_every_element(encode, decode, survey, dump, monkeypatch):
    warnings = []
    written = encode(pickle.loads(pickle.dumps(decode(survey))), warnings=warnings)
    expected, actual = dump(survey), dump(written)
    assert all("/cartesianBounds/" in path for path in actual.keys() - expected.keys())
    for path, values in expected.items():
        np.testing.assert_array_equal(actual[path], values, err_msg=path)
    assert actual["/data3D/1/cartesianBounds/xMaximum"] == actual["/data3D/1/points/cartesianX"].max()
    assert not warnings
    monkeypatch.setattr(chunked, "CHUNK_ROWS", 70)
    with read_stored(io.BytesIO(survey)) as cloud:
        assert encode(cloud) == written


def test_read_gives_poses_as_viewpoints(decode, survey, two_scans):
    header = decode(survey).header
    assert (header.viewpoints.tolist(), header.scan_field) == ([[5e5, 5e6, 100], [5e5 + 1, 5e6, 100]], "scan")
    assert np.isnan(decode(two_scans).header.viewpoints[0]).all()


def test_write_stores_displaced_points_and_new_fields(encode, decode, survey, dump):
    cloud = decode(survey).with_field("my score", np.linspace(0, 1, 1200, dtype="f4"))
    cloud = replace(
        cloud, positions=cloud.positions + np.random.default_rng(0).normal(0, 2e-4, (1200, 3)), tolerance=2e-4
    )
    actual = decode(written := encode(cloud))
    np.testing.assert_allclose(actual.positions, cloud.positions, rtol=0, atol=2e-5)
    np.testing.assert_array_equal(actual.fields["my_score"], cloud.fields["my score"], strict=True)
    assert "/data3D/0/points/pcclean:my_score" in dump(written)


@pytest.mark.parametrize("rows", [np.arange(30, 1200), np.arange(30, 600)])
def test_write_keeps_scans_and_updates_groups_after_rows_are_removed(encode, decode, survey, dump, rows):
    cloud = decode(survey).take(rows)
    actual = dump(written := encode(cloud))
    np.testing.assert_allclose(decode(written).positions, cloud.positions, rtol=0, atol=1e-8)
    groups = "/data3D/0/pointGroupingSchemes/groupingByLine/groups/"
    assert [actual[groups + name][:2].tolist() for name in ("idElementValue", "startPointIndex", "pointCount")] == [
        [1, 2],
        [0, 10],
        [10, 20],
    ]
    assert actual["/data3D/1/guid"] == "scan 1"
    assert actual["/images2D/0/visualReferenceRepresentation/jpegImage"] == IMAGE


def test_write_groups_new_points_by_scan_and_drops_the_grid(encode, decode, survey, dump):
    cloud, warnings = decode(survey).take(np.random.default_rng(0).integers(0, 1200, 3000)), []
    cloud = replace(cloud, header=cloud.header.with_new_points(3000))
    written = encode(cloud, warnings=warnings)
    order = np.argsort(cloud.fields["scan"], kind="stable")
    np.testing.assert_allclose(decode(written).positions, cloud.positions[order], rtol=0, atol=1e-8)
    assert not any("rowIndex" in path or "Grouping" in path for path in dump(written))
    assert isinstance(warnings[0], DataLossWarning)


def test_conversion_scales_each_scan_by_its_limits(encode, decode, survey):
    cloud = decode(survey)
    assert decode(encode(cloud, "ply")).fields["red"][[599, 600, 1199]].tolist() == [255, 0, 255]
    las = laspy.read(encode(cloud, "las"))
    assert [las.red[las.scan == index].max() for index in range(2)] == [65535, 65535]
    assert [las.intensity[las.scan == index].max() for index in range(2)] == pytest.approx([65535, 65535], rel=0.01)
    assert list(las.return_number)[-3:] == [1, 2, 3]
    assert (las.number_of_returns[0], las.header.global_encoding.gps_time_type) == (1, 1)
    assert las.gps_time[[0, 1, -1]].tolist() == [3.5e8, 3.5e8 + 2, 3.5e8 + 100]
    assert las.header.parse_crs().to_epsg() == 32632


def test_conversion_uses_limits_for_dark_16_bit_colors(encode, decode, survey):
    cloud = decode(survey).take([600, 601, 602])
    assert decode(encode(cloud, "las")).fields["red"].tolist() == [0, 109, 219]
    assert decode(encode(cloud, "ply")).fields["red"].tolist() == [0, 0, 1]


def test_las_survives_conversion_to_e57_and_back(encode, decode, colored_cloud):
    fields = {
        "intensity": np.arange(300) % 200,
        "return_number": np.arange(300) % 3 + 1,
        "gps_time": np.arange(300) / 7,
    }
    expected = decode(encode(replace(colored_cloud, fields=colored_cloud.fields | fields), "las"))
    actual = decode(encode(decode(encode(expected, "e57")), "las"))
    for name, values in expected.fields.items():
        np.testing.assert_array_equal(actual.fields[name], values, err_msg=name)


@pytest.mark.parametrize("positions", [np.empty((0, 3)), [[1, 2, 3], [np.nan] * 3]])
def test_write_stores_empty_clouds_and_invalid_points(encode, decode, positions):
    np.testing.assert_array_equal(decode(encode(PointCloud(positions), "e57")).positions, positions)


def test_write_rejects_invalid_scan_index(encode, decode, survey):
    with pytest.raises(FormatError, match="scan index, from 0 to 1"):
        encode(decode(survey).with_field("scan", np.full(1200, 2)))


@pytest.mark.parametrize(("is_flagged", "expected"), [(1, [0, 0, 65535]), (0, [0, 100, 200])])
def test_limits_apply_unless_valid_values_exceed_them(encode, decode, tmp_path, is_flagged, expected):
    file, warnings = libe57.ImageFile(str(tmp_path / "scan.e57"), "w"), []
    file.extensionsAdd("", libe57.E57_V1_0_URI)
    add_elements(
        file, file.root(), {"data3D": [{"intensityLimits": {"intensityMinimum": 100, "intensityMaximum": 200}}]}
    )
    columns = {f"cartesian{axis}": [1, 2, 3] for axis in "XYZ"}
    columns |= {"intensity": [0, 100, 200], "isIntensityInvalid": [is_flagged, 0, 0]}
    columns = {name: (libe57.IntegerNode(file, 0, 0, 200), values) for name, values in columns.items()}
    add_records(file, file.root()["data3D"][0], "points", columns)
    file.close()
    cloud = decode((tmp_path / "scan.e57").read_bytes(), warnings=warnings)
    assert decode(encode(cloud, "las")).fields["intensity"].tolist() == expected
    assert len(warnings) == 1 - is_flagged
