"""Keep a Poisson disk subset of a cloud's rows, tile by tile. This module imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from pcclean.cloud import select_rows
from pcclean.config import DownsampleConfig, TilingConfig
from pcclean.errors import InputError
from pcclean.geometry.poisson_disk import select_maximal_poisson_disk
from pcclean.geometry.spacing import estimate_nearest_neighbor_spacing
from pcclean.outcome import Outcome, OutcomeCallback, ProgressCallback
from pcclean.parallel import map_in_parallel
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder, rechunk_cloud
from pcclean.storage.temporary import DiskList, TemporaryStore
from pcclean.tiling.positions import PositionTiles

_MIN_SPACING = 1e-150
"""Only duplicates are closer than this. The square of a much smaller distance would underflow."""
_COUNT_TOLERANCE = 0.04
"""The fraction of a requested count that may be added at a smaller spacing than the rest."""
_MAX_SEARCH_PASSES = 10
_MAX_LOG_STEP = 10
_REFINEMENT_FACTOR = 0.9
_DISK_TO_NEAREST_NEIGHBOR_SPACING = 1.6
"""The spacing of a Poisson disk sample of a surface over that of as many random points."""


def downsample_cloud(
    config: DownsampleConfig,
    thread_count: int | None,
    tiling: TilingConfig,
    progress: ProgressCallback,
    cloud: StoredCloud,
    on_done: OutcomeCallback,
) -> StoredCloud:
    """Return the rows of `cloud` that are `config.spacing` apart, or `config.points` evenly spaced rows."""
    spacing, point_count = config.spacing, config.points or 0
    with TemporaryStore() as temporary_store:
        tiles = PositionTiles(cloud.positions, temporary_store, tiling, partial(map_in_parallel, jobs=thread_count))
        if not tiles.valid_count:
            raise InputError("the cloud has no finite points")
        if point_count > tiles.valid_count:
            raise InputError(f"points must be <= the cloud's {tiles.valid_count:,} finite points, got {point_count:,}")
        sampler = _TiledSampler(tiles, temporary_store, progress, 1 if spacing else 0.4)
        subset = sampler.select_by_spacing(spacing) if spacing else _select_by_count(sampler, tiles, point_count)
        chunks = zip(rechunk_cloud(cloud, tiling.tile_size), tiles.iter_row_masks(subset.masks), strict=True)
        dropped_count = len(cloud) - tiles.valid_count
        warnings = (f"{dropped_count:,} rows have non-finite coordinates and were dropped",) if dropped_count else ()
        duplicate_count = max(0, point_count - subset.size)
        with StoredCloudBuilder() as builder:
            for chunk, is_kept in chunks:
                is_valid = chunk.valid
                if duplicate_count:
                    duplicate_indices = np.flatnonzero(is_valid & ~is_kept)[:duplicate_count]
                    is_kept[duplicate_indices] = True
                    duplicate_count -= len(duplicate_indices)
                builder.append(select_rows(chunk, np.flatnonzero(is_kept)))
                on_done(Outcome(np.where(is_valid, 0.0, np.nan), np.zeros(len(chunk), bool), "cpu", warnings))
    header = cloud.header
    if header and len(builder) < len(cloud):
        header = header.with_new_points(len(builder))
    progress(1.0)
    return builder.build(header, cloud.tolerance)


@dataclass(frozen=True)
class _Subset:
    """Points that are at least `spacing` apart, as a mask of each tile's rows."""

    spacing: float
    masks: DiskList[np.ndarray]
    tile_counts: np.ndarray

    @property
    def size(self) -> int:
        return int(self.tile_counts.sum())


