import json

import numpy as np
from reports.helpers import build_index, measure_run
from rich.console import Console

from pcclean.metrics.statistics import describe_cloud
from pcclean.outcome import Outcome
from pcclean.reports.table import build_table


def render_table(metrics):
    console = Console(width=200, color_system=None)
    with console.capture() as captured:
        console.print(build_table(metrics))
    return captured.get()


def test_degenerate_cloud_metrics_render_as_strict_json_and_table(degenerate_cloud, square_mesh):
    outcome = Outcome(
        np.where(np.isfinite(degenerate_cloud).all(axis=1), 0, np.nan), np.zeros(len(degenerate_cloud), bool), "cpu"
    )
    metrics = measure_run(
        degenerate_cloud, degenerate_cloud, [outcome], reference=build_index(square_mesh.vertices), mesh=square_mesh
    ).metrics
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics
    assert "Points" in render_table(metrics)


def test_build_table_has_before_and_after_columns(denoise_run):
    lines = [line.split() for line in render_table(denoise_run.metrics).splitlines()]
    assert ["Before", "After"] in lines
    assert ["Points", "3,600", "3,600"] in lines
    assert ["P2F", *(f"{denoise_run.metrics[side]['p2f']:.4g}" for side in ("before", "after"))] in lines


def test_build_table_formats_bounds_to_millimeters():
    assert "512345.678, 5648349.895" in render_table(describe_cloud([[512_345.678, 5_648_349.895, 1]]))


def test_build_table_escapes_markup_and_control_characters():
    text = render_table({"fields": ["[/bold]", "[red]x", ":smile:", "a\x1b[2Jb", "[link=x]\udcff.ply"]})
    assert "[/bold], [red]x, :smile:, a\\x1b[2Jb" in text
    assert "[link=x]\\udcff.ply" in text
