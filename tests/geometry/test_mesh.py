from functools import partial

import numpy as np
import pytest
import trimesh

from pcclean.errors import FormatError, InputError
from pcclean.formats.mesh import MESH_EXTENSIONS, read_mesh
from pcclean.geometry import obb_tree
from pcclean.geometry.mesh import Mesh
from pcclean.parallel import map_in_parallel

UTM_OFFSET = np.array([512_345.678, 5_648_349.895, 321.0])


def make_mesh(triangles):
    return Mesh(np.reshape(triangles, (-1, 3)), np.arange(3 * len(triangles)).reshape(-1, 3))


def compute_brute_force_distances(points, triangles):
    """Return distances (N, F) to the nearest edge, or to the plane where the projection is inside the face."""
    table = np.full((len(points), len(triangles)), np.inf)
    for column, (a, b, c) in zip(table.T, triangles, strict=True):
        for start, end in ((a, b), (b, c), (c, a)):
            fractions = np.clip((points - start) @ (end - start) / (np.sum((end - start) ** 2) or 1), 0, 1)
            column[:] = np.minimum(column, np.linalg.norm(points - start - fractions[:, None] * (end - start), axis=1))
        edges = np.column_stack([b - a, c - a])
        weights = np.linalg.lstsq(edges, (points - a).T)[0]
        is_inside = (weights >= 0).all(axis=0) & (weights.sum(axis=0) <= 1)
        column[is_inside] = np.minimum(column, np.linalg.norm(points - a - (edges @ weights).T, axis=1))[is_inside]
    return table


def make_triangles(case, rng):
    triangles = rng.normal(size=(203, 1, 3)) + rng.normal(size=(203, 3, 3)) * 0.1
    if case == "huge among small":
        triangles[:3] = rng.normal(size=(3, 3, 3)) * 1e4
        triangles[:3] -= triangles[:3].mean(axis=1, keepdims=True)
    elif case in ("slivers", "collinear"):
        triangles[:, 1] = triangles[:, 0] + rng.normal(size=(203, 3)) * 5
        triangles[:, 2] = triangles[:, 0] + rng.uniform(-1, 2, (203, 1)) * (triangles[:, 1] - triangles[:, 0])
        triangles[:, 2] += rng.normal(size=(203, 3)) * (1e-7 if case == "slivers" else 0)
    elif case == "duplicate vertices":
        triangles[::2, 1] = triangles[::2, 0]
        triangles[::3, 2] = triangles[::3, 0]
    return triangles[:1] if case == "one face" else triangles


@pytest.mark.parametrize(
    "case", ["small", "huge among small", "slivers", "collinear", "duplicate vertices", "one face"]
)
@pytest.mark.parametrize("offset", [np.zeros(3), UTM_OFFSET], ids=["local", "utm"])
def test_mesh_distances_match_brute_force_in_both_directions(case, offset):
    rng = np.random.default_rng(0)
    triangles = make_triangles(case, rng)
    on_faces = np.einsum("nk,nki->ni", rng.dirichlet(np.ones(3), len(triangles)), triangles)[::2]
    points = np.concatenate([rng.normal(size=(600, 3)), rng.normal(size=(50, 3)) * 100, on_faces])
    expected = compute_brute_force_distances(points, triangles)
    mesh = make_mesh(triangles + offset)
    np.testing.assert_allclose(mesh.compute_distances(points + offset), expected.min(axis=1), atol=2e-8, rtol=0)
    np.testing.assert_allclose(mesh.compute_face_distances(points + offset), expected.min(axis=0), atol=2e-8, rtol=0)


def test_face_distances_match_brute_force_with_threads(monkeypatch):
    monkeypatch.setattr(obb_tree, "_PAIRS_PER_CHUNK", 32)
    rng = np.random.default_rng(0)
    triangles, points = make_triangles("small", rng), rng.normal(size=(600, 3))
    actual = make_mesh(triangles).compute_face_distances(points, partial(map_in_parallel, jobs=2))
    np.testing.assert_allclose(actual, compute_brute_force_distances(points, triangles).min(axis=0), atol=2e-8, rtol=0)


def test_mesh_distances_match_analytic_cube():
    cube = trimesh.creation.box((2, 2, 2)).subdivide().subdivide().subdivide()
    points = np.random.default_rng(1).uniform(-2, 2, (10_000, 3))
    axis_distances = np.abs(points) - 1
    expected = np.linalg.norm(axis_distances.clip(0), axis=1) - axis_distances.max(axis=1).clip(None, 0)
    np.testing.assert_allclose(Mesh(cube.vertices, cube.faces).compute_distances(points), expected, atol=1e-12)


