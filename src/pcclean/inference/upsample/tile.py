"""Upsample one tile: replace its surfaces with even samples, and add points between its other points."""

from dataclasses import replace

import numpy as np
import torch

from pcclean.attributes.normals import add_normal_fields, replace_normals
from pcclean.attributes.transfer import limit_tolerance_to_spacing, sample_fields
from pcclean.cloud import PointCloud, select_rows
from pcclean.config import UpsampleConfig
from pcclean.field_names import resolve_field_names
from pcclean.geometry.backend import to_numpy
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.normals.plan import NormalPlan
from pcclean.inference.normals.tile import COMPONENT_COLUMN, compute_normal_columns
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.inference.upsample.non_surface import make_evenly_spaced_indices
from pcclean.inference.upsample.reconstruction import Reconstruction, reconstruct_tile
from pcclean.inference.upsample.sampling import apportion_counts
from pcclean.inference.upsample.sources import SurfaceSource, make_non_surface_sources
from pcclean.networks.ounet.model import OUNet
from pcclean.networks.presets import Network
from pcclean.outcome import Columns, PointClass, TileResult
from pcclean.storage.chunked import concatenate_clouds
from pcclean.tiling.fields import VIEWPOINT_FIELD
from pcclean.tiling.store import Tile

_INPUT_POINT_COST = 30
"""The time that an input point takes, relative to an output point."""
_DEFAULT_CONFIG = UpsampleConfig()

type _NewPoints = list[tuple[np.ndarray, np.ndarray]]
"""Positions (M, 3), each with the indices of the points whose fields they take."""


def upsample_tile(
    tile: Tile,
    count: int | None,
    network: Network,
    executor: PatchExecutor,
    *,
    config: UpsampleConfig = _DEFAULT_CONFIG,
    plan: NormalPlan | None = None,
) -> tuple[PointCloud, TileResult]:
    """Return `count` points that replace the core of `tile` (fewer if it has only outliers), and its result.

    If `count` is None, it follows from `config.spacing`.
    """
    assert isinstance(network, OUNet)
    cloud = NormalizedPoints(tile.unique, executor.device)
    fit_time_fraction = _INPUT_POINT_COST / (_INPUT_POINT_COST + (count or len(cloud)) / max(len(cloud), 1))
    reconstruction = reconstruct_tile(tile, cloud, config, network, executor.with_progress_range(0, fit_time_fraction))
    generator = _PointGenerator(tile, cloud, reconstruction, config, executor.with_progress_range(fit_time_fraction, 1))
    kept_indices, new_points = generator.generate_spaced() if count is None else generator.generate_counted(count)

    # A key point is output as it is, so it keeps its position and its normal.
    displacements = cloud.scatter_to_rows(reconstruction.displacements * cloud.unit)
    centers = tile.cloud.positions + displacements * ~_find_key_points(tile.cloud)[:, None]
    source, components = _denoise_source(tile, plan, centers, cloud.scatter_to_rows(reconstruction.normals))
    chunks = [
        _mark_synthetic(PointCloud(positions, sample_fields(select_rows(source, generator.rows[indices]), positions)))
        for positions, indices in new_points
    ]
    output = limit_tolerance_to_spacing(
        concatenate_clouds([*chunks, select_rows(source, generator.rows[kept_indices])])
    )
    columns = {"displacement": np.linalg.norm(displacements, axis=1)} | reconstruction.outlier_columns
    return output, TileResult(tile.drop_halo(columns), output.tolerance, executor.device.type, components=components)


