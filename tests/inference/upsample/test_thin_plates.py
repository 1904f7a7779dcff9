import numpy as np
import pytest
from meshes import CUBE, SQUARE, add_noise, sample_uniform

import pcclean
from pcclean.geometry.morton import deduplicate_points
from pcclean.inference.upsample.thin_plates import find_face_offsets

SHEET = sample_uniform(SQUARE, 3000) * 40
"""Each face of a plate made from it has a spacing of about 1."""
SIDES = np.tile([[0, 0, -0.5], [0, 0, 0.5]], (1500, 1))


def test_find_face_offsets_measures_a_curved_plate():
    points = add_noise(SHEET + 0.4 * SIDES, 0.02)
    points[:, 2] += 0.01 * (points[:, 0] - 20) ** 2
    points, inverse_indices = deduplicate_points(points)
    heights = find_face_offsets(points)[inverse_indices, 2] * np.sign(SIDES[:, 2])
    assert np.mean(np.abs(heights - 0.2) < 0.05) > 0.95


@pytest.mark.parametrize(
    "points",
    [
        pytest.param(SHEET, id="plane"),
        pytest.param(add_noise(SHEET, 0.3), id="Gaussian noise"),
        pytest.param(SHEET + np.random.default_rng(0).uniform(-0.3, 0.3, SHEET.shape), id="uniform noise"),
        pytest.param(SHEET + SHEET[:, :1] // 5 * (0, 0, 0.4), id="steps"),
        pytest.param(sample_uniform(CUBE, 3000), id="edges"),
    ],
)
def test_find_face_offsets_ignores_single_surfaces(points):
    assert not find_face_offsets(deduplicate_points(points)[0]).any()


@pytest.mark.parametrize("thickness", [0.3, 0.6])
def test_upsample_keeps_both_faces_of_a_plate_thinner_than_the_spacing(thickness):
    heights = pcclean.upsample(add_noise(SHEET + thickness * SIDES, 0.02))[:, 2] / thickness
    for side in (-0.5, 0.5):
        assert np.mean(np.abs(heights - side) < 0.15) > 0.45
