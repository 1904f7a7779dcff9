"""Train PD-Refiner from scratch, with one component changed at a time, for equal CPU time on one thread."""

import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from common import Rows, create_parser, print_table
from punet import compute_chamfer, compute_p2f, load_published_clouds, make_noisy_clouds
from threadpoolctl import threadpool_limits

import pcclean
from pcclean.networks.pd_refiner.pyramid import Pyramid
from pcclean.networks.pd_refiner.refiner import Refiner, RefinerState
from pcclean.networks.presets import PRESETS
from pcclean.networks.weights import read_weights
from pcclean.training.losses.edge_weights import EdgeWeights
from pcclean.training.trainer import TrainingConfig, train_network

_original_forward = Refiner.forward


def forward_without_inheritance(refiner: Refiner, state: RefinerState, pyramid: Pyramid) -> RefinerState:
    """Run `refiner`, but pass the encoder's features to the next refiner instead of the strengthened ones."""
    return replace(_original_forward(refiner, state, pyramid), features=state.features)


def return_zero_weights(_: EdgeWeights, clean_points: torch.Tensor) -> torch.Tensor:
    return torch.zeros(clean_points.shape[:2])


def limit_refiners(refiner_count: int) -> AbstractContextManager[object]:
    """Truncate the default preset to its first `refiner_count` refiners."""
    preset: Any = PRESETS["pd-refiner"]["default"]
    return patch.dict(PRESETS["pd-refiner"], default=replace(preset, refiners=preset.refiners[:refiner_count]))


# The label, the modification and the seed of each run. The product has no options that disable its components.
VARIANTS: list[tuple[str, AbstractContextManager[object], int]] = [
    ("the default, 8 refiners", nullcontext(), 0),
    ("2 refiners", limit_refiners(2), 0),
    ("no feature inheritance", patch.object(Refiner, "forward", forward_without_inheritance), 0),
    ("no edge weights", patch.object(EdgeWeights, "forward", return_zero_weights), 0),
    ("the default, another seed", nullcontext(), 1),
]


def iter_variant_rows(mesh_directory: Path, minutes: float) -> Rows:
    inputs = [load_published_clouds(10, 1), load_published_clouds(10, 2), make_noisy_clouds(10, 2)]
    for label, modification, seed in VARIANTS:
        with modification, tempfile.TemporaryDirectory() as directory:
            weights_path = Path(directory, "weights.safetensors")
            config = TrainingConfig(
                "pd-refiner", weights_path, mesh_directory, minutes=minutes, device="cpu", seed=seed
            )
            with threadpool_limits(1):
                # CPU time, so that other processes on the machine cost a variant no steps.
                train_network(config, log=lambda _: None, clock=time.process_time)
            light, heavy, resampled = (
                [pcclean.denoise(cloud, weights=weights_path) for cloud in clouds] for clouds in inputs
            )
            step_count = read_weights(weights_path, "pd-refiner").training["step_count"]
            errors = compute_chamfer(light), compute_chamfer(heavy), compute_p2f(resampled)
            yield [label, f"{step_count:,}", *(f"{error:.2f}" for error in errors)]


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("meshes", type=Path, help="the directory of training meshes")
    parser.add_argument("minutes", type=float, nargs="?", default=5, help="the CPU time of each run")
    options = parser.parse_args()
    header = ["", "steps", "CD, 1%", "CD, 2%", "P2F, 2%"]
    print_table("PU-Net, 10k points", header, iter_variant_rows(options.meshes, options.minutes))
