"""Evaluate outlier detection on labelled scans beside statistical and cluster filters, render it, and time it.

The speed section needs PDAL on PATH.
"""

import json
import resource
import shutil
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import (
    PCCLEAN,
    Rows,
    create_parser,
    get_data_directory,
    measure_seconds,
    print_table,
    run_process,
    run_sections,
)

import pcclean
from pcclean.errors import FormatError
from pcclean.geometry.knn import query_knn
from pcclean.geometry.morton import UniquePoints
from pcclean.inference.outliers.score import score_outliers

LABELLED_FILES = {
    "failing/geometry/farm_noise.laz": "user_data",
    "failing/geometry/floaters.ply": "cluster_size",
    "failing/geometry/mixed_pixels.ply": "mixed",
    "real-outliers/apple_01.ply": "label",
    "real-outliers/apple_02.ply": "label",
    "real-outliers/zurich.laz": "classification",
    "real-outliers/wads_seq36_042223.ply": "label",
}
"""Each file, and the field that holds its labels."""
FARM_KINDS = {1: "single birds", 2: "bird clusters", 3: "haze", 4: "single low points"}
SPEED_POINT_COUNT = 2_000_000


def load_labelled_cloud(relative_path: str) -> tuple[pcclean.PointCloud, dict[str, np.ndarray]]:
    """Return the cloud without its labels or classes, and the mask of each kind of outlier."""
    cloud, label_field = pcclean.read(get_data_directory() / relative_path), LABELLED_FILES[relative_path]
    labels = cloud.fields[label_field]
    if label_field == "user_data":
        values = np.unique(labels[labels > 0]).tolist()
        kinds = {FARM_KINDS.get(value, f"low clusters of {value - 100}"): labels == value for value in values}
    elif label_field == "cluster_size":
        kinds = {f"clusters of {size}": labels == size for size in np.unique(labels[labels > 0])}
    else:
        kinds = {"outliers": labels == 7 if label_field == "classification" else labels > 0}
    for name in {label_field, "classification"} & set(cloud.fields):
        cloud = cloud.with_field(name, np.zeros_like(cloud.fields[name]))
    return cloud, kinds


def detect_outliers(cloud: pcclean.PointCloud, **options: object) -> np.ndarray:
    return pcclean.denoise(cloud, outliers="flag", **options).fields["outlier"] > 0


def compute_f1(is_flagged: np.ndarray, is_outlier: np.ndarray) -> float:
    return 2 * (is_flagged & is_outlier).sum() / (is_flagged.sum() + is_outlier.sum())


def apply_best_threshold(values: np.ndarray, is_outlier: np.ndarray) -> np.ndarray:
    """Return the mask of the `values` at or above the threshold that has the highest F1."""
    _, ranks = np.unique(-values, return_inverse=True)
    flagged_counts, hit_counts = np.bincount(ranks).cumsum(), np.bincount(ranks, is_outlier).cumsum()
    return ranks <= np.argmax(hit_counts / (flagged_counts + is_outlier.sum()))


