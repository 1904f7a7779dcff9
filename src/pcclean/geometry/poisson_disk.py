"""Maximal Poisson disk subsets of points in memory.

Points are binned into cells as wide as the radius. In each round, every cell whose best point outranks those of its
26 neighbors selects it, and each selected point eliminates the points within the radius. The best point is the one
in closest contact with the disks of earlier selections, which packs them tightly. Unlike a sweep, this order has no
direction, so it does not prefer one side of a noisy surface.
"""

import numpy as np

_MAX_CELLS_PER_AXIS = 2**21 - 4
"""Three cell coordinates and their padding fit in an int64 key."""
_CELL_SIZE_FACTOR = 1 + 1e-6
"""Rounding must not put two points within the radius into cells that are not adjacent."""
_FORWARD_ROW_OFFSETS = ((0, 1), (1, -1), (1, 0), (1, 1))
"""The (x, y) offsets of the adjacent rows of cells that have greater keys."""

# A priority has the contact score in its high bits, and an invertible hash of the point's index in its low bits.
_HASH_BITS = 32
_HASH_MULTIPLIER = np.uint32(2_654_435_761)
_INVERSE_HASH_MULTIPLIER = np.uint32(pow(int(_HASH_MULTIPLIER), -1, 2**_HASH_BITS))
_FULL_CONTACT_SCORE = 2**16
"""What a selected point adds to the score of a candidate that lies exactly on its disk."""
_FIXED_POINT_SCORE = 2**29
_CONTACT_RADII = 1.6
"""The distance, in radii, at which the contact score has fallen to 0."""


def select_maximal_poisson_disk(positions: np.ndarray, radius: float, fixed_positions: np.ndarray) -> np.ndarray:
    """Return the mask (N,) of a subset of the finite `positions` (N, 3) that extends `fixed_positions` (M, 3).

    No two points of their union are closer than `radius`, which must already hold for `fixed_positions`, and every
    other point is closer than `radius` to one of them. The result is deterministic.
    """
    fixed_count = len(fixed_positions)
    if not len(positions):
        return np.zeros(0, bool)
    axes = [np.concatenate(pair) for pair in zip(fixed_positions.T, positions.T, strict=True)]
    priorities = (np.arange(len(axes[0]), dtype=np.uint32) * _HASH_MULTIPLIER).astype(np.int64)
    priorities[:fixed_count] += _FIXED_POINT_SCORE << _HASH_BITS
    grid, is_selected = _CandidateGrid(axes, priorities, radius), np.zeros(len(priorities), bool)
    while len(grid):
        is_selected[grid.run_round()] = True
    return is_selected[fixed_count:]


