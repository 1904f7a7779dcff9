import torch
from meshes import TORUS, compute_mean_spacing, sample_uniform

from pcclean.geometry.morton import argsort_morton
from pcclean.networks.ounet import unet
from pcclean.networks.presets import build_network, get_preset_config
from pcclean.networks.weights import load_network


@torch.no_grad()
def decode_torus(network, point_count):
    points = sample_uniform(TORUS, point_count)
    points = points[argsort_morton(points)] / compute_mean_spacing(TORUS, point_count)
    quadrics, _ = network.fit(torch.tensor(points * network.config.cells_per_spacing).float()[None])
    depth = network.unet.compute_depth(float(quadrics.origins.abs().max()))
    return network.unet(quadrics, 1, torch.arange(point_count), depth)


def test_decoder_that_would_split_every_node_has_bounded_levels():
    network = build_network(get_preset_config("ounet", "paper")).eval()
    for head in network.unet.split_heads:
        torch.nn.init.constant_(head[-1].bias, 10)
    node_counts = [len(level.keys) for level in decode_torus(network, 100).levels]
    assert max(node_counts) == 8 * unet._MAX_SPLITS_PER_POINT * 100


def test_bundled_decoder_stays_far_below_the_split_limit():
    split_count = len(decode_torus(load_network("ounet", None, "cpu"), 2000).levels[-1].keys) / 8
    assert 0 < split_count < 0.1 * unet._MAX_SPLITS_PER_POINT * 2000
