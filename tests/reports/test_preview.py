from base64 import b64decode

import numpy as np
import pytest
from reports.helpers import build_tiled_index, decode_panel, parse_previews, write_report
from tiling.scenes import make_noisy_plane

from pcclean.outcome import Outcome


def test_preview_colors_points_by_error(tmp_path, denoise_run, square_mesh):
    entry = ("a", {}, denoise_run.before, denoise_run.after, [denoise_run.outcome])
    (preview,) = parse_previews(write_report(tmp_path / "report.html", entry, mesh=square_mesh))
    assert list(preview["scales"]) == ["Error", "Displacement", "Spacing"]
    for panel_index in (0, 1):
        positions, errors = decode_panel(preview, "whole", panel_index, "Error")
        heights = np.abs(positions[:, 2] - np.median(positions[:, 2]))
        assert len(positions) == 3600
        np.testing.assert_allclose(errors, heights.clip(0, preview["scales"]["Error"]["maxValue"]), atol=0.03)
    assert np.sum(preview["scales"]["Error"]["histograms"], axis=1) == pytest.approx([1, 1], abs=1e-3)
    assert sum(b64decode(preview["whole"]["clouds"][0]["outliers"])) == 7


@pytest.mark.parametrize(("first_kept_row", "expected_counts"), [(0, [7, 7]), (7, [7, 0])])
def test_preview_marks_kept_outliers_in_both_panels(tmp_path, denoise_run, first_kept_row, expected_counts):
    after = np.where(denoise_run.outcome.outliers[:, None], denoise_run.before, denoise_run.after)
    entry = ("a", {}, denoise_run.before, after[first_kept_row:][::-1], [denoise_run.outcome])
    (preview,) = parse_previews(write_report(tmp_path / "report.html", entry))
    assert [sum(b64decode(cloud["outliers"])) for cloud in preview["whole"]["clouds"]] == expected_counts


@pytest.mark.parametrize("remove_outliers", [False, True])
def test_preview_maps_denoised_points_to_input_displacements(tmp_path, denoise_run, remove_outliers):
    before = denoise_run.clean + np.random.default_rng(0).normal(0, 1, denoise_run.clean.shape)
    outcome = Outcome(np.linalg.norm(before - denoise_run.clean, axis=1), denoise_run.outcome.outliers, "cpu")
    after = denoise_run.clean[~outcome.outliers] if remove_outliers else denoise_run.clean
    (preview,) = parse_previews(write_report(tmp_path / "report.html", ("a", {}, before, after, [outcome])))
    assert np.median(decode_panel(preview, "whole", 1, "Displacement")[1]) == pytest.approx(
        np.median(outcome.moved), 0.02
    )


def test_preview_reference_panel_shows_holes(tmp_path, denoise_run):
    incomplete = denoise_run.clean[np.linalg.norm(denoise_run.clean - [30, 30, 0], axis=1) > 8]
    (preview,) = parse_previews(
        write_report(tmp_path / "report.html", ("a", {}, incomplete), reference=denoise_run.clean)
    )
    assert [panel["title"] for panel in preview["panels"]] == ["Cloud", "Reference"]
    assert not decode_panel(preview, "whole", 0, "Error")[1].any()
    assert np.count_nonzero(decode_panel(preview, "whole", 1, "Error")[1]) == len(denoise_run.clean) - len(incomplete)


def test_preview_of_tiled_cloud_has_full_density_close_up_and_displacements(tmp_path):
    points = make_noisy_plane(60_000)
    heights, is_outlier = np.abs(points[:, 2]), np.arange(len(points)) % 100 == 0
    outcomes = [Outcome(*chunk, "cpu") for chunk in zip(np.split(heights, 3), np.split(is_outlier, 3), strict=True)]
    before, after = build_tiled_index(points), build_tiled_index(points[~is_outlier] * (1, 1, 0))
    (preview,) = parse_previews(write_report(tmp_path / "report.html", ("a", {}, before, after, outcomes)))
    assert [panel["pointCount"] for panel in preview["panels"]] == [60_000, 59_400]
    positions, displacements = decode_panel(preview, "closeUp", 1, "Displacement")
    assert len(positions) == pytest.approx(12_000, rel=0.05)
    assert np.median(displacements) == pytest.approx(np.median(heights), rel=0.05)
