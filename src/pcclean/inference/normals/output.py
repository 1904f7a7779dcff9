"""Write the tiles' normals to the output cloud."""

from dataclasses import replace

import numpy as np

from pcclean.attributes.normals import add_normal_fields, replace_normals
from pcclean.cloud import PointCloud
from pcclean.field_names import NORMAL_FIELDS, resolve_field_group
from pcclean.inference.normals.components import ComponentMerger
from pcclean.inference.normals.tile import COMPONENT_COLUMN
from pcclean.outcome import Columns
from pcclean.storage.chunked import StoredCloud


def write_denoised_normals(
    chunk: PointCloud, selected: np.ndarray, columns: Columns, merger: ComponentMerger
) -> PointCloud:
    """Return `chunk` with the normals in the result `columns` of the rows in the mask `selected`, if there are any."""
    if "normal" not in columns:
        return chunk
    indices, normals = np.flatnonzero(selected), columns["normal"]
    if COMPONENT_COLUMN not in columns:
        return replace_normals(chunk, indices, normals * (columns["displacement"] > 0)[:, None])
    normals = normals * merger.get_signs(columns[COMPONENT_COLUMN])[:, None]
    return replace_normals(add_normal_fields(chunk), indices, normals, fill_missing=True)


def add_estimate_fields(chunk: PointCloud) -> PointCloud:
    """Return the rows `chunk` that bypass `upsample_tile`, with the fields that it adds when estimating normals."""
    return add_normal_fields(chunk).with_field(COMPONENT_COLUMN, np.zeros(len(chunk), np.uint64))


def orient_upsampled_normals(cloud: StoredCloud, merger: ComponentMerger) -> StoredCloud:
    """Return a view of `cloud` whose normals are consistent across tiles, without the field `COMPONENT_COLUMN`."""
    fields = dict(cloud.fields)
    if (component_ids := fields.pop(COMPONENT_COLUMN, None)) is None:
        return cloud
    for name in resolve_field_group(NORMAL_FIELDS, fields):
        fields[name] = fields[name].map(lambda values, ids: values * merger.get_signs(ids), component_ids)
    return replace(cloud, fields=fields)
