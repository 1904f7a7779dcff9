"""Read triangle meshes, for metrics and training."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from pcclean.errors import FormatError, InputError
from pcclean.formats import read
from pcclean.formats.ply.header import PlyHeader
from pcclean.geometry.mesh import Mesh

MESH_EXTENSIONS = (".ply", ".obj", ".off", ".stl")

_Polygons = np.ndarray | Sequence[Sequence[int]]


def read_mesh(path: str | PathLike[str]) -> Mesh:
    """Read the PLY, OBJ, OFF or STL file at `path` as one triangulated mesh, merging its submeshes."""
    path = Path(path)
    extension = path.suffix.lower()
    if extension not in MESH_EXTENSIONS:
        raise FormatError(f"{path}: the mesh extension must be one of {', '.join(MESH_EXTENSIONS)}")
    # trimesh reads a truncated PLY or OFF file as a smaller mesh, and fails on some with faces of mixed sizes.
    reader = {".ply": _read_ply, ".off": _read_off}.get(extension, _read_with_trimesh)
    try:
        vertices, polygons = reader(path)
    except FormatError:
        raise
    except OSError as error:
        raise FormatError(f"{path}: cannot be read: {error.strerror}") from error
    except Exception as error:  # Parsers raise arbitrary exception types on corrupt input.
        raise FormatError(f"{path}: not a readable mesh: {error}") from error
    if not len(polygons):
        raise FormatError(f"{path}: not a mesh: the file has no faces")
    try:
        return Mesh(vertices, _triangulate_polygons(polygons))
    except InputError as error:
        raise FormatError(f"{path}: {error}") from error


def _read_ply(path: Path) -> tuple[np.ndarray, _Polygons]:
    cloud = read(path)
    elements = cloud.header.elements if isinstance(cloud.header, PlyHeader) else ()
    faces = next((element.columns for element in elements if element.name == "face"), {})
    return cloud.positions, faces.get("vertex_indices", faces.get("vertex_index", []))


def _read_off(path: Path) -> tuple[np.ndarray, _Polygons]:
    _, body = re.sub(rb"#.*", b"", path.read_bytes()).split(b"OFF", 1)
    counts, *rows = (tokens for line in body.splitlines() if (tokens := line.split()))
    vertex_count, face_count = map(int, counts[:2])
    vertices, faces = rows[:vertex_count], rows[vertex_count : vertex_count + face_count]
    if len(rows) < vertex_count + face_count or any(len(face) <= int(face[0]) for face in faces):
        raise ValueError("truncated file")
    polygons = [[int(token) for token in face[1 : int(face[0]) + 1]] for face in faces]
    return np.array([[float(token) for token in vertex[:3]] for vertex in vertices]), polygons


def _read_with_trimesh(path: Path) -> tuple[np.ndarray, _Polygons]:
    import trimesh

    with path.open("rb") as file:
        mesh = trimesh.load_mesh(file, file_type=path.suffix[1:].lower(), process=False, skip_materials=True)
    return mesh.vertices, mesh.faces


def _triangulate_polygons(polygons: _Polygons) -> np.ndarray:
    """Split each of `polygons` into a triangle fan around its first vertex."""
    if isinstance(polygons, np.ndarray) and polygons.shape[1:] == (3,):
        return polygons
    return np.array([(face[0], face[i], face[i + 1]) for face in polygons for i in range(1, len(face) - 1)])
