"""Estimate the surface of a tile with any network, under all the safety rules."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pcclean.attributes.selection import find_known_non_surface
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.outliers.tile import build_outlier_columns, score_tile
from pcclean.inference.prediction import Prediction
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.inference.safety.groups import FROZEN, SurfaceGroup, iter_surface_groups, label_surface_groups
from pcclean.inference.safety.plausibility import compute_plausibility, limit_displacements
from pcclean.outcome import Columns, PointClass
from pcclean.tiling.store import Tile

type Predictor = Callable[[SurfaceGroup, PatchExecutor], Prediction]

_MAX_GROUP_SPACING_RATIO = 3.0
"""A group this much sparser than the tile around it is scattered among other points, and defines no surface."""
_MAX_OUTLIER_SPACING_RATIO = 1.25
"""A point of a sparser group may look isolated only because the network did not see the other groups."""
_MIN_RAY_COSINE = 0.5
"""A line of points this close to the normal is one sensor ray in accumulated frames. Any other line is a wire."""


@dataclass(frozen=True)
class TileEstimate:
    prediction: Prediction
    """The unchecked prediction for the tile's N unique points."""
    displacements: Tensor
    """(N, 3) the accepted part of the predicted displacements."""
    weights: Tensor
    """(N,) 1 for a point that is accepted as part of a surface, and 0 for one that stays."""
    outlier_columns: Columns
    """For each row of the tile."""


def estimate_tile(
    tile: Tile, cloud: NormalizedPoints, predict: Predictor, executor: PatchExecutor, outlier_threshold: float
) -> TileEstimate:
    """Call `predict` on each group of `cloud`, the unique points of `tile`, and accept what is plausible."""
    scores, labels = score_tile(tile), label_surface_groups(tile.cloud)
    labels[scores > outlier_threshold] = FROZEN
    prediction = _predict_groups(cloud, list(iter_surface_groups(cloud, tile.cloud, labels)), predict, executor)
    probabilities = prediction.class_probabilities
    outlier_probabilities = cloud.scatter_to_rows(probabilities[:, PointClass.OUTLIER])
    outlier_columns = build_outlier_columns(tile, scores, outlier_threshold, outlier_probabilities)

    point_classes = probabilities.argmax(1)
    is_movable = prediction.normals.any(1) & (point_classes != PointClass.OUTLIER)
    if not is_movable.any():
        return TileEstimate(prediction, torch.zeros_like(cloud.points), is_movable.float(), outlier_columns)
    is_ray = (cloud.line_directions * prediction.normals).sum(1).abs() > _MIN_RAY_COSINE
    is_movable &= (is_ray | ~cloud.line_directions.any(1)) & ~cloud.gather_row_mask(outlier_columns["is_outlier"])
    is_non_surface = (point_classes == PointClass.NON_SURFACE) | cloud.gather_row_mask(
        find_known_non_surface(tile.cloud)
    )

    normals = prediction.normals * is_movable[:, None]
    plausibility = compute_plausibility(cloud.points, cloud.spacing, prediction.displacements, normals, is_non_surface)
    displacements = limit_displacements(prediction.displacements, normals, cloud.spacing, plausibility)
    return TileEstimate(prediction, displacements, plausibility.weights, outlier_columns)


def _predict_groups(
    cloud: NormalizedPoints, groups: list[SurfaceGroup], predict: Predictor, executor: PatchExecutor
) -> Prediction:
    """Call `predict` on each of `groups`, and combine the predictions for their targets."""
    combined = Prediction.create_zeros(cloud)
    bounds = np.cumsum([0, *(len(group.cloud) for group in groups)])
    for group, start, stop in zip(groups, bounds, bounds[1:], strict=False):
        prediction = predict(group, executor.with_progress_range(start / bounds[-1], stop / bounds[-1]))
        spacing_ratios = group.cloud.spacing / cloud.spacing[group.indices]
        is_false_outlier = spacing_ratios > _MAX_OUTLIER_SPACING_RATIO
        is_false_outlier &= prediction.class_probabilities.argmax(1) == PointClass.OUTLIER
        is_kept = group.is_target & (spacing_ratios < _MAX_GROUP_SPACING_RATIO) & ~is_false_outlier
        combined.copy_rows(group.indices, prediction, is_kept)
    return combined