def run_peer_filters(points: np.ndarray, is_outlier: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the flags of each classical filter."""
    import open3d

    def select_best(candidates: Iterator[np.ndarray]) -> np.ndarray:
        return max(candidates, key=lambda is_flagged: compute_f1(is_flagged, is_outlier))

    points = points - points.min(0)
    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    kept_indices = cloud.remove_statistical_outlier(nb_neighbors=20, std_ratio=2.0)[1]
    yield "statistical, usual", ~np.isin(np.arange(len(points)), kept_indices)

    distances = query_knn(points, points, 51)[0][:, 1:]
    mean_distances = (distances[:, :neighbor_count].mean(1) for neighbor_count in (2, 4, 8, 12, 20, 30, 50))
    yield "statistical, tuned", select_best(apply_best_threshold(values, is_outlier) for values in mean_distances)

    labelings = (np.asarray(cloud.cluster_dbscan(f * np.median(distances[:, 7]), 1)) for f in (1, 1.5, 2.2))
    sizes = (np.bincount(labels)[labels] for labels in labelings)
    yield "clusters, tuned", select_best(apply_best_threshold(-values, is_outlier) for values in sizes)


def benchmark_labelled(_: Namespace) -> None:
    for relative_path in LABELLED_FILES:
        cloud, kinds = load_labelled_cloud(relative_path)
        is_outlier = np.any(list(kinds.values()), axis=0)
        options = {"viewpoint": (0, 0, 0)} if "wads" in relative_path else {}
        methods = {
            "`denoise`": detect_outliers(cloud, **options),
            "`--strength 0`": detect_outliers(cloud, strength=0, **options),
            **dict(run_peer_filters(cloud.positions, is_outlier)),
        }
        rows = [
            [f"{kind} found, of {mask.sum():,}", *(f"{flags[mask].mean():.1%}" for flags in methods.values())]
            for kind, mask in kinds.items()
        ]
        rows.append(["other points flagged", *(f"{flags[~is_outlier].mean():.3%}" for flags in methods.values())])
        rows.append(["F1", *(f"{compute_f1(flags, is_outlier):.2f}" for flags in methods.values())])
        print_table(Path(relative_path).name, ["", *methods], rows)


def render_outliers(points: np.ndarray, is_outlier: np.ndarray, path: Path) -> None:
    """Write views of `points` (N, 3) along z and along y to `path`, with the outliers in red."""
    from PIL import Image

    size, views = 1000, []
    for axes in ([0, 1], [0, 2]):
        offsets = points[:, axes] - points[:, axes].min(0)
        columns, rows = (1 + offsets / offsets.max() * (size - 3)).astype(int).T
        view = np.full((size, size, 3), 255, np.uint8)
        view[rows, columns] = 140
        for row_step, column_step in np.ndindex(3, 3):
            view[rows[is_outlier] + row_step - 1, columns[is_outlier] + column_step - 1] = (220, 0, 0)
        views.append(view[::-1])
    Image.fromarray(np.hstack(views)).save(path)


def benchmark_scans(options: Namespace) -> None:
    def iter_rows() -> Rows:
        for path in sorted((get_data_directory() / "scans").glob("*.[lp][alc][zyd]")):
            try:
                cloud = pcclean.read(path)
            except FormatError:
                yield [path.name, "unsupported format", "", ""]
                continue
            points, is_outlier = cloud.positions[cloud.valid], detect_outliers(cloud, strength=0)[cloud.valid]
            if options.pictures:
                options.pictures.mkdir(parents=True, exist_ok=True)
                render_outliers(points, is_outlier, options.pictures / f"{path.stem}.png")
            yield [path.name, f"{len(points):,}", f"{is_outlier.sum():,}", f"{is_outlier.mean():.3%}"]

    print_table("Flagged by `denoise --strength 0`", ["scan", "points", "flagged", "fraction"], iter_rows())


def make_speed_cloud() -> pcclean.PointCloud:
    """Return `SPEED_POINT_COUNT` points: copies of a city's airborne scan, side by side."""
    cloud = load_labelled_cloud("real-outliers/zurich.laz")[0]
    copy_indices, rows = np.divmod(np.arange(SPEED_POINT_COUNT), len(cloud))
    cloud = cloud.take(rows)
    shifts = np.outer(copy_indices, (np.ptp(cloud.positions[:, 0]).round(), 0, 0))
    return pcclean.PointCloud(cloud.positions + shifts, cloud.fields, cloud.header)


def time_process(command: list[str]) -> tuple[float, float]:
    """Return the wall time and the CPU time of `command`."""
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    wall_seconds = measure_seconds(lambda: run_process(command))
    return wall_seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start


def benchmark_speed(_: Namespace) -> None:
    cloud = make_speed_cloud()
    with tempfile.TemporaryDirectory() as directory:
        source, output, pipeline = (Path(directory, name) for name in ("in.las", "out.las", "pipeline.json"))
        pcclean.write(cloud, source)
        pipeline.write_text(json.dumps([str(source), {"type": "filters.outlier"}, str(output)]))
        denoise = [*PCCLEAN, "denoise", str(source), "--outliers", "flag", "--overwrite", "-o", str(output)]
        commands = {"`denoise --strength 0`": [*denoise, "--strength", "0"], "`denoise`": denoise}
        if shutil.which("pdal"):
            commands["PDAL `filters.outlier`"] = ["pdal", "pipeline", str(pipeline)]
        else:
            print("PDAL is skipped: it is not on PATH.")
        rows = [[name, *(f"{seconds:.2f}" for seconds in time_process(command))] for name, command in commands.items()]
    score_seconds = measure_seconds(
        lambda: score_outliers(cloud, UniquePoints.from_positions(cloud.positions)), time.process_time
    )
    rows.append(["the outlier score within `denoise`", "", f"{score_seconds:.2f}"])
    print_table(f"{SPEED_POINT_COUNT:,} points, LAS to LAS", ["", "wall seconds", "CPU seconds"], rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--pictures", type=Path, metavar="DIRECTORY", help="render each scan into this directory")
    run_sections(parser, benchmark_labelled, benchmark_scans, benchmark_speed)
