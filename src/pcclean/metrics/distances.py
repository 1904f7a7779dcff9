"""Distance metrics between a cloud and its ground truth: a reference cloud, a mesh, or both."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import NamedTuple, get_args

import numpy as np

from pcclean.config import Normalization
from pcclean.errors import InputError
from pcclean.formats.mesh import read_mesh
from pcclean.geometry.mesh import Mesh
from pcclean.geometry.spacing import compute_spacing_and_evenness
from pcclean.metrics.chunked_index import ChunkedIndex, CloudLike, compute_bounds, open_chunked_index

MeshLike = Mesh | str | PathLike[str]


class _DistanceStats(NamedTuple):
    mean: float
    mean_square: float
    max: float
    inlier_fraction: float
    """The fraction of distances that are <= the threshold."""


def compare(
    cloud: CloudLike | ChunkedIndex,
    reference: CloudLike | ChunkedIndex | None = None,
    *,
    mesh: MeshLike | None = None,
    normalize: Normalization = "none",
    threshold: float | None = None,
) -> dict[str, float]:
    """Measure `cloud` against a clean `reference` cloud, a `mesh`, or both. Non-finite points are excluded.

    A reference gives `chamfer`, `hausdorff`, `f_score`, `precision`, `recall` and `threshold`; a mesh gives `p2f`
    and `p2m`. `normalize` rescales all distances as if the reference (or else the mesh) filled the unit sphere or
    the unit box. The F-score's `threshold` is in those same units, and is twice the reference's spacing by default.
    """
    if reference is None and mesh is None:
        raise InputError("compare requires reference, mesh or both")
    if normalize not in get_args(Normalization):
        raise InputError(f"normalize must be one of {', '.join(get_args(Normalization))}, got {normalize!r}")
    if threshold is not None and not 0 < threshold < np.inf:
        raise InputError(f"threshold must be finite and > 0, got {threshold}")

    metrics: dict[str, float] = {}
    unit_length = None
    with _open_nonempty_index(cloud, "cloud") as index:
        if reference is not None:
            with _open_nonempty_index(reference, "reference") as reference_index:
                unit_length = _compute_unit_length(reference_index.iter_points, normalize)
                metrics |= _compare_with_cloud(index, reference_index, unit_length, threshold)
        if mesh is not None:
            surface = as_mesh(mesh)
            unit_length = unit_length or _compute_unit_length(lambda: [surface.triangles.reshape(-1, 3)], normalize)
            metrics |= _compare_with_mesh(index, surface, unit_length)
    return metrics


def as_mesh(mesh: MeshLike) -> Mesh:
    """Return `mesh`, reading it first if it is a path."""
    return mesh if isinstance(mesh, Mesh) else read_mesh(mesh)


@contextmanager
def _open_nonempty_index(cloud: CloudLike | ChunkedIndex, parameter_name: str) -> Iterator[ChunkedIndex]:
    with open_chunked_index(cloud) as index:
        if not index.valid_count:
            raise InputError(f"{parameter_name} has no points to compare")
        yield index


def _compute_unit_length(iter_points: Callable[[], Iterable[np.ndarray]], normalize: Normalization) -> float:
    """Return the length that `normalize` scales to 1, for the ground truth chunks (N, 3) from `iter_points`.

    Both sides get the same translation, which changes no distance, so a normalization reduces to this one length.
    """
    if normalize == "none":
        return 1.0
    bounds = compute_bounds(np.concatenate([compute_bounds(points) for points in iter_points()]))
    if normalize == "box":
        length = np.ptp(bounds, axis=0).max()
    else:
        length = max(np.linalg.norm(points - bounds.mean(axis=0), axis=1).max() for points in iter_points())
    if length == 0:
        raise InputError(f"normalize={normalize!r} requires a ground truth with more than one unique point")
    return float(length)


def _summarize_distances(chunks: Iterable[np.ndarray], unit_length: float, threshold: float = 0.0) -> _DistanceStats:
    sums, max_distance = np.zeros(4), 0.0
    for distances in (chunk / unit_length for chunk in chunks):
        inlier_count = int(np.count_nonzero(distances <= threshold))
        sums += np.array([len(distances), distances.sum(), np.square(distances).sum(), inlier_count])
        max_distance = max(max_distance, float(distances.max()))
    mean, mean_square, inlier_fraction = (sums[1:] / sums[0]).tolist()
    return _DistanceStats(mean, mean_square, max_distance, inlier_fraction)


def _compare_with_cloud(
    index: ChunkedIndex, reference: ChunkedIndex, unit_length: float, threshold: float | None
) -> dict[str, float]:
    if threshold is None:
        threshold = 2 * (compute_spacing_and_evenness(reference.sample)[0] or 0) / unit_length
    forward = _summarize_distances(index.map_rows(reference.make_distance_function()), unit_length, threshold)
    backward = _summarize_distances(reference.map_rows(index.make_distance_function()), unit_length, threshold)
    precision, recall = forward.inlier_fraction, backward.inlier_fraction
    return {
        "chamfer": forward.mean_square + backward.mean_square,
        "hausdorff": max(forward.max, backward.max),
        "f_score": 2 * precision * recall / (precision + recall) if precision else 0.0,
        "precision": precision,
        "recall": recall,
        "threshold": float(threshold),
    }


def _compare_with_mesh(index: ChunkedIndex, mesh: Mesh, unit_length: float) -> dict[str, float]:
    point_to_face = _summarize_distances(index.map_rows(mesh.make_distance_function()), unit_length)
    face_to_point = _summarize_distances([index.compute_face_distances(mesh)], unit_length)
    return {"p2f": point_to_face.mean, "p2m": point_to_face.mean_square + face_to_point.mean_square}
