"""kNN queries within each cloud of a batch."""

import torch
from torch import Tensor

from pcclean.geometry.gpu_search import query_batch_on_gpu
from pcclean.geometry.knn import query_knn


@torch.no_grad()
def query_batched_knn(reference: Tensor, queries: Tensor, neighbor_count: int) -> Tensor:
    """Find the neighbors of `queries` (B, Q, 3) in the same cloud of `reference` (B, N, 3), nearest first.

    Return indices (neighbor_count, B * Q) into the flattened batch of B * N points.
    """
    batch_size, point_count, _ = reference.shape
    if batch_size == 1:
        points = reference[0]
        return query_knn(points, points if queries is reference else queries[0], neighbor_count)[1].t().contiguous()
    if reference.is_cuda:
        indices = query_batch_on_gpu(reference, queries, neighbor_count)
    else:
        indices = torch.stack([query_knn(*pair, neighbor_count)[1] for pair in zip(reference, queries, strict=True)])
    indices = indices + point_count * torch.arange(batch_size, device=indices.device)[:, None, None]
    return indices.view(-1, neighbor_count).t().contiguous()


def query_ragged_nearest(reference: Tensor, queries: Tensor, batch_indices: Tensor) -> Tensor:
    """Return the flattened index (Q,) of the point of `reference` (B, N, 3) nearest to each of `queries` (Q, 3).

    `batch_indices` (Q,) is sorted and gives each query's cloud. Clouds may have different query counts.
    """
    if len(reference) == 1:
        return query_batched_knn(reference, queries[None], 1)[0]
    offsets = torch.arange(len(queries), device=queries.device) - torch.searchsorted(batch_indices, batch_indices)
    padded_length = int(offsets.max()) + 1
    padded = queries.new_zeros(len(reference), padded_length, 3)
    padded[batch_indices, offsets] = queries
    return query_batched_knn(reference, padded, 1)[0][batch_indices * padded_length + offsets]
