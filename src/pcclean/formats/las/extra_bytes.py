"""Map a cloud's fields to and from the extra bytes of LAS point records."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from laspy import LaspyException
from laspy.extradims import get_id_for_extra_dim_type
from laspy.vlrs.known import ExtraBytesStruct

from pcclean.errors import FormatError
from pcclean.field_names import get_computed_field_names
from pcclean.formats import WarningCallback
from pcclean.formats.binary import to_native_byte_order
from pcclean.formats.conversion import (
    flatten_fields,
    make_unique_name,
    rename_fields,
    select_storable_fields,
)
from pcclean.formats.las.header import EXTRA_BYTES_KEY, LasHeader, Vlr
from pcclean.formats.precision import can_cast_exactly, is_integer_in_range
from pcclean.storage.chunked import ChunkedArray

_DESCRIPTOR_BYTES = ExtraBytesStruct.size()
_DEFAULT_EXTRA_NAME = "ExtraBytes"
_MAX_NAME_BYTES = 32
_NO_DATA_MASK, _NO_DATA_OFFSET = 1, 40


@dataclass(frozen=True)
class _Descriptor:
    """The parsed descriptor of one field."""

    name: str
    dtype: np.dtype
    scaling: tuple[np.ndarray, np.ndarray] | None = None
    """The scale and offset, unless they are the identity."""
    no_data: np.ndarray | None = None
    """The stored value that marks a missing value."""

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        return encoded * self.scaling[0] + self.scaling[1] if self.scaling else encoded


def read_extra_dimensions(
    extra_bytes: np.ndarray, header: LasHeader, used_names: Collection[str]
) -> tuple[dict[str, bytes], dict[str, np.ndarray]]:
    """Return the descriptors and the scaled values of the fields in the uint8 `extra_bytes` (N, width)."""
    # The specification allows one VLR, but some writers add one for each field.
    payload = b"".join(header.find_payloads(EXTRA_BYTES_KEY)) if extra_bytes.shape[1] else b""
    descriptors: dict[str, bytes] = {}
    fields: dict[str, np.ndarray] = {}
    start = 0
    for offset in range(0, len(payload) - _DESCRIPTOR_BYTES + 1, _DESCRIPTOR_BYTES):
        descriptor = payload[offset : offset + _DESCRIPTOR_BYTES]
        parsed = _parse_descriptor(descriptor)
        name, dtype = parsed.name, parsed.dtype
        if start == extra_bytes.shape[1]:
            break
        if not 0 < dtype.itemsize <= extra_bytes.shape[1] - start:
            raise FormatError(f"invalid header: the point records are too short for the extra field {name}")
        encoded = np.ascontiguousarray(extra_bytes[:, start : start + dtype.itemsize]).view(dtype.base)
        encoded = to_native_byte_order(encoded if dtype.shape else encoded[:, 0])
        name = make_unique_name(name or _DEFAULT_EXTRA_NAME, [*used_names, *fields, "X", "Y", "Z"])
        descriptors[name], fields[name] = descriptor, parsed.decode(encoded)
        start += dtype.itemsize
    if start < extra_bytes.shape[1]:
        name = make_unique_name(_DEFAULT_EXTRA_NAME, fields)
        descriptors[name], fields[name] = b"", extra_bytes[:, start:].copy()
    return descriptors, fields


def replace_no_data(values: ChunkedArray, descriptor: bytes) -> ChunkedArray:
    """Return the decoded `values` of a field with NaN for the no_data value of its `descriptor`, if that occurs."""
    parsed = _parse_descriptor(descriptor) if descriptor else None
    if parsed is None or parsed.no_data is None:
        return values
    marker = parsed.decode(parsed.no_data)
    if not any((chunk == marker).any() for chunk in values):
        return values
    # float64 would round large 64-bit integers, such as IDs.
    valid_values = values.map(lambda chunk: np.where(chunk == marker, 0, chunk))
    if values.dtype.kind in "iu" and not is_integer_in_range(valid_values, -(2**53), 2**53):
        return values
    return values.map(lambda chunk: np.where(chunk == marker, np.nan, chunk))


def pack_extra_dimensions(
    fields: dict[str, ChunkedArray],
    header: LasHeader,
    standard_names: Collection[str],
    warn: WarningCallback,
    *,
    is_processed: bool,
) -> tuple[LasHeader, list[ChunkedArray]]:
    """Return `header` with an Extra Bytes VLR that describes `fields`, and each field in its storage dtype.

    If the cloud `is_processed`, its normals and interpolated fields are rounded to the types that they had.
    """
    computed_names = get_computed_field_names(fields) if is_processed else ()
    fields = select_storable_fields(fields, "iuf", "las", warn)
    encoded = {
        name: _encode_with_descriptor(fields[name], header.extra_descriptors[name], name in computed_names)
        for name in header.extra_descriptors
        if name in fields
    }
    preserved = {name: values for name, values in encoded.items() if values is not None}
    for name in encoded:
        if name not in preserved:
            warn(f"{name} is written as {fields[name].dtype}, because its extra bytes type cannot represent its values")
    if list(preserved) == list(header.extra_descriptors) and len(preserved) == len(fields):
        return header, list(preserved.values())
    added = flatten_fields({name: values for name, values in fields.items() if name not in preserved})
    added = rename_fields(added, r"[^ -~]", [*standard_names, *"xyz", *preserved], warn, limit=_MAX_NAME_BYTES)
    descriptors = [
        header.extra_descriptors[name] or _make_descriptor(name, values) for name, values in preserved.items()
    ]
    descriptors += [_make_descriptor(name, values) for name, values in added.items()]
    if len(descriptors) * _DESCRIPTOR_BYTES > 65535:
        raise FormatError(f"LAS supports at most {65535 // _DESCRIPTOR_BYTES} extra fields, got {len(descriptors)}")
    vlrs = [vlr for vlr in header.vlrs if vlr.key != EXTRA_BYTES_KEY]
    vlrs += [Vlr(*EXTRA_BYTES_KEY, b"Extra bytes", b"".join(descriptors))] * bool(descriptors)
    columns = [*preserved.values(), *(values.astype(values.dtype.newbyteorder("<")) for values in added.values())]
    return replace(header, vlrs=tuple(vlrs)), columns


def _parse_descriptor(descriptor: bytes) -> _Descriptor:
    parsed = ExtraBytesStruct.from_buffer_copy(descriptor)
    name = " ".join(parsed.name.decode(errors="replace").split())
    try:
        dtype = parsed.dtype().newbyteorder("<")
    except LaspyException as error:
        raise FormatError(f"invalid header: the extra field {name} has an unknown type") from error
    # For undocumented bytes, the options are their count.
    if parsed.data_type == 0:
        return _Descriptor(name, dtype)
    no_data = None
    if parsed.options & _NO_DATA_MASK:
        # The value is stored in the 64-bit type of its kind.
        stored = np.frombuffer(descriptor, f"<{dtype.base.kind}8", parsed.num_elements(), _NO_DATA_OFFSET)
        with np.errstate(over="ignore"):
            no_data = stored.astype(dtype.base)
    scale, offset = np.array(parsed.scale or [1.0]), np.array(parsed.offset or [0.0])
    is_scaled = scale.all() and np.isfinite([*scale, *offset]).all() and ((scale != 1).any() or offset.any())
    return _Descriptor(name, dtype, (scale, offset) if is_scaled else None, no_data)


def _encode_with_descriptor(values: ChunkedArray, descriptor: bytes, may_round: bool) -> ChunkedArray | None:
    """Encode `values` as the source's `descriptor` specifies. Return None if it cannot represent them."""
    if not descriptor:
        return values if values.dtype == np.uint8 else None
    parsed = _parse_descriptor(descriptor)
    dtype, scaling, no_data = parsed.dtype.base, parsed.scaling, parsed.no_data
    if values.shape[1:] != parsed.dtype.shape:
        return None
    if values.dtype == dtype and not scaling and (no_data is None or dtype.kind != "f"):
        return values

    def round_to_storage(chunk: np.ndarray) -> np.ndarray:
        if dtype.kind == "f":
            return chunk.astype(dtype)
        # A refitted normal keeps its rounded length, so a component can exceed the range by a step.
        clipped = np.clip(chunk, np.iinfo(dtype).min, np.iinfo(dtype).max)
        is_rounded = may_round & (np.abs(clipped - chunk) < 2)
        selected = np.where(is_rounded, clipped, chunk)
        return np.rint(selected)

    unscaled = values.map(lambda chunk: (chunk - scaling[1]) / scaling[0]) if scaling else values
    if scaling or (may_round and values.dtype.kind == "f"):
        relative_error = 1e-7 if dtype.kind == "f" else 0
        if not may_round and not all(
            np.allclose(round_to_storage(chunk), chunk, relative_error, 1e-3, equal_nan=True) for chunk in unscaled
        ):
            return None
        unscaled = unscaled.map(round_to_storage)
    if no_data is None or unscaled.dtype.kind != "f":
        return unscaled.astype(dtype) if can_cast_exactly(unscaled, dtype) else None
    # The marker is inserted after the cast, since float64 cannot represent that of a 64-bit integer.
    filled = unscaled.map(lambda chunk: np.where(np.isnan(chunk), 0, chunk))
    if not can_cast_exactly(filled, dtype):
        return None
    return filled.astype(dtype).map(lambda chunk, source: np.where(np.isnan(source), no_data, chunk), values)


def _make_descriptor(name: str, values: ChunkedArray) -> bytes:
    if values.ndim == 2:
        # Data type 0 is undocumented bytes, at most 255 per descriptor.
        widths = [min(255, values.shape[1] - start) for start in range(0, values.shape[1], 255)]
        return b"".join(bytes(ExtraBytesStruct(name.encode(), (0, width))) for width in widths)
    descriptor = ExtraBytesStruct(name.encode(), (0, 0))
    descriptor.data_type = get_id_for_extra_dim_type(values.dtype)
    return bytes(descriptor)
