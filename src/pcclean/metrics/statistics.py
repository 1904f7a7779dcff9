"""The metrics of one cloud, as a JSON-compatible dictionary."""

from typing import Any

import numpy as np

from pcclean.config import CoordinateMode, Normalization
from pcclean.field_names import get_public_field_names
from pcclean.geometry.mesh import Mesh
from pcclean.geometry.noise import estimate_noise
from pcclean.geometry.spacing import compute_spacing_and_evenness
from pcclean.metrics.chunked_index import ChunkedIndex, CloudLike, compute_bounds, gather_rows, iter_valid_chunks
from pcclean.metrics.distances import compare
from pcclean.metrics.double_walls import DoubleWall
from pcclean.metrics.projection import ProjectedIndex, select_frame

Metrics = dict[str, Any]


def describe_cloud(cloud: CloudLike, coordinates: CoordinateMode = "auto") -> Metrics:
    """Return the metrics that need no ground truth, and `warnings` about how they were measured."""
    frame, warnings = select_frame(cloud, coordinates)
    with ProjectedIndex(cloud, frame) as index:
        return evaluate_index(index) | {"warnings": warnings}


def evaluate_index(
    index: ProjectedIndex,
    reference: CloudLike | ChunkedIndex | None = None,
    mesh: Mesh | None = None,
    normalize: Normalization = "none",
) -> Metrics:
    """Return the statistics of `index` and, given a `reference` or `mesh` in its frame, the metrics of `compare`.

    A metric for which the cloud has too few points is None.
    """
    spacing, evenness = compute_spacing_and_evenness(index.sample)
    header = index.source.header
    metrics = {
        "points": len(index.cloud),
        "invalid": len(index.cloud) - index.valid_count,
        "duplicates": index.valid_count - index.unique_count,
        "bounds": _compute_source_bounds(index) if index.valid_count else None,
        "fields": get_public_field_names(index.cloud.fields),
        "crs": header.crs if header else None,
        "unit": index.unit,
        "spacing": spacing,
        "evenness": evenness,
        "noise": estimate_noise(index.sample),
    }
    if reference is not None or mesh is not None:
        metrics |= compare(index, reference, mesh=mesh, normalize=normalize)
    return metrics


def describe_double_wall(index: ProjectedIndex, double_wall: DoubleWall | None) -> Metrics | None:
    """Return the metric `double_wall`, with its position in the file's coordinates."""
    if double_wall is None:
        return None
    (position,) = gather_rows(index.source.positions, np.array([double_wall.row_index])).tolist()
    return {"fraction": double_wall.fraction, "gap": double_wall.gap, "position": position}


def _compute_source_bounds(index: ProjectedIndex) -> dict[str, list[float]]:
    bounds = index.bounds
    if index.frame:
        chunk_bounds = [compute_bounds(positions) for _, positions in iter_valid_chunks(index.source)]
        bounds = compute_bounds(np.concatenate(chunk_bounds))
    return dict(zip(("min", "max"), bounds.tolist(), strict=True))
