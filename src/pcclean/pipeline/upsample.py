"""Upsample a cloud tile by tile to an exact point count or to a spacing."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import torch

from pcclean.attributes.frame import LocalFrame
from pcclean.attributes.selection import select_points
from pcclean.cloud import PointCloud, select_rows
from pcclean.config import DEFAULT_RATIO, MAX_POINTS, MAX_RATIO, MIN_POINTS, TilingConfig, UpsampleConfig
from pcclean.errors import InputError
from pcclean.inference.normals.output import add_estimate_fields, orient_upsampled_normals
from pcclean.inference.normals.plan import plan_normals
from pcclean.inference.upsample.non_surface import make_evenly_spaced_indices
from pcclean.inference.upsample.sampling import apportion_counts
from pcclean.inference.upsample.spacing import estimate_output_count
from pcclean.inference.upsample.tile import upsample_tile
from pcclean.outcome import OutcomeCallback, ProgressCallback, TileResult
from pcclean.pipeline.results import ResultCollector
from pcclean.pipeline.runner import TileRunner
from pcclean.pipeline.tiles import RunContext, add_halos
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder
from pcclean.storage.temporary import TemporaryStore
from pcclean.tiling.fields import make_tile_source, map_all_fields
from pcclean.tiling.store import CloudSample, TileStore, balance_tile_size

_MAX_COUNT_INCREASE = 0.1
"""The fraction by which a tile's count grows to compensate for tiles with no surface, unless that is too little."""


def upsample_cloud(
    context: RunContext,
    config: UpsampleConfig,
    frame: LocalFrame | None,
    cloud: StoredCloud,
    on_done: OutcomeCallback,
) -> StoredCloud:
    """Return the points that `config` requests from `cloud`. Call `on_done` for each input chunk."""

    def make_source(cloud: StoredCloud) -> StoredCloud:
        return make_tile_source(cloud, map_all_fields(cloud.get_schema()), config.viewpoint)

    runner, source = context.runner, make_source(cloud)
    sample, total_count, tile_size = _plan_tiles(source, config, runner.tiling)
    plan = plan_normals(cloud, sample.points, config.normals)
    kept_count = sum(sample.excluded_counts)
    if not config.spacing:
        kept_count = min(kept_count, round(kept_count * total_count / max(sample.valid_count, 1)))

    with TemporaryStore() as temporary_store:
        tiles = TileStore(sample, temporary_store, tile_size, field_names=source.fields, mapper=runner.map_locally)
        unique_counts, neighbor_warnings = add_halos(tiles, context, config, frame, make_source)
        _validate_unique_count(int(unique_counts.sum()), total_count, runner.tiling.single_output_tile_size)
        results = ResultCollector(cloud, sample, tiles)
        results.warnings += neighbor_warnings
        process_tile, tile_names = partial(upsample_tile, config=config, plan=plan), map_all_fields(cloud.get_schema())
        upsampler = _TiledUpsampler(tiles, tile_names, process_tile, runner, results, in_memory=sample.is_single_tile)
        counts = None if config.spacing else _apportion(unique_counts, total_count - kept_count)
        with upsampler.generate_points(counts, context.progress) as builder:
            kept_counts = _apportion(np.array(sample.excluded_counts), kept_count)
            for (chunk, selected, _, outcome), count in zip(results.iter_chunks(), kept_counts.tolist(), strict=True):
                excluded_indices = np.flatnonzero(chunk.valid & ~selected)
                kept = select_rows(chunk, excluded_indices[make_evenly_spaced_indices(len(excluded_indices), count)])
                builder.append(add_estimate_fields(kept) if config.normals == "estimate" else kept)
                on_done(outcome)
            output = results.build_output(builder, cloud.header and cloud.header.with_new_points(len(builder)))
            return orient_upsampled_normals(output, results.merger)


def _plan_tiles(source: StoredCloud, config: UpsampleConfig, tiling: TilingConfig) -> tuple[CloudSample, int, float]:
    """Return the sample of `source`, the output count (an estimate, for `config.spacing`) and the tile size."""
    sample, sparsity = None, 1.0
    if config.spacing:
        sample = CloudSample(source, select_points, tiling.tile_size)
        count, sparsity = estimate_output_count(sample.points.positions[sample.selected_mask], config.spacing)
    else:
        ratio, valid_count = config.ratio or DEFAULT_RATIO, len(source.drop_non_finite())
        count = config.points or round(ratio * valid_count)
        if valid_count >= MIN_POINTS and not count:
            raise InputError(
                f"ratio {ratio:g} of {valid_count:,} points gives no points: use at least {1 / valid_count:.2g}"
            )
    if count > MAX_POINTS:
        described_count = f"about {count:.2g}" if config.spacing else f"{count:,}"
        raise InputError(f"the output would have {described_count} points, and the limit is {MAX_POINTS:,}")

    if len(source) <= tiling.single_tile_size and count <= tiling.single_output_tile_size:
        sample = CloudSample(source, select_points, None)
    sample = sample or CloudSample(source, select_points, tiling.tile_size)
    max_input_size = tiling.output_tile_size * sample.selected_count / max(count, 1) / sparsity
    tile_size = min(tiling.ounet_tile_size, max(max_input_size, 1))
    return sample, round(count), balance_tile_size(sample.selected_count, tile_size)


