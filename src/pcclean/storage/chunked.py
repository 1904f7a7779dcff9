"""Arrays and point clouds that are processed one chunk of rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from pcclean.cloud import Header, PointCloud, select_rows
from pcclean.errors import InputError
from pcclean.storage.temporary import TemporaryStore

CHUNK_ROWS = 1 << 20
CHUNK_BYTES = 1 << 26
# Small enough that a chunk of records stays in the CPU cache while each of its columns is filled.
_CACHE_CHUNK_ROWS = 32_768


def get_chunk_row_count(row_bytes: int) -> int:
    """Return the number of rows in a chunk whose rows take `row_bytes` bytes each."""
    return max(1, min(CHUNK_ROWS, CHUNK_BYTES // max(1, row_bytes)))


@dataclass(frozen=True, eq=False)
class ChunkedArray:
    """An array whose chunks are loaded or computed on every iteration. The columns of a cloud have aligned chunks."""

    load_chunks: Callable[[], Iterator[np.ndarray]]
    schema: np.ndarray
    """A zero-row array with the dtype and the trailing dimensions of every chunk."""
    row_count: int

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.load_chunks()

    def __len__(self) -> int:
        return self.row_count

    @property
    def dtype(self) -> np.dtype:
        return self.schema.dtype

    @property
    def ndim(self) -> int:
        return self.schema.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.row_count, *self.schema.shape[1:])

    def map(self, function: Callable[..., np.ndarray], *others: ChunkedArray) -> ChunkedArray:
        """Apply the row-wise `function` lazily to each chunk and the aligned chunks of `others`."""
        schema = function(self.schema, *(other.schema for other in others))
        return ChunkedArray(lambda: map(function, self, *others, strict=True), schema, self.row_count)

    def astype(self, dtype: DTypeLike) -> ChunkedArray:
        return self.map(lambda chunk: chunk.astype(dtype, copy=False))

    def take_every(self, stride: int) -> np.ndarray:
        """Return the rows `[::stride]` as an in-memory array."""
        samples, start = [], 0
        for chunk in self:
            samples.append(chunk[-start % stride :: stride].copy())
            start += len(chunk)
        return np.concatenate(samples)

    def materialize(self) -> np.ndarray:
        """Return all rows as one in-memory array. A single chunk is returned without a copy."""
        result, start = np.empty(self.shape, self.dtype), 0
        for chunk in self:
            if len(chunk) == len(result):
                return chunk
            result[start : start + len(chunk)] = chunk
            start += len(chunk)
        return result


ArrayOrChunked = np.ndarray | ChunkedArray


def as_chunked_array(values: ArrayOrChunked) -> ChunkedArray:
    """Wrap an in-memory array as a single chunk. A ChunkedArray is returned unchanged."""
    if isinstance(values, ChunkedArray):
        return values
    return ChunkedArray(lambda: iter([values]), values[:0], len(values))


def iter_chunks(values: ArrayOrChunked) -> Iterable[np.ndarray]:
    """Iterate over the chunks of `values`. An in-memory array is one chunk."""
    return values if isinstance(values, ChunkedArray) else [values]


def split_columns(values: ChunkedArray) -> list[ChunkedArray]:
    """Split `values` (N, K) into K arrays (N,). A one-dimensional array is its own only column."""
    if values.ndim == 1:
        return [values]
    return [values.map(itemgetter((slice(None), index))) for index in range(values.shape[1])]


def iter_row_chunks(columns: Sequence[ArrayOrChunked], max_rows: int = _CACHE_CHUNK_ROWS) -> Iterator[list[np.ndarray]]:
    """Yield aligned slices of all `columns`, each of at most `max_rows` rows."""
    for chunks in zip(*map(iter_chunks, columns), strict=True):
        for start in range(0, len(chunks[0]), max_rows):
            yield [chunk[start : start + max_rows] for chunk in chunks]


@dataclass(frozen=True, eq=False)
class StoredCloud:
    """An immutable point cloud with the attributes of PointCloud and a ChunkedArray for each column.

    Derive a cloud with `dataclasses.replace`. It shares the storage of the original, so closing one closes both.
    """

    positions: ChunkedArray
    fields: dict[str, ChunkedArray] = field(default_factory=dict)
    header: Header | None = None
    tolerance: float = 0.0
    axis_scales: tuple[float, float, float] = (1.0, 1.0, 1.0)
    _store: _ChunkStore | None = None

    @classmethod
    def from_cloud(cls, cloud: PointCloud) -> Self:
        """Wrap the in-memory `cloud` as a single chunk, without a copy."""
        fields = {name: as_chunked_array(values) for name, values in cloud.fields.items()}
        return cls(as_chunked_array(cloud.positions), fields, cloud.header, cloud.tolerance, cloud.axis_scales)

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        return f"StoredCloud({len(self)} points, fields={list(self.fields)})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the stored chunks and their temporary file. Loading one afterwards raises InputError."""
        if self._store:
            self._store.close()

    @property
    def is_in_memory(self) -> bool:
        return self._store is None or self._store.is_in_memory

    @property
    def axes(self) -> list[ChunkedArray]:
        """The x, y and z columns."""
        return split_columns(self.positions)

    @property
    def axis_tolerances(self) -> list[float]:
        """`tolerance` in the units of x, y and z."""
        return [self.tolerance / scale for scale in self.axis_scales]

    def get_schema(self) -> PointCloud:
        """Return a zero-row cloud with the names, dtypes and trailing dimensions of the fields."""
        fields = {name: values.schema for name, values in self.fields.items()}
        return PointCloud(self.positions.schema, fields, self.header, self.tolerance, self.axis_scales)

    def parts(self) -> Iterator[PointCloud]:
        """Yield each chunk with the header and tolerance of the entire cloud. An empty cloud has one empty chunk."""
        for positions, *columns in zip(self.positions, *self.fields.values(), strict=True):
            yield PointCloud(
                positions, dict(zip(self.fields, columns, strict=True)), self.header, self.tolerance, self.axis_scales
            )

    def materialize(self) -> PointCloud:
        """Load all chunks into one in-memory cloud."""
        fields = {name: values.materialize() for name, values in self.fields.items()}
        return PointCloud(self.positions.materialize(), fields, self.header, self.tolerance, self.axis_scales)

    def drop_non_finite(self) -> Self:
        """Return a view of the points whose coordinates are all finite. The header is unchanged."""
        # Each mask is packed to one bit per point, so that iterating over a field does not load the positions.
        packed_masks, valid_count = [], 0
        for positions in self.positions:
            mask = PointCloud(positions).valid
            packed_masks.append(None if mask.all() else np.packbits(mask))
            valid_count += int(mask.sum())

        def apply_mask(chunk: np.ndarray, bits: np.ndarray | None) -> np.ndarray:
            return chunk if bits is None else chunk[np.unpackbits(bits, count=len(chunk)).view(bool)]

        def filter_column(values: ChunkedArray) -> ChunkedArray:
            return ChunkedArray(lambda: map(apply_mask, values, packed_masks, strict=True), values.schema, valid_count)

        fields = {name: filter_column(values) for name, values in self.fields.items()}
        return replace(self, positions=filter_column(self.positions), fields=fields)