class _PointGenerator:
    """Selects the input points to keep and generates the others. Indices refer to the unique points of the tile."""

    def __init__(
        self,
        tile: Tile,
        cloud: NormalizedPoints,
        reconstruction: Reconstruction,
        config: UpsampleConfig,
        executor: PatchExecutor,
    ) -> None:
        self._spacing, self._executor = config.spacing, executor
        # Of several rows at one position, a core row precedes the halo, and a key point the others.
        is_key, row_count = _find_key_points(tile.cloud), len(tile.cloud)
        ranks = np.arange(row_count) + row_count * (~is_key + 2 * (np.arange(row_count) >= tile.core_count))
        self.rows = to_numpy(cloud.gather_row_minima(ranks)) % max(row_count, 1)
        """The row (N,) of the tile that represents each point."""
        is_core, is_outlier = self.rows < tile.core_count, reconstruction.outlier_columns["is_outlier"][self.rows]
        self._is_key, self._core_count = is_key[self.rows], int(is_core.sum())
        point_classes = to_numpy(reconstruction.point_classes)
        self._is_kept = is_core & ((point_classes != PointClass.SURFACE) | self._is_key)
        if config.outliers == "remove":
            self._is_kept &= ~is_outlier

        masks = torch.from_numpy(np.stack([is_core, self._is_key])).to(executor.device)
        surfaces = (
            SurfaceSource(cloud, indices, surface, masks[0, indices], masks[1, indices], tile.box)
            for indices, surface in reconstruction.surfaces
        )
        self._surfaces = [surface for surface in surfaces if surface.core_count]
        # A point that only the network calls an outlier is a source only if nothing else can supply the count.
        is_linked = point_classes == PointClass.NON_SURFACE
        if not self._surfaces and not (is_linked & is_core).any():
            is_linked = ~is_outlier
        classes = tile.cloud.fields.get("classification")
        self._non_surfaces = make_non_surface_sources(
            tile.cloud.positions[self.rows],
            to_numpy(cloud.spacing) * cloud.unit,
            is_linked,
            is_core,
            None if classes is None else classes[self.rows],
        )

    def generate_counted(self, count: int) -> tuple[np.ndarray, _NewPoints]:
        """Return the indices of the kept points and the new points, which are `count` in all."""
        ratio = count / max(self._core_count, 1)
        keys, others = (np.flatnonzero(self._is_kept & mask) for mask in (self._is_key, ~self._is_key))
        keys = keys[make_evenly_spaced_indices(len(keys), min(len(keys), count))]
        others = others[
            make_evenly_spaced_indices(len(others), min(round(len(others) * min(ratio, 1)), count - len(keys)))
        ]
        kept_indices = np.concatenate([keys, others])

        masks = [source.is_linked_core for source in self._non_surfaces]
        if not self._surfaces and not any(mask.any() for mask in masks):
            masks = [source.is_core for source in self._non_surfaces]
        # A non-surface point is itself part of the output, while a surface point is replaced.
        weights = [surface.core_count * ratio for surface in self._surfaces]
        weights += [np.count_nonzero(mask) * max(ratio - 1, 1e-9) for mask in masks]
        if not sum(weights):
            return kept_indices, []
        counts = apportion_counts(torch.from_numpy(np.array(weights)), count - len(kept_indices)).tolist()
        return kept_indices, self._sample_surfaces(counts[: len(self._surfaces)]) + [
            (source.interpolator.interpolate_points(mask, point_count), source.indices)
            for source, mask, point_count in zip(self._non_surfaces, masks, counts[len(self._surfaces) :], strict=True)
            if point_count
        ]

    def generate_spaced(self) -> tuple[np.ndarray, _NewPoints]:
        """Return the indices of the kept points and the new points, which are `config.spacing` apart."""
        assert self._spacing
        new_points = self._sample_surfaces([surface.calibrate_count(self._spacing) for surface in self._surfaces])
        is_kept = self._is_kept.copy()
        for source in self._non_surfaces:
            is_selected, positions = source.interpolator.resample_links(source.is_core, self._spacing)
            is_kept[source.indices] &= is_selected | self._is_key[source.indices]
            new_points.append((positions, source.indices))
        return np.flatnonzero(is_kept), new_points

    def _sample_surfaces(self, counts: list[int]) -> _NewPoints:
        new_points, fractions = [], np.cumsum([0, *counts]) / max(sum(counts), 1)
        for surface, count, start, stop in zip(self._surfaces, counts, fractions, fractions[1:], strict=False):
            if count:
                executor = self._executor.with_progress_range(start, stop)
                positions = surface.generate_points(count, executor, is_uniform=self._spacing is not None)
                new_points.append((positions, surface.indices))
        return new_points


def _denoise_source(
    tile: Tile, plan: NormalPlan | None, centers: np.ndarray, network_normals: np.ndarray
) -> tuple[PointCloud, Columns | None]:
    """Return the rows of `tile` at `centers` (N, 3) with their output fields, and `TileResult.components`."""
    source = PointCloud(
        centers, {name: values for name, values in tile.cloud.fields.items() if name != VIEWPOINT_FIELD}
    )
    if not plan:
        return source, None
    columns, components = compute_normal_columns(tile, plan, centers, network_normals)
    if plan.mode == "estimate":
        source = add_normal_fields(source).with_field(COMPONENT_COLUMN, columns[COMPONENT_COLUMN])
    rows = np.arange(len(source))
    return replace_normals(source, rows, columns["normal"], fill_missing=plan.mode == "estimate"), components


def _get_flag_name(cloud: PointCloud, canonical_name: str) -> str | None:
    name = resolve_field_names(cloud.fields).get(canonical_name)
    return name if name and cloud.fields[name].ndim == 1 and cloud.fields[name].dtype.kind in "biuf" else None


def _find_key_points(cloud: PointCloud) -> np.ndarray:
    name = _get_flag_name(cloud, "key_point")
    return cloud.fields[name] > 0 if name else np.zeros(len(cloud), bool)


def _mark_synthetic(cloud: PointCloud) -> PointCloud:
    """Return the new points `cloud` with the flag `synthetic` set and `key_point` cleared, if it has those fields."""
    flags = {_get_flag_name(cloud, "synthetic"): 1, _get_flag_name(cloud, "key_point"): 0}
    fields = {name: np.full_like(cloud.fields[name], value) for name, value in flags.items() if name}
    return replace(cloud, fields=cloud.fields | fields)
