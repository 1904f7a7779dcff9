"""Read and write a cloud's normal fields."""

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.field_names import NORMAL_FIELDS, resolve_field_group
from pcclean.formats.conversion import is_scalar


def has_normals(cloud: PointCloud) -> bool:
    names = resolve_field_group(NORMAL_FIELDS, cloud.fields)
    return bool(names) and all(is_scalar(cloud.fields[name]) for name in names)


def get_unit_normals(cloud: PointCloud) -> np.ndarray:
    """Return the normals (N, 3) of `cloud` with unit length, and zero for a point that has none."""
    if not has_normals(cloud):
        return np.zeros((len(cloud), 3))
    normals, lengths = _gather_normals(cloud, slice(None))
    return np.divide(normals, lengths[:, None], out=np.zeros_like(normals), where=lengths[:, None] > 0)


def add_normal_fields(cloud: PointCloud) -> PointCloud:
    """Return `cloud` with zero float32 normals, unless it has normals."""
    for name in () if has_normals(cloud) else NORMAL_FIELDS:
        cloud = cloud.with_field(name, np.zeros(len(cloud), np.float32))
    return cloud


def replace_normals(
    cloud: PointCloud, indices: np.ndarray, directions: np.ndarray, *, fill_missing: bool = False
) -> PointCloud:
    """Align the normals at `indices` (N,) with the nonzero unit `directions` (N, 3), preserving sign and length.

    A point without a normal gets its direction only with `fill_missing`.
    """
    is_given = directions.any(1)
    original, lengths = _gather_normals(cloud, indices[is_given])
    is_present = lengths > 0
    is_written = is_present | fill_missing
    if not is_written.any():
        return cloud
    directions, default_length = directions[is_given], np.median(lengths[is_present]) if is_present.any() else 1.0
    scales = np.where(is_present, np.copysign(lengths, np.einsum("nd,nd->n", directions, original)), default_length)
    indices, normals = indices[is_given][is_written], (directions * scales[:, None])[is_written]
    for name, component in zip(resolve_field_group(NORMAL_FIELDS, cloud.fields), normals.T, strict=True):
        values = cloud.fields[name].copy()
        if values.dtype.kind != "f" and lengths.max() < 2:
            # Axis-aligned unit normals in a text file are parsed as integers.
            values = values.astype(np.float32)
        values[indices] = component if values.dtype.kind == "f" else np.rint(component)
        cloud = cloud.with_field(name, values)
    return cloud


def _gather_normals(cloud: PointCloud, selection: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
    """Return the normals at `selection` and their lengths.

    The length is 0 for non-finite normals and for placeholders, as in Gaussian splat files.
    """
    names = resolve_field_group(NORMAL_FIELDS, cloud.fields)
    normals = np.column_stack([cloud.fields[name][selection] for name in names]).astype(np.float64)
    return normals, np.nan_to_num(np.sqrt(np.einsum("nd,nd->n", normals, normals)), posinf=0)