class _TiledSampler:
    """Samples the tiles in order. Each tile extends what the earlier ones selected near it."""

    def __init__(
        self, tiles: PositionTiles, temporary_store: TemporaryStore, progress: ProgressCallback, pass_fraction: float
    ) -> None:
        """Each pass over the tiles reports `pass_fraction` of the remaining progress."""
        self._tiles, self._temporary_store = tiles, temporary_store
        self._progress, self._pass_fraction, self._completed_fraction = progress, pass_fraction, 0.0

    def select_by_spacing(self, spacing: float, fixed: _Subset | None = None) -> _Subset:
        """Return a maximal subset of points that are `spacing` apart, also from those of `fixed`, which it excludes."""
        tile_count = len(self._tiles)
        halos = [DiskList[np.ndarray](self._temporary_store) for _ in range(tile_count)]

        def add_to_halos(points: np.ndarray, first_tile_index: int) -> None:
            for tile_index, indices in self._tiles.partition.query_boxes(points, np.full(len(points), spacing)):
                if tile_index >= first_tile_index:
                    halos[tile_index].append(points[indices])

        def iter_masks() -> Iterator[np.ndarray]:
            step = (1 - self._completed_fraction) * self._pass_fraction / (tile_count + 1)
            for tile_index, halo in enumerate(halos):
                positions = self._tiles.load_points(tile_index)
                mask = select_maximal_poisson_disk(positions, spacing, np.concatenate([positions[:0], *halo]))
                add_to_halos(positions[mask], tile_index + 1)
                self._completed_fraction += step
                self._progress(self._completed_fraction)
                yield mask

        for tile_index, mask in enumerate(fixed.masks if fixed else ()):
            add_to_halos(self._tiles.load_points(tile_index)[mask], 0)
        return self._store_subset(spacing, iter_masks())

    def merge_subsets(self, base: _Subset, extra: _Subset, max_size: int) -> _Subset:
        """Return `base` with all of `extra`, or with a random sample of it that brings the size to `max_size`."""
        rng = np.random.default_rng(0)
        counts = rng.multivariate_hypergeometric(extra.tile_counts, min(extra.size, max_size - base.size))

        def merge_masks(base_mask: np.ndarray, extra_mask: np.ndarray, extra_count: int) -> np.ndarray:
            mask = base_mask.copy()
            mask[rng.choice(np.flatnonzero(extra_mask), extra_count, replace=False)] = True
            return mask

        return self._store_subset(
            extra.spacing, map(merge_masks, base.masks, extra.masks, counts.tolist(), strict=True)
        )

    def _store_subset(self, spacing: float, masks: Iterator[np.ndarray]) -> _Subset:
        stored_masks, tile_counts = DiskList[np.ndarray](self._temporary_store), []
        for mask in masks:
            stored_masks.append(mask)
            tile_counts.append(np.count_nonzero(mask))
        return _Subset(spacing, stored_masks, np.array(tile_counts))


def _select_by_count(sampler: _TiledSampler, tiles: PositionTiles, point_count: int) -> _Subset:
    """Return `point_count` evenly spaced points, or all unique points if there are fewer."""
    if point_count >= tiles.count_unique_points():
        return sampler.select_by_spacing(_MIN_SPACING)
    points = tiles.sample
    sparse_points = points[np.random.default_rng(0).permutation(len(points))[: point_count + 1]]
    spacing = estimate_nearest_neighbor_spacing(sparse_points) * math.sqrt(len(sparse_points) / point_count)
    subset = _search_spacing(sampler, _DISK_TO_NEAREST_NEIGHBOR_SPACING * spacing or 1.0, point_count)
    # Adding points at a smaller spacing opens no gap, as removing points from a larger subset would.
    factor = _REFINEMENT_FACTOR
    while subset.size < point_count and subset.spacing > _MIN_SPACING:
        extra = sampler.select_by_spacing(max(subset.spacing * factor, _MIN_SPACING), subset)
        subset, factor = sampler.merge_subsets(subset, extra, point_count), factor**1.5
    return subset


def _search_spacing(sampler: _TiledSampler, spacing: float, max_size: int) -> _Subset:
    """Return a maximal subset with nearly `max_size` points, by the secant method from `spacing` on a log scale."""
    tolerance = max(_COUNT_TOLERANCE * max_size, math.sqrt(max_size) / 2)
    target_size = max_size - tolerance / 2
    dense = sparse = None
    pass_index = 0
    while True:
        subset = sampler.select_by_spacing(spacing)
        dense, sparse = (dense, subset) if subset.size <= max_size else (subset, sparse)
        if sparse and (sparse.size >= max_size - tolerance or pass_index + 1 >= _MAX_SEARCH_PASSES):
            return sparse
        if dense and sparse:
            fraction = math.log(dense.size / target_size) / math.log(dense.size / sparse.size)
            spacing = dense.spacing * (sparse.spacing / dense.spacing) ** min(max(fraction, 0.02), 0.98)
        else:
            # On a surface, the size falls with the square of the spacing. The step grows until it brackets the target.
            log_step = math.log(subset.size / target_size) / 2 * 1.5**pass_index
            spacing = max(spacing * math.exp(min(max(log_step, -_MAX_LOG_STEP), _MAX_LOG_STEP)), _MIN_SPACING)
        pass_index += 1
