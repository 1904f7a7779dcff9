"""Select the dtype and the number of decimals that represent a column without loss."""

import math
from collections.abc import Callable

import numpy as np

from pcclean.formats import WarningCallback
from pcclean.storage.chunked import ArrayOrChunked, StoredCloud, iter_chunks

# The number of significant decimal digits that float64 always represents.
FLOAT64_DIGITS = 15
_SAMPLE_ROWS = 1000


def get_max_magnitude(values: ArrayOrChunked) -> float:
    """Return the maximum absolute value among the finite `values`, or 0 if there is none."""
    return max(
        float(np.abs(chunk, dtype=np.float64).max(initial=0, where=np.isfinite(chunk))) for chunk in iter_chunks(values)
    )


def get_finite_range(values: ArrayOrChunked) -> tuple[float, float]:
    """Return the minimum and maximum of the finite `values`, or (inf, -inf) if there is none."""
    low, high = math.inf, -math.inf
    for chunk in iter_chunks(values):
        if (finite := chunk[np.isfinite(chunk)]).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
    return low, high


def all_chunks_satisfy(values: ArrayOrChunked, predicate: Callable[[np.ndarray], bool]) -> bool:
    """Return whether `predicate` is true for every chunk. A sample is tested first, since most failures show there."""
    return all(
        predicate(chunk[:: max(1, len(chunk) // _SAMPLE_ROWS)]) and predicate(chunk)
        for chunk in iter_chunks(values)
        if chunk.size
    )


def is_integer_in_range(values: ArrayOrChunked, low: float, high: float) -> bool:
    """Return whether all `values` are integers in [`low`, `high`]."""

    def predicate(chunk: np.ndarray) -> bool:
        is_integer = chunk.dtype.kind != "f" or bool((chunk == np.rint(chunk)).all())
        return is_integer and low <= chunk.min().item() and chunk.max().item() <= high

    return all_chunks_satisfy(values, predicate)


def can_cast_exactly(values: ArrayOrChunked, dtype: np.dtype) -> bool:
    """Return whether `dtype` represents all `values` exactly."""
    if values.dtype == dtype:
        return True
    if dtype.kind in "iu":
        return is_integer_in_range(values, np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore", invalid="ignore"):
        return all_chunks_satisfy(
            values, lambda chunk: np.array_equal(chunk.astype(dtype).astype(chunk.dtype), chunk, equal_nan=True)
        )


def compute_float32_error(values: ArrayOrChunked) -> float:
    """Return the maximum absolute error of rounding the finite `values` to float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        return max(
            float(np.abs(chunk.astype(np.float32) - chunk).max(initial=0, where=np.isfinite(chunk)))
            for chunk in iter_chunks(values)
        )


def is_float32_lossless_as_text(values: ArrayOrChunked) -> bool:
    """Return whether float32 preserves the decimals of parsed `values`, or is accurate to 1e-6 of their range."""
    error = compute_float32_error(values)
    low, high = get_finite_range(values)
    if error == 0 or error <= 1e-6 * (high - low):
        return True
    decimals = count_exact_decimals(values)
    return decimals is not None and error < 0.5 * 10.0**-decimals


def select_position_dtype(
    cloud: StoredCloud, requested: np.dtype, warn: WarningCallback, *, is_text: bool = False
) -> np.dtype:
    """Return `requested` if it represents the positions within `cloud.tolerance`, else the narrowest float that does.

    With `is_text`, unprocessed positions keep a float dtype that preserves the decimals they were parsed from.
    """
    if is_text and requested.kind == "f" and not cloud.tolerance and all(map(is_float32_lossless_as_text, cloud.axes)):
        return requested
    if requested == np.float64 or (requested.kind in "iu" and can_cast_exactly(cloud.positions, requested)):
        return requested
    columns = cloud.axes if len(set(cloud.axis_scales)) > 1 else [cloud.positions]
    fits_float32 = all(
        2 * compute_float32_error(values) <= tolerance / 10
        for values, tolerance in zip(columns, cloud.axis_tolerances, strict=False)
    )
    selected = np.dtype(np.float32 if fits_float32 else np.float64)
    if selected != requested:
        warn(f"positions are written as {selected}, because {requested} cannot represent them")
    return selected


def has_decimals(values: ArrayOrChunked, decimals: int, eps: float = 0.0) -> bool:
    """Return whether rounding to `decimals` changes no finite value by more than `eps`."""

    def predicate(chunk: np.ndarray) -> bool:
        if _validate_decimals(chunk, decimals) is None:
            return False
        with np.errstate(invalid="ignore"):
            rounded = np.round(chunk.astype(np.float64), decimals).astype(chunk.dtype)
            return not (np.abs(rounded - chunk) > eps).any()

    return decimals <= FLOAT64_DIGITS and all_chunks_satisfy(values, predicate)


def count_exact_decimals(values: ArrayOrChunked, eps: float = 0.0) -> int | None:
    """Return the fewest decimals that reproduce all `values` to within `eps`, or None if no fixed number does."""
    return next((decimals for decimals in range(FLOAT64_DIGITS + 1) if has_decimals(values, decimals, eps)), None)


def select_position_decimals(
    cloud: StoredCloud, axis: int, source_decimals: int | None, *, was_text: bool
) -> int | None:
    """Return the decimals for writing coordinate `axis` as text: `source_decimals`, or more if needed.

    None requests the shortest representation that round-trips.
    """
    values = cloud.axes[axis]
    if was_text and source_decimals is None:
        return None
    if source_decimals is not None and has_decimals(values, source_decimals):
        return source_decimals
    if not cloud.tolerance:
        # LAS positions are integer * scale + offset, so they differ from their decimal value by up to two ulps.
        is_las = cloud.header is not None and cloud.header.is_las
        return count_exact_decimals(values, 2 * float(np.spacing(get_max_magnitude(values))) if is_las else 0.0)
    required_decimals = math.ceil(-math.log10(cloud.axis_tolerances[axis] / (10 if was_text else 100)))
    return _validate_decimals(values, max(required_decimals, source_decimals or 0))


def select_field_decimals(values: ArrayOrChunked, source_decimals: int | None, *, computed: bool = False) -> int | None:
    """Return the decimals for writing a field as text, or None to round-trip. `computed` values get six digits."""
    if source_decimals is None or values.dtype.kind != "f" or has_decimals(values, source_decimals):
        return source_decimals
    return (
        _validate_decimals(values, max(source_decimals, 6 - math.ceil(math.log10(get_max_magnitude(values)))))
        if computed
        else None
    )


def _validate_decimals(values: ArrayOrChunked, decimals: int) -> int | None:
    """Return `decimals`, or None if formatting `values` with them exceeds the precision of float64."""
    return (
        decimals
        if decimals <= FLOAT64_DIGITS and get_max_magnitude(values) < 10.0 ** (FLOAT64_DIGITS - decimals)
        else None
    )
