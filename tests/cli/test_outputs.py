"""Output paths, output formats and overwrite protection."""

import io
import os
import sys
import threading
from pathlib import Path

import pytest
from cli.harness import fake_denoise, is_fake_denoised, read_all_files, write_scan

import pcclean

pytestmark = pytest.mark.usefixtures("network_calls")


@pytest.mark.parametrize(
    ("line", "output", "format"),
    [
        ("denoise in/scan.ply", "in/scan_denoised.ply", "ply"),
        ("upsample in/scan.ply", "in/scan_upsampled.ply", "ply"),
        ("denoise in/scan.ply -o other.laz", "other.laz", "laz"),
        ("denoise in/scan.ply -o new/deep/", "new/deep/scan_denoised.ply", "ply"),
        ("denoise in/scan.ply -o new/other.xyz", "new/other.xyz", "xyz"),
        ("denoise in/scan.ply -o .", "scan_denoised.ply", "ply"),
        ("denoise in/scan.ply --format LAS", "in/scan_denoised.las", "las"),
        ("denoise in/scan.ply -o other.dat --format ply", "other.dat", "ply"),
    ],
)
def test_output_path_and_format_follow_options(run_cli, line, output, format):
    write_scan("in/scan.ply")
    result = run_cli(line)
    assert set(read_all_files()) == {"in/scan.ply", output}
    assert pcclean.read(output).header.format == format
    assert is_fake_denoised("in/scan.ply", output)
    assert result.stdout == ""
    assert result.stderr.endswith(f"wrote {output}\n")


@pytest.mark.parametrize("name", ["scan.ply", "scan.las", "scan.laz", "scan.xyz", "scan.csv"])
@pytest.mark.parametrize("line", ["denoise", "denoise -", "denoise - -o -"])
def test_piped_output_keeps_input_format(run_cli, name, line):
    piped = run_cli(line, stdin=write_scan(name).read_bytes())
    assert set(read_all_files()) == {name}
    run_cli("denoise", name, "-o", f"from_file{name}")
    assert piped.stdout_bytes == Path(f"from_file{name}").read_bytes()


def test_piped_output_converts_format(run_cli):
    write_scan("scan.xyz")
    data = run_cli("denoise scan.xyz -o - --format laz").stdout_bytes
    assert pcclean.read(io.BytesIO(data)).header.format == "laz"
    run_cli("denoise -o back.ply", stdin=data)
    assert len(pcclean.read("back.ply")) == 500


def test_named_pipe_is_read_like_stdin(run_cli):
    data = write_scan("scan.ply").read_bytes()
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[data], daemon=True).start()
    assert is_fake_denoised("scan.ply", io.BytesIO(run_cli("denoise pipe").stdout_bytes))


def test_existing_output_is_rejected_before_processing(run_cli, network_calls):
    write_scan("scan.ply")
    Path("scan_denoised.ply").write_text("existing content")
    result = run_cli("denoise scan.ply", status=1)
    assert result.stderr == "error: scan_denoised.ply: already exists: add --overwrite to replace it\n"
    assert network_calls == []
    assert Path("scan_denoised.ply").read_text() == "existing content"
    run_cli("denoise scan.ply --overwrite")
    assert is_fake_denoised("scan.ply", "scan_denoised.ply")


def test_output_created_during_processing_is_preserved(run_cli, monkeypatch):
    def clean(cloud, **kwargs):
        Path("scan_denoised.ply").write_text("existing content")
        return fake_denoise(cloud, **kwargs)

    monkeypatch.setitem(vars(pcclean), "denoise", clean)
    run_cli("denoise", write_scan("scan.ply"), status=1)
    assert Path("scan_denoised.ply").read_text() == "existing content"


