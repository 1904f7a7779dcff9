"""Remap the vertex indices in faces, edges, triangle strips and range grids when points are removed or reordered."""

import re

import numpy as np

_INDEX_PROPERTY = re.compile(r"(vertex|point)_?(index|indices)\d*|vertex_?\d+", re.IGNORECASE)
_STRIP_RESTART = -1


def has_vertex_indices(columns: dict[str, np.ndarray]) -> bool:
    return any(map(_INDEX_PROPERTY.fullmatch, columns))


def to_object_array(items: list[np.ndarray]) -> np.ndarray:
    """Return a 1D object array of `items`, even if they have equal lengths."""
    return np.fromiter(items, object, len(items))


def remap_vertex_indices(
    element_name: str, columns: dict[str, np.ndarray], index_map: np.ndarray
) -> dict[str, np.ndarray]:
    """Remap `columns` with `index_map` (N,), each point's new index or -1. A face that loses a vertex is dropped."""
    result = dict(columns)
    keep_mask = np.ones(len(next(iter(columns.values()))), bool)
    for name in filter(_INDEX_PROPERTY.fullmatch, columns):
        values = columns[name]
        if not len(values):
            continue
        if element_name == "tristrips":
            result[name] = to_object_array([_remap_strip(strip, index_map) for strip in values])
        elif values.dtype != object and element_name != "range_grid":
            result[name] = _remap_indices(values, index_map)
            keep_mask &= (result[name] >= 0).reshape(len(values), -1).all(axis=1)
        else:
            lengths = np.fromiter(map(len, values), int, len(values))
            remapped = _remap_indices(np.concatenate([*values]), index_map)
            row_indices = np.repeat(np.arange(len(values)), lengths)
            new_lengths = np.bincount(row_indices[remapped >= 0], minlength=len(values))
            result[name] = to_object_array(np.split(remapped[remapped >= 0], np.cumsum(new_lengths)[:-1]))
            # A range grid keeps every cell; the cell of a removed point becomes empty.
            keep_mask &= (new_lengths == lengths) | (element_name == "range_grid")
    return {name: values[keep_mask] for name, values in result.items()}


def _remap_indices(indices: np.ndarray, index_map: np.ndarray) -> np.ndarray:
    indices = indices.astype(np.int64)
    in_range = (indices >= 0) & (indices < len(index_map))
    remapped = np.full(indices.shape, -1)
    valid_indices = indices[in_range]
    new_indices = index_map[valid_indices]
    remapped[in_range] = new_indices
    return remapped


def _remap_strip(strip: np.ndarray, index_map: np.ndarray) -> np.ndarray:
    """Return each remaining triangle of `strip` as a separate strip, because splitting a strip can flip its winding."""
    remapped = _remap_indices(strip, index_map)
    if len(strip) < 3:
        return remapped[:0]
    offsets = np.arange(len(strip))
    strip_starts = np.maximum.accumulate(np.where(strip == _STRIP_RESTART, offsets + 1, 0))
    triangles = np.lib.stride_tricks.sliding_window_view(remapped, 3).copy()
    is_flipped = (offsets - strip_starts)[:-2] % 2 == 1
    triangles[is_flipped] = triangles[is_flipped][:, [1, 0, 2]]
    triangles = triangles[(triangles >= 0).all(axis=1)]
    return np.column_stack([triangles, np.full(len(triangles), _STRIP_RESTART)]).ravel()
