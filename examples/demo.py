"""Generate a noisy cloud, denoise and upsample it with the command line, and render the three clouds.

python examples/demo.py OUTPUT_DIRECTORY
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

import pcclean
from pcclean.geometry.mesh import Mesh
from pcclean.reports.camera import select_views
from pcclean.reports.picture import draw_clouds

POINT_COUNT = 30_000
NOISE_SIGMA = 0.045


def generate_knot_mesh(segment_count: int = 900) -> Mesh:
    """Return a trefoil with a square section: curved faces, sharp edges and narrow gaps. It is not training data."""
    t = np.linspace(0, 2 * np.pi, segment_count, endpoint=False)[:, None]
    curve = np.hstack([np.sin(t) + 2 * np.sin(2 * t), np.cos(t) - 2 * np.cos(2 * t), -np.sin(3 * t)])
    tangents = np.roll(curve, -1, 0) - np.roll(curve, 1, 0)
    right = np.cross(tangents, (0, 0, 1))
    up = np.cross(right, tangents)
    right, up = (0.42 * axis / np.linalg.norm(axis, axis=1, keepdims=True) for axis in (right, up))
    vertices = np.stack([curve + right + up, curve - right + up, curve - right - up, curve + right - up], 1)
    indices = np.arange(4 * segment_count).reshape(segment_count, 4)
    next_corner, next_segment, diagonal = (np.roll(indices, shift, (0, 1)) for shift in ((0, -1), (-1, 0), (-1, -1)))
    faces = np.stack([indices, next_segment, diagonal, indices, diagonal, next_corner], -1).reshape(-1, 3)
    return Mesh(vertices.reshape(-1, 3), faces)


def main(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    rng, mesh = np.random.default_rng(0), generate_knot_mesh()
    paths = {name: output_directory / f"{name}.ply" for name in ("noisy", "denoised", "upsampled")}
    pcclean.write(
        mesh.sample_points(POINT_COUNT, rng)[0] + rng.normal(0, NOISE_SIGMA, (POINT_COUNT, 3)), paths["noisy"]
    )

    for command, output_name in ((["denoise"], "denoised"), (["upsample", "--ratio", "8"], "upsampled")):
        arguments = [*command, str(paths["noisy"]), "-o", str(paths[output_name]), "--overwrite"]
        print("$ pcclean", *arguments, flush=True)
        subprocess.run([sys.executable, "-m", "pcclean", *arguments], check=True)

    clouds = {name: pcclean.read(path).positions for name, path in paths.items()}
    print("\nMean distance to the true surface")
    for name, points in clouds.items():
        print(f"  {name:<10}{mesh.compute_distances(points).mean():.4f}  ({len(points):,} points)")
    views = select_views(clouds["noisy"], towards=(0.2, -0.45, 1), up=(0, 1, 0))
    image_path = output_directory / "demo.png"
    draw_clouds({name.capitalize(): points for name, points in clouds.items()}, image_path, views=views, width=420)
    print(f"\nOpen {image_path} to see them.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