class StoredCloudBuilder:
    """Accumulates chunks in row order for a StoredCloud.

    From the second chunk on, all chunks are in a temporary file, unless `in_memory` is set. Chunks that stay in memory
    are not copied, so the caller must not modify their arrays. As a context manager, the builder releases the chunks
    only if the block raises; otherwise the cloud that `build` returns owns them.
    """

    def __init__(self, *, in_memory: bool = False) -> None:
        self._in_memory = in_memory
        self._store = _ChunkStore(in_memory)
        self._schemas: dict[str, np.ndarray] = {}
        self._row_count = 0
        self._max_chunk_rows: int | None = None

    def __len__(self) -> int:
        return self._row_count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        if exception_type is not None:
            self._store.close()

    def clear(self) -> None:
        """Discard all chunks, which closes any cloud that was built from them."""
        self._store.close()
        self._store, self._schemas, self._row_count, self._max_chunk_rows = _ChunkStore(self._in_memory), {}, 0, None

    def append(self, chunk: PointCloud) -> None:
        """Append the positions and fields of `chunk`. A field's dtype is promoted to represent every chunk."""
        if not self._row_count:
            self._schemas = {name: values[:0].copy() for name, values in chunk.fields.items()}
        elif len(chunk):
            actual, expected = _get_row_shapes(chunk.fields), _get_row_shapes(self._schemas)
            if actual != expected:
                raise InputError(f"chunk has fields {actual}, expected {expected}")
            self._schemas = {
                name: schema.astype(self._promote_dtype(name, chunk.fields[name]))
                for name, schema in self._schemas.items()
            }
        if len(chunk):
            self._store.append([chunk.positions, *(chunk.fields[name] for name in self._schemas)])
            self._row_count += len(chunk)

    def extend(self, chunks: Iterable[PointCloud]) -> None:
        """Append `chunks` of any length, merged or split to at most `get_chunk_row_count` rows."""
        pending, max_rows = StoredCloudBuilder(in_memory=True), CHUNK_ROWS
        for chunk in chunks:
            # One long string widens its field in every chunk, so earlier chunks are split again when loaded.
            row_bytes = sum(values[:1].nbytes for values in (chunk.positions, *chunk.fields.values()))
            max_rows = min(max_rows, get_chunk_row_count(row_bytes))
            for start in range(0, len(chunk) or 1, max_rows):
                rows = select_rows(chunk, slice(start, start + max_rows))
                if len(pending) + len(rows) > max_rows:
                    self.append(pending.build().materialize())
                    pending.clear()
                pending.append(rows)
        self.append(pending.build().materialize())
        self._max_chunk_rows = max_rows

    def build(self, header: Header | None = None, tolerance: float = 0.0) -> StoredCloud:
        """Return a cloud of the chunks appended so far, in time independent of their number."""
        schemas = (np.empty((0, 3)), *self._schemas.values())
        load = partial(self._store.load_column, self._store.chunk_count, self._max_chunk_rows)
        positions, *columns = (
            ChunkedArray(partial(load, index, schema.dtype), schema, len(self)) if self else as_chunked_array(schema)
            for index, schema in enumerate(schemas)
        )
        fields = dict(zip(self._schemas, columns, strict=True))
        return StoredCloud(positions, fields, header, tolerance, _store=self._store)

    def _promote_dtype(self, name: str, values: np.ndarray) -> np.dtype:
        current = self._schemas[name].dtype
        promoted = np.result_type(current, values.dtype)
        if promoted.kind != "f" or {current.kind, values.dtype.kind} != {"i", "u"}:
            return promoted
        # numpy promotes int64 and uint64 to float64, which represents neither exactly.
        signed_chunks = self.build().fields[name] if current.kind == "i" else [values]
        return np.dtype(np.uint64) if all(chunk.min(initial=0) >= 0 for chunk in signed_chunks) else promoted


