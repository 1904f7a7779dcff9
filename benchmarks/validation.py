"""Compare PD-Refiner weights on whole clouds of the validation meshes, so that no test shape takes part in the choice.

The trainer's validation scores patches and omits the hardest tenth. This script scores the published benchmark's six
cases through `pcclean.denoise`, with an untrimmed mean.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from common import Clouds, create_parser, print_table
from denoising import CASES, build_header

import pcclean
from pcclean.formats.mesh import read_mesh
from pcclean.training.data.sampling import sample_mesh_evenly
from pcclean.training.data.shapes import normalize_mesh
from pcclean.training.trainer import split_meshes

_MIN_AREA = 1.0
"""In the unit sphere. On a more slender shape, the noise is wider than the shape and would dominate the mean."""
_MESH_STRIDES = {10: 1, 50: 2}
"""By thousands of points. The larger clouds use every second mesh, to bound the run time."""


def sample_clean_clouds(mesh_directory: Path) -> dict[int, Clouds]:
    """Return Poisson-disk samples of the validation meshes in `mesh_directory`, keyed by thousands of points."""
    meshes = [normalize_mesh(read_mesh(path)) for path in split_meshes(mesh_directory)[1]]
    meshes = sorted((mesh for mesh in meshes if mesh.area >= _MIN_AREA), key=lambda mesh: mesh.area)
    rng = np.random.default_rng(0)
    return {
        thousands: [sample_mesh_evenly(mesh, 1000 * thousands, rng).points.astype(float) for mesh in meshes[::stride]]
        for thousands, stride in _MESH_STRIDES.items()
    }


def compute_mean_chamfer(clean_clouds: Iterable[np.ndarray], noise_percent: int, weights_path: Path) -> float:
    """Return the mean Chamfer distance, x1e-5, after adding `noise_percent` % of noise and denoising."""
    rng, distances = np.random.default_rng(noise_percent), []
    for clean in clean_clouds:
        denoised = pcclean.denoise(clean + rng.normal(0, noise_percent / 100, clean.shape), weights=weights_path)
        distances.append(pcclean.compare(denoised, clean, normalize="sphere")["chamfer"])
    return 1e5 * float(np.mean(distances))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("meshes", type=Path, help="the directory that `pcclean train --meshes` was given")
    parser.add_argument("weights", type=Path, nargs="+", help="the PD-Refiner weights files to compare")
    options = parser.parse_args()
    clean_clouds = sample_clean_clouds(options.meshes)
    rows = (
        [path, *(f"{compute_mean_chamfer(clean_clouds[thousands], noise, path):.2f}" for thousands, noise in CASES)]
        for path in options.weights
    )
    print_table(f"Chamfer distance x1e-5, on {len(clean_clouds[10])} meshes", build_header(CASES), rows)


if __name__ == "__main__":
    main()
