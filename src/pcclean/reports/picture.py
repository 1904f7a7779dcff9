"""Render clouds side by side into a PNG, with shading that reveals noise and holes. For the demo and benchmarks."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Literal

import numpy as np

from pcclean.errors import InputError
from pcclean.metrics.chunked_index import CloudLike, as_stored, load_valid_points
from pcclean.reports.camera import View, Views, select_views
from pcclean.reports.preview import estimate_splats
from pcclean.storage.atomic import open_atomic

ViewName = Literal["whole", "close_up", "section"]

_CAPTIONS = {"close_up": "Close-up", "section": "Cross-section"}
_MAX_HEIGHT_TO_WIDTH = {"whole": 1, "close_up": 1, "section": 0.6}
_SUPERSAMPLING = 2
_MAX_SPLAT_RADIUS_PIXELS = 24  # Reached only by clouds of very few points.
_LIGHT_DIRECTION = np.array([-0.42, 0.42, 0.8])
_SHADOW_COLOR = (24, 48, 82)
_HIGHLIGHT_COLOR = (214, 230, 245)
_TEXT_COLOR = (28, 39, 51)
_BACKGROUND_COLOR = (255, 255, 255)


def draw_clouds(
    panels: Mapping[str, CloudLike],
    path: str | PathLike[str],
    *,
    rows: Sequence[ViewName] = ("whole", "section"),
    views: Views | None = None,
    width: int = 520,
) -> None:
    """Write a PNG with a titled column of `width` pixels for each of `panels`, and a row for each view in `rows`.

    All columns use the same `views`, which by default are selected from the first cloud.
    """
    from PIL import Image, ImageDraw, ImageFont

    if not panels or not rows:
        raise InputError("panels and rows must not be empty")
    clouds = {title: load_valid_points(as_stored(cloud)) for title, cloud in panels.items()}
    views = views or select_views(next(iter(clouds.values())))
    row_views: list[View] = [getattr(views, view_name) for view_name in rows]
    heights = [
        round(width * np.clip(view.half_height / view.half_width, 0.3, _MAX_HEIGHT_TO_WIDTH[view_name]))
        for view_name, view in zip(rows, row_views, strict=True)
    ]
    margin = width // 20
    row_offsets = 2 * margin + np.cumsum([0, *heights]) + margin * np.arange(len(rows) + 1)
    image = Image.new("RGB", (len(clouds) * (width + margin) + margin, row_offsets[-1]), _BACKGROUND_COLOR)
    draw = ImageDraw.Draw(image)
    title_font, caption_font = ImageFont.load_default(0.8 * margin), ImageFont.load_default(0.6 * margin)

    for column_index, (title, points) in enumerate(clouds.items()):
        left = margin + column_index * (width + margin)
        draw.text((left + width / 2, margin), title, _TEXT_COLOR, title_font, anchor="mm")
        for view_name, view, top, height in zip(rows, row_views, row_offsets[:-1].tolist(), heights, strict=True):
            pixels = render_points(points, view, width * _SUPERSAMPLING, height * _SUPERSAMPLING)
            image.paste(Image.fromarray(pixels).reduce(_SUPERSAMPLING), (left, top))
            if view_name != "whole":
                draw.rectangle((left, top, left + width, top + height), outline=_HIGHLIGHT_COLOR)
                caption = f"{_CAPTIONS[view_name]}, {width / _compute_pixels_per_unit(view, width, height):.3g} across"
                draw.text((left, top - 3), caption, _TEXT_COLOR, caption_font, anchor="ld")
    with open_atomic(path) as stream:
        image.save(stream, "PNG")


def render_points(points: np.ndarray, view: View, width: int, height: int) -> np.ndarray:
    """Return an RGB image (height, width, 3) of finite `points`: shaded splats, or unshaded dots in a cross-section."""
    scale = _compute_pixels_per_unit(view, width, height)
    projected = view.project_points(points[view.find_visible_indices(points)])
    screen_points = projected * (scale, -scale, -scale) + (width / 2, height / 2, 0)
    if np.isfinite(view.thickness):
        point_indices, _ = _rasterize_splats(screen_points, np.full(len(screen_points), width / 330), width, height)
        return np.where(point_indices[..., None] < 0, _BACKGROUND_COLOR, _SHADOW_COLOR).astype(np.uint8)

    if len(screen_points) > width * height // 4:  # Most points are occluded within their pixel, and need no splat.
        point_indices, _ = _rasterize_splats(screen_points / 2, np.zeros(len(screen_points)), width // 2, height // 2)
        screen_points = screen_points[point_indices[point_indices >= 0]]
    normals, radii = estimate_splats(screen_points)
    point_indices, depths = _rasterize_splats(screen_points, radii.clip(1.5, _MAX_SPLAT_RADIUS_PIXELS), width, height)
    is_covered = point_indices >= 0
    signs = np.where(normals[:, 2:] > 0, -1, 1)
    front_facing_normals = normals * signs * np.array([1, -1, -1])
    brightness = (0.25 + 0.75 * (front_facing_normals @ _LIGHT_DIRECTION).clip(0))[point_indices[is_covered]]
    brightness *= _compute_eye_dome_lighting(depths, step=max(2, width // 400), depth_scale=width / 25)[is_covered]
    colors = np.full((height, width, 3), _BACKGROUND_COLOR, np.uint8)
    colors[is_covered] = _SHADOW_COLOR + brightness[:, None] * np.subtract(_HIGHLIGHT_COLOR, _SHADOW_COLOR)
    return colors


def _compute_pixels_per_unit(view: View, width: int, height: int) -> float:
    return min(width / view.half_width, height / view.half_height) / 2


def _rasterize_splats(points: np.ndarray, radii: np.ndarray, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and depth (height, width) of the nearest splat at each pixel, or -1 and infinity if none.

    `points` (N, 3) and `radii` (N,) are in pixels.
    """
    depth_order = np.argsort(points[:, 2])
    (x, y), radii = np.floor(points[depth_order, :2].T).astype(np.int64), radii[depth_order]
    depth_ranks = np.full(height * width, len(points))
    radius_order = np.argsort(-radii)
    x, y, radii = x[radius_order], y[radius_order], radii[radius_order]
    max_radius = int(radii.max(initial=0))
    for offset_x, offset_y in np.mgrid[-max_radius : max_radius + 1, -max_radius : max_radius + 1].reshape(2, -1).T:
        splat_count = np.count_nonzero(radii >= np.hypot(offset_x, offset_y))
        columns, rows = x[:splat_count] + offset_x, y[:splat_count] + offset_y
        is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        np.minimum.at(depth_ranks, (rows * width + columns)[is_inside], radius_order[:splat_count][is_inside])
    point_indices = np.append(depth_order, -1)[depth_ranks].reshape(height, width)
    return point_indices, np.append(points[:, 2], np.inf)[point_indices]


def _compute_eye_dome_lighting(depths: np.ndarray, step: int, depth_scale: float) -> np.ndarray:
    """Return factors (H, W) that darken each pixel by its depth behind its four neighbors `step` pixels away."""
    padded = np.pad(depths, step, mode="edge")
    finite_depths = np.where(np.isfinite(depths), depths, 0)
    height, width = depths.shape
    offsets = [(0, step), (2 * step, step), (step, 0), (step, 2 * step)]
    occlusion: np.ndarray = np.sum(
        [(finite_depths - padded[y : y + height, x : x + width]).clip(0, depth_scale) for y, x in offsets], 0
    )
    return np.exp(-occlusion / depth_scale)
