"""Compares the Triton search with brute force. As a script, it runs on the CPU under TRITON_INTERPRET=1."""

import torch

from pcclean.geometry.gpu_knn import query_knn_brute_force
from pcclean.geometry.triton_knn import MortonTree


def make_cases(scale):
    """Return (reference, queries or None, k) by name. No size fills a leaf or a block, and all grow with `scale`."""
    generator = torch.Generator().manual_seed(0)

    def sample(point_count, cloud_count=1):
        return torch.rand(cloud_count, point_count * scale, 3, generator=generator, dtype=torch.float64)

    georeferenced = sample(35) * 0.01 + torch.tensor([5e5, 5.4e6, 300])
    outliers = torch.tensor([[[0, 0, 0], [1e15, 0, 0], [0, -1e17, 0]]], dtype=torch.float64)
    lattice = torch.cartesian_prod(*[torch.arange(3.0)] * 3)[None]
    return {
        "batch": (sample(67, 2).float(), sample(9, 2).float() * 1.5, 1),
        "georeferenced with far outliers": (torch.cat([outliers, georeferenced], 1), None, 3),
        "duplicates": (sample(3).float().repeat(1, 7, 1), None, 6),
        "ties across traversals": (lattice, lattice[:, ::4], 27),
        "one point": (sample(1)[:, :1], sample(3), 1),
    }


def assert_matches_brute_force(reference, queries, k, device):
    tree = MortonTree(reference.to(device))
    distances, indices = (result.cpu() for result in tree.query_knn(None if queries is None else queries.to(device), k))
    queries = reference if queries is None else queries
    expected = query_knn_brute_force(reference, queries, k)[0].float()
    neighbors = reference[torch.arange(len(reference))[:, None, None], indices]
    torch.testing.assert_close((neighbors - queries[:, :, None]).square().sum(3).float(), expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(distances, expected, rtol=1e-5, atol=0)
    assert (indices.sort(2).values.diff(dim=2) > 0).all()


if __name__ == "__main__":
    from pcclean.geometry import gpu_search, knn

    for name, case in make_cases(1).items():
        assert_matches_brute_force(*case, "cpu")
        print(name)

    knn.is_on_gpu, gpu_search.is_triton_usable = torch.is_tensor, lambda device: True
    points = torch.tensor([[0, 0, 0], [3, 0, 0], [1, 0, 0]], dtype=torch.float64)
    index = knn.KnnIndex(points)
    index._tree._torch_tree = None
    assert [result[0].tolist() for result in index.query_knn(points, 5)] == [[0, 1, 3, 3, 3], [0, 2, 1, 1, 1]]
    print("k above the point count")
