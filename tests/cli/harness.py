"""Synthetic scans, and a fake denoiser that replaces the networks in tests of file handling."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import pcclean
from pcclean.cloud import PointCloud
from pcclean.outcome import Outcome
from pcclean.storage.chunked import StoredCloud

FAKE_DISPLACEMENT = 0.25


def make_sphere(count=500, noise=0.0, seed=0):
    """Return `count` points spaced uniformly on the unit sphere, with a color and a class each."""
    rng = np.random.default_rng(seed)
    height, azimuth = np.linspace(-1, 1, count + 2)[1:-1], np.arange(count) * np.pi * (3 - np.sqrt(5))
    radius = np.sqrt(1 - height**2)
    positions = np.column_stack([radius * np.cos(azimuth), radius * np.sin(azimuth), height])
    fields = {name: rng.integers(0, 256, count, np.uint8) for name in ("red", "green", "blue")}
    fields["classification"] = np.where(height > 0, 6, 2).astype(np.uint8)
    return PointCloud((positions + rng.normal(0, noise, (count, 3))).round(4), fields)


def write_scan(name, **kwargs):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    pcclean.write(make_sphere(**kwargs), path)
    return path


def compute_sphere_error(path):
    return np.abs(np.linalg.norm(pcclean.read(path).positions, axis=1) - 1).mean()


def read_all_files():
    """Return the bytes of every file below the current directory, including hidden ones, keyed by path."""
    return {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def fake_denoise(cloud, *, progress, on_done, **kwargs):
    """Translate `cloud` by FAKE_DISPLACEMENT along z, and report its first two points as outliers."""
    progress(0.5)
    on_done(Outcome(np.full(len(cloud), FAKE_DISPLACEMENT), np.arange(len(cloud)) < 2, "cpu"))
    points = cloud.materialize()
    return StoredCloud.from_cloud(replace(points, positions=points.positions + np.array([0, 0, FAKE_DISPLACEMENT])))


def is_fake_denoised(input_path, output_path):
    displacements = pcclean.read(output_path).positions - pcclean.read(input_path).positions
    return np.allclose(displacements, [0, 0, FAKE_DISPLACEMENT], atol=1e-3)


def install_launcher(monkeypatch):
    """Put a `pcclean` command that runs this interpreter on PATH."""
    launcher = Path("bin/pcclean").absolute()
    launcher.parent.mkdir()
    launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m pcclean "$@"\n')
    launcher.chmod(0o755)
    monkeypatch.setenv("PATH", str(launcher.parent), prepend=os.pathsep)


def start_process(*arguments, prelude="", **popen_kwargs):
    """Start pcclean in a subprocess that uses `fake_denoise` and first executes the code in `prelude`."""
    script = f"""
import sys, types
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import pcclean
from cli.harness import fake_denoise
pcclean.denoise = pcclean.upsample = fake_denoise
sys.modules["pcclean.networks.weights"] = types.SimpleNamespace(load_network=lambda *arguments: None)
{prelude}
from pcclean.cli import main
main()
"""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # Buffered streams, as in normal use, and a terminal type that rich supports.
    environment = os.environ | {"PYTHONUNBUFFERED": "", "TERM": "xterm", "COLUMNS": "100"}
    return subprocess.Popen([sys.executable, "-c", script, *arguments], env=environment, **streams | popen_kwargs)
