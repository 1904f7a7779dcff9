"""The manual matches the product: its examples run as written, and its options, signatures, links and paths exist."""

import gzip
import inspect
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import trimesh
from cli.harness import compute_sphere_error, install_launcher, make_sphere, write_scan
from typer.main import get_command

import pcclean
from pcclean import config
from pcclean.cli.app import app

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(DOCS.glob("*.md")), ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "weights" / "README.md"]
POINT_COUNT = 1000


def read_page(path):
    """Return the text of `path`, which is absolute or relative to docs/."""
    return (DOCS / path).read_text(encoding="utf-8")


def extract_code_blocks(page, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.MULTILINE | re.DOTALL)
    assert blocks
    return blocks


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_page(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def run_shell(script):
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert result.returncode == 0, f"{script}{result.stderr}"


def extract_recipe_steps(heading):
    """Return the code blocks under `heading` in recipes.md."""
    (section,) = [section for section in read_page("recipes.md").split("\n## ") if section.startswith(heading)]
    return re.findall(r"^```\w+\n(.*?)^```", section, re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install_launcher(monkeypatch)


@pytest.fixture
def _example_files():
    for name in ("scan.ply", "scan.xyz", "tile.laz", "scans/north.laz", "scans/south.laz"):
        write_scan(name, count=POINT_COUNT, noise=0.02)
    write_scan("clean.ply", count=POINT_COUNT)
    Path("scan.xyz.gz").write_bytes(gzip.compress(Path("scan.xyz").read_bytes()))
    trimesh.creation.icosphere(3).export("model.obj")


@pytest.mark.usefixtures("_example_files")
def test_shell_examples_run():
    for example in extract_code_blocks("commands.md", "sh"):
        run_shell(example)

    for name in ("scan_denoised.ply", "unpacked.ply", "clean/south_denoised.laz"):
        assert compute_sphere_error(name) < compute_sphere_error("scan.ply")
    assert len(pcclean.read("scan_upsampled.ply")) == 2.5 * POINT_COUNT
    assert len(pcclean.read("dense.laz")) == 5000
    assert 0 < len(pcclean.read("scan_downsampled.ply")) < POINT_COUNT / 2
    assert "displacement" in pcclean.read("checked.laz").fields
    assert len(Path("survey.csv").read_text().splitlines()) == 3


@pytest.mark.usefixtures("_example_files")
def test_python_examples_run():
    namespace = {}
    for example in extract_code_blocks("python.md", "python"):
        exec(example, namespace)
    assert len(pcclean.read("dense.laz")) == 4 * POINT_COUNT
    assert set(pcclean.read("ground.laz").fields["classification"]) == {2}


def make_terrain():
    """Return a noisy plane at a height of 100 m. Its first two points are 20 m below and above it."""
    rng = np.random.default_rng(0)
    positions = np.column_stack([rng.random((3000, 2)) * [40, 20] + [5e5, 4e6], rng.normal(100, 0.05, 3000)])
    positions[:2, 2] = 80, 120
    fields = {name: np.ones(3000, np.uint8) for name in ("classification", "return_number", "number_of_returns")}
    return pcclean.PointCloud(positions.round(3), fields)


def test_terrain_recipe_runs():
    terrain = make_terrain()
    is_west = terrain.positions[:, 0] < 5e5 + 20
    Path("survey").mkdir()
    pcclean.write(terrain.take(is_west), "survey/west.laz")
    pcclean.write(terrain.take(~is_west), "survey/east.laz")
    clean_step, pdal_step = extract_recipe_steps("From a survey")
    run_shell(clean_step)
    heights = np.concatenate([pcclean.read(path).positions[:, 2] for path in Path("clean").iterdir()])
    assert len(heights) > 2990
    assert heights.std() < 0.025
    if not shutil.which("pdal"):
        pytest.skip("the last step needs pdal")
    run_shell(pdal_step)
    run_shell("pdal translate terrain.tif terrain.csv --readers.gdal.header=Z")
    assert pcclean.read("terrain.csv").positions[:, 2] == pytest.approx(100, abs=0.1)


def test_mesh_recipe_runs():
    pcclean.write(10 * make_sphere(3000, noise=0.01).positions, "part.ply")
    trimesh.creation.icosphere(3, radius=10).export("nominal.stl")
    clean_step, open3d_step = extract_recipe_steps("From a scanned part")
    run_shell(clean_step)
    cloud = pcclean.read("part_even.ply")
    normals = np.column_stack([cloud.fields[name] for name in ("nx", "ny", "nz")])
    assert (normals * cloud.positions / 10).sum(axis=1).min() > 0.9
    if not find_spec("open3d"):
        pytest.skip("the last step needs open3d")
    subprocess.run([sys.executable, "-c", open3d_step], check=True)
    assert trimesh.load("part_mesh.ply").volume == pytest.approx(4 / 3 * np.pi * 10**3, rel=0.02)


def test_frames_recipe_runs():
    frame = np.column_stack([10 * make_sphere(5000, noise=0.002).positions, np.full(5000, 0.5)]).astype(np.float32)
    frame[:3] = np.column_stack([3 * np.eye(3), np.zeros(3)])
    Path("drive/00").mkdir(parents=True)
    frame.tofile("drive/00/000000.bin")
    shell_step, python_step = extract_recipe_steps("From lidar frames")
    run_shell(shell_step)
    exec(python_step, {})
    (output_path,) = Path("network_input/00").iterdir()
    rows = np.fromfile(output_path, np.float32).reshape(2048, 4)
    assert set(map(bytes, rows)) <= set(map(bytes, frame[3:]))
    assert set(np.fromfile("cleaned.bin", np.float32).reshape(-1, 4)[:, 3]) == {0.5}


def test_outlier_recipe_moves_no_point():
    pcclean.write(make_terrain(), "raw.laz")
    run_shell(*extract_recipe_steps("Outliers only"))
    raw, flagged, filtered = map(pcclean.read, ("raw.laz", "flagged.laz", "filtered.laz"))
    np.testing.assert_equal(flagged.positions, raw.positions)
    assert flagged.fields["classification"][:3].tolist() == [7, 18, 1]
    assert flagged.fields["outlier_score"][:2].min() > 0.5
    np.testing.assert_equal(filtered.positions, raw.positions[2:])


def test_documented_options_match_cli():
    commands = [get_command(app), *get_command(app).commands.values()]
    options = {name for command in commands for parameter in command.params for name in parameter.opts}
    documented = set(re.findall(r"`(?:pcclean )?(--[a-z-]+)", read_page("commands.md")))
    assert documented == {name for name in options if name.startswith("--")}


@pytest.mark.parametrize("name", ["read", "write", "denoise", "upsample", "downsample", "compare"])
def test_documented_signature_matches_function(name):
    """Compare the names, order, keyword-only markers and defaults of the parameters."""
    text = "".join(extract_code_blocks("python.md", "text"))
    (parameter_list,) = re.findall(rf"^{name}\((.*?)\)", text, re.MULTILINE | re.DOTALL)
    documented = inspect.signature(eval(f"(lambda {parameter_list}: None)", vars(config).copy()))
    parameters = inspect.signature(getattr(pcclean, name)).parameters.values()
    expected = [parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters]
    assert list(documented.parameters.values()) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_page(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_documented_source_paths_exist():
    paths = {path for page in DOCS.glob("*.md") for path in re.findall(r"(?<![\w/.])\w[\w/]*\.py\b", read_page(page))}
    assert "pipeline/denoise.py" in paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/pcclean" / path).exists()] == []
