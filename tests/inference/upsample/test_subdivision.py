import numpy as np
import pytest
import torch
from meshes import SQUARE, compute_mean_spacing, sample_poisson_disk
from scipy.spatial import Delaunay

from pcclean.inference.upsample.sampling import find_neighbors
from pcclean.inference.upsample.subdivision import Edges, select_edges

POINTS = sample_poisson_disk(SQUARE, 2000)


def make_vectors(*rows):
    return torch.tensor(np.array(rows), dtype=torch.float32).t()


def select_core_edges(is_core):
    points, normals = make_vectors(*POINTS), make_vectors(*[(0, 0, 1)] * len(POINTS))
    spacing = torch.full((len(POINTS),), compute_mean_spacing(SQUARE, len(POINTS)))
    return select_edges(points, normals, spacing, find_neighbors(points, 12), torch.from_numpy(np.flatnonzero(is_core)))


def make_pairs(starts, ends):
    return [frozenset(pair) for pair in zip(starts.tolist(), ends.tolist(), strict=True)]


def test_select_edges_finds_each_delaunay_edge_once_across_two_patches():
    triangles = Delaunay(POINTS[:, :2]).simplices
    expected = set(make_pairs(triangles.ravel(), np.roll(triangles, 1, axis=1).ravel()))
    is_left, actual = POINTS[:, 0] < 0.5, []
    for edges in (select_core_edges(is_left), select_core_edges(~is_left)):
        actual += make_pairs(edges.starts[edges.is_delaunay], edges.ends[edges.is_delaunay])
    interior_indices = set(np.flatnonzero((np.abs(POINTS[:, :2] - 0.5) < 0.4).all(axis=1)))
    actual, expected = ([pair for pair in edges if pair <= interior_indices] for edges in (actual, expected))
    assert len(set(actual)) == len(actual) > 0.99 * len(expected)
    # Four cocircular points have two valid triangulations.
    assert len(set(actual) - set(expected)) < 0.001 * len(actual)


def test_select_edges_adds_fallback_pairs_at_boundary():
    edges = select_core_edges(np.ones(len(POINTS), bool))
    midpoints, is_on_surface = edges.compute_midpoints(make_vectors(*POINTS), make_vectors(*[(0, 0, 1)] * len(POINTS)))
    assert midpoints.unique(dim=1).shape == (3, 3 * len(POINTS))
    assert 0 < (~edges.is_delaunay).sum() < 0.05 * len(is_on_surface)
    assert torch.equal(is_on_surface, edges.is_delaunay)


SINGLE_EDGE = Edges(torch.tensor([0]), torch.tensor([1]), torch.tensor([True]))


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_compute_midpoints_is_on_sphere_for_any_normal_orientation(signs):
    ends = make_vectors((1, 0, 0), (np.cos(0.2), np.sin(0.2), 0))
    midpoint, is_on_surface = SINGLE_EDGE.compute_midpoints(ends, ends * torch.tensor(signs))
    assert is_on_surface.all()
    assert midpoint[:, 0].tolist() == pytest.approx([np.cos(0.1), np.sin(0.1), 0], abs=2e-5)


@pytest.mark.parametrize("normal", [(1, 0, 0), (0, 0, 1), (0, 0, 0)], ids=["crease", "thin plate", "zero normal"])
def test_compute_midpoints_rejects_arc_between_two_faces(normal):
    assert not SINGLE_EDGE.compute_midpoints(make_vectors((0, 0, 0), (1, 0, -0.5)), make_vectors((0, 0, 1), normal))[
        1
    ].any()
