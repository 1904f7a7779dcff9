from base64 import b64decode

import numpy as np
import pytest
from reports.helpers import build_index, measure_run

from pcclean.cloud import PointCloud
from pcclean.outcome import Outcome
from pcclean.reports.change_views import build_change_views
from pcclean.reports.preview import Scene


def decode_array(text, dtype):
    return np.frombuffer(b64decode(text), dtype)


def test_change_views_locate_lifted_area(denoise_run):
    points = denoise_run.clean
    is_lifted = np.linalg.norm(points - (48, 10, 0), axis=1) < 4
    is_outlier = (points == (30.5, 50.5, 0)).all(axis=1)
    fields = {"classification": np.where(points[:, 0] > 40, 2, 6)}
    before, after = (build_index(PointCloud(points + is_lifted[:, None] * (0, 0, dz), fields)) for dz in (0, 1.5))
    outcomes = [Outcome(1.5 * is_lifted, is_outlier, "cpu")]
    views = build_change_views(Scene(before, after, outcomes, measure_run(before, after, outcomes).change), 1)

    assert ([group["class"] for group in views["groups"]], views["initialClass"]) == ([None, 2, 6], 2)
    dz = views["groups"][0]["maps"]["dz"]
    cells = np.argwhere(decode_array(dz["levels"], "i1").reshape(views["rowCount"], -1) > 0)[:, ::-1]
    assert dz["maxValue"] == 1.5
    assert views["origin"] + (cells.mean(axis=0) + 0.5) * views["cellSize"] == pytest.approx([48, 10], abs=1)
    outlier_cell = decode_array(views["outliers"], "<i2") / 100
    assert views["origin"] + outlier_cell * views["cellSize"] == pytest.approx([30.5, 50.5], abs=0.02)
    for section in views["sections"]:
        heights = [
            decode_array(section[stage]["positions"], "<i2")[1::2] * section["scale"] for stage in ("before", "after")
        ]
        assert [values.max() for values in heights] == pytest.approx([0, 1.5], abs=0.01)
