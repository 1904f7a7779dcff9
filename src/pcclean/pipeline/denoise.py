"""Denoise a cloud tile by tile, and write the displaced points back to their rows."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pcclean.attributes.frame import LocalFrame
from pcclean.attributes.outliers import ResultWriter
from pcclean.attributes.selection import select_points
from pcclean.cloud import PointCloud
from pcclean.config import MIN_POINTS, DenoiseConfig
from pcclean.inference.normals.output import write_denoised_normals
from pcclean.inference.normals.plan import NormalPlan, plan_normals
from pcclean.inference.outliers.tile import detect_tile_outliers
from pcclean.outcome import OutcomeCallback, TileResult
from pcclean.pipeline.results import ResultCollector, scatter_to_chunk
from pcclean.pipeline.tiles import RunContext, add_halos
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder
from pcclean.storage.temporary import TemporaryStore
from pcclean.tiling.fields import make_tile_source, map_inference_fields, to_base_header
from pcclean.tiling.store import CloudSample, Tile, TileStore, balance_tile_size

_TOO_FEW_POINTS_WARNING = f"fewer than {MIN_POINTS} unique points define no surface, so no point was displaced"


def denoise_cloud(
    context: RunContext,
    config: DenoiseConfig,
    frame: LocalFrame | None,
    cloud: StoredCloud,
    on_done: OutcomeCallback,
) -> StoredCloud:
    """Return the denoised `cloud`, and call `on_done` with the outcome of each chunk."""

    def make_source(cloud: StoredCloud) -> StoredCloud:
        return make_tile_source(cloud, map_inference_fields(cloud.get_schema()), config.viewpoint, config.classes)

    runner, tiling = context.runner, context.runner.tiling
    chunk_size = None if len(cloud) <= tiling.single_tile_size else tiling.tile_size
    source = make_source(cloud)
    sample = CloudSample(source, select_points, chunk_size)
    plan = None if config.is_detection_only else plan_normals(cloud, sample.points, config.normals)
    with TemporaryStore() as temporary_store, StoredCloudBuilder(in_memory=cloud.is_in_memory) as builder:
        tile_size = balance_tile_size(
            sample.selected_count, tiling.ounet_tile_size if config.model == "ounet" else tiling.tile_size
        )
        tiles = TileStore(sample, temporary_store, tile_size, field_names=source.fields, mapper=runner.map_locally)
        results = ResultCollector(cloud, sample, tiles)
        writer = ResultWriter(
            cloud, config.outliers, with_score=config.outlier_score, with_displacement=config.displacement
        )
        unique_counts, neighbor_warnings = add_halos(tiles, context, config, frame, make_source)
        results.warnings += writer.warnings + neighbor_warnings
        if unique_counts.sum() < MIN_POINTS and not context.neighbors:
            results.warnings.append(_TOO_FEW_POINTS_WARNING)

        process_tile = partial(_denoise_tile, config, plan)
        tasks = (partial(process_tile, tiles.load_tile(index)) for index in range(len(tiles)))
        for tile_index, result in enumerate(runner.run_tasks(tasks, len(tiles), context.progress)):
            results.add_result(tile_index, result)

        removed_indices, offset = [], 0
        for chunk, selected, columns, outcome in results.iter_chunks():
            output = writer.write_chunk(
                write_denoised_normals(
                    _replace_positions(chunk, selected, columns["position"]), selected, columns, results.merger
                ),
                is_outlier=outcome.outliers,
                is_low=scatter_to_chunk(selected, columns.get("is_low_outlier", columns["is_outlier"])),
                scores=scatter_to_chunk(selected, columns.get("outlier_score", columns["is_outlier"])),
                displacements=outcome.moved,
            )
            builder.append(output)
            if writer.drops_rows:
                removed_indices.append(offset + np.flatnonzero(outcome.outliers))
            offset += len(chunk)
            on_done(outcome)

        header = cloud.header
        if header and len(builder) < len(cloud):
            header = header.without_rows(np.concatenate(removed_indices), len(cloud))
        return results.build_output(builder, header)


def _denoise_tile(config: DenoiseConfig, plan: NormalPlan | None, tile: Tile, *model: Any) -> TileResult:
    """Run on `tile` the network and executor in `model`, which is empty for a run that only detects outliers."""
    if config.is_detection_only:
        return detect_tile_outliers(tile, config.outlier_threshold)
    from pcclean.inference.denoise import denoise_tile

    return denoise_tile(tile, config, plan, *model)


def _replace_positions(chunk: PointCloud, selected: np.ndarray, positions: np.ndarray) -> PointCloud:
    """Return `chunk` with `positions` in the rows of the mask `selected`."""
    if len(positions) < len(chunk):
        selected_positions, positions = positions, chunk.positions.copy()
        positions[selected] = selected_positions
    return replace(chunk, positions=positions, header=to_base_header(chunk.header))
