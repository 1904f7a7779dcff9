"""Select the points that the HTML report shows: a random sample and a full-density close-up of each cloud."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pcclean.geometry.knn import query_knn, query_nearest
from pcclean.geometry.mesh import Mesh
from pcclean.geometry.morton import deduplicate_points, find_unique_indices
from pcclean.geometry.pca import estimate_normals
from pcclean.metrics.change import Change
from pcclean.metrics.chunked_index import ChunkedIndex, gather_rows, select_top_k
from pcclean.metrics.double_walls import DoubleWall
from pcclean.metrics.projection import ProjectedIndex
from pcclean.outcome import Outcome
from pcclean.reports.camera import View, Views, select_views
from pcclean.reports.grid import find_most_changed_area

_CLOSE_UP_BUDGET_FRACTION = 0.4
_CLOSE_UP_POINTS = 12_000
_VIEW_SELECTION_POINTS = 200_000
_HISTOGRAM_BINS = 48
_MAX_ROUNDING_TO_SPACING = 0.1
_SPLAT_NEIGHBORS = 9  # Few, so that noise tilts the splats and shows as speckle.

_ScalarFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps a cloud's row indices (N,) and their positions (N, 3) to one length each (N,)."""


@dataclass(frozen=True, eq=False)
class Scene:
    """What the HTML report draws for one input, all in one frame. Without `after`, a single cloud is measured."""

    before: ProjectedIndex
    after: ProjectedIndex | None = None
    outcomes: Iterable[Outcome] | None = None
    change: Change | None = None
    double_wall: DoubleWall | None = None
    reference: ChunkedIndex | None = None
    mesh: Mesh | None = None

    def find_outliers(self, index: ChunkedIndex, row_indices: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return which of the `points` (N, 3) at `row_indices` of `index`, `before` or `after`, are outliers."""
        if self.outcomes is None or not len(points):
            return np.zeros(len(points), bool)
        if index is self.before:
            return gather_rows((outcome.outliers for outcome in self.outcomes), row_indices)
        # The output may have another row order, but an outlier that was kept is still at its position.
        distances, source_indices = self.before.query_nearest(points)
        is_outlier = self.find_outliers(self.before, source_indices, points)
        spacings = self.before.query_nearest(points[is_outlier], exclude_coincident=True)[0]
        is_outlier[is_outlier] = distances[is_outlier] <= _MAX_ROUNDING_TO_SPACING * spacings
        return is_outlier


@dataclass(frozen=True, eq=False)
class PointSample:
    """Points (N, 3), named scalars (N,) to color them by, and an outlier mask (N,)."""

    points: np.ndarray
    scalars: dict[str, np.ndarray]
    outliers: np.ndarray

    def __getitem__(self, selection: np.ndarray | slice) -> PointSample:
        # Copy, because a view would keep the unselected points in memory.
        scalars = {name: values[selection].copy() for name, values in self.scalars.items()}
        return PointSample(self.points[selection].copy(), scalars, self.outliers[selection].copy())


@dataclass(frozen=True, eq=False)
class _Panel:
    title: str
    point_count: int
    whole: PointSample
    """In random order, so that every prefix is a uniform sample too."""
    close_up: PointSample


@dataclass(frozen=True, eq=False)
class Preview:
    views: Views
    panels: list[_Panel]
    color_scales: dict[str, dict[str, Any]]
    """For each scalar name, the maximum of its color scale and its histograms."""

    def limit_points(self, point_budget: int) -> Preview:
        """Return a preview of at most `point_budget` points, with a sparser sample and a smaller close-up."""
        view = self.views.close_up
        distances = [np.linalg.norm(panel.close_up.points - view.center, axis=1) for panel in self.panels]
        sorted_distances = np.sort(np.concatenate(distances))
        close_up_budget = int(point_budget * _CLOSE_UP_BUDGET_FRACTION)
        radius = sorted_distances[close_up_budget] if len(sorted_distances) > close_up_budget else np.inf
        if 0 < radius < view.radius:
            view = replace(view, radius=radius, half_width=radius, half_height=view.half_height * radius / view.radius)
        points_per_panel = (point_budget - min(close_up_budget, len(sorted_distances))) // len(self.panels)
        panels = [
            replace(panel, whole=panel.whole[:points_per_panel], close_up=panel.close_up[panel_distances < radius])
            for panel, panel_distances in zip(self.panels, distances, strict=True)
        ]
        return Preview(replace(self.views, close_up=view), panels, self.color_scales)


def build_preview(scene: Scene, point_budget: int) -> Preview | None:
    """Return a preview of at most `point_budget` points, or None if `scene.before` has no finite point.

    Without `after`, the second panel is `reference`, colored by its distance to `before`, which reveals holes.
    """
    before, after, outcomes, reference, mesh = scene.before, scene.after, scene.outcomes, scene.reference, scene.mesh
    if not before.valid_count:
        return None
    pairs = scene.change.sample if scene.change else None
    indexes: dict[str, ChunkedIndex] = {"Cloud": before} if after is None else {"Before": before, "After": after}
    functions: dict[str, dict[str, _ScalarFunction]] = {title: {} for title in indexes}
    for title, index in indexes.items():
        if mesh is not None:
            functions[title]["Error"] = lambda _, points: mesh.compute_distances(points)
        elif reference is not None:
            functions[title]["Error"] = partial(_compute_nearest_distances, reference)
        if outcomes is not None:
            functions[title]["Displacement"] = partial(_find_displacements, index, before, outcomes)
        elif pairs:
            positions = pairs.positions if index is before else pairs.positions + pairs.offsets
            functions[title]["Displacement"] = partial(_find_nearest_values, positions, pairs.lengths)
    if after is None and reference is not None:
        indexes["Reference"] = reference
        functions["Reference"] = {"Error": partial(_compute_nearest_distances, before)}

    views = _select_preview_views(before, find_most_changed_area(pairs) if pairs and pairs.offsets.any() else None)
    panels = []
    for title, index in indexes.items():
        functions[title]["Spacing"] = partial(_compute_nearest_distances, index, exclude_coincident=True)
        panels.append(_build_panel(title, index, functions[title], scene, views, point_budget // len(indexes)))
    color_scales = {name: _compute_color_scale(name, panels) for name in panels[0].whole.scalars}
    return Preview(views, panels, color_scales).limit_points(point_budget)


def estimate_splats(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return unit normals (N, 3) and radii (N,) of splats that cover the surface of finite `points`, but not holes."""
    if not len(points):
        return np.empty((0, 3)), np.empty(0)
    points, inverse_indices = deduplicate_points(points)
    radii = 0.52 * query_knn(points, points, _SPLAT_NEIGHBORS)[0][:, -1]
    radii = np.minimum(radii, 1.6 * np.median(radii))
    return estimate_normals(points, _SPLAT_NEIGHBORS)[inverse_indices], radii[inverse_indices]


def _select_preview_views(index: ChunkedIndex, focus: np.ndarray | None) -> Views:
    """Select views; for a tiled cloud, coarsely from a random sample and then exactly from a full-density crop."""
    if index.is_in_memory:
        return select_views(index.sample, focus=focus, close_up_points=_CLOSE_UP_POINTS)

    def select_points(compute_scores: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return gather_rows(index.cloud.positions, select_top_k(index.cloud, compute_scores, _VIEW_SELECTION_POINTS))

    rng = np.random.default_rng(0)
    coarse = select_views(
        select_points(lambda points: rng.random(len(points))), focus=focus, close_up_points=_CLOSE_UP_POINTS // 4
    )
    crop = select_points(lambda points: np.linalg.norm(points - coarse.close_up.center, axis=1))
    fine = select_views(
        crop, towards=coarse.whole.axes[2], up=coarse.vertical, focus=focus, close_up_points=_CLOSE_UP_POINTS
    )
    return replace(fine, whole=coarse.whole)


def _build_panel(
    title: str,
    index: ChunkedIndex,
    scalar_functions: dict[str, _ScalarFunction],
    scene: Scene,
    views: Views,
    max_points: int,
) -> _Panel:
    rng = np.random.default_rng(0)

    def compute_random_scores(points: np.ndarray) -> np.ndarray:
        scores, visible_indices = np.full(len(points), np.inf), views.whole.find_visible_indices(points)
        scores[visible_indices] = rng.random(len(visible_indices))
        return scores

    whole_indices = select_top_k(index.cloud, compute_random_scores, max_points)
    close_up_indices = select_top_k(index.cloud, partial(_compute_visible_distances, views.close_up), max_points)
    row_indices = np.concatenate([whole_indices, close_up_indices])
    points = gather_rows(index.cloud.positions, row_indices)
    scalars = {
        name: function(row_indices, points) if len(points) else np.empty(0)
        for name, function in scalar_functions.items()
    }
    sample = PointSample(points, scalars, scene.find_outliers(index, row_indices, points))
    return _Panel(title, index.valid_count, sample[: len(whole_indices)], sample[len(whole_indices) :])


def _compute_visible_distances(view: View, points: np.ndarray) -> np.ndarray:
    """Return the distances (N,) from `points` to the center of `view`, or infinity for points outside it."""
    distances, visible_indices = np.full(len(points), np.inf), view.find_visible_indices(points)
    distances[visible_indices] = np.linalg.norm(points[visible_indices] - view.center, axis=1)
    return distances


def _compute_nearest_distances(
    index: ChunkedIndex, _row_indices: np.ndarray, points: np.ndarray, *, exclude_coincident: bool = False
) -> np.ndarray:
    return index.query_nearest(points, exclude_coincident=exclude_coincident)[0]


def _find_nearest_values(
    positions: np.ndarray, values: np.ndarray, _row_indices: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Return for each of `points` the element of `values` (N,) at the nearest of `positions` (N, 3)."""
    unique_indices, _ = find_unique_indices(positions)
    return values[unique_indices[query_nearest(positions[unique_indices], points)[1]]]


def _find_displacements(
    index: ChunkedIndex, before: ChunkedIndex, outcomes: Iterable[Outcome], row_indices: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Return the displacement of each denoised point's input row, or of each new point's nearest input point."""

    def gather_displacements(source_indices: np.ndarray) -> np.ndarray:
        return np.nan_to_num(gather_rows((outcome.moved for outcome in outcomes), source_indices))

    if index is before:
        return gather_displacements(row_indices)
    has_all_rows = len(index.cloud) == len(before.cloud)
    if has_all_rows or len(index.cloud) == sum(map(len, _iter_inlier_indices(outcomes))):
        source_indices = row_indices if has_all_rows else gather_rows(_iter_inlier_indices(outcomes), row_indices)
        distances = np.linalg.norm(points - gather_rows(before.cloud.positions, source_indices), axis=1)
        displacements = gather_displacements(source_indices)
        # An upsampled or reordered cloud can have the same row count without any row correspondence.
        if np.isclose(distances, displacements, rtol=0.5, atol=0).mean() > 0.5:
            return displacements
    return gather_displacements(before.query_nearest(points)[1])


def _iter_inlier_indices(outcomes: Iterable[Outcome]) -> Iterator[np.ndarray]:
    offset = 0
    for outcome in outcomes:
        yield offset + np.flatnonzero(~outcome.outliers)
        offset += len(outcome.outliers)


def _compute_color_scale(name: str, panels: list[_Panel]) -> dict[str, Any]:
    """Return one scale of the scalar `name` for all `panels`. A histogram's last bin includes larger values."""
    # The second panel's displacements only repeat those of the first.
    series = [panel.whole.scalars[name] for panel in (panels[:1] if name == "Displacement" else panels)]
    max_value = max(float(np.quantile(values, 0.99)) if len(values) else 0 for values in series) or 1.0
    histograms = [
        np.histogram(values.clip(0, max_value), _HISTOGRAM_BINS, (0, max_value))[0] / max(len(values), 1)
        for values in series
    ]
    return {"maxValue": max_value, "histograms": np.round(histograms, 5).tolist()}
