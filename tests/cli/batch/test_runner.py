"""Batches of several inputs."""

import json
from pathlib import Path

import pytest
from cli.harness import fake_denoise, is_fake_denoised, read_all_files, write_scan

import pcclean
from pcclean.errors import SchedulerError

pytestmark = pytest.mark.usefixtures("network_calls")


def parse_records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_batch_loads_network_once_for_files_and_directories(run_cli, network_calls):
    inputs = [write_scan("one.xyz"), write_scan("site/a.laz"), write_scan("site/b.PLY")]
    Path("site/photo.jpg").write_bytes(b"not a cloud")
    Path("site/._a.laz").write_bytes(b"left by macOS")
    result = run_cli("denoise one.xyz site site/a.laz -o out/")
    for path in inputs:
        assert is_fake_denoised(path, f"out/{path.stem}_denoised{path.suffix}")
    assert [call[0] for call in network_calls] == ["load", "clean", "clean", "clean"]
    assert result.stderr.endswith("3 done, 0 skipped, 0 failed\n")


def test_batch_reports_each_invalid_input_and_continues(run_cli):
    Path("truncated.ply").write_bytes(write_scan("a.ply").read_bytes()[:-100])
    Path("empty").mkdir()
    write_scan("z.ply")
    result = run_cli("denoise a.ply truncated.ply missing.ply empty z.ply --json --quiet", status=1)
    assert [(record["input"], record["status"]) for record in parse_records(result)] == [
        ("a.ply", "done"),
        ("truncated.ply", "failed"),
        ("missing.ply", "failed"),
        ("empty", "failed"),
        ("z.ply", "done"),
    ]
    errors = [record["error"] for record in parse_records(result) if record["status"] == "failed"]
    assert sorted(result.stderr.splitlines()) == sorted(f"error: {error}" for error in errors)
    assert errors[0].count("truncated.ply") == 1
    assert set(read_all_files()) == {"a.ply", "truncated.ply", "z.ply", "a_denoised.ply", "z_denoised.ply"}


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (MemoryError(), "out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 TB"), "out of memory"),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 TB"), "out of memory"),
        (IndexError("two\nlines"), "unexpected IndexError: two lines"),
    ],
)
def test_batch_isolates_cleaning_failure_to_one_input(run_cli, monkeypatch, error, expected_message):
    def clean(cloud, **kwargs):
        if len(cloud) > 500:
            raise error
        return fake_denoise(cloud, **kwargs)

    monkeypatch.setitem(vars(pcclean), "denoise", clean)
    result = run_cli("denoise -q", write_scan("big.ply", count=600), write_scan("small.ply"), status=1)
    assert result.stderr == f"error: big.ply: {expected_message}\n"
    assert set(read_all_files()) == {"big.ply", "small.ply", "small_denoised.ply"}


def test_batch_rejects_all_inputs_with_colliding_output(run_cli):
    inputs = write_scan("monday/scan.ply"), write_scan("tuesday/scan.ply"), write_scan("tuesday/other.ply")
    result = run_cli("denoise monday tuesday -o out/ --overwrite", status=1)
    assert result.stderr.count("would share out/scan_denoised.ply") == 2
    assert set(read_all_files()) == {*map(str, inputs), "out/other_denoised.ply"}


def test_skip_existing_resumes_batch(run_cli, network_calls):
    write_scan("site/a.ply")
    write_scan("site/b.ply")
    Path("site/a_denoised.ply").write_text("from the first run")
    result = run_cli("denoise site --skip-existing --json")
    assert [(record["output"], record["status"]) for record in parse_records(result)] == [
        ("site/a_denoised.ply", "skipped"),
        ("site/b_denoised.ply", "done"),
    ]
    assert Path("site/a_denoised.ply").read_text() == "from the first run"
    network_calls.clear()
    assert "0 done, 2 skipped" in run_cli("denoise --skip-existing", *sorted(read_all_files())).stderr
    assert network_calls == []


