"""The fields that a tile carries for inference, under names that do not depend on the source file."""

from collections.abc import Collection
from dataclasses import fields, replace

import numpy as np

from pcclean.attributes.selection import select_points
from pcclean.attributes.viewpoint import get_viewpoints
from pcclean.cloud import Header, PointCloud
from pcclean.field_names import NORMAL_FIELDS, resolve_field_names
from pcclean.formats.conversion import is_scalar
from pcclean.storage.chunked import ChunkedArray, StoredCloud

MOVABLE_FIELD = "pcclean:is_movable"
"""False (N,) for a point outside `classes`. Absent if `classes` is not set."""
VIEWPOINT_FIELD = "pcclean:viewpoint"
"""The sensor position (N, 3) of each point. Absent if it is unknown."""

_SPLAT_FIELDS = ("scale_0", "scale_1", "scale_2", "rot_0", "rot_1", "rot_2", "rot_3", "opacity")
_INFERENCE_FIELDS = (
    "classification",
    "withheld",
    "return_number",
    "number_of_returns",
    "intensity",
    *NORMAL_FIELDS,
    *_SPLAT_FIELDS,
)
PROTECTIVE_FIELDS = ("classification", "return_number", "number_of_returns", "key_point", MOVABLE_FIELD, *_SPLAT_FIELDS)
"""The fields that limit a point's displacement. Duplicates that differ in one cannot share a result."""


def map_inference_fields(schema: PointCloud) -> dict[str, str]:
    """Return {field name: canonical name} for the numeric scalar fields of `schema` that inference reads."""
    names = {name: name for name in _SPLAT_FIELDS if name in schema.fields} | resolve_field_names(schema.fields)
    return {
        names[canonical]: canonical
        for canonical in _INFERENCE_FIELDS
        if canonical in names and is_scalar(schema.fields[names[canonical]])
    }


def map_all_fields(schema: PointCloud) -> dict[str, str]:
    """Return {field name: name in a tile} for every field of `schema`, in order."""
    canonical_names = map_inference_fields(schema)
    return {
        name: canonical_names.get(name, f"source:{name}" if name in _INFERENCE_FIELDS else name)
        for name in schema.fields
    }


def make_tile_source(
    cloud: StoredCloud,
    tile_names: dict[str, str],
    viewpoint: tuple[float, ...] | None,
    classes: Collection[int] | None = None,
) -> StoredCloud:
    """Return a view of `cloud` with the fields in `tile_names` renamed, and the derived fields of this module."""
    columns = {tile_name: cloud.fields[name] for name, tile_name in tile_names.items()}
    if classes is not None:
        columns[MOVABLE_FIELD] = ChunkedArray(
            lambda: (select_points(chunk, classes) for chunk in cloud.parts()), np.empty(0, bool), len(cloud)
        )
    if (viewpoints := get_viewpoints(cloud, viewpoint)) is not None:
        columns[VIEWPOINT_FIELD] = viewpoints
    return replace(cloud, fields=columns, header=to_base_header(cloud.header))


def to_base_header(header: Header | None) -> Header | None:
    """Return the format-independent attributes of `header`, which are valid for any subset of the rows."""
    return header and Header(**{field.name: getattr(header, field.name) for field in fields(Header)})
