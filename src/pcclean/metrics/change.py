"""The signed change of a run's points, in total and by class."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.field_names import resolve_field_names
from pcclean.formats.conversion import is_scalar
from pcclean.metrics.pairing import Pairing, PairingMethod, RowReader
from pcclean.outcome import Outcome
from pcclean.storage.chunked import ChunkedArray, StoredCloud

NO_CLASS = -1
_MAX_CLASS = 255
_MAX_OUTLIER_SAMPLE = 2000


@dataclass(frozen=True, eq=False)
class PointPairs:
    """Input `positions` (N, 3), the `offsets` (N, 3) to their output positions, and their input `classes` (N,)."""

    positions: np.ndarray
    offsets: np.ndarray
    classes: np.ndarray

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: np.ndarray) -> PointPairs:
        return PointPairs(self.positions[rows], self.offsets[rows], self.classes[rows])

    @property
    def lengths(self) -> np.ndarray:
        return np.sqrt(np.einsum("nd,nd->n", self.offsets, self.offsets))


@dataclass(frozen=True, eq=False)
class Change:
    method: PairingMethod
    sample: PointPairs
    """A uniform sample of the pairs."""
    extremes: PointPairs
    """For each class, the pair with the largest displacement."""
    class_counts: Counter[int]
    outlier_counts: Counter[int] | None
    """None if the outliers are unknown."""
    outlier_positions: np.ndarray
    """A uniform sample (S, 3) of the outliers."""


def measure_change(
    before: StoredCloud, pairing: Pairing, outcomes: Iterable[Outcome] | None, sample_size: int = 500_000
) -> Change:
    """Return the change from `before` to the targets of `pairing`, with about `sample_size` pairs at most."""
    rng, empty = np.random.default_rng(0), PointPairs(np.empty((0, 3)), np.empty((0, 3)), np.empty(0, np.int16))
    sample, extremes, outlier_positions = empty, empty, empty.positions
    sample_keys, outlier_keys = np.empty(0), np.empty(0)
    class_counts, outlier_counts = Counter[int](), Counter[int]()
    outliers = None if outcomes is None else RowReader(outcome.outliers for outcome in outcomes)
    for positions, classes, targets in zip(before.positions, get_classes(before), pairing.iter_targets(), strict=True):
        is_valid = PointCloud(positions).valid
        class_counts += _count_classes(classes[is_valid])
        if outliers:
            is_outlier = outliers.read_rows(len(positions)) & is_valid
            outlier_counts += _count_classes(classes[is_outlier])
            outlier_keys, indices = _update_reservoir(outlier_keys, rng.random(is_outlier.sum()), _MAX_OUTLIER_SAMPLE)
            outlier_positions = np.concatenate([outlier_positions, positions[is_outlier]])[indices]
        paired = np.flatnonzero(is_valid & PointCloud(targets).valid)
        sources = positions.take(paired, 0)
        pairs = PointPairs(sources, targets.take(paired, 0) - sources, classes[paired])
        extremes = _select_extremes(concatenate_pairs([extremes, _select_extremes(pairs)]))
        sample_keys, indices = _update_reservoir(sample_keys, rng.random(len(pairs)), sample_size)
        is_new = indices >= len(sample)
        sample = concatenate_pairs([sample[indices[~is_new]], pairs[indices[is_new] - len(sample)]])
    return Change(
        pairing.method, sample, extremes, class_counts, outlier_counts if outliers else None, outlier_positions
    )


def replace_targets(pairs: PointPairs, targets: np.ndarray) -> PointPairs:
    return replace(pairs, offsets=targets - pairs.positions)


def concatenate_pairs(parts: Sequence[PointPairs]) -> PointPairs:
    columns = zip(*((part.positions, part.offsets, part.classes) for part in parts), strict=True)
    return PointPairs(*map(np.concatenate, columns))


def get_classes(cloud: StoredCloud) -> ChunkedArray:
    """Return each row's class from 0 to 255 as int16, or `NO_CLASS` if it has none in that range."""
    name = resolve_field_names(cloud.fields).get("classification")
    if name is None or not is_scalar(cloud.fields[name]):
        return cloud.positions.map(lambda positions: np.full(len(positions), NO_CLASS, np.int16))

    def convert_classes(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64)
        return np.where((values >= 0) & (values <= _MAX_CLASS), values, NO_CLASS).astype(np.int16)

    return cloud.fields[name].map(convert_classes)


def summarize_change(change: Change) -> dict[str, Any]:
    """Return the metrics `pairing`, `dz` and `classes`."""
    classes = {}
    for point_class, point_count in sorted(change.class_counts.items()):
        if point_class != NO_CLASS:
            sample, extremes = (pairs[pairs.classes == point_class] for pairs in (change.sample, change.extremes))
            classes[str(point_class)] = {
                "points": point_count,
                "dz": _summarize_dz(sample),
                "displacement": summarize_lengths(sample, extremes),
                "outliers": None if change.outlier_counts is None else change.outlier_counts[point_class],
            }
    return {"pairing": change.method, "dz": _summarize_dz(change.sample), "classes": classes}


def summarize_lengths(sample: PointPairs, extremes: PointPairs) -> dict[str, float | None]:
    """Return the median and the 95th percentile of the displacements in `sample`, and the maximum in `extremes`."""
    median, p95 = np.quantile(sample.lengths, [0.5, 0.95]).tolist() if len(sample) else (None, None)
    lengths = np.append(sample.lengths, extremes.lengths)
    return {"median": median, "p95": p95, "max": float(lengths.max()) if len(lengths) else None}


def _summarize_dz(sample: PointPairs) -> dict[str, float | None]:
    dz = sample.offsets[:, 2]
    values = [float(dz.mean()), *np.quantile(dz, [0.05, 0.5, 0.95]).tolist()] if len(dz) else [None] * 4
    return dict(zip(("mean", "p05", "median", "p95"), values, strict=True))


def _count_classes(classes: np.ndarray) -> Counter[int]:
    counts = np.bincount(classes - NO_CLASS)
    return Counter({int(index) + NO_CLASS: int(counts[index]) for index in np.flatnonzero(counts)})


def _update_reservoir(keys: np.ndarray, new_keys: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `capacity` lowest of the random `keys` and `new_keys`, and their ascending indices in the two."""
    keys = np.append(keys, new_keys)
    limit = np.partition(keys, capacity)[capacity] if len(keys) > capacity else np.inf
    indices = np.flatnonzero(keys < limit)
    return keys[indices], indices


def _select_extremes(pairs: PointPairs) -> PointPairs:
    lengths, max_lengths = pairs.lengths, np.zeros(_MAX_CLASS + 2)
    np.maximum.at(max_lengths, pairs.classes, lengths)
    candidates = np.flatnonzero(lengths == max_lengths[pairs.classes])
    return pairs[candidates[np.unique(pairs.classes[candidates], return_index=True)[1]]]
