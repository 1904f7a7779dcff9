import pytest
import torch

from pcclean.inference.upsample.leaves import Leaves
from pcclean.inference.upsample.sampling import apportion_counts, estimate_area_per_point


@pytest.mark.parametrize("total_count", [0, 1, 7, 100_003])
def test_apportion_counts_is_within_one_of_proportional(total_count):
    weights = torch.rand(500, generator=torch.Generator().manual_seed(0)) * (torch.arange(500) % 3)
    counts = apportion_counts(weights, total_count)
    assert counts.sum() == total_count
    assert not counts[weights == 0].any()
    assert (counts - weights.double() / weights.sum() * total_count).abs().max() <= 1


def test_estimate_area_per_point_limits_relative_weight_to_four():
    indices, areas = torch.arange(2000), torch.ones(2000)
    areas[1000] = 500
    leaves = Leaves(points=None, normals=None, areas=areas, cell_sizes=None, source_indices=indices, features=None)
    neighbor_indices = (indices + torch.arange(-6, 6)[:, None]) % 2000
    weights = areas / estimate_area_per_point(leaves, 2000, indices, neighbor_indices, torch.ones(2000).double())
    assert weights[1000] / weights.median() == pytest.approx(4, rel=0.01)
