import io

import numpy as np
import plyfile
import pytest

from pcclean.attributes.transfer import interpolate_fields, replace_positions
from pcclean.errors import FormatError

pytestmark = pytest.mark.filterwarnings("ignore:loadtxt:UserWarning:plyfile")

XYZ = "property float x\nproperty float y\nproperty float z\n"
SQUARE = "0 0 0\n1 0 0\n1 1 0\n0 1 0\n2 2 2\n"
ENCODINGS = pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}], ids=str)


def make_ascii_ply(rows=SQUARE, count=5, properties=XYZ, other_elements=""):
    return f"ply\nformat ascii 1.0\nelement vertex {count}\n{properties}{other_elements}end_header\n{rows}"


def make_ply_with_lists(element, rows):
    return make_ascii_ply(
        SQUARE + "\n".join(rows),
        other_elements=f"element {element} {len(rows)}\nproperty list uchar int vertex_indices\n",
    )


def read_with_plyfile(data):
    return plyfile.PlyData.read(io.BytesIO(data))


def read_index_lists(data, element):
    return [row.tolist() for row in read_with_plyfile(data)[element]["vertex_indices"]]


def make_mesh_ply(faces, **options):
    dtype = [("label", "i1"), ("x", "f4"), ("y", "f4"), ("z", "f4"), ("time", "f8"), ("id", "u4"), ("views", "O")]
    vertices = np.array([(-i, i / 2, i * i, 1, 1e9 + i / 8, 2**32 - 1, np.arange(i)) for i in range(5)], dtype)
    rows = np.array([(face, index) for index, face in enumerate(faces)], [("vertex_indices", "O"), ("material", "u2")])
    camera = np.array([(1.5,)], [("focal", "f4")])
    elements = [
        plyfile.PlyElement.describe(*pair) for pair in ((rows, "face"), (vertices, "vertex"), (camera, "camera"))
    ]
    if options.get("byte_order") == ">":
        # plyfile writes the scalars of an element with lists in native byte order.
        for column in (rows["material"], *(vertices[name] for name in ("x", "y", "z", "time", "id"))):
            column.byteswap(inplace=True)
    stream = io.BytesIO()
    plyfile.PlyData(elements, comments=["made here"], obj_info=["a mesh"], **options).write(stream)
    return stream.getvalue()


@ENCODINGS
@pytest.mark.parametrize(
    "faces", [[[0, 1, 2], [2, 3, 4]], [[0, 1, 2, 3], [2, 3, 4], [0, 2, 3, 4]]], ids=["uniform", "mixed"]
)
def test_ply_round_trips_all_elements(encode, decode, options, faces):
    data = make_mesh_ply(faces, **options)
    expected, actual = read_with_plyfile(data), read_with_plyfile(encode(decode(data)))
    assert actual.header == expected.header
    for element in expected:
        for name in element.data.dtype.names:
            assert [row.tolist() for row in actual[element.name][name]] == [row.tolist() for row in element[name]]


@ENCODINGS
@pytest.mark.parametrize("first_face", [[0, 1, 2], [0, 1, 2, 3]])
def test_take_remaps_face_indices(encode, decode, options, first_face):
    warnings = []
    data = encode(decode(make_mesh_ply([first_face, [2, 3, 4]], **options)).take([0, 2, 3, 4]), warnings=warnings)
    assert read_index_lists(data, "face") == [[1, 2, 3]]
    assert read_with_plyfile(data)["face"]["material"].tolist() == [1]
    assert warnings == ["1 face rows are dropped with their points"]


def test_take_preserves_range_grid_cells(encode, decode):
    cloud = decode(make_ply_with_lists("range_grid", ["1 0", "0", "1 1", "1 4"]))
    assert read_index_lists(encode(cloud.take([0, 2, 3, 4])), "range_grid") == [[0], [], [], [3]]


def test_take_preserves_strip_winding(encode, decode):
    cloud = decode(make_ply_with_lists("tristrips", ["5 0 1 2 3 4"]))
    assert read_index_lists(encode(cloud.take([1, 2, 3, 4])), "tristrips") == [[1, 0, 2, -1, 1, 2, 3, -1]]


def test_write_warns_when_new_points_drop_faces(encode, decode):
    cloud, warnings = decode(make_mesh_ply([[0, 1, 2]])), []
    written = read_with_plyfile(encode(interpolate_fields(cloud, cloud.positions[:4] + 0.1), warnings=warnings))
    assert [(element.name, element.count) for element in written] == [("vertex", 4), ("camera", 1)]
    assert "1 face rows are dropped" in warnings[0]


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r\n", 3),
        lambda text: text.replace("end_header", "end_header "),
        lambda text: text.replace("end_header", "obj_info late\nend_header"),
        lambda text: text.replace("element", "Created by an old program\nelement"),
        lambda text: text.replace("vertex", "points"),
        lambda text: text.replace("1 1 0\n", "\n  1\t1  0 \n\n"),
        lambda text: text.replace("float", "float32").rstrip(),
    ],
)
def test_read_accepts_common_specification_violations(encode, decode, transform):
    cloud = decode(transform(make_ascii_ply()))
    np.testing.assert_array_equal(cloud.positions, np.loadtxt(io.StringIO(SQUARE)))
    assert read_with_plyfile(encode(cloud)).elements[0].count == 5


