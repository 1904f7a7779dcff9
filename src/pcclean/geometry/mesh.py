"""Triangle meshes: area, surface sampling and exact point-to-mesh distances."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pcclean.errors import InputError
from pcclean.geometry.knn import KnnIndex, query_nearest
from pcclean.geometry.obb_tree import ObbTree, compute_squared_box_distances, concatenate_contiguous
from pcclean.parallel import Mapper

_GUESS_SAMPLES_PER_FACE, _MAX_GUESS_SAMPLES = 16, 100_000


@dataclass(frozen=True, eq=False)
class Mesh:
    """Vertices (V, 3) in float64, and faces (F, 3) of vertex indices."""

    vertices: np.ndarray
    faces: np.ndarray

    def __post_init__(self) -> None:
        vertices, faces = np.ascontiguousarray(self.vertices, np.float64), np.ascontiguousarray(self.faces, np.int64)
        if vertices.shape[1:] != (3,) or faces.shape[1:] != (3,) or not len(faces):
            raise InputError(
                f"a mesh requires vertices (V, 3) and faces (F, 3) with F >= 1, got {vertices.shape} and {faces.shape}"
            )
        if faces.min() < 0 or faces.max() >= len(vertices):
            raise InputError(
                f"mesh vertex indices must be in [0, {len(vertices)}), got {faces.min()} to {faces.max()} in faces"
            )
        if not np.isfinite(vertices[faces]).all():
            raise InputError("a mesh face references a vertex with non-finite coordinates")
        object.__setattr__(self, "vertices", vertices)
        object.__setattr__(self, "faces", faces)

    @cached_property
    def triangles(self) -> np.ndarray:
        """The vertex coordinates (F, 3, 3) of each face."""
        return self.vertices[self.faces]

    @cached_property
    def face_areas(self) -> np.ndarray:
        return np.linalg.norm(self._area_vectors, axis=1)

    @property
    def area(self) -> float:
        return float(self.face_areas.sum())

    def sample_points(self, point_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return points (point_count, 3), uniform by area and in random order, and their faces' unit normals."""
        if self.area == 0:
            raise InputError("the mesh has no area to sample")
        points, face_indices = self._sample_faces(point_count, rng)
        return points, self._area_vectors.take(face_indices, axis=0) / self.face_areas[face_indices, None]

    def compute_distances(self, points: np.ndarray) -> np.ndarray:
        """Return the exact distance (N,) from each of the finite `points` (N, 3) to the surface."""
        return self.make_distance_function()(points)

    def make_distance_function(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return the point-to-surface distance function with its search structures built, so threads share them."""
        tree, frames, (sample_index, sample_faces) = self._tree, self._frames, self._guess_index

        def compute_distances(points: np.ndarray) -> np.ndarray:
            points = np.ascontiguousarray(points, np.float64)

            def measure_faces(indices: np.ndarray, faces: np.ndarray) -> np.ndarray:
                return _compute_squared_face_distances(points.take(indices, axis=0), frames.take(faces, axis=0))

            def measure_boxes(indices: np.ndarray, boxes: np.ndarray) -> np.ndarray:
                return compute_squared_box_distances(points.take(indices, axis=0)[:, None], boxes)

            initial_guesses = sample_faces[sample_index.query_nearest(points)[1]]
            return np.sqrt(tree.query_min_distance(initial_guesses, measure_faces, measure_boxes))

        return compute_distances

    def compute_face_distances(self, points: np.ndarray, mapper: Mapper = map) -> np.ndarray:
        """Return the exact distance (F,) from each face to the nearest of the finite `points` (N, 3)."""
        points = np.ascontiguousarray(points, np.float64)
        initial_guesses, frames = query_nearest(points, self.triangles.mean(axis=1))[1], self._frames

        def measure_points(faces: np.ndarray, indices: np.ndarray) -> np.ndarray:
            return _compute_squared_face_distances(points.take(indices, axis=0), frames.take(faces, axis=0))

        def measure_boxes(faces: np.ndarray, boxes: np.ndarray) -> np.ndarray:
            # For a long face that passes a box obliquely, the bounding sphere is a tighter bound than the box's axes.
            center_distances = np.sqrt(_compute_squared_face_distances(boxes[:, 0], frames.take(faces, axis=0)))
            sphere_distances = center_distances - np.linalg.norm(boxes[:, 4], axis=1)
            box_bounds = compute_squared_box_distances(self.triangles.take(faces, axis=0), boxes)
            return np.maximum(box_bounds, sphere_distances.clip(0) ** 2)

        tree = ObbTree(points[:, None], leaf_size=32)
        return np.sqrt(tree.query_min_distance(initial_guesses, measure_points, measure_boxes, mapper))

    def _sample_faces(self, point_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return `point_count` random surface points and their face indices."""
        (candidates,) = np.nonzero(self.face_areas)
        counts = rng.multinomial(point_count, self.face_areas[candidates] / self.area) if point_count else 0
        face_indices = np.repeat(candidates, counts)
        rng.shuffle(face_indices)
        # A point of the parallelogram that is outside the triangle is reflected into it.
        weights = rng.random((point_count, 2))
        weights = np.where(weights.sum(axis=1, keepdims=True) > 1, 1 - weights, weights)
        a, b, c = self.triangles.take(face_indices, axis=0).transpose(1, 0, 2)
        return a + weights[:, :1] * (b - a) + weights[:, 1:] * (c - a), face_indices

    @cached_property
    def _frames(self) -> np.ndarray:
        """Local frames (F, 5, 3): an origin, three axes, and (b, x, y) for the vertices (0, 0), (b, 0) and (x, y).

        QR decomposition gives orthonormal axes even for a degenerate face, whose cross product is rounding error.
        """
        origins = self.triangles[:, :1]
        axes, local_vertices = np.linalg.qr((self.triangles[:, 1:] - origins).mT, mode="complete")
        signs = np.ones((len(origins), 3, 1))
        signs[:, :2, 0] = np.where(np.diagonal(local_vertices, axis1=1, axis2=2) < 0, -1, 1)
        return concatenate_contiguous(origins, axes.mT * signs, (local_vertices * signs)[:, None, [0, 0, 1], [0, 1, 1]])

    @cached_property
    def _tree(self) -> ObbTree:
        return ObbTree(self.triangles, leaf_size=4)

    @cached_property
    def _guess_index(self) -> tuple[KnnIndex[np.ndarray], np.ndarray]:
        """An index of surface points, and their face indices. The nearest point's face is the initial guess."""
        # With centroids alone, a long face would be a poor guess near its ends.
        sample_count = min(_GUESS_SAMPLES_PER_FACE * len(self.faces), _MAX_GUESS_SAMPLES) if self.area else 0
        samples, sample_faces = self._sample_faces(sample_count, np.random.default_rng(0))
        index = KnnIndex(np.concatenate([self.triangles.mean(axis=1), samples]))
        return index, np.concatenate([np.arange(len(self.faces)), sample_faces])

    @cached_property
    def _area_vectors(self) -> np.ndarray:
        a, b, c = self.triangles.transpose(1, 0, 2)
        return np.cross(b - a, c - a) / 2


def _compute_squared_face_distances(points: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Return the squared distance (N,) from each of `points` (N, 3) to the corresponding face in `frames`."""
    axes, offsets = frames[:, 1:4], points - frames[:, 0]
    x, y, z = np.einsum("nij,nj->in", axes, offsets, order="C")
    base, apex_x, apex_y = frames[:, 4].T.copy()
    is_inside = (y > 0) & (apex_y * x > apex_x * y) & (apex_y * (base - x) > (base - apex_x) * y)
    to_base = (x - x.clip(0, base)) ** 2 + y**2
    to_other_edges = np.minimum(
        _compute_squared_segment_distances(x, y, apex_x, apex_y),
        _compute_squared_segment_distances(x - base, y, apex_x - base, apex_y),
    )
    return z**2 + np.where(is_inside, 0, np.minimum(to_base, to_other_edges))


def _compute_squared_segment_distances(
    x: np.ndarray, y: np.ndarray, end_x: np.ndarray, end_y: np.ndarray
) -> np.ndarray:
    """Return the squared 2D distances from (x, y) to the segments from the origin to (end_x, end_y)."""
    squared_length = end_x**2 + end_y**2
    fraction = (x * end_x + y * end_y).clip(0, squared_length) / np.maximum(squared_length, np.finfo(float).tiny)
    return (x - fraction * end_x) ** 2 + (y - fraction * end_y) ** 2
