"""Planning uses only paths, so empty files serve as inputs."""

from pathlib import Path

import pytest

from pcclean.cli.batch.inputs import find_inputs
from pcclean.cli.batch.outputs import OutputValidator, plan_jobs
from pcclean.cli.options import InputOptions


@pytest.fixture
def plan_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan_paths(*names, output=None, format=None, skip_existing=False):
        inputs = find_inputs(InputOptions(input_names=list(names)))
        validator = OutputValidator(inputs, [], overwrite=False)
        return plan_jobs(
            inputs, output, suffix="_denoised", format_name=format, validator=validator, skip_existing=skip_existing
        )

    return plan_paths


def touch_files(*names):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    return names


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("site.2024.LAZ", "site.2024_denoised.LAZ"),
        ("tile.copc.laz", "tile_denoised.copc.laz"),
        ("hall.e57", "hall_denoised.e57"),
        ("points", "points_denoised.ply"),
        ("./-", "-_denoised.ply"),
    ],
)
def test_plan_jobs_selects_default_output_name(plan_paths, name, output):
    (job,) = plan_paths(*touch_files(name))
    assert job.is_pending
    assert job.output_path == Path(output)


def test_find_inputs_deduplicates_path_aliases(plan_paths):
    touch_files("site/a.ply")
    Path("alias").symlink_to("site")
    (job,) = plan_paths("site", "site/a.ply", "alias/a.ply", str(Path("site/a.ply").absolute()))
    assert job.is_pending


@pytest.mark.parametrize(
    ("names", "format"),
    [(("a", "a.ply"), None), (("a.copc.laz", "a.laz"), "copc"), (("a.las", "a.ply", "a.xyz"), "laz")],
)
def test_plan_jobs_does_not_skip_colliding_outputs(plan_paths, names, format):
    touch_files(*names, "a_denoised.ply", "a_denoised.laz", "a_denoised.copc.laz")
    assert all("would share" in job.error for job in plan_paths(*names, format=format, skip_existing=True))


def test_plan_jobs_does_not_skip_directory_at_output_path(plan_paths):
    touch_files("a.ply", "a_denoised.ply/notes.txt")
    (job,) = plan_paths("a.ply", skip_existing=True)
    assert job.error == "a_denoised.ply: is a directory"


def test_plan_jobs_isolates_paths_rejected_by_file_system(plan_paths):
    long_name = touch_files("x" * 250 + ".ply")[0]
    Path("loop.ply").symlink_to("loop.ply")
    too_long, loop, valid = plan_paths(long_name, "loop.ply", *touch_files("a.ply"))
    assert "too long" in too_long.error
    assert loop.error.startswith("loop.ply: ")
    assert valid.is_pending


def test_plan_jobs_rejects_symlink_loop_as_output(plan_paths):
    Path("a_denoised.ply").symlink_to("a_denoised.ply")
    (job,) = plan_paths(*touch_files("a.ply"))
    assert "symbolic links" in job.error


def test_plan_jobs_accepts_device_without_extension_or_overwrite(plan_paths):
    (job,) = plan_paths(*touch_files("a.ply"), output="/dev/null")
    assert job.is_pending
