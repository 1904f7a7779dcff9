"""Pair the points of a run's input with their positions in its output."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pcclean.field_names import COLOR_FIELDS, resolve_field_names
from pcclean.formats.conversion import is_scalar
from pcclean.metrics.chunked_index import ChunkedIndex, gather_rows, select_top_k
from pcclean.outcome import Outcome
from pcclean.storage.chunked import ChunkedArray, StoredCloud

PairingMethod = Literal["rows", "fields", "nearest"]

_KEY_FIELDS = ("gps_time", "return_number", "point_source_id", "intensity", *COLOR_FIELDS)
"""Fields that denoising preserves, and that together usually identify a point."""
_MAX_KEYED_ROWS = 2_000_000
_MIN_KEYED_FRACTION = 0.8
_MAX_NEAREST_QUERIES = 200_000
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Pairing:
    method: PairingMethod
    iter_targets: Callable[[], Iterator[np.ndarray]]
    """Yields the output positions (N, 3) for each chunk of the input, with NaN for a row that is not paired."""


def pair_rows(before: StoredCloud, after: StoredCloud, outcomes: Iterable[Outcome] | None = None) -> Pairing | None:
    """Pair rows in order if `after` has all rows of `before`, or all but the outliers in `outcomes`."""
    has_all_rows = len(after) == len(before)
    outlier_count = sum(int(outcome.outliers.sum()) for outcome in outcomes or ())
    if not has_all_rows and len(after) != len(before) - outlier_count:
        return None

    def iter_targets() -> Iterator[np.ndarray]:
        outputs = RowReader(after.positions)
        outliers = RowReader(outcome.outliers for outcome in outcomes or ())
        for positions in before.positions:
            if has_all_rows or not len(positions):
                yield outputs.read_rows(len(positions))
                continue
            is_kept = ~outliers.read_rows(len(positions))
            targets = np.full(positions.shape, np.nan)
            targets[is_kept] = outputs.read_rows(int(is_kept.sum()))
            yield targets

    return Pairing("rows", iter_targets)


def pair_by_fields(before: StoredCloud, after: StoredCloud) -> Pairing | None:
    """Pair the rows whose preserved fields are equal and unique, or return None if those identify too few rows."""
    columns_before, columns_after = _get_key_columns(before), _get_key_columns(after)
    names = [name for name in columns_before if name in columns_after]
    if not names:
        return None
    # Sampling by key selects the same points in both clouds.
    stride = np.uint64(1 + len(before) // _MAX_KEYED_ROWS)

    def sample_unique_keys(columns: dict[str, ChunkedArray]) -> tuple[np.ndarray, np.ndarray]:
        keys: list[np.ndarray] = []
        row_indices, offset = [], 0
        for chunks in zip(*(columns[name] for name in names), strict=True):
            chunk_keys = _hash_rows(chunks)
            indices = np.flatnonzero(chunk_keys % stride == 0)
            if sum(map(len, keys)) > 2 * _MAX_KEYED_ROWS:  # Repeated keys, which identify nothing.
                return np.empty(0, np.uint64), np.empty(0, np.int64)
            keys.append(chunk_keys[indices])
            row_indices.append(offset + indices)
            offset += len(chunk_keys)
        unique_keys, first_indices, counts = np.unique(np.concatenate(keys), return_index=True, return_counts=True)
        return unique_keys[counts == 1], np.concatenate(row_indices)[first_indices[counts == 1]]

    (keys_before, rows_before), (keys_after, rows_after) = map(sample_unique_keys, (columns_before, columns_after))
    _, indices_before, indices_after = np.intersect1d(keys_before, keys_after, assume_unique=True, return_indices=True)
    if len(indices_before) * int(stride) <= _MIN_KEYED_FRACTION * len(after):
        return None
    targets = gather_rows(after.positions, rows_after[indices_after])
    return _pair_sample("fields", before, rows_before[indices_before], targets)


def pair_nearest(before: StoredCloud, after: ChunkedIndex) -> Pairing:
    """Pair a random sample of `before` with the nearest points of `after`, which must have a finite point."""
    rng = np.random.default_rng(0)
    row_indices = select_top_k(before, lambda points: rng.random(len(points)), _MAX_NEAREST_QUERIES)
    return _pair_sample("nearest", before, row_indices, find_nearest(after, gather_rows(before.positions, row_indices)))


def find_nearest(index: ChunkedIndex, queries: np.ndarray) -> np.ndarray:
    """Return the positions (Q, 3) of the points of `index` that are nearest to `queries` (Q, 3)."""
    return gather_rows(index.cloud.positions, index.query_nearest(queries)[1]) if len(queries) else queries


class RowReader:
    """Reads consecutive rows from chunks, in counts that need not be aligned with them."""

    def __init__(self, chunks: Iterable[np.ndarray]) -> None:
        self._chunks = iter(chunks)
        self._pending = next(self._chunks, np.empty(0))

    def read_rows(self, row_count: int) -> np.ndarray:
        while len(self._pending) < row_count:
            chunk = next(self._chunks)
            self._pending = np.concatenate([self._pending, chunk]) if len(self._pending) else chunk
        rows, self._pending = self._pending[:row_count], self._pending[row_count:]
        return rows


def _pair_sample(method: PairingMethod, before: StoredCloud, row_indices: np.ndarray, targets: np.ndarray) -> Pairing:
    def iter_targets() -> Iterator[np.ndarray]:
        offset = 0
        for positions in before.positions:
            is_in_chunk = (offset <= row_indices) & (row_indices < offset + len(positions))
            chunk_targets = np.full(positions.shape, np.nan)
            chunk_targets[row_indices[is_in_chunk] - offset] = targets[is_in_chunk]
            yield chunk_targets
            offset += len(positions)

    return Pairing(method, iter_targets)


def _get_key_columns(cloud: StoredCloud) -> dict[str, ChunkedArray]:
    columns = {canonical: cloud.fields[name] for canonical, name in resolve_field_names(cloud.fields).items()}
    return {name: columns[name] for name in _KEY_FIELDS if name in columns and is_scalar(columns[name])}


def _hash_rows(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Return a hash (N,) of the values in each row of `columns`, independent of their dtypes."""
    keys = np.zeros(1, np.uint64)
    for values in columns:
        keys = keys ^ values.astype(np.float64).view(np.uint64)
        keys = (keys ^ (keys >> np.uint64(32))) * _HASH_MULTIPLIER
    return keys ^ (keys >> np.uint64(32))
