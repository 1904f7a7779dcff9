"""Combine the results of tiles into outcomes and into the output cloud."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pcclean.cloud import Header, PointCloud
from pcclean.field_names import NORMAL_FIELDS, resolve_field_group
from pcclean.inference.normals.components import ComponentMerger
from pcclean.outcome import Columns, Outcome, TileResult
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder
from pcclean.tiling.fields import MOVABLE_FIELD
from pcclean.tiling.store import CloudSample, TileStore


class ResultCollector:
    """Takes the `TileResult` of every tile in `tiles`, in order, and returns the results chunk by chunk."""

    def __init__(self, source: StoredCloud, sample: CloudSample, tiles: TileStore) -> None:
        """`sample` and `tiles` hold the view of `source` that `make_tile_source` returns."""
        self._source, self._sample, self._tiles = source, sample, tiles
        self._noise_scales: list[float] = []
        self._tolerances: dict[int, float] = {}
        self._devices: set[str] = set()
        self.merger = ComponentMerger()
        self.warnings = _format_exclusion_warnings(sample)

    def add_result(self, tile_index: int, result: TileResult) -> None:
        """Store `result`. For a tile that was added before, keep the earlier columns and replace the tolerance."""
        if tile_index not in self._tolerances:
            self._tiles.store_results(tile_index, result.columns)
            # The scale is 0 for a point that no network saw.
            noise_scales = result.columns.get("noise_scale", np.empty(0))
            if noise_scales.any():
                self._noise_scales.append(float(np.median(noise_scales[noise_scales > 0])))
        self._tolerances[tile_index] = result.tolerance
        self.merger.add_tile(tile_index, result.components)
        self._devices.add(result.device)

    def iter_chunks(self) -> Iterator[tuple[PointCloud, np.ndarray, Columns, Outcome]]:
        """Yield each input chunk, the mask of its selected rows, their result columns, and the chunk's outcome."""
        device = " and ".join(sorted(self._devices))
        noise_scale = float(np.median(self._noise_scales)) if self._noise_scales else None
        chunks = self._sample.split_into_chunks(self._source)
        for chunk, (view, selected, columns) in zip(chunks, self._tiles.iter_results(), strict=True):
            if MOVABLE_FIELD in view.fields:
                # Inference displaces unique positions, which rows of different classes may share.
                is_fixed = ~view.fields[MOVABLE_FIELD][selected]
                columns["position"][is_fixed] = view.positions[selected][is_fixed]
                columns["displacement"][is_fixed] = 0
            displacements = np.where(chunk.valid, scatter_to_chunk(selected, columns["displacement"]), np.nan)
            is_outlier = scatter_to_chunk(selected, columns["is_outlier"])
            outcome = Outcome(displacements, is_outlier, device, tuple(self.warnings), noise_scale)
            yield chunk, selected, columns, outcome

    def build_output(self, builder: StoredCloudBuilder, header: Header | None) -> StoredCloud:
        """Return the cloud in `builder`, with the tiles' median tolerance or the input's, whichever is finer."""
        tolerance = self._source.tolerance
        if tile_tolerances := list(filter(None, self._tolerances.values())):
            tolerance = min(float(np.median(tile_tolerances)), tolerance or np.inf)
        output = builder.build(header, tolerance)
        # Refitted integer normals are float32, which a chunk of unchanged integers promotes to float64.
        normals = {
            name: output.fields[name].astype(np.float32)
            for name in resolve_field_group(NORMAL_FIELDS, self._source.fields)
            if self._source.fields[name].dtype.kind in "iu" and output.fields[name].dtype.kind == "f"
        }
        return replace(output, fields=output.fields | normals)


def scatter_to_chunk(selected: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a row for each element of the mask `selected`: the next of `values` where it is true, otherwise zeros."""
    if len(values) == len(selected):
        return values
    rows = np.zeros_like(values, shape=(len(selected), *values.shape[1:]))
    rows[selected] = values
    return rows


def _format_exclusion_warnings(sample: CloudSample) -> list[str]:
    movable_masks = sample.cloud.fields.get(MOVABLE_FIELD)
    movable_count = sample.selected_count if movable_masks is None else sum(map(np.count_nonzero, movable_masks))
    counts = {
        "rows have non-finite coordinates": len(sample.cloud) - sample.valid_count,
        "points were excluded (classified as noise, withheld or not in classes) and did not move": (
            sample.valid_count - movable_count
        ),
    }
    return [f"{count:,} {message}" for message, count in counts.items() if count]
