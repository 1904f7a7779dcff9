"""Morton ordering and deduplication of points."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pcclean.geometry.backend import Array, get_array_namespace, is_on_gpu, take_rows, to_numpy

_BITS_PER_AXIS = 21
_INTERLEAVE_STEPS = (
    (32, 0x1F00000000FFFF),
    (16, 0x1F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
)
_GRID_FRACTION = 0.9871234567
"""With a round fraction, gridded points would lie on cell boundaries, where rounding determines their order."""


@dataclass(frozen=True)
class UniquePoints:
    """The M distinct positions among N rows, in Morton order."""

    points: np.ndarray
    """(M, 3)."""
    row_indices: np.ndarray
    """(M,) one row of each point."""
    inverse_indices: np.ndarray
    """(N,) the point of each row."""

    @staticmethod
    def from_positions(positions: np.ndarray) -> UniquePoints:
        row_indices, inverse_indices = find_unique_indices(positions)
        return UniquePoints(take_rows(positions, row_indices), row_indices, inverse_indices)


def argsort_morton(positions: Array) -> Array:
    """Return the indices (N,) that sort `positions` (N, 3) in Morton order, in which a stride is an even subsample."""
    xp = get_array_namespace(positions)
    if not (isinstance(positions, np.ndarray) or is_on_gpu(positions)):
        # On a CPU, numpy sorts several times as fast as torch.
        return xp.from_numpy(argsort_morton(to_numpy(positions)))
    device = positions.device
    coordinates: Any = xp.asarray(xp.stack(list(positions.T)), dtype=xp.float64, device=device)
    sample = to_numpy(coordinates[:, :: len(positions) // 4096 + 1])
    low, median, high = np.quantile(sample, [0.05, 0.5, 0.95], axis=1)
    # arcsinh compresses outliers, such as a zero among map coordinates, which would otherwise consume all the bits.
    scaled = xp.arcsinh((coordinates - xp.asarray(median[:, None], device=device)) / (4 * (high - low).max() or 1.0))
    scaled = scaled - xp.amin(scaled, 1)[:, None]
    grid_size = _GRID_FRACTION * 4**_BITS_PER_AXIS
    cells = xp.asarray(scaled / (scaled.max() or 1.0) * grid_size, dtype=xp.int64, device=device)
    keys = _interleave_bits(cells >> _BITS_PER_AXIS)
    order = keys.argsort()
    equals_next = xp.diff(keys[order]) == 0
    if equals_next.any():
        is_tied = xp.zeros_like(keys, dtype=xp.bool)
        is_tied[1:] = equals_next
        is_tied[:-1] |= equals_next
        tied_indices: Any = order[is_tied]
        tie_order = tied_indices.argsort()
        fine_keys = _interleave_bits(cells[:, tied_indices] & (2**_BITS_PER_AXIS - 1))
        for column in (*coordinates[:, tied_indices], fine_keys, keys[tied_indices]):
            tie_order = tie_order[column[tie_order].argsort(stable=True)]
        order[is_tied] = tied_indices[tie_order]
    return order


def find_unique_indices(positions: Array) -> tuple[Array, Array]:
    """Return one index per unique point of `positions` (N, 3), in Morton order, and the inverse indices (N,)."""
    xp = get_array_namespace(positions)
    inverse_indices = xp.zeros(len(positions), dtype=xp.int64, device=positions.device)
    if not len(positions):
        return inverse_indices, inverse_indices
    order = argsort_morton(positions)
    sorted_positions = take_rows(positions, order)
    x, y, z = (sorted_positions[1:] != sorted_positions[:-1]).T
    is_first = xp.concatenate([inverse_indices[:1] == 0, x | y | z])
    inverse_indices[order] = is_first.cumsum(0) - 1
    return order[is_first], inverse_indices


def deduplicate_points(points: Array) -> tuple[Array, Array]:
    """Return the unique finite `points` in Morton order, which is the fastest to search, and the inverse indices."""
    unique_indices, inverse_indices = find_unique_indices(points)
    return take_rows(points, unique_indices), inverse_indices


def _interleave_bits(cells: Array) -> Array:
    """Return the Morton keys (N,) of `cells` (3, N), which are overwritten."""
    for shift, mask in _INTERLEAVE_STEPS:
        cells |= cells << shift
        cells &= mask
    return cells[0] << 2 | cells[1] << 1 | cells[2]
