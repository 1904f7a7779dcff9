import numpy as np
import pytest
from PIL import Image

from pcclean.errors import InputError
from pcclean.reports.camera import View
from pcclean.reports.picture import draw_clouds, render_points

TOP_VIEW = View(np.array([30.0, 30, 0]), np.eye(3), 25, 25, 100)


def render_grayscale(points, view=TOP_VIEW):
    return render_points(points, view, 200, 200).min(axis=2)


def test_render_points_shows_noise_as_speckle(denoise_run):
    assert render_grayscale(denoise_run.before).std() > 4 * render_grayscale(denoise_run.after).std()


def test_render_points_shows_background_only_in_hole(denoise_run):
    image = render_grayscale(denoise_run.clean[np.linalg.norm(denoise_run.clean - [40, 45, 0], axis=1) > 4])
    rows, columns = np.nonzero(image == 255)
    assert len(rows) > 400
    assert np.hypot(rows - 40, columns - 140).max() < 20


def test_render_points_occludes_distant_points(denoise_run):
    occluded = denoise_run.before - [0, 0, 20]
    np.testing.assert_array_equal(
        render_grayscale(np.vstack([occluded, denoise_run.clean])), render_grayscale(denoise_run.clean)
    )


def test_render_points_clips_cross_section_to_thickness(denoise_run):
    axes = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])
    slope = denoise_run.clean + (denoise_run.clean[:, 1:2] - 30) * [0, 0, 1]
    rows, _ = np.nonzero(render_grayscale(slope, View(TOP_VIEW.center, axes, 25, 25, 100, thickness=2)) < 255)
    assert set(rows) == {98, 102}


def test_draw_clouds_has_one_column_per_panel(tmp_path, denoise_run):
    draw_clouds(
        {"Before": denoise_run.before, "After": denoise_run.after, "": np.empty((0, 3))}, tmp_path / "a.png", width=200
    )
    before, after, empty = np.array_split(np.asarray(Image.open(tmp_path / "a.png").convert("L")), 3, axis=1)
    assert min(np.mean(before < 220), np.mean(after < 220)) > 0.1
    assert np.mean(empty < 220) < 0.02


def test_draw_clouds_draws_or_rejects_degenerate_cloud(tmp_path, degenerate_cloud):
    if np.isfinite(degenerate_cloud).any():
        draw_clouds({"a": degenerate_cloud}, tmp_path / "a.png", rows=("whole", "close_up", "section"), width=100)
        assert Image.open(tmp_path / "a.png").format == "PNG"
    else:
        with pytest.raises(InputError, match="no points"):
            draw_clouds({"a": degenerate_cloud}, tmp_path / "a.png")
