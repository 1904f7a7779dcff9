import ocnn
import torch
from meshes import TORUS, sample_uniform

from pcclean.networks.ounet.octree_layers import Octree, OctreeConvolution, get_neighbor_table


def build_torus_octree(octree, point_count):
    octree.build_octree(ocnn.octree.Points(torch.from_numpy(sample_uniform(TORUS, point_count)).float()))
    octree.construct_all_neigh()
    return octree


def test_convolution_matches_ocnn_in_output_and_gradients():
    octree, reference = build_torus_octree(ocnn.octree.Octree(5, 2), 2000), ocnn.nn.OctreeConv(6, 4)
    features = torch.randn(int(octree.nnum[5]), 6, requires_grad=True)
    expected = reference(features, octree, 5)
    actual = OctreeConvolution.apply(features, reference.weights.flatten(0, 1), get_neighbor_table(octree, 5))
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn_like(actual)
    gradients = [
        torch.autograd.grad(output, [features, reference.weights], grad_output) for output in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_neighbor_tables_match_ocnn():
    octrees = [build_torus_octree(octree, 900) for octree in (Octree(6), ocnn.octree.Octree(6))]
    for actual, expected in zip(*(octree.neighs[1:] for octree in octrees), strict=True):
        assert torch.equal(actual.long(), expected)
