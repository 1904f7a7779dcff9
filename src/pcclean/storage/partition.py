"""Regroup the rows of chunked columns in a temporary file."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from pcclean.storage.chunked import ChunkedArray, StoredCloud, as_chunked_array
from pcclean.storage.temporary import DiskList, TemporaryStore


def store_columns(chunks: Iterable[dict[str, np.ndarray]], store: TemporaryStore) -> dict[str, ChunkedArray]:
    """Put `chunks`, at least one, of named columns in `store`, so that computed columns can be read repeatedly."""
    lists: dict[str, DiskList[np.ndarray]] = defaultdict(lambda: DiskList(store))
    schemas, row_count = {}, 0
    for chunk in chunks:
        for name, values in chunk.items():
            lists[name].append(np.ascontiguousarray(values))
            schemas[name] = values[:0].copy()
        row_count += len(next(iter(chunk.values())))
    return {name: ChunkedArray(lists[name].__iter__, schema, row_count) for name, schema in schemas.items()}


def partition_cloud(cloud: StoredCloud, key_field: str, group_count: int, store: TemporaryStore) -> list[StoredCloud]:
    """Split `cloud` into `group_count` clouds in `store` by the index in `key_field`, preserving the order of rows."""
    columns = [cloud.positions, *cloud.fields.values()]
    lists = [[DiskList[np.ndarray](store) for _ in columns] for _ in range(group_count)]
    row_counts = np.zeros(group_count, np.int64)
    for keys, *chunks in zip(cloud.fields[key_field].astype(np.int64), *columns, strict=True):
        counts, order = np.bincount(keys, minlength=group_count), np.argsort(keys, kind="stable")
        row_counts += counts
        for key, stop in zip(np.flatnonzero(counts), counts.cumsum()[counts > 0], strict=True):
            for disk_list, chunk in zip(lists[key], chunks, strict=True):
                disk_list.append(chunk.take(order[stop - counts[key] : stop], 0))
    groups = []
    for group_lists, row_count in zip(lists, row_counts.tolist(), strict=True):
        positions, *fields = (
            ChunkedArray(disk_list.__iter__, column.schema, row_count) if row_count else as_chunked_array(column.schema)
            for disk_list, column in zip(group_lists, columns, strict=True)
        )
        groups.append(replace(cloud, positions=positions, fields=dict(zip(cloud.fields, fields, strict=True))))
    return groups
