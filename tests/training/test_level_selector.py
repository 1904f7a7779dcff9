import torch

from pcclean.networks.weights import load_network
from pcclean.training.level_selector import generate_selector_examples, train_level_selector


def test_level_selector_training_lowers_loss():
    network, lines = load_network("pd-refiner", None, "cpu", fast=True), []
    examples = generate_selector_examples([], 1, network, network, seed=0)
    selector = train_level_selector(examples, 60, 2, lines.append)
    first_loss, last_loss = (float(line.split()[-1]) for line in lines)
    assert last_loss < first_loss
    assert all(torch.isfinite(parameter).all() for parameter in selector.parameters())
