"""Run a PD-Refiner on the patches of one level."""

import torch
from torch import Tensor
from torch.nn import functional

from pcclean.config import MIN_POINTS
from pcclean.geometry.knn import KnnIndex
from pcclean.inference.cascade.hierarchy import SurfaceEstimate
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.patches import Patch, stitch_patches
from pcclean.networks.pd_refiner.model import PDRefiner
from pcclean.outcome import PointClass


def refine_points(
    points: Tensor,
    spacing: Tensor,
    level: int,
    network: PDRefiner,
    executor: PatchExecutor,
    refiner_count: int | None = None,
) -> SurfaceEstimate:
    """Return the estimate of the first `refiner_count` refiners, or of all, for `points` (N, 3) in Morton order."""
    normals = torch.zeros_like(points, dtype=torch.float32)

    def refine_patch(patch: Patch) -> Tensor:
        """Return displacements and class probabilities (n, 6). Unoriented normals are not averaged between patches."""
        core_indices = patch.indices[patch.is_core]
        if len(patch.indices) < MIN_POINTS:
            normals[core_indices, 2] = 1
            return functional.one_hot(torch.full_like(patch.indices, 3 + PointClass.NON_SURFACE), 3 + len(PointClass))
        local_points, _, unit = patch.normalize_points(points, spacing)
        state = network(local_points[None], refiner_count)[0][-1]
        normals[core_indices] = state.normals.t()[patch.is_core]
        return torch.cat([(state.points - state.input_points) * unit, state.class_logits.softmax(0)]).t()

    patches = executor.make_patches(points, spacing, KnnIndex(points))
    displacements, probabilities = stitch_patches(len(points), executor.map(refine_patch, patches)).split(3, 1)
    return SurfaceEstimate(
        points + displacements, normals, probabilities.float(), normals.new_full((len(points),), level)
    )