def _validate_unique_count(unique_count: int, total_count: int, single_output_tile_size: int) -> None:
    """Raise `InputError` if `unique_count` input points are too few to generate `total_count` points from."""
    if unique_count < MIN_POINTS:
        raise InputError(f"upsampling needs at least {MIN_POINTS} unique points, got {unique_count}")
    # Beyond this, one input point could be apportioned more output points than fit in a tile.
    if total_count > max(single_output_tile_size, MAX_RATIO * unique_count):
        raise InputError(
            f"{total_count:,} points are more than {MAX_RATIO:,} for each of {unique_count:,} unique points"
        )


def _apportion(weights: np.ndarray, total_count: int) -> np.ndarray:
    """Return `apportion_counts` for an array of `weights`, which may all be zero if `total_count` is."""
    return apportion_counts(torch.from_numpy(weights), total_count).numpy() if total_count else np.zeros_like(weights)


class _TiledUpsampler:
    """Generates an exact number of points, although only running a tile shows whether it has a surface to sample."""

    def __init__(
        self,
        tiles: TileStore,
        tile_names: dict[str, str],
        process_tile: Callable[..., tuple[PointCloud, TileResult]],
        runner: TileRunner,
        results: ResultCollector,
        *,
        in_memory: bool,
    ) -> None:
        self._tiles, self._runner, self._results, self._in_memory = tiles, runner, results, in_memory
        self._process_tile = process_tile
        self._source_names = {tile_name: name for name, tile_name in tile_names.items()}
        self._generated_counts = np.zeros(len(tiles), np.int64)
        self._has_surface = np.zeros(len(tiles), bool)

    def generate_points(self, counts: np.ndarray | None, progress: ProgressCallback) -> StoredCloudBuilder:
        """Return a builder with `counts.sum()` points in tile order, `counts[i]` from tile i if every tile can.

        If `counts` is None, each tile derives its count from the spacing.
        """
        tile_counts = [None] * len(self._tiles) if counts is None else counts.tolist()
        with StoredCloudBuilder(in_memory=self._in_memory) as builder:
            for points in self._run_tiles(dict(enumerate(tile_counts)), progress):
                builder.append(points)
            tile_indices = np.flatnonzero(self._has_surface)
            if not len(tile_indices):
                raise InputError("every point is an outlier: there is no surface to upsample")
        if counts is None or not (deficit := int(counts.sum()) - len(builder)):
            return builder
        tile_indices = tile_indices[: np.searchsorted(counts[tile_indices].cumsum() * _MAX_COUNT_INCREASE, deficit) + 1]
        new_counts = counts[tile_indices] + _apportion(counts[tile_indices] + 1, deficit)
        with builder.build() as first_pass:
            return self._rerun_tiles(
                first_pass, dict(zip(tile_indices.tolist(), new_counts.tolist(), strict=True)), progress
            )

    def _rerun_tiles(
        self, first_pass: StoredCloud, counts: dict[int, int], progress: ProgressCallback
    ) -> StoredCloudBuilder:
        """Return a builder with the chunks of `first_pass`, in which the tiles keyed in `counts` are regenerated."""
        previous_chunks, new_chunks = first_pass.parts(), self._run_tiles(counts, lambda fraction: progress(1.0))
        with StoredCloudBuilder(in_memory=self._in_memory) as builder:
            for tile_index, previous_count in enumerate(self._generated_counts.tolist()):
                previous = next(previous_chunks) if previous_count else first_pass.get_schema()
                builder.append(next(new_chunks) if tile_index in counts else previous)
            return builder

    def _run_tiles(self, counts: Mapping[int, int | None], progress: ProgressCallback) -> Iterator[PointCloud]:
        """Yield the generated points of each tile in `counts`, which maps a tile index to its requested count."""
        tasks = (partial(self._process_tile, self._tiles.load_tile(index), count) for index, count in counts.items())
        outputs = self._runner.run_tasks(tasks, len(counts), progress)
        for tile_index, (points, result) in zip(counts, outputs, strict=True):
            self._results.add_result(tile_index, result)
            self._generated_counts[tile_index] = len(points)
            self._has_surface[tile_index] = not result.columns["is_outlier"].all()
            fields = {self._source_names.get(name, name): values for name, values in points.fields.items()}
            yield PointCloud(points.positions, fields)