def test_mesh_with_zero_area_has_distances_but_no_samples():
    mesh = make_mesh([[[0, 0, 0], [1, 0, 0], [2, 0, 0]]])
    assert mesh.compute_distances(np.array([[5.0, 4, 0]])) == pytest.approx([5])
    assert mesh.compute_distances(np.empty((0, 3))).shape == (0,)
    with pytest.raises(InputError, match="no area"):
        mesh.sample_points(5, np.random.default_rng(0))


def test_mesh_samples_are_uniform_by_area_in_random_order():
    floor, wall, degenerate = [[0, 0, 0], [1, 0, 0], [0, 2, 0]], [[5, 0, 1], [5, 3, 1], [5, 0, 3]], [[9, 9, 9]] * 3
    mesh = make_mesh([floor, wall, degenerate])
    points, normals = mesh.sample_points(40_000, np.random.default_rng(2))
    is_on_floor = points[:, 2] == 0
    assert mesh.area == pytest.approx(4)
    assert is_on_floor.mean() == pytest.approx(0.25, abs=0.01)
    assert is_on_floor[:2000].mean() == pytest.approx(0.25, abs=0.03)
    assert np.mean(points[is_on_floor, 0] > 0.5) == pytest.approx(0.25, abs=0.02)
    assert mesh.compute_distances(points).max() < 1e-12
    np.testing.assert_allclose(normals, np.where(is_on_floor[:, None], [0, 0, 1], [1, 0, 0]))


@pytest.mark.parametrize(
    ("vertices", "faces"),
    [
        (np.eye(3), [[0, 1, 3]]),
        (np.eye(3), [[0, 1, -1]]),
        (np.eye(3), np.empty((0, 3))),
        (np.eye(2), [[0, 1, 1]]),
        (np.eye(3) * np.nan, [[0, 1, 2]]),
    ],
)
def test_mesh_rejects_invalid_arrays(vertices, faces):
    with pytest.raises(InputError):
        Mesh(vertices, faces)


@pytest.mark.parametrize("extension", MESH_EXTENSIONS)
def test_read_mesh_supports_each_extension(tmp_path, extension):
    path = tmp_path / f"box{extension.upper()}"
    trimesh.creation.box((1, 2, 3)).export(path, file_type=extension[1:])
    mesh = read_mesh(path)
    assert (mesh.area, mesh.vertices.dtype) == (pytest.approx(22), np.float64)


VERTICES = np.array([[0, 0, 0], [2, 0, 0], [2, 1, 0], [1, 2, 0], [0, 1, 0], [0, 0, 1], [2, 0, 1]]) + UTM_OFFSET
VERTEX_ROWS = "".join(f"{x} {y} {z}\n" for x, y, z in VERTICES)
POLYGONS = "5 0 1 2 3 4\n4 0 1 6 5\n"
PLY_HEADER = (
    "ply\nformat ascii 1.0\nelement vertex 7\nproperty double x\nproperty double y\nproperty double z\n"
    "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.off", f"# A comment\nOFF\n7 2 0\n\n{VERTEX_ROWS}{POLYGONS}"),
        ("a.ply", PLY_HEADER + VERTEX_ROWS + POLYGONS),
        (
            "a.obj",
            "# caf\xe9\nmtllib missing.mtl\n"
            + "".join(f"v {row}\n" for row in VERTEX_ROWS.splitlines())
            + "o floor\nusemtl a\nf 1 2 3 4 5\no wall\nusemtl b\nf 1 2 7 6\n",
        ),
    ],
    ids=["off", "ply", "obj"],
)
def test_read_mesh_merges_polygons_and_objects_at_full_precision(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="latin-1")
    mesh = read_mesh(tmp_path / name)
    assert mesh.area == pytest.approx(5)
    assert mesh.compute_distances(VERTICES).max() < 1e-8


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("missing.ply", None),
        ("cloud.xyz", b"0 0 0\n"),
        ("cloud.obj", b"v 0 0 0\nv 1 0 0\n"),
        ("empty.stl", b""),
        ("corrupt.ply", bytes(range(256))),
        ("corrupt.stl", bytes(range(256))),
        ("invalid_index.off", b"OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 7\n"),
        ("truncated.off", f"OFF\n7 3 0\n{VERTEX_ROWS}{POLYGONS}".encode()),
        ("truncated_text.ply", (PLY_HEADER + VERTEX_ROWS + POLYGONS[:12]).encode()),
        ("truncated.ply", trimesh.creation.box().export(file_type="ply")[:-20]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_mesh_raises_format_error_with_file_name(tmp_path, capfd, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(FormatError, match=name):
        read_mesh(tmp_path / name)
    assert capfd.readouterr() == ("", "")