def test_batch_excludes_previous_outputs_on_rerun(run_cli):
    write_scan("site/a.ply")
    run_cli("denoise site")
    first = read_all_files()
    assert "already exists" in run_cli("denoise site", status=1).stderr
    assert "1 previous output" in run_cli("denoise site --overwrite").stderr
    assert read_all_files() == first


def test_batch_accepts_directory_of_previous_outputs(run_cli):
    write_scan("clean/a_denoised.ply")
    run_cli("denoise clean")
    assert is_fake_denoised("clean/a_denoised.ply", "clean/a_denoised_denoised.ply")


def test_batch_never_overwrites_input_with_another_output(run_cli):
    write_scan("a.ply")
    named = write_scan("a_denoised.ply", count=600).read_bytes()
    run_cli("denoise a.ply a_denoised.ply --overwrite", status=1)
    assert Path("a_denoised.ply").read_bytes() == named
    assert is_fake_denoised("a_denoised.ply", "a_denoised_denoised.ply")


def test_batch_passes_options_to_api(run_cli, network_calls):
    write_scan("a.ply")
    shared = {"device": "cpu", "weights": Path("custom.safetensors"), "jobs": 3, "scheduler": None}
    shared |= {"normals": "keep", "viewpoint": (-1, 0, 2.5), "outlier_threshold": 0.25, "noise_scale": 0.1}
    shared |= {"coordinates": "linear"}
    line = "a.ply --device cpu --weights custom.safetensors --jobs 3 --normals keep --viewpoint -1,0,2.5"
    line += " --outlier-threshold 0.25 --noise-scale 0.1 --coordinates linear"
    run_cli(
        f"denoise {line} --fast --outliers flag --strength .5 --max-move 2 --classes 2,6 --displacement --outlier-score"
    )
    run_cli(f"upsample {line} --spacing 0.5 --outliers remove")
    denoise_options = {"model": "pd-refiner", "fast": True, "outliers": "flag", "strength": 0.5, "max_move": 2}
    assert network_calls == [
        ("load", "pd-refiner", Path("custom.safetensors"), "cpu", True),
        ("clean", shared | denoise_options | {"classes": (2, 6), "displacement": True, "outlier_score": True}),
        ("load", "ounet", Path("custom.safetensors"), "cpu", False),
        ("clean", shared | {"ratio": None, "points": None, "spacing": 0.5, "outliers": "remove"}),
    ]


def test_lost_scheduler_ends_batch(run_cli, monkeypatch):
    def clean(cloud, **kwargs):
        if len(cloud) > 500:
            raise SchedulerError("the connection was lost")
        return fake_denoise(cloud, **kwargs)

    monkeypatch.setitem(vars(pcclean), "denoise", clean)
    inputs = write_scan("a.ply"), write_scan("b.ply", count=600), write_scan("c.ply")
    result = run_cli("denoise -q --json", *inputs, status=1)
    assert result.stderr == "error: the connection was lost\n"
    assert [record["status"] for record in parse_records(result)] == ["done", "failed"]
    assert set(read_all_files()) == {"a.ply", "b.ply", "c.ply", "a_denoised.ply"}


def test_recursive_mirrors_tree_and_skips_its_own_output_directory(run_cli):
    names = ["a", "day1/a", "day1/north/b", "day2/a"]
    for name in [*names, ".trash/c"]:
        write_scan(f"site/{name}.ply")
    Path("site/day2/cycle").symlink_to("..")
    line = "denoise site --recursive -o site/clean/ --skip-existing --json"
    outputs = [f"site/clean/{name}_denoised.ply" for name in names]
    for status in ("done", "skipped"):
        records = parse_records(run_cli(line))
        assert [(record["output"], record["status"]) for record in records] == [(path, status) for path in outputs]
    assert is_fake_denoised("site/day1/north/b.ply", outputs[2])


def test_subdirectories_are_searched_only_with_recursive(run_cli):
    write_scan("site/day1/a.ply")
    assert "--recursive" in run_cli("info site", status=1).stderr
    assert [record["input"] for record in parse_records(run_cli("info site -r --json"))] == ["site/day1/a.ply"]
    run_cli("denoise site -r")
    assert is_fake_denoised("site/day1/a.ply", "site/day1/a_denoised.ply")
