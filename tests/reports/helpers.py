"""Fixtures for the tests of metrics and reports, and functions that write a report and parse an HTML one."""

import json
import re
from base64 import b64decode
from types import SimpleNamespace

import numpy as np
import pytest
from tiling.scenes import store_in_chunks

from pcclean.cloud import as_cloud
from pcclean.config import TilingConfig
from pcclean.geometry.mesh import Mesh
from pcclean.metrics.chunked_index import ChunkedIndex, as_stored
from pcclean.metrics.displacement import summarize_displacements
from pcclean.metrics.projection import ProjectedIndex
from pcclean.metrics.run import RunResult, summarize_run
from pcclean.outcome import Outcome
from pcclean.reports.preview import Scene
from pcclean.reports.writer import Report

DEGENERATE_CLOUDS = {
    "empty": np.empty((0, 3)),
    "non_finite": np.full((5, 3), np.nan),
    "one_point": np.ones((1, 3)),
    "two_points": np.eye(3)[:2],
    "duplicates": np.ones((600, 3)),
    "collinear": np.arange(40.0)[:, None] * [0, 0, 1],
    "twelve_points": np.random.default_rng(0).random((12, 3)),
    "sentinel": np.vstack([np.random.default_rng(0).random((300, 3)), [[3.4e38] * 3], [[np.inf, 0, 0]]]),
}


@pytest.fixture(params=DEGENERATE_CLOUDS)
def degenerate_cloud(request):
    return DEGENERATE_CLOUDS[request.param]


@pytest.fixture(scope="session")
def square_mesh():
    return Mesh([[0, 0, 0], [60, 0, 0], [60, 60, 0], [0, 60, 0]], [[0, 1, 2], [0, 2, 3]])


@pytest.fixture(scope="session")
def denoise_run(square_mesh):
    """Simulate a run on a grid in `square_mesh` that reduces the noise in z from 0.3 to 0.03."""
    clean = np.mgrid[:60, :60, :1].reshape(3, -1).T + np.array([0.5, 0.5, 0])
    noise = np.random.default_rng(0).normal(0, 0.3, (len(clean), 1)) * [0, 0, 1]
    before, after = clean + noise, clean + noise / 10
    outcome = Outcome(np.linalg.norm(after - before, axis=1), np.arange(len(clean)) < 7, "cpu")
    metrics = measure_run(before, after, [outcome], reference=build_index(clean), mesh=square_mesh).metrics
    return SimpleNamespace(clean=clean, before=before, after=after, outcome=outcome, metrics=metrics)


def build_index(cloud):
    return cloud if cloud is None or isinstance(cloud, ChunkedIndex) else ProjectedIndex(cloud, None)


def measure_run(before, after, outcomes=None, *, output=None, **kwargs):
    """Summarize a run that wrote `after`, by rounding `output` if given. Without `outcomes`, it is an earlier run."""
    before, after, result = build_index(before), build_index(after), None
    if outcomes:
        stats = summarize_displacements(outcomes, len(before.cloud))
        result = RunResult(after.cloud if output is None else as_stored(output), outcomes, stats, 1.5, ("a warning",))
    return summarize_run(before, after, result, **kwargs)


def build_tiled_index(points, tile_size=20_000):
    """Index `points` as tiles, from chunks that are not aligned with `tile_size`."""
    cloud = store_in_chunks(as_cloud(points), tile_size * 17 // 20)
    return ProjectedIndex(cloud, None, tiling=TilingConfig(tile_size=tile_size), max_in_memory_rows=0)


def write_report(path, *entries, reference=None, mesh=None):
    """Write a report and return its text. An entry is a name, metrics and the leading arguments of a `Scene`."""
    report = Report(path)
    for name, metrics, *arguments in entries:
        arguments[:2] = map(build_index, arguments[:2])
        report.add(name, metrics, Scene(*arguments, reference=build_index(reference), mesh=mesh) if arguments else None)
    report.write()
    return path.read_text(encoding="utf-8")


def parse_previews(html):
    return [data["preview"] for data in parse_sections(html) if data["preview"]]


def parse_sections(html):
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', html)]


def decode_panel(preview, view_name, panel_index, scalar_name):
    """Return a panel's positions relative to the view's center, and one scalar, both in the file's units."""
    view = preview[view_name]
    cloud = view["clouds"][panel_index]
    positions = np.frombuffer(b64decode(cloud["positions"]), "<i2").reshape(-1, 3) / 32767 * view["radius"]
    levels = np.frombuffer(b64decode(cloud["scalars"][scalar_name]), "u1")
    return positions, levels / 255 * preview["scales"][scalar_name]["maxValue"]
