"""Denoise one tile: displace each of its points onto the surface."""

import numpy as np

from pcclean.attributes.limits import clamp_by_fields, clamp_lengths
from pcclean.attributes.transfer import replace_positions
from pcclean.cloud import PointCloud
from pcclean.config import DenoiseConfig
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.normals.plan import NormalPlan
from pcclean.inference.normals.tile import compute_normal_columns
from pcclean.inference.prediction import Prediction, predict_surface
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.inference.safety.estimate import estimate_tile
from pcclean.inference.safety.groups import SurfaceGroup
from pcclean.networks.presets import Network
from pcclean.outcome import TileResult
from pcclean.tiling.store import Tile


def denoise_tile(
    tile: Tile, config: DenoiseConfig, plan: NormalPlan | None, network: Network, executor: PatchExecutor
) -> TileResult:
    """Denoise `tile`. The result adds `position` (N, 3), the outlier columns and the normal columns of `plan`."""

    def predict_group(group: SurfaceGroup, group_executor: PatchExecutor) -> Prediction:
        return predict_surface(group.cloud, network, group_executor, config, max(len(cloud), tile.total_point_count))

    cloud = NormalizedPoints(tile.unique, executor.device)
    estimate = estimate_tile(tile, cloud, predict_group, executor, config.outlier_threshold)

    displacements = cloud.scatter_to_rows(estimate.displacements * cloud.unit)
    displacements = clamp_by_fields(tile.cloud, displacements) * config.strength
    if config.max_move is not None:
        displacements = clamp_lengths(displacements, config.max_move)
    output = replace_positions(PointCloud(tile.cloud.positions), tile.cloud.positions + displacements)

    distances = np.sqrt(np.einsum("nd,nd->n", displacements, displacements))
    columns, components = {"position": output.positions, "displacement": distances, **estimate.outlier_columns}, None
    columns["noise_scale"] = cloud.scatter_to_rows(estimate.prediction.noise_scales)
    if plan:
        normals = cloud.scatter_to_rows(estimate.prediction.normals)
        normal_columns, components = compute_normal_columns(tile, plan, output.positions, normals)
        columns |= normal_columns
    return TileResult(tile.drop_halo(columns), output.tolerance, executor.device.type, components=components)