class _CandidateGrid:
    """The points that are neither selected nor eliminated, sorted by cell, and the pairs of adjacent cells."""

    def __init__(self, axes: list[np.ndarray], priorities: np.ndarray, radius: float) -> None:
        self._axes, self._radius = axes, radius
        keys, x_stride, y_stride = _compute_cell_keys(axes, radius)
        self._indices = keys.argsort()
        self._priorities, keys = priorities[self._indices], keys[self._indices]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        self._counts = np.diff(starts, append=len(keys))
        self._first_cells, self._second_cells = _find_adjacent_cells(keys[starts], x_stride, y_stride)

    def __len__(self) -> int:
        return len(self._indices)

    def run_round(self) -> np.ndarray:
        """Select the local best points, remove the candidates that they eliminate, and return their indices."""
        first_cells, second_cells = self._first_cells, self._second_cells
        starts = self._counts.cumsum() - self._counts
        best_priorities = np.maximum.reduceat(self._priorities, starts)
        first_wins = best_priorities.take(first_cells) > best_priorities.take(second_cells)
        swaps = (second_cells - first_cells) * first_wins
        better_cells, worse_cells = second_cells - swaps, first_cells + swaps
        is_winner = np.ones(len(starts), bool)
        is_winner[worse_cells] = False

        winners, pairs = np.flatnonzero(is_winner), np.flatnonzero(is_winner.take(better_cells))
        source_cells = np.concatenate([winners, better_cells.take(pairs)])
        target_cells = np.concatenate([winners, worse_cells.take(pairs)])
        source_indices = best_priorities.take(source_cells).astype(np.uint32) * _INVERSE_HASH_MULTIPLIER
        is_candidate = self._apply_selections(
            source_indices, starts.take(target_cells), self._counts.take(target_cells)
        )
        self._keep_candidates(is_candidate, starts)
        return source_indices[: len(winners)]

    def _apply_selections(self, source_indices: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Update the priorities in each range of candidates by their distances to its point in `source_indices`.

        Return the mask of the candidates that are not eliminated.
        """
        targets = _expand_ranges(starts, counts)
        target_indices, distances = self._indices.take(targets), np.zeros(len(targets))
        for values in self._axes:
            offsets = values.take(target_indices)
            offsets -= values.take(source_indices).repeat(counts)
            offsets *= offsets
            distances += offsets
        np.sqrt(distances, out=distances)
        is_candidate = np.ones(len(self), bool)
        is_candidate[targets.compress(distances < self._radius)] = False

        near = np.flatnonzero(is_candidate.take(targets) & (distances < _CONTACT_RADII * self._radius))
        contacts = (_CONTACT_RADII - distances.take(near) / self._radius) / (_CONTACT_RADII - 1)
        scores = (np.square(contacts) * _FULL_CONTACT_SCORE).astype(np.int64)
        np.add.at(self._priorities, targets.take(near), scores << _HASH_BITS)
        return is_candidate

    def _keep_candidates(self, is_candidate: np.ndarray, starts: np.ndarray) -> None:
        """Remove the points outside the mask `is_candidate`, and the cells and pairs that become empty."""
        counts, candidates = np.add.reduceat(is_candidate, starts, dtype=np.int64), np.flatnonzero(is_candidate)
        self._indices, self._priorities = self._indices.take(candidates), self._priorities.take(candidates)
        is_occupied = counts > 0
        self._counts, new_cells = counts.compress(is_occupied), is_occupied.cumsum() - 1
        pairs = np.flatnonzero(is_occupied.take(self._first_cells) & is_occupied.take(self._second_cells))
        self._first_cells = new_cells.take(self._first_cells.take(pairs))
        self._second_cells = new_cells.take(self._second_cells.take(pairs))


def _compute_cell_keys(axes: list[np.ndarray], radius: float) -> tuple[np.ndarray, int, int]:
    """Return the cell key (N,) of each point, and the key strides of x and y. The stride of z is 1."""
    x, y, z = (_compute_cell_coordinates(values, radius * _CELL_SIZE_FACTOR) for values in axes)
    # An empty cell pads each row, so that no row is adjacent to the start of the next.
    y_stride = int(z.max()) + 2
    x_stride = (int(y.max()) + 2) * y_stride
    return x * x_stride + y * y_stride + z, x_stride, y_stride


def _compute_cell_coordinates(values: np.ndarray, cell_size: float) -> np.ndarray:
    """Return integer coordinates (N,) that differ by at most 1 for `values` (N,) within `cell_size` of each other."""
    offsets = values - values.min()
    if offsets.max() > _MAX_CELLS_PER_AXIS * cell_size:
        # Shortening the empty intervals preserves adjacency. Only enlarging the cells would crowd them.
        order = values.argsort()
        offsets[order[1:]] = np.diff(values[order]).clip(max=2 * cell_size).cumsum()
        cell_size = max(cell_size, offsets.max() / _MAX_CELLS_PER_AXIS)
    return (offsets / cell_size).astype(np.int64)


def _find_adjacent_cells(keys: np.ndarray, x_stride: int, y_stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Return two index arrays into the sorted, unique `keys` that list each pair of adjacent cells once."""
    first_cells = [np.flatnonzero(np.diff(keys) == 1)]
    second_cells = [first_cells[0] + 1]
    padded_keys = np.append(keys, np.iinfo(np.int64).max)
    for x_offset, y_offset in _FORWARD_ROW_OFFSETS:
        last_keys = keys + (x_offset * x_stride + y_offset * y_stride + 1)
        cells, neighbors = np.arange(len(keys)), keys.searchsorted(last_keys - 2)
        while len(matches := np.flatnonzero(padded_keys.take(neighbors) <= last_keys.take(cells))):
            cells, neighbors = cells.take(matches), neighbors.take(matches)
            first_cells.append(cells)
            second_cells.append(neighbors)
            neighbors = neighbors + 1
    return np.concatenate(first_cells), np.concatenate(second_cells)


def _expand_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + count)` for all `starts` and `counts`."""
    stops = counts.cumsum()
    return np.arange(stops[-1]) + (starts + counts - stops).repeat(counts)
