"""The benchmark and example scripts stay in step with the package, without the `bench` extra or the benchmark data."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import pcclean

ROOT = Path(__file__).parents[1]
# A None entry in sys.modules makes the import fail, also on a machine that has the `bench` extra.
IMPORT_SCRIPT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pymeshlab", "open3d", "CGAL"]))
for path in sys.argv[1:]:
    runpy.run_path(path)
    print(path)
"""


def run_python(*arguments):
    """Run Python in benchmarks/. Scripts need a new process: `formats` and `metrics` also name test packages."""
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT / "benchmarks", text=True)


def test_scripts_import_without_bench_extra():
    paths = [str(path) for directory in ("benchmarks", "examples") for path in (ROOT / directory).glob("*.py")]
    assert str(ROOT / "benchmarks" / "common.py") in paths
    assert run_python("-c", IMPORT_SCRIPT, *paths).splitlines() == paths


def test_run_sections_runs_only_the_named_section():
    output = run_python("formats.py", "speed", "--points", "200", "--repeats", "1")
    header, *rows = (line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| "))
    assert header == ["format", "read file", "read pipe", "write file", "write pipe"]
    assert [row[0] for row in rows] == [
        "binary PLY",
        "LAS",
        "XYZ",
        "CSV",
        "ASCII PLY",
        "LAZ",
        "COPC",
        "binary PCD",
        "E57",
    ]


def test_pictures_renders_one_column_per_cloud(tmp_path):
    points = np.random.default_rng(0).random((500, 3))
    points[0] = np.nan
    input_path, image_path = tmp_path / "scan.ply", tmp_path / "scan.png"
    pcclean.write(points, input_path)
    run_python("pictures.py", input_path, input_path, "--width", "200", "-o", image_path)
    with Image.open(image_path) as image:
        assert image.width // 200 == 2