@pytest.mark.parametrize(
    "line",
    [
        "denoise scan.csv -o scan.csv",
        "denoise scan.csv -o ./sub/../scan.csv",
        "denoise scan.csv -o link.csv",
        "denoise link.csv -o scan.csv",
        "denoise scan.csv --report scan.csv",
        "denoise sub/other.ply -o scan.csv --reference scan.csv",
        "denoise sub/other.ply -o scan.csv --weights scan.csv",
        "denoise . -o out/ --report scan.csv",
        "metrics scan.csv --report scan.csv",
        "metrics sub/other.ply --reference scan.csv --report link.csv",
    ],
)
def test_overwrite_never_replaces_an_input(run_cli, network_calls, line):
    write_scan("scan.csv")
    write_scan("sub/other.ply")
    Path("link.csv").symlink_to("scan.csv")
    before = read_all_files()
    assert "also an input" in run_cli(line, "--overwrite", status=1).stderr
    assert read_all_files() == before
    assert network_calls == []


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("denoise a.ply b.ply -o out.ply", "2 inputs cannot be written to one file"),
        ("denoise a.ply b.ply -o -", "accepts only one cloud"),
        ("denoise a.ply -o - --json", "cannot share standard output"),
        ("denoise --json", "cannot share standard output"),
        ("denoise -o out/", "no file name"),
        ("denoise a.ply -o out", "-o out/"),
        ("denoise a.ply -o ''", "empty"),
        ("denoise ''", "empty"),
        ("denoise a.ply -o out.obj", "names no format"),
        ("denoise a.ply -o out.copc.laz --format laz", "contradicts"),
        ("denoise a.ply --format dwg", "unknown format"),
        ("denoise a.ply --format las -o out.ply", "contradicts"),
        ("denoise a.ply --overwrite --skip-existing", "not both"),
        ("denoise a.ply --report out.pdf", ".html"),
        ("denoise a.ply -o out.csv --report ./out.csv", "both the report and an output cloud"),
        ("denoise a.ply --strength 2", "--strength"),
        ("denoise a.ply --max-move -1", "--max-move"),
        ("denoise a.ply --max-move nan", "--max-move"),
        ("denoise a.ply --classes ground", "--classes"),
        ("denoise a.ply --classes 2,300", "--classes"),
        ("denoise a.ply --jobs 0", "--jobs"),
        ("denoise a.ply --model other", "--model"),
        ("denoise a.ply --model ounet --fast", "--fast requires --model pd-refiner"),
        ("upsample a.ply --ratio 0", "ratio"),
        ("upsample a.ply --ratio nan", "ratio"),
        ("upsample a.ply --ratio 1000000", "ratio must be > 0 and <= 10,000"),
        ("upsample a.ply --points 1000000000000", "points must be an integer"),
        ("upsample a.ply --ratio 2 --points 100", "not both"),
        ("upsample a.ply --ratio 2 --spacing 1", "specify --ratio or --spacing, not both"),
        ("upsample a.ply --spacing -1", "--spacing must be"),
        ("upsample a.ply --outliers flag", "--outliers"),
        ("denoise a.ply - --mosaic", "--mosaic requires files"),
        ("downsample a.ply", "specify --spacing or --points"),
        ("downsample a.ply --spacing inf", "--spacing must be"),
        ("downsample a.ply --points 0", "--points must be"),
        ("downsample a.ply --points 1.5", "--points"),
        ("denoise a.ply --viewpoint 1,2", "--viewpoint must be three"),
        ("denoise a.ply --viewpoint 1,2,nan", "--viewpoint must be three"),
        ("denoise a.ply --outlier-threshold 1.1", "--outlier-threshold must be from 0 to 1"),
        ("denoise a.ply --noise-scale 0", "--noise-scale must be"),
        ("denoise a.ply --normals flip", "--normals"),
        ("denoise a.ply --coordinates utm", "--coordinates"),
        ("info a.ply --columns 1,2", "columns must be"),
        ("info a.ply --input-format doc", "unknown format"),
        ("metrics a.ply --normalize sphere", "requires --reference"),
    ],
)
def test_invalid_usage_is_rejected_before_processing(run_cli, network_calls, line, expected_message):
    write_scan("a.ply")
    write_scan("b.ply")
    result = run_cli(line, status=2)
    (error_line,) = result.stderr.splitlines()
    assert expected_message in error_line
    assert result.stdout == ""
    assert network_calls == []
    assert sorted(path.name for path in Path().iterdir()) == ["a.ply", "b.ply"]


def test_output_below_regular_file_is_rejected_before_processing(run_cli, network_calls):
    write_scan("a.ply")
    assert "is not a directory" in run_cli("denoise a.ply -o a.ply/out.ply", status=1).stderr
    assert network_calls == []


def test_missing_output_extra_is_detected_before_cleaning(run_cli, network_calls, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypcd4", None)
    monkeypatch.delitem(sys.modules, "pcclean.formats.pcd", raising=False)
    assert "pip install" in run_cli("denoise -o a.pcd", write_scan("a.ply"), status=1).stderr
    assert [call[0] for call in network_calls] == ["load"]
