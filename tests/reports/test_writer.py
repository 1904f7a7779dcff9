import csv
import json
import os
import re
import shutil
import subprocess
from base64 import b64decode
from html import escape

import numpy as np
import pytest
from reports.helpers import measure_run, parse_previews, parse_sections, write_report

from pcclean.errors import FormatError, InputError
from pcclean.metrics.statistics import describe_cloud
from pcclean.outcome import Outcome
from pcclean.reports.html import MAX_DETAILS, POINT_BUDGET
from pcclean.reports.writer import Report

MARKUP = "</script><img src=x onerror=alert(1)>{{ 7 }}&amp;"


@pytest.fixture
def entry(denoise_run):
    run = denoise_run.before, denoise_run.after, [denoise_run.outcome]
    return "scan.ply", denoise_run.metrics, *run, measure_run(*run).change


def test_report_rejects_unsupported_extension(tmp_path):
    with pytest.raises(InputError, match=r"\.html, \.json, \.csv"):
        Report(tmp_path / "report.pdf")


def test_report_write_failure_raises_format_error(tmp_path):
    with pytest.raises(FormatError):
        Report(tmp_path / "missing" / "report.json").write()


def test_json_report_lists_metrics_per_input(tmp_path, entry, denoise_run):
    text = write_report(tmp_path / "report.JSON", entry, ("b\udcff.ply", {"points": 1}))
    assert json.loads(text) == [{"input": "scan.ply"} | denoise_run.metrics, {"input": "b\udcff.ply", "points": 1}]


def test_csv_report_has_row_per_input_and_escapes_formulas(tmp_path, denoise_run):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a\n=1", 'a";=1']
    metrics = describe_cloud(denoise_run.clean - 1) | {"fields": ["=cmd()", "red"]}
    text = write_report(
        tmp_path / "report.csv", ("empty", describe_cloud(np.empty((0, 3)))), *((name, metrics) for name in names)
    )
    empty, *rows = csv.DictReader(text.splitlines())
    assert [row["input"] for row in rows] == ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "\\t=1", "a\\n=1", 'a";=1']
    assert (rows[0]["fields"], rows[0]["bounds.min.x"], rows[0]["points"]) == ("'=cmd(), red", "-0.5", "3600")
    assert (empty["noise"], empty["bounds.min.x"]) == ("", "")


def test_html_report_is_self_contained_and_escapes_names(tmp_path, denoise_run):
    metrics = denoise_run.metrics | {"notes": [MARKUP], "warnings": [MARKUP], MARKUP: 1}
    html = write_report(tmp_path / "report.html", *[(MARKUP + "\udcff", metrics, denoise_run.before)] * 2)
    assert "<img" not in html
    assert escape(MARKUP) in html
    assert not re.search(r"https?:|url\(|<link|<[^>]+ src=", html)


def test_html_report_accepts_degenerate_cloud(tmp_path, degenerate_cloud, denoise_run):
    outcome = Outcome(np.zeros(len(degenerate_cloud)), np.zeros(len(degenerate_cloud), bool), "cpu")
    single_entry, emptied_entry = (
        ("a", describe_cloud(degenerate_cloud), degenerate_cloud),
        ("b", {}, degenerate_cloud, degenerate_cloud[:0], [outcome]),
    )
    html = write_report(
        tmp_path / "report.html", single_entry, emptied_entry, ("c", {}, denoise_run.clean, degenerate_cloud)
    )
    assert len(parse_previews(html)) == (3 if np.isfinite(degenerate_cloud).any() else 1)
    assert not re.search("NaN|Infinity", json.dumps(parse_previews(html)))


def test_html_report_draws_change_of_degenerate_cloud(tmp_path, degenerate_cloud):
    summary = measure_run(degenerate_cloud, degenerate_cloud + 1)
    entry = ("a", summary.metrics, degenerate_cloud, degenerate_cloud + 1, None, summary.change)
    (section,) = parse_sections(write_report(tmp_path / "report.html", entry))
    assert (section["change"] is not None) == np.isfinite(degenerate_cloud).any()
    json.dumps(section, allow_nan=False)


def test_json_report_replaces_non_finite_values(tmp_path):
    text = write_report(tmp_path / "report.json", ("a", {"chamfer": np.inf, "dz": {"mean": np.nan}}))
    assert json.loads(text) == [{"input": "a", "chamfer": None, "dz": {"mean": None}}]


def test_html_report_ranks_inputs_and_draws_the_worst(tmp_path, denoise_run):
    points = denoise_run.clean[:50]
    entries = [
        (f"tile{index}", describe_cloud(points + np.array([index, 0, 0])) | {"noise": index}, points)
        for index in range(MAX_DETAILS + 3)
    ]
    entries[1][1]["warnings"] = ["double wall: details"]
    html = write_report(tmp_path / "report.html", *entries)
    expected = [1, *range(MAX_DETAILS + 2, 1, -1), 0]
    assert re.findall(r"\.&nbsp;(?:<a [^>]+>)?tile(\d+)", html) == list(map(str, expected))
    assert re.findall(r"<h1>tile(\d+)", html) == list(map(str, expected[:MAX_DETAILS]))
    assert (html.count("<rect "), html.count('class="warned"')) == (len(entries), 1)


def test_html_report_of_large_batch_is_under_ten_megabytes(tmp_path, denoise_run, square_mesh, entry):
    large = square_mesh.sample_points(POINT_BUDGET // 2 + 1000, np.random.default_rng(0))[0]
    first = ("large", denoise_run.metrics, denoise_run.before.repeat(60, axis=0), large)
    remaining_entries = [(f"{'directory/' * 30}{index}.laz", {"points": index}) for index in range(20_000)]
    html = write_report(tmp_path / "report.html", first, entry, *remaining_entries)
    view_clouds = [preview[view]["clouds"] for preview in parse_previews(html) for view in ("whole", "closeUp")]
    assert len(html.encode()) < 10_000_000
    assert sum(len(b64decode(cloud["radii"])) for clouds in view_clouds[:2] for cloud in clouds) <= POINT_BUDGET // 2
    assert "20002 inputs" in html
    assert "the worst 2 inputs in full, and a row for the worst" in html


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_viewer_draws_selected_input_in_browser(tmp_path, entry, denoise_run):
    path = tmp_path / "report.html"
    write_report(path, ("first", {"warnings": ["a warning"]}, denoise_run.clean[:500]), entry)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --virtual-time-budget=3000 --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", f"{path.as_uri()}#input-2"]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    assert page.count("3,600 of 3,600 points shown") == 2
    assert "Displacement: fraction of points" in page
    assert re.search(r"Cross-section <span>[\d.]+ thick, 360 input points", page)
    assert '<article id="input-1" hidden' in page
