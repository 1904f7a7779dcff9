import numpy as np
import pytest
import torch
from meshes import SQUARE, TORUS, sample_uniform

from pcclean.geometry.knn import query_knn
from pcclean.geometry.morton import UniquePoints
from pcclean.inference.executor import open_patch_executor
from pcclean.inference.patches import partition_into_patches, stitch_patches
from pcclean.inference.preprocess import NormalizedPoints

CLOUDS = {
    "torus": sample_uniform(TORUS, 20_000),
    "dense corner": sample_uniform(SQUARE, 20_000) ** 4,
    "distant clusters": np.vstack([sample_uniform(TORUS, 3000), sample_uniform(TORUS, 3000) + 1e7, [[3e38, 0, 0]]]),
}


@pytest.fixture(params=CLOUDS)
def cloud(request):
    return NormalizedPoints(UniquePoints.from_positions(CLOUDS[request.param]), torch.device("cpu"))


@pytest.mark.parametrize(("point_count", "patch_count"), [(5000, 1), (7000, 2), (60_000, 2), (110_000, 2)])
def test_patches_are_two_and_equal_except_in_small_clouds(point_count, patch_count):
    cloud = NormalizedPoints(UniquePoints.from_positions(sample_uniform(TORUS, point_count)), torch.device("cpu"))
    with open_patch_executor(torch.nn.Linear(1, 1), 1, None) as executor:
        sizes = [int(patch.is_core.sum()) for patch in executor.make_patches(cloud.points, cloud.spacing, cloud.index)]
    assert sizes == pytest.approx([point_count / patch_count] * patch_count, rel=0.1)


def test_partition_assigns_each_point_to_one_core_within_patch_size(cloud):
    cores = [patch.indices[patch.is_core] for patch in partition_into_patches(cloud.points, cloud.spacing, 2000, 5)]
    np.testing.assert_array_equal(np.sort(np.concatenate(cores)), np.arange(len(cloud)))
    assert max(map(len, cores)) <= 2000


def test_partition_includes_neighbors_of_core_points(cloud):
    neighbor_indices = query_knn(cloud.points, cloud.points, 8)[1]
    patches = partition_into_patches(cloud.points, cloud.spacing, 2000, 5)
    is_included = [np.isin(neighbor_indices[patch.indices[patch.is_core]], patch.indices) for patch in patches]
    assert np.concatenate(is_included).mean() > 0.999


def test_stitch_patches_preserves_equal_values_and_blends_others(cloud):
    patches = partition_into_patches(cloud.points, cloud.spacing, 2000, 5)
    results = [
        (patch, torch.stack([patch.indices, patch.indices * 0 + patch_index], 1))
        for patch_index, patch in enumerate(patches)
    ]
    point_indices, patch_indices = stitch_patches(len(cloud), results).numpy().T
    np.testing.assert_allclose(point_indices, np.arange(len(cloud)), rtol=1e-6)
    assert 0.005 < np.mean(np.abs(patch_indices - patch_indices.round()) > 1e-3) < 0.5


def test_partition_splits_even_cloud_into_even_number_of_equal_cores():
    cloud = NormalizedPoints(UniquePoints.from_positions(CLOUDS["torus"]), torch.device("cpu"))
    sizes = [int(patch.is_core.sum()) for patch in partition_into_patches(cloud.points, cloud.spacing, 4500, 5)]
    assert len(sizes) == 6
    assert max(sizes) < 1.15 * min(sizes)


def test_normalize_points_round_trips_within_float32_precision(cloud):
    for patch in partition_into_patches(cloud.points, cloud.spacing, 2000, 5):
        points, origin, unit = patch.normalize_points(cloud.points, cloud.spacing)
        assert points.dtype == torch.float32
        errors = (points.double() * unit + origin - cloud.points[patch.indices]).norm(dim=1) / cloud.spacing[
            patch.indices
        ]
        assert errors[patch.is_core].max() < 1e-3
