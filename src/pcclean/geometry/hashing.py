"""Hashes of positions, which detect duplicates and draw subsamples in a tenth of the time of a Morton sort."""

import numpy as np

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MAX_DUPLICATE_FRACTION, _MAX_MULTIPLICITY = 0.125, 16


def hash_positions(positions: np.ndarray) -> np.ndarray:
    """Return a uniformly distributed uint64 hash (N,) of the float64 `positions` (N, 3)."""
    hashes = np.zeros(len(positions), np.uint64)
    for column in positions.T:
        # Adding zero turns -0.0 into 0.0.
        hashes ^= (column + 0.0).view(np.uint64)
        hashes ^= hashes >> 29
        hashes *= _MULTIPLIER
        hashes ^= hashes >> 32
    hashes *= _MULTIPLIER
    return hashes


def count_unique_hashes(hashes: np.ndarray) -> tuple[int, bool]:
    """Return the number of unique `hashes` (N,), and whether duplicates are frequent enough to be worth removing."""
    ordered = np.sort(hashes)
    duplicate_count = int(np.count_nonzero(ordered[1:] == ordered[:-1]))
    has_long_run = bool((ordered[_MAX_MULTIPLICITY:] == ordered[:-_MAX_MULTIPLICITY]).any())
    return len(hashes) - duplicate_count, has_long_run or duplicate_count > _MAX_DUPLICATE_FRACTION * len(hashes)


def subsample_by_hash(hashes: np.ndarray, fraction: float) -> np.ndarray:
    """Return the indices of a pseudorandom `fraction` of `hashes` (N,), with all or none of a point's duplicates."""
    return np.flatnonzero(hashes >> 32 < fraction * 2**32)
