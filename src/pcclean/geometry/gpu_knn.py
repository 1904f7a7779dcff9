"""Exact kNN search in a few large tensor operations, which suits a GPU."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

_LEAF_SIZE = 32
_BRANCHING_FACTOR = 32
_MAX_TOP_LEVEL_BOXES = 1024
_INITIAL_BEAM_WIDTH = 14
"""The number of boxes per level that the first traversal visits."""
_MAX_BRUTE_FORCE_PAIRS = 1 << 25
"""Up to this number of query-point pairs, brute force is faster than building the tree."""
_MIN_TABLE_ENTRIES, _MAX_TABLE_ENTRIES = 1 << 20, 1 << 26
"""The size range of a distance table. Two tables are allocated at a time."""


class GpuKdTree:
    """A k-d tree with a few levels of bounding boxes, which groups of nearby queries traverse by beam search.

    If a pruned box could contain a nearer point, the query is retried individually with a wider beam.
    """

    def __init__(self, points: Tensor) -> None:
        self._original_points, self._points = points, points.detach()

    def query_knn(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return distances and indices (Q, k), nearest first. The tree must have at least `k` points."""
        is_self_query, queries = queries is self._original_points, queries.detach().to(self._points.dtype)
        if len(queries) * len(self._points) <= _MAX_BRUTE_FORCE_PAIRS:
            squared_distances, indices = query_knn_brute_force(self._points[None], queries[None], k)
            return squared_distances[0].sqrt_(), indices[0]
        # Sparser queries form smaller groups, because a full group would span too many leaves.
        group_size = min(_LEAF_SIZE, _LEAF_SIZE * len(queries) // len(self._points))
        groups = self._leaf_indices if is_self_query else _partition_into_leaves(queries, group_size)
        beam_width = _INITIAL_BEAM_WIDTH + 4 * k // self._leaf_indices.shape[1]
        results = self._traverse(queries[groups % len(queries)], k, beam_width)
        inverse_indices = groups.flatten().argsort()[: len(queries)]
        squared_distances, indices, is_exact = (column[inverse_indices] for column in results)
        retry_indices = (~is_exact).nonzero()[:, 0]
        while len(retry_indices):
            beam_width *= 3
            results = self._traverse(queries[retry_indices, None], k, beam_width)
            squared_distances[retry_indices], indices[retry_indices], is_exact = results
            retry_indices = retry_indices[~is_exact]
        return squared_distances.sqrt_(), indices

    @cached_property
    def _leaf_indices(self) -> Tensor:
        return _partition_into_leaves(self._points, _LEAF_SIZE)

    @cached_property
    def _leaf_points(self) -> Tensor:
        """Coordinates (3, leaf_count, leaf_size), padded with infinity."""
        return functional.pad(self._points.t(), (0, self._leaf_indices.numel()), value=torch.inf)[:, self._leaf_indices]

    @cached_property
    def _box_levels(self) -> list[Tensor]:
        """Boxes (6, parent_count, child_count), top level first: the lower bounds, then the negated upper bounds."""
        points = self._points.t()[:, self._leaf_indices % len(self._points)]
        boxes, levels = torch.cat([points.amin(2), -points.amax(2)]), []
        while boxes.shape[1] > _MAX_TOP_LEVEL_BOXES:
            levels.append(boxes.view(6, -1, _BRANCHING_FACTOR))
            boxes = levels[-1].amin(2)
        return [boxes[:, None], *reversed(levels)]

    def _traverse(self, groups: Tensor, k: int, beam_width: int) -> list[Tensor]:
        """Return squared distances and indices (G * S, k) and `is_exact` (G * S,) for query `groups` (G, S, 3)."""
        leaf_count, leaf_size = self._leaf_indices.shape
        point_entries = groups.shape[1] * min(beam_width, leaf_count) * leaf_size
        box_entries = 6 * min(leaf_count, max(_MAX_TOP_LEVEL_BOXES, beam_width * _BRANCHING_FACTOR))
        results = _map_within_memory(
            lambda chunk: self._traverse_chunk(chunk, k, beam_width), groups, 0, max(point_entries, box_entries)
        )
        return [torch.cat(column).flatten(0, 1) for column in zip(*results, strict=True)]

    def _traverse_chunk(self, groups: Tensor, k: int, beam_width: int) -> tuple[Tensor, Tensor, Tensor]:
        queries = groups.permute(2, 0, 1)
        group_bounds = torch.cat([queries.amax(2), -queries.amin(2)])[..., None]
        nodes = torch.zeros(len(groups), 1, dtype=torch.int64, device=groups.device)
        nearest_pruned = torch.full_like(group_bounds[0], torch.inf)
        for boxes in self._box_levels:
            lower_bounds = boxes[:, nodes].flatten(2).sub_(group_bounds).relu_().square_().sum(0)
            lower_bounds, columns = lower_bounds.topk(min(beam_width + 1, lower_bounds.shape[1]), largest=False)
            if lower_bounds.shape[1] > beam_width:
                nearest_pruned = torch.minimum(nearest_pruned, lower_bounds[:, beam_width:])
                columns = columns[:, :beam_width]
            nodes = nodes.gather(1, columns // boxes.shape[2]) * boxes.shape[2] + columns % boxes.shape[2]
        candidates = self._leaf_points[:, nodes].flatten(2)
        squared_distances, columns = _select_smallest(_compute_squared_distances(queries, candidates), k)
        indices = self._leaf_indices[nodes].flatten(1).gather(1, columns.flatten(1)).view_as(columns)
        is_exact = ~(squared_distances[..., -1] > nearest_pruned)
        # Padding is selected only if distances overflow.
        return squared_distances, indices.clamp_(max=len(self._points) - 1), is_exact


def query_knn_brute_force(reference: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return squared distances and indices (B, Q, k) into the small clouds `reference` (B, N, 3), from all pairs."""
    coordinates = reference.permute(2, 0, 1).contiguous()

    def query_chunk(chunk: Tensor) -> tuple[Tensor, Tensor]:
        return _select_smallest(_compute_squared_distances(chunk, coordinates), k)

    results = _map_within_memory(query_chunk, queries.permute(2, 0, 1), 2, coordinates[0].numel())
    squared_distances, indices = zip(*results, strict=True)
    return results[0] if len(results) == 1 else (torch.cat(squared_distances, 1), torch.cat(indices, 1))


def _map_within_memory[Result](
    function: Callable[[Tensor], Result], items: Tensor, axis: int, entries_per_item: int
) -> list[Result]:
    """Apply `function` to chunks of `items` along `axis`, and retry with smaller chunks when out of memory."""
    table_entries = _MAX_TABLE_ENTRIES
    while True:
        try:
            return [function(chunk) for chunk in items.split(max(1, table_entries // entries_per_item), axis)]
        except torch.OutOfMemoryError:
            if table_entries <= _MIN_TABLE_ENTRIES:
                raise
            table_entries //= 4


def _compute_squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """Return squared distances (B, Q, N) between `queries` (3, B, Q) and `points` (3, B, N)."""
    # A matrix product would suffer catastrophic cancellation for nearby points far from the origin.
    left, right = queries[..., None], points[:, :, None]
    difference = left[0] - right[0]
    result = difference * difference
    for axis in (1, 2):
        result.addcmul_(torch.sub(left[axis], right[axis], out=difference), difference)
    return result


def _select_smallest(table: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, indices = table.min(-1, keepdim=True) if k == 1 else table.topk(k, largest=False)
    return values, indices


def _partition_into_leaves(points: Tensor, max_leaf_size: int) -> Tensor:
    """Return the indices (leaf_count, leaf_size) of a balanced k-d tree. Indices >= len(points) are padding."""
    if max_leaf_size < 2:
        return torch.arange(len(points), device=points.device)[:, None]
    depth = ((len(points) - 1) // max_leaf_size).bit_length()
    indices = torch.arange(-(-len(points) >> depth) << depth, device=points.device)[None]
    padded = points[indices[0] % len(points)].t().contiguous()
    # Sorting dominates the cost, so each sort splits a node into four.
    for child_count in [2] * (depth % 2) + [4] * (depth // 2):
        node_points = padded[:, indices]
        low, high = node_points.aminmax(dim=2, keepdim=True)
        sort_keys = node_points.take_along_dim((high - low).argmax(0, keepdim=True), 0)[0]
        indices = indices.gather(1, sort_keys.argsort(stable=True)).view(child_count * len(indices), -1)
    return indices
