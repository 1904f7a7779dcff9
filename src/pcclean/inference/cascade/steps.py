"""The two steps from one level's surface to the next finer one: filter the residuals, then blend in a network."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pcclean.geometry.vectors import ramp_values
from pcclean.inference.cascade.features import (
    compress_energy,
    compute_energy,
    describe_projection,
    describe_refinement,
    project_onto_normals,
)
from pcclean.inference.cascade.hierarchy import Hierarchy, Projection, SurfaceEstimate
from pcclean.networks.level_selector import LevelSelector, compute_blend_weights, compute_filter_weights
from pcclean.outcome import PointClass

REGION_LEVELS = 3
"""A region is a centroid this many levels above its points, so it has about 64 of them."""
_MIN_CLASS_WEIGHT = 0.7
_MIN_RAY_ALIGNMENT = 0.8
_HEAVY_NOISE = 0.45, 0.55
"""The mean residual, in spacings."""


@dataclass(frozen=True)
class LevelStep:
    """The points of `level` in relation to the surface of the next coarser level."""

    hierarchy: Hierarchy
    level: int
    coarse: SurfaceEstimate
    projection: Projection
    alignment: Tensor
    """(M, 1) near 1 in accumulated frames, where a point's neighbors are on its own ray and not beside it."""
    features: Tensor
    """(M, C) for each centroid of the coarser level."""
    mean_residuals: Tensor
    """(N, 3) around each point."""
    log_energy: Tensor
    """(N, 1) of each point's own residual."""

    @staticmethod
    def from_coarse(hierarchy: Hierarchy, level: int, coarse: SurfaceEstimate) -> LevelStep:
        projection = hierarchy.project(level, coarse)
        alignment = hierarchy.measure_alignment(level, coarse.normals)
        features, means = describe_projection(hierarchy, level, projection, coarse, alignment)
        log_energy = compress_energy(compute_energy(projection.residuals / hierarchy.spacings[level].float()[:, None]))
        return LevelStep(
            hierarchy, level, coarse, projection, alignment, features, hierarchy.interpolate(means, level), log_energy
        )

    @cached_property
    def ray_regions(self) -> Tensor:
        """The mask (R, 1) of regions of accumulated frames, in which a network sees only single rays."""
        return self.hierarchy.pool(self.alignment, self.level + 1, REGION_LEVELS - 1) > _MIN_RAY_ALIGNMENT

    @cached_property
    def ray_weights(self) -> Tensor:
        """(N, 1) `ray_regions`, interpolated to the points."""
        return self.hierarchy.interpolate(self.ray_regions.float(), self.level, REGION_LEVELS)

    @cached_property
    def heavy_noise(self) -> Tensor:
        """(M, 1) 1 at the centroids around which the residuals are heavy."""
        hierarchy, level = self.hierarchy, self.level
        lengths = compute_energy(self.projection.residuals).sqrt_() / hierarchy.spacings[level].float()[:, None]
        return ramp_values(hierarchy.interpolate(hierarchy.pool(lengths, level, 4), level + 1, 3), _HEAVY_NOISE)

    @cached_property
    def heavy_scatter(self) -> Tensor:
        """(N, 1) 1 at the points with heavy noise, other than that of accumulated frames."""
        return self.hierarchy.interpolate(self.heavy_noise, self.level) * (1 - self.ray_weights)

    def predict_filter_weights(self, selector: LevelSelector) -> tuple[Tensor, Tensor]:
        """Return the arguments of `filter_residuals`.

        A coarse level keeps no residual: the next level recovers shape that it loses, but not noise that it keeps.
        """
        if self.level:
            return torch.zeros_like(self.log_energy), torch.zeros_like(self.log_energy)
        parameters = self.hierarchy.interpolate(selector.predict_filter(self.features), self.level)
        return compute_filter_weights(parameters, self.log_energy)

    def filter_residuals(self, own_weights: Tensor, mean_weights: Tensor) -> SurfaceEstimate:
        """Return the coarser surface plus these fractions (N, 1) of each point's own and mean residual."""
        displacements = (self.mean_residuals * mean_weights - self.projection.residuals) * (1 - own_weights)
        probabilities = self.coarse.class_probabilities
        inherited = torch.stack([probabilities[:, PointClass.SURFACE], self.coarse.levels], 1)
        is_surface, levels = self.hierarchy.interpolate(inherited, self.level).unbind(1)
        detail = (own_weights + 0.4 * mean_weights * (1 - own_weights))[:, 0]
        return SurfaceEstimate(
            self.hierarchy.points[self.level] + displacements,
            self.projection.normals,
            # A centroid that is an outlier says nothing about the single points around it.
            torch.stack([is_surface, 1 - is_surface, torch.zeros_like(is_surface)], 1),
            levels + detail * (self.level - levels),
        )

    def assess_refinement(
        self, selector: LevelSelector, filtered: SurfaceEstimate, refined: SurfaceEstimate, is_full_network: bool
    ) -> tuple[SurfaceEstimate, Tensor]:
        """Return `refined` with the shape that its network removed restored, and its weight (N, 1)."""
        features, means = describe_refinement(self.hierarchy, self.level, filtered, refined, is_full_network)
        weights, restorations = compute_blend_weights(selector.predict_blend(self.features, features))
        columns = self.hierarchy.interpolate(
            torch.cat([weights, means * restorations * (not self.level)], 1), self.level
        )
        weights, corrections = columns.split([1, 3], 1)
        return replace(refined, points=refined.points - project_onto_normals(corrections, refined.normals)), weights


def blend_estimates(
    filtered: SurfaceEstimate, refined: SurfaceEstimate, weights: Tensor, coverage: Tensor
) -> SurfaceEstimate:
    """Blend two estimates by `weights` (N, 1). `coverage` (N, 1) falls to 0 where the network did not run."""
    weights = weights * coverage
    points = filtered.points.lerp(refined.points, weights.double())
    signs = torch.ones_like(weights).copysign((filtered.normals * refined.normals).sum(1, keepdim=True))
    normals = torch.nn.functional.normalize(filtered.normals.lerp(refined.normals * signs, weights))
    # The finer network sees single points, so its classes prevail whatever the weight of its positions.
    class_weights = weights.maximum(_MIN_CLASS_WEIGHT * coverage)
    probabilities = filtered.class_probabilities.lerp(refined.class_probabilities, class_weights)
    levels = filtered.levels.lerp(refined.levels, weights[:, 0])
    return SurfaceEstimate(points, normals, probabilities, levels)
