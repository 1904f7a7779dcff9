import numpy as np
import torch
from meshes import CUBE, compute_mean_spacing, sample_poisson_disk

from pcclean.networks.weights import get_bundled_weights_path, get_submodule_tensors, read_weights
from pcclean.training.losses.edge_weights import EdgeWeights, compute_edge_reward


def test_trained_edge_weights_are_higher_on_cube_edges():
    network = EdgeWeights()
    network.load_state_dict(
        get_submodule_tensors(read_weights(get_bundled_weights_path("pd-refiner"), "pd-refiner"), "edge_weights")
    )
    points, spacing = sample_poisson_disk(CUBE, 3000), compute_mean_spacing(CUBE, 3000)
    weights = network(torch.tensor(points / spacing).float()[None])[0].detach().numpy()
    edge_distances = (0.5 - np.sort(np.abs(points), axis=1)[:, 1]) / spacing
    assert weights[edge_distances < 1].mean() > max(0.5, 2 * weights[edge_distances > 4].mean())


def test_edge_reward_is_higher_for_weights_at_errors_than_for_zero_weights():
    errors = torch.tensor([[0.1, 0.1, 0.1, 2.0]])
    assert compute_edge_reward(torch.tensor([[0, 0, 0, 1.0]]), errors) > compute_edge_reward(torch.zeros(1, 4), errors)
