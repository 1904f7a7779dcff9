import numpy as np
import pytest
import torch
from meshes import TORUS, sample_uniform

from pcclean.geometry.morton import argsort_morton
from pcclean.networks.pd_refiner.pyramid import FullResolutionPyramid, Pyramid, SubsampledPyramid
from pcclean.networks.weights import load_network


def make_noisy_torus(point_count):
    points = sample_uniform(TORUS, point_count) * 25 + np.random.default_rng(0).normal(0, 0.5, (point_count, 3))
    return torch.tensor(points[argsort_morton(points)]).float()


@pytest.mark.parametrize("model_name", ["pd-refiner", "ounet"])
def test_inference_path_matches_autograd_path(model_name):
    clouds, network = make_noisy_torus(7000)[None], load_network(model_name, None, "cpu")
    pd_refiner = getattr(network, "stem", network)
    expected = pd_refiner(clouds)[0][-1].points
    with torch.inference_mode():
        assert (pd_refiner(clouds)[0][-1].points - expected).norm(dim=0).quantile(0.9) < 1e-3


def test_full_resolution_pyramid_matches_plain_pyramid():
    cloud = make_noisy_torus(3000)
    points = torch.cat([cloud, cloud.flip(0) + 1]).t().contiguous()
    plain = Pyramid(points, 2, (16, 6, 10, 8))
    full_resolution = FullResolutionPyramid(SubsampledPyramid(points, 2, (12, 10, 10, 8), 6), points, 16)
    torch.testing.assert_close(full_resolution.pool_positions(points, 3), plain.pool_positions(points, 3))
    for actual, expected in zip(full_resolution.levels, plain.levels, strict=True):
        # The coarse levels are queried among slightly different centroids.
        assert (actual.indices[:, None] == expected.indices).any(0).float().mean() > 0.8
        assert (actual.radius / expected.radius).median() == pytest.approx(1, abs=0.1)
    assert torch.equal(full_resolution.levels[0].indices, plain.levels[0].indices)
