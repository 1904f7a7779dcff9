"""The messages of `denoise` and `upsample`: the summary line, warnings, tables, JSON and reports."""

import csv
import json
import logging
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trimesh
from cli.harness import FAKE_DISPLACEMENT, fake_denoise, is_fake_denoised, read_all_files, write_scan

import pcclean
from pcclean.cli.terminal import print_json
from pcclean.cloud import PointCloud

pytestmark = pytest.mark.usefixtures("network_calls")


def test_summary_lists_counts_displacement_outliers_and_output(run_cli, monkeypatch):
    monkeypatch.setattr(
        "pcclean.cli.batch.evaluation.summarize_run", lambda *_, **__: pytest.fail("no option requested metrics")
    )
    assert re.fullmatch(
        r"a\.ply: denoised 1,200 points in [\d.]+ s; displacement 0\.25 \(median\), 0\.25 \(max\); "
        r"2 outliers kept \(--outliers remove drops them\); wrote a_denoised\.ply\n",
        run_cli("denoise", write_scan("a.ply", count=1200)).stderr,
    )


def test_quiet_prints_nothing(run_cli):
    assert run_cli("denoise --quiet --report metrics.json", write_scan("a.ply"), write_scan("b.ply")).output == ""


def test_quiet_prints_warning_about_omitted_field(run_cli):
    pcclean.write(PointCloud(np.eye(3), {"name": np.array(["a", "b", "c"])}), "a.csv")
    (line,) = run_cli("denoise a.csv -o a.las --quiet").stderr.splitlines()
    assert re.match(r"a\.csv: note: .*\bname\b", line)


@pytest.mark.parametrize(("option", "expected_lines"), [("", ["note: the GPU is too old"]), ("--quiet", [])])
def test_logged_warning_is_printed_as_note(run_cli, monkeypatch, option, expected_lines):
    warn = logging.getLogger("pcclean").warning
    monkeypatch.setattr("pcclean.networks.weights.load_network", lambda *_: warn("the GPU is too old"))
    assert run_cli(f"denoise {option}", write_scan("a.ply")).stderr.splitlines()[:1] == expected_lines


def test_summary_states_noise_scale(run_cli, monkeypatch):
    def clean(cloud, *, on_done, **kwargs):
        return fake_denoise(cloud, on_done=lambda outcome: on_done(replace(outcome, noise_scale=0.012345)), **kwargs)

    monkeypatch.setitem(vars(pcclean), "denoise", clean)
    assert "; noise scale 0.0123; " in run_cli("denoise", write_scan("a.ply")).stderr


def test_json_has_null_for_non_finite_numbers(capsys):
    print_json({"a": np.float64("nan"), "b": {"c": [1.5, -np.inf], "d": "NaN"}})
    assert capsys.readouterr().out == '{"a": null, "b": {"c": [1.5, null], "d": "NaN"}}\n'


def test_warning_names_data_omitted_from_output(run_cli):
    trimesh.creation.icosphere().export("a.ply")
    result = run_cli("denoise a.ply -o a.xyz --json")
    (note,) = [note for note in json.loads(result.stdout)["notes"] if "face" in note]
    assert f"a.ply: note: {note}\n" in result.stderr


def test_json_contains_before_and_after_metrics(run_cli):
    write_scan("a.ply")
    record = json.loads(run_cli("denoise a.ply --reference a.ply --json").stdout)
    assert (record["input"], record["output"], record["outliers"]) == ("a.ply", "a_denoised.ply", 2)
    assert record["displacement"]["median"] == FAKE_DISPLACEMENT
    assert record["before"]["hausdorff"] == 0
    assert record["after"]["hausdorff"] == pytest.approx(FAKE_DISPLACEMENT, rel=0.01)


def test_reference_table_goes_to_stderr(run_cli):
    data = write_scan("a.xyz").read_bytes()
    result = run_cli("denoise --reference a.xyz", stdin=data)
    assert "Chamfer" in result.stderr
    assert result.stdout_bytes == run_cli("denoise", stdin=data).stdout_bytes


def test_report_has_one_row_per_cleaned_input(run_cli):
    Path("bad.ply").write_text("no cloud")
    run_cli(
        "denoise --report reports/site.csv", write_scan("a.ply"), "bad.ply", write_scan("b.ply", count=600), status=1
    )
    rows = csv.DictReader(Path("reports/site.csv").read_text().splitlines())
    assert [(row["input"], row["after.points"]) for row in rows] == [("a.ply", "500"), ("b.ply", "600")]


def test_html_report_supports_piped_input(run_cli):
    run_cli("denoise --report report.html", stdin=write_scan("a.ply").read_bytes())
    assert "standard input" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("--report old.csv", "old.csv: already exists"),
        ("--report old.csv --skip-existing", "old.csv: already exists: choose another --report path"),
        ("--reference missing.ply", "missing.ply: "),
        ("--mesh a.ply", "a.ply: "),
    ],
)
def test_invalid_report_or_ground_truth_fails_before_processing(run_cli, network_calls, option, expected_message):
    write_scan("a.ply")
    Path("old.csv").write_text("existing content")
    before = read_all_files()
    (line,) = run_cli(f"denoise a.ply {option}", status=1).stderr.splitlines()
    assert line.startswith(f"error: {expected_message}")
    assert (network_calls, read_all_files()) == ([], before)


def test_output_survives_evaluation_failure(run_cli, monkeypatch):
    def summarize(*arguments, **kwargs):
        raise MemoryError

    monkeypatch.setattr("pcclean.cli.batch.evaluation.summarize_run", summarize)
    result = run_cli("denoise --json", write_scan("a.ply"), status=1)
    assert "a_denoised.ply: written, but not measured: out of memory" in result.stderr
    assert is_fake_denoised("a.ply", "a_denoised.ply")


@pytest.mark.parametrize(
    ("stem", "displayed"),
    [
        ("[bold red]Höhe 点群 :smile:", "[bold red]Höhe 点群 :smile:"),
        ("two\nlines\x1b[2J", r"two\nlines\x1b[2J"),
        (os.fsdecode(b"H\xf6he"), r"H\udcf6he"),
    ],
    ids=["markup", "control characters", "not UTF-8"],
)
def test_file_names_are_printed_literally(run_cli, stem, displayed):
    path = write_scan(f"{stem}.ply")
    result = run_cli("denoise --json", path, "--reference", path, "-o", f"{stem}/", "--report", f"{stem}.json")
    assert result.stderr.splitlines()[-2].startswith(f"{displayed}.ply: denoised")
    assert is_fake_denoised(path, json.loads(result.stdout)["output"])
    assert run_cli("info", path).stdout.startswith(f"{displayed}.ply\n")