def test_ply_round_trips_comment_bytes(encode, decode):
    data = make_ascii_ply().encode().replace(b"element", b"comment caf\xe9 \xe7\x82\xb9\nelement")
    assert encode(decode(data)) == data


def test_ply_round_trips_nonstandard_values_and_types(encode, decode):
    properties = XYZ + "property uchar red\nproperty int64 id\nproperty bool seen\n"
    cloud = decode(make_ascii_ply(f"-1.#IND 0 0 255.0 {2**62 + 1} 1\n", 1, properties))
    assert not cloud.valid[0]
    assert [values.item() for values in cloud.fields.values()] == [255, 2**62 + 1, 1]
    assert encode(cloud).decode() == make_ascii_ply(f"nan 0 0 255 {2**62 + 1} 1\n", 1, properties)


def test_read_promotes_float_to_double_to_preserve_digits(encode, decode):
    warnings = []
    cloud = decode(make_ascii_ply("665187.522 5648349.895 241.767\n665188.1 5648350.25 241\n", 2), warnings=warnings)
    assert read_with_plyfile(encode(cloud))["vertex"]["y"].tolist() == [5648349.895, 5648350.25]
    assert "double" in warnings[0]


@pytest.mark.parametrize(("origin", "dtype"), [(0, np.float32), (100_000, np.float64)])
def test_write_keeps_float32_unless_it_loses_displacement(encode, decode, origin, dtype):
    rng, stream, warnings = np.random.default_rng(0), io.BytesIO(), []
    rows = np.rec.fromarrays(rng.uniform(origin, origin + 10, (3, 200)).astype("f4"), names="x,y,z")
    plyfile.PlyData([plyfile.PlyElement.describe(rows, "vertex")]).write(stream)
    cloud = decode(stream.getvalue())
    cloud = replace_positions(cloud, cloud.positions + rng.normal(0, 0.005, (200, 3)))
    data = encode(cloud, warnings=warnings)
    assert read_with_plyfile(data)["vertex"]["x"].dtype == dtype
    assert len(warnings) == (dtype == np.float64)
    np.testing.assert_allclose(decode(data).positions, cloud.positions, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_ascii_ply(count=10**11), "declares 100000000000 rows but the file holds 5"),
        (make_ascii_ply(count=4), "declares 4 rows but the file holds 5"),
        (make_ascii_ply(count=-1), "line 3"),
        (make_ascii_ply().replace("1 1 0", "1 x 0"), "line 10: 'x' is not a number"),
        (make_ascii_ply().replace("1 1 0", "1 1"), "line 10: expected 3 values"),
        (make_ascii_ply("0 0 0 300\n", 1, XYZ + "property uchar red\n"), "line 9: 300 does not fit red"),
        (make_ply_with_lists("face", ["3 0 1 2", "3 0 1"]), "line 16"),
        (make_ascii_ply(properties=XYZ.replace("z", "w")), "no element has the properties x, y and z"),
        (make_ascii_ply(properties="property uint packed_position\n"), "compressed Gaussian splat"),
        (make_ascii_ply()[:40], "truncated"),
        (make_ascii_ply("a" * 24, 10**11).replace("ascii", "binary_little_endian"), "truncated.*holds 2"),
        (make_ascii_ply("a" * 24, 1).replace("ascii", "binary_little_endian"), "12 more bytes"),
    ],
)
def test_read_reports_cause_of_invalid_file(decode, data, message):
    with pytest.raises(FormatError, match=message):
        decode(data)


@pytest.mark.parametrize("has_range_grid", [False, True])
def test_grid_size_is_removed_with_the_grid(encode, decode, has_range_grid):
    element = "element range_grid 2\nproperty list uchar int vertex_indices\n"
    cloud = decode(
        "ply\nformat ascii 1.0\nobj_info num_cols 2\nobj_info num_rows 1\nobj_info is_mesh 0\nelement vertex 2\n"
        f"property float x\nproperty float y\nproperty float z\n{element * has_range_grid}end_header\n"
        "0 0 0\n1 0 0\n" + "1 0\n1 1\n" * has_range_grid
    )
    assert encode(cloud).count(b"obj_info") == 3
    assert encode(cloud.take([1])).count(b"obj_info") == (3 if has_range_grid else 1)
    assert encode(interpolate_fields(cloud, np.eye(3))).count(b"obj_info") == 1
