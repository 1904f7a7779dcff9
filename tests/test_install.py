"""A package built from the working tree runs outside the checkout and finds its bundled weights."""

import os
import subprocess
import sys
from pathlib import Path

from meshes import TORUS, add_noise, sample_poisson_disk

import pcclean

ROOT = Path(__file__).parents[1]


def test_installed_package_denoises_and_upsamples(tmp_path):
    # pip builds the wheel from the source archive, so a file that either of them omits fails this test.
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", tmp_path], cwd=ROOT, check=True)
    (archive_path,) = tmp_path.glob("pcclean-*.tar.gz")
    site_directory = tmp_path / "site"
    pip_options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    pip_install = [sys.executable, "-m", "pip", "install", *pip_options]
    subprocess.run([*pip_install, "--target", site_directory, archive_path], check=True)

    def list_files(directory):
        files = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(directory) for path in files if not path.name.startswith(".")}

    assert list_files(ROOT / "src" / "pcclean") - list_files(site_directory / "pcclean") == set()

    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site_directory)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert run_python("-c", "import pcclean; print(pcclean.__file__)").startswith(str(site_directory))
    points = add_noise(sample_poisson_disk(TORUS, 2000), 0.02)
    pcclean.write(points, tmp_path / "scan.ply")
    for command in ("denoise", "denoise --fast", "upsample"):
        run_python(site_directory / "bin" / "pcclean", *command.split(), "scan.ply", "-o", "out.ply", "--overwrite")
        output = pcclean.read(tmp_path / "out.ply").positions
        assert TORUS.compute_distances(output).mean() < 0.4 * TORUS.compute_distances(points).mean()
