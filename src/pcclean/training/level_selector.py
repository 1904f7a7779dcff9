"""Train the cascade's level selector on the estimates that the bundled PD-Refiners give for simulated patches."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from pcclean.geometry.knn import KnnIndex
from pcclean.geometry.spacing import estimate_local_spacing
from pcclean.inference.cascade.features import WINDOW_LEVELS, describe_refinement, project_onto_normals
from pcclean.inference.cascade.hierarchy import Hierarchy, SurfaceEstimate
from pcclean.inference.cascade.refine import refine_points
from pcclean.inference.cascade.run import count_coarse_levels
from pcclean.inference.cascade.steps import LevelStep, blend_estimates
from pcclean.inference.executor import open_patch_executor
from pcclean.networks.level_selector import LevelSelector, compute_blend_weights, compute_filter_weights
from pcclean.networks.pd_refiner.model import PDRefiner
from pcclean.networks.weights import load_network
from pcclean.outcome import PointClass
from pcclean.training.data.examples import generate_example
from pcclean.training.data.scenes import SUBSAMPLED_DATASET, generate_scene
from pcclean.training.optimizer import MuonAdam
from pcclean.training.trainer import split_meshes

_SCAN_DATASET = replace(
    SUBSAMPLED_DATASET,
    patch_points=6000,
    object_point_counts=(10_000, 20_000, 50_000, 100_000, 200_000),
    even_fraction=0.0,
    uniform_fraction=0.2,
    outdoor_fraction=0.25,
    close_up_fraction=0.75,
    max_scan_points=25_000,
    relief_fraction=0.0,
    centroid_fraction=0.0,
)
_SMALL_DATASET = replace(
    _SCAN_DATASET, patch_points=3000, object_point_counts=(6000, 10_000, 50_000), even_fraction=0.25
)
"""For the full network, which serves small clouds."""
_ACCUMULATED_DATASET = replace(
    _SCAN_DATASET, uniform_fraction=0.0, outdoor_fraction=0.0, close_up_fraction=1.0, accumulated_fraction=1.0
)
_TINY_DATASET = replace(
    _SMALL_DATASET, patch_points=1400, object_point_counts=(2000, 3000, 6000), uniform_fraction=0.45
)
_DATASETS = (*[_SCAN_DATASET] * 6, _ACCUMULATED_DATASET, _SMALL_DATASET, _SMALL_DATASET, _TINY_DATASET)
_RELIEF_WEIGHT = 1.6
"""Lost shape counts more than kept noise."""
_SHARED_ERROR_LEVELS = 4
_SEED_COUNT, _SCENES_PER_SEED = 20, 20
_STEP_COUNT, _ROUND_COUNT = 4000, 2
_SAMPLES_PER_LEVEL = 768
_BATCH_SIZE = 96
_LEARNING_RATE, _FEATURE_NOISE = 0.01, 0.03


@dataclass(frozen=True)
class SelectorExample:
    """A patch's hierarchy, the networks' estimate of each level, and the true plane at each of their points."""

    hierarchy: Hierarchy
    estimates: list[SurfaceEstimate]
    true_points: list[Tensor]
    true_normals: list[Tensor]
    """Zero for a point that is not on a surface, which must not move."""
    is_full_network: bool
    weight: float


def generate_selector_examples(
    mesh_paths: Sequence[Path], scene_count: int, subsampled: PDRefiner, full: PDRefiner, seed: int
) -> list[SelectorExample]:
    """Return four examples for each scene, of which two have relief."""
    rng, examples = np.random.default_rng(seed), []
    for scene_index in range(scene_count):
        config = _DATASETS[scene_index % len(_DATASETS)]
        finest = full if config in (_SMALL_DATASET, _TINY_DATASET) else subsampled
        scene = generate_scene(mesh_paths, config, rng)
        for relief_fraction in (0.0, 0.0, 1.0, 1.0):
            arrays = generate_example(scene, replace(config, relief_fraction=relief_fraction), rng)
            has_relief = relief_fraction and not scene.is_even and PointClass.NON_SURFACE not in arrays["classes"]
            examples.append(_run_networks(arrays, subsampled, finest, _RELIEF_WEIGHT if has_relief else 1.0))
    return examples


def train_level_selector(
    examples: Sequence[SelectorExample], step_count: int, round_count: int, log: Callable[[str], object]
) -> LevelSelector:
    """Train in rounds, because the features of a level depend on the selector's choices at the coarser ones."""
    torch.manual_seed(0)
    selector = LevelSelector()
    optimizer = MuonAdam(selector)
    for round_index in range(round_count):
        with torch.no_grad():
            rows = [row for example in examples for row in _sample_levels(example, selector)]
        table = {name: torch.stack([row[name] for row in rows]).nan_to_num() for name in rows[0]}
        round_steps = step_count if round_index == round_count - 1 else step_count // 4
        losses = []
        for step_index in range(round_steps):
            optimizer.learning_rate.fill_(_LEARNING_RATE * min((step_index + 1) / 30, 1 - step_index / round_steps))
            indices = torch.multinomial(table["weight"], _BATCH_SIZE, replacement=True)
            start = int(torch.randint(24, ())) * (_SAMPLES_PER_LEVEL // 24)
            batch = {
                name: values[indices, start : start + _SAMPLES_PER_LEVEL // 24]
                for name, values in table.items()
                if name != "weight"
            }
            # Without this noise, the selector relies on details of the simulation.
            for name in ("features", "refinement_features"):
                batch[name] = batch[name] + _FEATURE_NOISE * torch.randn_like(batch[name][:, :1])
            loss = _compute_loss(selector, batch)
            loss.backward()
            optimizer.step()
            losses.append(float(loss.detach()))
        log(f"round {round_index + 1}: loss {np.mean(losses[-200:]):.4f}")
    return selector


def _run_networks(
    arrays: dict[str, np.ndarray], subsampled: PDRefiner, finest: PDRefiner, weight: float
) -> SelectorExample:
    points, clean, normals = (torch.from_numpy(arrays[name]).double() for name in ("noisy", "clean", "normals"))
    top_level = count_coarse_levels(len(points))
    hierarchy = Hierarchy(points, estimate_local_spacing(points), top_level + WINDOW_LEVELS)
    with open_patch_executor(subsampled, 1) as executor:
        estimates = [
            refine_points(hierarchy.points[level], hierarchy.spacings[level], level, network, executor)
            for level, network in enumerate([finest, *[subsampled] * top_level])
        ]
    index, true_points, true_normals = KnnIndex(clean), [], []
    for level, estimate in enumerate(estimates):
        nearest = index.query_nearest(estimate.points)[1]
        is_surface = torch.from_numpy(arrays["classes"][:: 4**level, None] == PointClass.SURFACE)
        true_points.append(clean[nearest])
        true_normals.append(normals[nearest].float() * is_surface)
    return SelectorExample(hierarchy, estimates, true_points, true_normals, finest is not subsampled, weight)


def _sample_levels(example: SelectorExample, selector: LevelSelector) -> list[dict[str, Tensor]]:
    """Run the cascade with every network everywhere, and return features and signed errors of random points."""
    hierarchy, estimate, rows = example.hierarchy, example.estimates[-1], []
    for level in reversed(range(len(example.estimates) - 1)):
        step, refined = LevelStep.from_coarse(hierarchy, level, estimate), example.estimates[level]
        is_full = example.is_full_network and not level
        filtered = step.filter_residuals(*step.predict_filter_weights(selector))
        refinement_features, means = describe_refinement(hierarchy, level, filtered, refined, is_full)
        if level:
            restored, weights = step.assess_refinement(selector, filtered, refined, is_full)
            estimate = blend_estimates(filtered, restored, weights, torch.ones_like(weights))

        points, is_surface = hierarchy.points[level], example.true_normals[level].any(1, keepdim=True)
        normals = example.true_normals[level].where(is_surface, step.projection.normals)
        targets = example.true_points[level].where(is_surface, points)
        # No level can know the part of the error that thousands of points share, so it must not blur the comparison.
        input_errors = project_onto_normals((points - targets).float(), normals)
        depth = _SHARED_ERROR_LEVELS - level
        targets = targets + hierarchy.interpolate(hierarchy.pool(input_errors, level, depth), level, depth) * is_surface
        normals = normals / hierarchy.spacings[level][:, None]
        vectors = [points - targets, step.projection.residuals, step.mean_residuals, refined.points - targets]
        vectors.append(hierarchy.interpolate(means, level))
        indices = torch.randint(len(points), (_SAMPLES_PER_LEVEL,))
        parents = hierarchy.get_parent_indices(level)[torch.randint(3, indices.shape), indices]
        rows.append(
            {
                "features": step.features[parents],
                "refinement_features": refinement_features[parents],
                "log_energy": step.log_energy[indices],
                "heights": torch.stack([(vector * normals).sum(1) for vector in vectors], 1)[indices].float(),
                "is_finest": torch.full((_SAMPLES_PER_LEVEL, 1), float(not level)),
                "weight": torch.tensor(example.weight if not level else 0.4 / example.weight),
            }
        )
    return rows


def _compute_loss(selector: LevelSelector, batch: dict[str, Tensor]) -> Tensor:
    input_errors, residuals, mean_residuals, refined_errors, mean_displacements = batch["heights"].split(1, 2)
    features = batch["features"]
    parameters, logits = (
        selector.predict_filter(features),
        selector.predict_blend(features, batch["refinement_features"]),
    )
    own_weights, mean_weights = compute_filter_weights(parameters, batch["log_energy"])
    own_weights, mean_weights = own_weights * batch["is_finest"], mean_weights * batch["is_finest"]
    filtered_errors = input_errors + (mean_residuals * mean_weights - residuals) * (1 - own_weights)
    weights, restorations = compute_blend_weights(logits)
    restorations = restorations * batch["is_finest"]
    blended_errors = filtered_errors.detach().lerp(refined_errors - restorations * mean_displacements, weights)
    errors = torch.cat([filtered_errors, blended_errors], 2)
    errors = (errors.square() + 1e-7).sqrt().clamp(max=5)
    typical_errors = selector.predict_errors(features) + 0.002
    # Relative errors, so that a smooth region counts as much as an edge, and light noise as much as heavy noise.
    position_loss = 4 * (errors / (4 * typical_errors.detach() + 0.02)).log1p().mean()
    # A saturated weight has no gradient left with which to recover.
    saturation = parameters.square().mean() + 0.2 * logits.square().mean()
    calibration_loss = ((errors.detach() + 0.002) / typical_errors).log().square().mean()
    return position_loss + 0.0005 * saturation + 0.5 * calibration_loss


def main() -> None:
    """Run as `python -m pcclean.training.level_selector MESH_DIRECTORY OUTPUT_FILE`, after training the networks."""
    mesh_directory, output_path = map(Path, sys.argv[1:])
    mesh_paths = split_meshes(mesh_directory)[0]
    subsampled, full = (load_network("pd-refiner", None, "cpu", fast) for fast in (True, False))
    assert isinstance(subsampled, PDRefiner) and isinstance(full, PDRefiner)
    torch.set_num_threads(1)
    examples = [
        example
        for seed in range(_SEED_COUNT)
        for example in generate_selector_examples(mesh_paths, _SCENES_PER_SEED, subsampled, full, seed)
    ]
    save_file(train_level_selector(examples, _STEP_COUNT, _ROUND_COUNT, print).state_dict(), output_path)


if __name__ == "__main__":
    main()
