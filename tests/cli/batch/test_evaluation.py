"""The metrics describe the files as written, and a resumed batch reports all of them."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from cli.harness import FAKE_DISPLACEMENT, make_sphere, write_scan

import pcclean

pytestmark = pytest.mark.usefixtures("network_calls")


@pytest.mark.parametrize("format_name", ["laz", "copc", "e57", "xyz", "pts", "bin", "npy"])
def test_metrics_after_describe_piped_output(run_cli, format_name):
    result = run_cli(f"denoise -o - --format {format_name} --report report.json", write_scan("a.ply"))
    (record,) = json.loads(Path("report.json").read_text())
    expected = json.loads(run_cli(f"info --json --input-format {format_name}", stdin=result.stdout_bytes).stdout)
    assert all(record["after"][key] == expected[key] for key in ("points", "bounds", "fields", "noise"))
    assert record["dz"]["p05"] == pytest.approx(FAKE_DISPLACEMENT, abs=1e-3)


def test_metrics_after_use_selected_text_columns(run_cli):
    np.savetxt("a.txt", np.tile(make_sphere().positions, 2) * (1, 1, 1, 2, 2, 2), "%.4f")
    record = json.loads(run_cli("denoise a.txt --columns 4,5,6 --json").stdout)
    assert record["displacement"]["max"] == pytest.approx(record["dz"]["mean"])
    assert record["after"]["bounds"]["max"][0] == record["before"]["bounds"]["max"][0]


def test_record_has_settings_and_warnings_are_printed(run_cli):
    result = run_cli("denoise --json --max-move 2 --classes 2,6", write_scan("a.ply"))
    record = json.loads(result.stdout)
    assert [record["settings"][key] for key in ("command", "max_move", "classes")] == ["denoise", 2, [2, 6]]
    assert record["version"] == pcclean.__version__
    assert f"note: {record['warnings'][0]}" in result.stderr


def test_geographic_cloud_is_compared_with_reference_in_meters(run_cli):
    grid = np.mgrid[:20, :20, :1].reshape(3, -1).T * (1e-4, 1e-4, 1) + (10, 0, 0)
    np.savetxt("clean.xyz", grid, "%.8f")
    np.savetxt("a.xyz", grid + np.array([0, 1e-5, 0]), "%.8f")
    record = json.loads(run_cli("metrics a.xyz --reference clean.xyz --coordinates geographic --json").stdout)
    assert (record["hausdorff"], record["unit"]) == (pytest.approx(1.106, abs=1e-3), "metre")


@pytest.mark.parametrize("extension", ["csv", "json", "html"])
def test_resumed_batch_replaces_report_with_one_of_all_inputs(run_cli, network_calls, extension):
    line = f"denoise scans -o clean/ --skip-existing --report report.{extension}"
    for name in "ab":
        write_scan(f"scans/{name}.ply")
        run_cli(line)
    Path("scans/c.ply").write_text("no cloud")
    run_cli(line, status=1)
    assert [call[0] for call in network_calls].count("clean") == 2
    text = Path(f"report.{extension}").read_text()
    if extension == "html":
        assert "3 inputs: 1 failed, 2 with warnings" in text
        assert text.count("<th>command</th><td>denoise</td>") == 2
    elif extension == "json":
        assert [(record["skipped"], record["outliers"]) for record in json.loads(text)] == [(True, 2)] * 2
    else:
        rows = list(csv.DictReader(text.splitlines()))
        assert [(row["outliers"], row["settings.command"]) for row in rows] == [("2", "denoise")] * 2
        assert [float(row["dz.mean"]) for row in rows] == pytest.approx([FAKE_DISPLACEMENT] * 2)


def test_resumed_report_drops_run_metrics_of_replaced_output(run_cli):
    line = "denoise a.ply --skip-existing --report report.json"
    write_scan("a.ply")
    run_cli(line)
    write_scan("a_denoised.ply", count=400)
    run_cli(line)
    (record,) = json.loads(Path("report.json").read_text())
    assert (record["after"]["points"], record["outliers"], "settings" in record) == (400, None, False)


@pytest.mark.parametrize("command", ["info a.xyz", "metrics a.xyz", "metrics b.xyz --reference a.xyz"])
def test_no_data_coordinate_is_rejected_with_its_value(run_cli, command):
    np.savetxt("a.xyz", np.vstack([make_sphere().positions, [0, 0, -1.797e308]]))
    write_scan("b.xyz")
    (line,) = run_cli(command, status=1).stderr.splitlines()
    assert line == "error: a.xyz: a coordinate is too large: its magnitude must be <= 1e+100, got 1.797e+308"


def test_unreadable_existing_output_is_listed_as_failure(run_cli):
    write_scan("a.ply")
    Path("a_denoised.ply").write_text("no cloud")
    result = run_cli("denoise a.ply --skip-existing --report report.html", write_scan("b.ply"))
    assert "skipped, and not measured: a_denoised.ply: " in result.stderr
    assert "2 inputs: 1 failed" in Path("report.html").read_text()
