"""Transfer a cloud's per-point fields to denoised or upsampled positions."""

from dataclasses import replace

import numpy as np

from pcclean.attributes.normals import get_unit_normals, has_normals, replace_normals
from pcclean.cloud import PointCloud
from pcclean.errors import InputError
from pcclean.field_names import INTERPOLATED_FIELDS, NORMAL_FIELDS, resolve_field_group, resolve_field_names
from pcclean.geometry.knn import KnnIndex
from pcclean.geometry.morton import find_unique_indices
from pcclean.geometry.pca import normalize_rows
from pcclean.geometry.spacing import estimate_nearest_neighbor_spacing

_INTERPOLATION_NEIGHBORS = 4
_CHUNK_POINTS = 32_768
"""A chunk of this size fits in the cache."""
_PLANE_DISTANCE_WEIGHT = 100.0
"""The squared distance from a source's tangent plane counts this much more than that from the source."""
_MIN_FACE_COSINE = 0.85
"""Normals at a wider angle belong to different faces, and are not averaged."""


def replace_positions(cloud: PointCloud, positions: np.ndarray) -> PointCloud:
    """Return `cloud` at `positions` (N, 3), with a tolerance that preserves their displacements when it is written."""
    result = replace(cloud, positions=positions)
    if len(result) != len(cloud):
        raise InputError(f"positions must have {len(cloud)} points, got {len(result)}")
    with np.errstate(invalid="ignore"):
        displacements = result.positions - cloud.positions
    squared_lengths = np.einsum("nd,nd->n", displacements, displacements)
    is_changed = np.isfinite(squared_lengths) & (squared_lengths > 0)
    if not is_changed.any():
        return result
    # Quantization on output must preserve the median displacement, unless that is negligible relative to the spacing.
    median_displacement = float(np.median(squared_lengths[is_changed])) ** 0.5
    tolerance = max(median_displacement, estimate_nearest_neighbor_spacing(result.positions) / 1000)
    return _limit_tolerance(result, tolerance)


def interpolate_fields(cloud: PointCloud, positions: np.ndarray) -> PointCloud:
    """Return a cloud at `positions` (M, 3) with the fields of `cloud`.

    Color, intensity and normals are interpolated, and other fields are copied from the nearest point.
    """
    header = cloud.header and cloud.header.with_new_points(len(positions))
    result = PointCloud(positions, header=header, tolerance=cloud.tolerance)
    return limit_tolerance_to_spacing(replace(result, fields=sample_fields(cloud, result.positions)))


def limit_tolerance_to_spacing(cloud: PointCloud) -> PointCloud:
    """Return `cloud` with a tolerance at which its points stay evenly spaced when it is written."""
    return _limit_tolerance(cloud, estimate_nearest_neighbor_spacing(cloud.positions) / 20)


def _limit_tolerance(cloud: PointCloud, max_tolerance: float) -> PointCloud:
    return replace(cloud, tolerance=min(max_tolerance, cloud.tolerance or np.inf))


def sample_fields(cloud: PointCloud, positions: np.ndarray) -> dict[str, np.ndarray]:
    """Return the fields of `interpolate_fields`."""
    if not cloud.fields or not len(positions):
        return {name: values[:0] for name, values in cloud.fields.items()}
    source_indices = np.flatnonzero(cloud.valid)
    if not len(source_indices):
        raise InputError("cannot interpolate fields from a cloud with no finite points")
    source_indices = source_indices[find_unique_indices(cloud.positions[source_indices])[0]]
    index = KnnIndex(cloud.positions[source_indices])
    interpolated_names = {
        name
        for canonical_name, name in resolve_field_names(cloud.fields).items()
        if canonical_name in INTERPOLATED_FIELDS and cloud.fields[name].dtype.kind in "iuf"
    }
    normal_names = resolve_field_group(NORMAL_FIELDS, cloud.fields) if has_normals(cloud) else []
    source_normals, normals = get_unit_normals(cloud), np.zeros((len(positions) if normal_names else 0, 3), np.float32)
    fields = {
        name: np.empty_like(values, shape=(len(positions), *values.shape[1:])) for name, values in cloud.fields.items()
    }
    k = _INTERPOLATION_NEIGHBORS if interpolated_names or normal_names else 1
    for start in range(0, len(positions), _CHUNK_POINTS):
        chunk = slice(start, start + _CHUNK_POINTS)
        distances, indices = index.query_knn(positions[chunk], k)
        distances, indices = distances.T.copy(), source_indices.take(indices.T)
        # Inverse squared distances, relative to the nearest, so that a coincident point gets exactly its values.
        closeness = np.divide(distances[0], distances, out=np.ones_like(distances), where=distances > 0)
        weights = np.square(closeness)
        weights /= weights.sum(0)
        face_indices = indices[0]
        if normal_names:
            offsets = positions[chunk] - cloud.positions.take(indices, 0)
            ranks, normals[chunk] = _interpolate_normals(source_normals.take(indices, 0), offsets, distances, weights)
            face_indices = indices[ranks, np.arange(len(ranks))]
        for name, values in cloud.fields.items():
            if name in interpolated_names:
                fields[name][chunk] = _compute_weighted_mean(values, indices, weights)
            else:
                fields[name][chunk] = values.take(face_indices if name in normal_names else indices[0], 0)
    if not normal_names:
        return fields
    return replace_normals(PointCloud(positions, fields), np.arange(len(positions)), normals).fields


def _interpolate_normals(
    normals: np.ndarray, offsets: np.ndarray, distances: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rank (n,) of the source on whose face each point lies, and the mean normal (n, 3) of that face.

    `normals` and `offsets` (k, n, 3) belong to the sources. The mean is zero for a point that is its own source.
    """
    heights = np.einsum("knd,knd->kn", offsets, normals)
    costs = distances**2 + _PLANE_DISTANCE_WEIGHT * heights**2
    ranks = costs.argmin(0)
    cosines = np.einsum("knd,nd->kn", normals, normals[ranks, np.arange(len(ranks))])
    weights = weights * (cosines > _MIN_FACE_COSINE) * (distances[0] > 0)
    return ranks, normalize_rows(np.einsum("kn,knd->nd", weights, normals))


def _compute_weighted_mean(values: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mean (n, ...) of `values` at `indices` (k, n) with `weights` (k, n), in the dtype of `values`."""
    means = np.einsum("kn,kn...->n...", weights, values.take(indices, 0))
    if values.dtype.kind != "f":
        return np.rint(means).astype(values.dtype)
    # A neighbor's missing value must not propagate, so the nearest point's value replaces a non-finite mean.
    nearest_values, is_finite = values.take(indices[0], 0), np.isfinite(means)
    return np.where(is_finite, means, nearest_values).astype(values.dtype)
