from dataclasses import replace

import numpy as np
import pytest

from pcclean.cloud import Header, PointCloud
from pcclean.errors import InputError
from pcclean.storage.chunked import StoredCloud, StoredCloudBuilder, concatenate_clouds, rechunk_cloud


def make_chunk(values):
    return PointCloud(np.outer(np.arange(len(values)), [1, 2, 3]), {"value": values})


def build_cloud(*chunk_values, in_memory=False):
    with StoredCloudBuilder(in_memory=in_memory) as builder:
        for values in chunk_values:
            builder.append(make_chunk(values))
        return builder.build(Header(format="ply"), 0.5)


@pytest.mark.parametrize("in_memory", [False, True])
def test_parts_yields_chunks_in_order_on_every_iteration(in_memory):
    with build_cloud([], [1, 2], [], [3], [4, 5, 6], in_memory=in_memory) as cloud:
        assert cloud.is_in_memory == in_memory
        for _ in range(2):
            assert [chunk.fields["value"].tolist() for chunk in cloud.parts()] == [[1, 2], [3], [4, 5, 6]]
        assert {(chunk.header.format, chunk.tolerance) for chunk in cloud.parts()} == {("ply", 0.5)}
        assert cloud.materialize().fields["value"].tolist() == [1, 2, 3, 4, 5, 6]
        assert cloud.fields["value"].take_every(2).tolist() == [1, 3, 5]


def test_parts_yields_one_empty_chunk_for_empty_cloud():
    assert [len(chunk) for chunk in build_cloud().parts()] == [0]
    assert [list(chunk.fields) for chunk in build_cloud([]).parts()] == [["value"]]


def test_single_chunk_is_not_copied():
    chunk, builder = make_chunk([1, 2]), StoredCloudBuilder()
    builder.append(chunk)
    for cloud in (StoredCloud.from_cloud(chunk), builder.build()):
        assert cloud.is_in_memory
        assert cloud.materialize().positions is chunk.positions


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [(1, 0.5, "f8"), ("a", "abc", "U3"), (1, 2**63 + 1, "u8"), (2**63 + 1, 1, "u8"), (-1, 2**63, "f8")],
)
def test_append_promotes_dtype_of_all_chunks(first, second, dtype):
    with build_cloud([first], [second]) as cloud:
        assert [values.dtype for values in cloud.fields["value"]] == [np.dtype(dtype)] * 2
        assert cloud.materialize().fields["value"].tolist() == [first, second]


@pytest.mark.parametrize("fields", [{}, {"other": [1]}, {"value": [[1, 2]]}])
def test_append_rejects_different_fields(fields):
    builder = StoredCloudBuilder()
    builder.append(make_chunk([1]))
    with pytest.raises(InputError, match="fields"):
        builder.append(PointCloud(np.zeros((1, 3)), fields))


def test_append_does_not_change_previously_built_cloud():
    builder = StoredCloudBuilder()
    builder.append(make_chunk([1]))
    with builder.build() as cloud:
        builder.append(make_chunk([0.5]))
        np.testing.assert_array_equal(cloud.materialize().fields["value"], np.array([1]), strict=True)


def test_builder_releases_chunks_on_exception():
    with pytest.raises(KeyboardInterrupt), StoredCloudBuilder() as builder:
        builder.append(make_chunk([1]))
        raise KeyboardInterrupt
    with pytest.raises(InputError, match="closed"):
        builder.build().materialize()


def test_close_applies_to_derived_cloud():
    with build_cloud([1], [2]) as cloud:
        derived = replace(cloud, header=None)
    with pytest.raises(InputError, match="closed"):
        derived.materialize()


@pytest.mark.parametrize(("row_count", "expected"), [(1, [1] * 7), (3, [3, 3, 1]), (7, [7]), (9, [7])])
def test_rechunk_cloud_yields_fixed_size_chunks(row_count, expected):
    with build_cloud([0, 1], [2], [3, 4, 5, 6]) as cloud:
        chunks = list(rechunk_cloud(cloud, row_count))
    assert list(map(len, chunks)) == expected
    assert concatenate_clouds(chunks).fields["value"].tolist() == list(range(7))
