"""Adapt a cloud's field names, dtypes and color depth to an output format, and warn about what it omits."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from pcclean.field_names import COLOR_FIELDS, get_public_field_names, resolve_field_group, resolve_field_names
from pcclean.formats import DataLossWarning, WarningCallback
from pcclean.formats.precision import get_max_magnitude
from pcclean.formats.registry import FORMATS, Format
from pcclean.storage.chunked import ArrayOrChunked, ChunkedArray, StoredCloud, split_columns

_MODULES_WITH_CRS_AND_DEEP_COLOR = ("las", "e57")


def prepare_for_format(cloud: StoredCloud, target: Format, warn: WarningCallback) -> StoredCloud:
    """Return `cloud` with the field names and color depth that readers of the `target` format expect."""
    header = cloud.header
    if header is None:
        return cloud
    for warning in header.pending_warnings:
        warn(DataLossWarning(warning))
    if FORMATS[header.format].module == target.module:
        return cloud
    public_fields = {name: cloud.fields[name] for name in get_public_field_names(cloud.fields)}
    cloud = replace(cloud, fields=header.convert_to_common_fields(public_fields))
    omitted = header.list_format_specific_metadata()
    if header.crs and not (header.wkt and target.module in _MODULES_WITH_CRS_AND_DEEP_COLOR):
        omitted = [f"the coordinate system ({header.crs})", *omitted]
    if omitted:
        warn(DataLossWarning(f"{target.name.upper()} does not support {', '.join(omitted)}"))
    canonical_names = {name: canonical for canonical, name in resolve_field_names(cloud.fields).items()}
    cloud = replace(cloud, fields={canonical_names.get(name, name): values for name, values in cloud.fields.items()})
    return cloud if target.module in _MODULES_WITH_CRS_AND_DEEP_COLOR else convert_color_depth(cloud, 8, warn)


def get_color_field_names(cloud: StoredCloud) -> list[str]:
    """Return the names of the red, green and blue fields, or [] unless all three are numeric scalars."""
    names = resolve_field_group(COLOR_FIELDS, cloud.fields)
    return names if all(is_scalar(cloud.fields[name]) for name in names) else []


def convert_color_depth(cloud: StoredCloud, bits: int, warn: WarningCallback) -> StoredCloud:
    """Return `cloud` with colors of 8 or 16 `bits`. The source depth is inferred from the range, not the dtype."""
    names = get_color_field_names(cloud)
    if not names:
        return cloud
    groups = [names]
    alpha = resolve_field_names(cloud.fields).get("alpha")
    if alpha and bits == 8 and is_scalar(cloud.fields[alpha]):
        groups.append([alpha])
    fields = dict(cloud.fields)
    for group in groups:
        channels, is_exact = _rescale_channels([fields[name] for name in group], bits)
        fields.update(zip(group, channels, strict=True))
        if not is_exact:
            warn(f"{', '.join(group)}: rounded to {bits} bits")
    return replace(cloud, fields=fields)


def _rescale_channels(channels: list[ChunkedArray], bits: int) -> tuple[list[ChunkedArray], bool]:
    """Return `channels` rescaled to `bits`, and whether the conversion is lossless."""
    dtype, target_max = np.dtype(f"uint{bits}"), 2**bits - 1
    common_dtype = np.result_type(*(channel.dtype for channel in channels))
    channels = [channel.astype(common_dtype) for channel in channels]
    if common_dtype == np.uint8:
        return [
            channel.astype(dtype).map(lambda chunk: chunk * dtype.type(target_max // 255)) for channel in channels
        ], True
    max_value = max(map(get_max_magnitude, channels))
    source_max = 1 if common_dtype.kind == "f" and max_value <= 1 else 255 if max_value <= 255 else 65535
    if source_max > target_max and not any((chunk % 256).any() for channel in channels for chunk in channel):
        # Many writers convert 8 bits to 16 with a left shift, so white is 65280.
        source_max = 255 * 256

    def quantize(scaled: np.ndarray) -> np.ndarray:
        return np.rint(np.clip(np.nan_to_num(scaled), 0, target_max))

    channels = [channel.map(lambda chunk: chunk * (target_max / source_max)) for channel in channels]
    is_exact = all((np.abs(quantize(chunk) - chunk) < 1e-3).all() for channel in channels for chunk in channel)
    return [channel.map(quantize).astype(dtype) for channel in channels], is_exact


def is_scalar(values: ArrayOrChunked) -> bool:
    """Return whether `values` has one boolean or number per point."""
    return values.ndim == 1 and values.dtype.kind in "biuf"


def _contains_only(values: ChunkedArray, element_type: type) -> bool:
    return all(isinstance(value, element_type) for chunk in values for value in chunk.flat)


def select_storable_fields(
    fields: dict[str, ChunkedArray], dtype_kinds: str, format: str, warn: WarningCallback
) -> dict[str, ChunkedArray]:
    """Return the fields whose `dtype.kind` is in `dtype_kinds`, cast to storable dtypes. Warn about the others."""
    storable = {}
    for name, values in fields.items():
        if values.dtype.kind == "O" and _contains_only(values, str) and all(values.shape):
            values = values.astype(str)
        elif values.dtype.kind == "b":
            values = values.astype(np.uint8)
        elif values.dtype.kind == "f":
            values = values.astype(np.float32 if values.dtype.itemsize <= 4 else np.float64)
        if values.dtype.kind in dtype_kinds and (values.dtype.kind != "O" or _contains_only(values, np.ndarray)):
            storable[name] = values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))
    if omitted := [name for name in fields if name not in storable]:
        label = "fields" if len(omitted) > 1 else "field"
        warn(DataLossWarning(f"{format.upper()} does not support the {label} {', '.join(omitted)}"))
    return storable


def flatten_fields(fields: dict[str, ChunkedArray], keep: Collection[str] = ()) -> dict[str, ChunkedArray]:
    """Split each (N, K) field that is not in `keep` into scalar fields name_0, name_1 and so on."""
    flattened: dict[str, ChunkedArray] = {}
    for name, values in fields.items():
        if values.ndim == 1 or name in keep:
            flattened[name] = values
        else:
            for index, column in enumerate(split_columns(values)):
                flattened[make_unique_name(f"{name}_{index}", [*fields, *flattened])] = column
    return flattened


def rename_fields(
    fields: dict[str, ChunkedArray],
    forbidden: str,
    reserved: Iterable[str],
    warn: WarningCallback,
    limit: int | None = None,
) -> dict[str, ChunkedArray]:
    """Rename `fields` so that no name matches the regex `forbidden`, is in `reserved` or exceeds `limit` bytes."""
    used_names, result = set(reserved), {}
    for name, values in fields.items():
        valid_name = re.sub(forbidden, "_", name)
        if limit and len(valid_name.encode()) > limit:
            valid_name = valid_name.encode()[: limit - 3].decode(errors="ignore")
        if valid_name != name or name in used_names:
            valid_name = make_unique_name(valid_name, used_names | fields.keys())
            warn(f"field {name} is written as {valid_name}")
        used_names.add(valid_name)
        result[valid_name] = values
    return result


def make_unique_name(name: str, used_names: Collection[str]) -> str:
    """Return the first of `name`, name_2, name_3 and so on that is not in `used_names`."""
    candidate, suffix = name, 1
    while candidate in used_names:
        suffix += 1
        candidate = f"{name}_{suffix}"
    return candidate
