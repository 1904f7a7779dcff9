import pytest
import torch
from torch.nn import functional

from pcclean.geometry.vectors import compute_tangents, dot, normalize_vectors
from pcclean.networks.knn import query_ragged_nearest
from pcclean.networks.layers import apply_linear, average_features, fit_planes


@pytest.mark.parametrize("row_count", [5, 1024, 3000, 8193, 20_000])
def test_apply_linear_matches_matrix_product(row_count):
    features, weight, bias = torch.randn(row_count, 20), torch.randn(7, 20), torch.randn(7)
    with torch.no_grad():
        torch.testing.assert_close(apply_linear(features, weight, bias), features @ weight.t() + bias)


def test_apply_linear_bounds_number_of_convolution_shapes(monkeypatch):
    lengths, conv2d = set(), functional.conv2d

    def record_length(image, *args, **kwargs):
        lengths.add(image.shape[2])
        return conv2d(image, *args, **kwargs)

    monkeypatch.setattr(functional, "conv2d", record_length)
    with torch.no_grad():
        for row_count in range(1000, 30_000, 377):
            apply_linear(torch.zeros(row_count, 2), torch.zeros(2, 2))
    assert 0 < len(lengths) <= 8


def test_compute_tangents_completes_orthonormal_frame():
    normals = torch.cat([normalize_vectors(torch.randn(3, 50)), torch.eye(3), -torch.eye(3)], 1)
    frames = torch.stack([*compute_tangents(normals), normals]).permute(2, 0, 1)
    torch.testing.assert_close(frames @ frames.mT, torch.eye(3).expand_as(frames))


def test_fit_planes_recovers_normals():
    expected = normalize_vectors(torch.randn(3, 200))
    offsets = sum(axis[:, None] * torch.randn(16, 200) * 0.7 for axis in compute_tangents(expected))
    actual, normal_variance, _ = fit_planes(offsets)
    assert (actual * expected).sum(0).abs().min() > 0.9999
    assert normal_variance.max() < 1e-3


def test_query_ragged_nearest_searches_only_own_cloud():
    reference, queries, batch_indices = torch.randn(3, 40, 3), torch.randn(6, 3), torch.tensor([0, 0, 0, 0, 2, 2])
    expected = (reference[batch_indices] - queries[:, None]).norm(dim=2).argmin(1) + 40 * batch_indices
    assert torch.equal(query_ragged_nearest(reference, queries, batch_indices), expected)


@pytest.mark.parametrize("grad_enabled", [True, False])
def test_dot_and_average_features_match_reference(grad_enabled):
    left, right = torch.randn(3, 5, 40), torch.randn(3, 1, 40)
    features, indices = torch.randn(40, 6), torch.randint(40, (4, 9))
    with torch.set_grad_enabled(grad_enabled):
        torch.testing.assert_close(dot(left, right), torch.einsum("akm,am->km", left, right[:, 0]))
        torch.testing.assert_close(average_features(features, indices), features[indices].mean(0))