def _get_row_shapes(fields: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: values.shape[1:] for name, values in fields.items()}


class _ChunkStore:
    """The columns of a cloud's chunks. Each is an array, or its offset in a temporary file."""

    def __init__(self, in_memory: bool) -> None:
        self._may_spill = not in_memory
        self._chunks: list[Sequence[np.ndarray | int]] = []
        self._file: TemporaryStore | None = None
        self._is_closed = False
        self.chunk_count = 0

    @property
    def is_in_memory(self) -> bool:
        return self._file is None

    def close(self) -> None:
        self._is_closed, self._chunks = True, []
        if self._file:
            self._file.close()

    def append(self, columns: Sequence[np.ndarray]) -> None:
        if self._may_spill and self.chunk_count == 1:
            self._file = TemporaryStore(spooled=False)
            self._chunks[0] = self._spill(self._chunks[0])
        self._chunks.append(self._spill(columns))
        self.chunk_count += 1

    def load_column(
        self, chunk_count: int, max_rows: int | None, column_index: int, dtype: np.dtype
    ) -> Iterator[np.ndarray]:
        """Yield one column of the first `chunk_count` chunks as `dtype`, split to at most `max_rows` rows."""
        for chunk_index in range(chunk_count):
            if self._is_closed:
                raise InputError("cannot read from a closed StoredCloud")
            entry = self._chunks[chunk_index][column_index]
            values = np.asarray(self._file.get(entry) if self._file and isinstance(entry, int) else entry)
            boundaries = range(max_rows, len(values), max_rows) if max_rows else ()
            for chunk in np.split(values, boundaries) if boundaries else [values]:
                yield chunk.astype(dtype, copy=False)

    def _spill(self, columns: Sequence[np.ndarray | int]) -> Sequence[np.ndarray | int]:
        if self._file is None:
            return columns
        return [self._file.put(np.require(values, requirements=["C", "W"])) for values in columns]


def rechunk_cloud(cloud: StoredCloud, row_count: int) -> Iterator[PointCloud]:
    """Yield the rows of `cloud` in chunks of `row_count`, whatever its own chunk sizes. The last may be shorter."""
    pending: list[PointCloud] = []
    for chunk in cloud.parts():
        start = 0
        while start < len(chunk):
            stop = start + row_count - sum(map(len, pending))
            pending.append(select_rows(chunk, slice(start, stop)))
            if stop <= len(chunk):
                yield concatenate_clouds(pending)
                pending = []
            start = stop
    if pending:
        yield concatenate_clouds(pending)


def concatenate_clouds(clouds: Sequence[PointCloud]) -> PointCloud:
    """Concatenate the rows of `clouds`, with the field names, header and tolerance of the first."""
    if len(clouds) == 1:
        return clouds[0]
    fields = {name: np.concatenate([cloud.fields[name] for cloud in clouds]) for name in clouds[0].fields}
    return replace(clouds[0], positions=np.concatenate([cloud.positions for cloud in clouds]), fields=fields)
