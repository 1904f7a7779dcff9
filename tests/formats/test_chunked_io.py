"""Reading and writing in many chunks gives the same result as in one."""

import gzip
import io
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.formats import read, read_stored, write
from pcclean.formats.ascii import lines
from pcclean.formats.las import copc
from pcclean.formats.registry import WRITABLE_FORMATS
from pcclean.storage import chunked
from pcclean.storage.chunked import StoredCloudBuilder

POINT_COUNT = 600
TARGETS = [
    name for name in WRITABLE_FORMATS if name not in ("txt", "asc", "bin") and (name != "pcd" or find_spec("pypcd4"))
]
LAYOUTS = [*TARGETS, "ascii ply", *(["ascii pcd"] if "pcd" in TARGETS else [])]


@pytest.fixture
def reduce_chunk_size(monkeypatch):
    def reduce_chunk_size(rows=64):
        monkeypatch.setattr(chunked, "CHUNK_ROWS", rows)
        monkeypatch.setattr(chunked, "CHUNK_BYTES", rows * 200)
        monkeypatch.setattr(lines, "BLOCK_CHARACTERS", rows * 10)

    return reduce_chunk_size


def make_cloud(count=POINT_COUNT):
    rng = np.random.default_rng(0)
    colors = {name: rng.integers(0, 256, count, np.uint8) for name in ("red", "green", "blue")}
    return PointCloud(rng.uniform(0, 50, (count, 3)).round(3), colors)


def encode_layout(cloud, layout, encode):
    if not layout.startswith("ascii"):
        return encode(cloud, layout)
    if layout == "ascii ply":
        header = encode(cloud, "ply").partition(b"end_header\n")[0].replace(b"binary_little_endian", b"ascii")
        return header + b"end_header\n" + encode(cloud, "xyz")
    header = f"FIELDS x y z a b c\nSIZE 4 4 4 1 1 1\nTYPE F F F U U U\nPOINTS {len(cloud)}\nDATA ascii\n"
    return header.encode() + encode(cloud, "xyz")


def store_in_chunks(cloud):
    builder = StoredCloudBuilder()
    builder.extend([cloud])
    return builder.build(cloud.header, cloud.tolerance)


def make_column(last, default, dtype=None):
    return np.array([default] * (POINT_COUNT - 1) + [last], dtype)


def make_text(last, row="{n}.25 2.50 3.75 {n}", first="x y z label\n"):
    return first + "".join(row.format(n=n) + "\n" for n in range(1, POINT_COUNT)) + last


@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunked_round_trip_matches_in_memory(layout, reduce_chunk_size, encode, decode, assert_same_cloud):
    data = encode_layout(make_cloud(), layout, encode)
    in_memory = decode(data)
    expected = encode(in_memory)
    reduce_chunk_size()
    with read_stored(io.BytesIO(data)) as cloud:
        assert max(map(len, cloud.parts())) <= 64
        assert not cloud.is_in_memory
        assert_same_cloud(cloud.materialize(), in_memory)
        assert encode(cloud) == expected
    assert_same_cloud(decode(data), in_memory)


# Each modification changes the encoding that a writer would select from the first chunk alone.
MODIFICATIONS = {
    "far point": lambda cloud: replace(cloud, positions=cloud.positions + make_column([7e6, 0, 0], [0, 0, 0])),
    "more decimals": lambda cloud: replace(cloud, positions=cloud.positions + make_column([1e-6] * 3, [0] * 3)),
    "non-finite point": lambda cloud: replace(cloud, positions=cloud.positions + make_column([np.nan] * 3, [0] * 3)),
    "empty chunk": lambda cloud: replace(cloud, positions=np.where(np.c_[:POINT_COUNT] < 200, np.nan, cloud.positions)),
    "16-bit color": lambda cloud: cloud.with_field("red", make_column(40_000, 200, np.uint16)),
    "long id": lambda cloud: cloud.with_field("id", make_column(2**60 + 1, 5)),
    "negative intensity": lambda cloud: cloud.with_field("intensity", make_column(-1035, 12)),
    "large class": lambda cloud: cloud.with_field("classification", make_column(300, 2)),
    "outlier": lambda cloud: cloud.with_field("outlier", make_column(True, False)),
    "strings": lambda cloud: cloud.with_field("code", make_column("two words", "a")),
}


@pytest.mark.parametrize("source", ["las", "xyz", "ascii ply"])
@pytest.mark.parametrize("change", MODIFICATIONS)
def test_chunked_write_selects_encoding_from_all_chunks(change, source, reduce_chunk_size, encode, decode):
    changed = MODIFICATIONS[change](decode(encode_layout(make_cloud(), source, encode)))

    def encode_or_get_error(cloud, format):
        warnings = []
        try:
            return encode(cloud, format, warnings), warnings
        except FormatError as error:
            return str(error), warnings

    reduce_chunk_size()
    for cloud in (changed, replace(changed, tolerance=1e-3)):
        with store_in_chunks(cloud) as stored:
            for format in TARGETS:
                assert encode_or_get_error(stored, format) == encode_or_get_error(cloud, format), format


def test_write_raises_before_first_byte(reduce_chunk_size, encode, decode):
    cloud = decode(encode(make_cloud(), "las")).with_field("classification", make_column(300, 2))
    reduce_chunk_size()
    pipe = io.BytesIO()
    with store_in_chunks(cloud) as stored, pytest.raises(FormatError, match="classification"):
        write(stored, pipe)
    assert not pipe.getvalue()


@pytest.mark.parametrize(
    ("last", "dtype"),
    [("7", "i4"), ("7.5", "f8"), ("nan", "f8"), (str(2**40), "i8"), (str(2**63 + 1), "u8"), ("A7", "U3")],
)
def test_read_stored_promotes_dtype_of_all_chunks(last, dtype, reduce_chunk_size, encode, decode):
    data = make_text(f"1.25 2.50 3.75 {last}\n").encode()
    expected = encode(decode(data))
    reduce_chunk_size()
    with read_stored(io.BytesIO(data)) as cloud:
        assert {chunk.fields["label"].dtype for chunk in cloud.parts()} == {np.dtype(dtype)}
        np.testing.assert_array_equal(
            cloud.materialize().fields["label"], np.array([*map(str, range(1, POINT_COUNT)), last]).astype(dtype)
        )
        assert encode(cloud) == expected


def test_read_stored_limits_chunk_bytes_after_long_string(reduce_chunk_size):
    reduce_chunk_size()
    with read_stored(io.BytesIO(make_text(f"1.25 2.50 3.75 {'w' * 500}\n", "{n}.25 2.50 3.75 w").encode())) as cloud:
        assert max(chunk.fields["label"].nbytes for chunk in cloud.parts()) <= chunked.CHUNK_BYTES
        assert cloud.materialize().positions[:-1, 0].tolist() == [n + 0.25 for n in range(1, POINT_COUNT)]


PLY = f"ply\nformat ascii 1.0\nelement vertex {POINT_COUNT}\nproperty float x\nproperty float y\nproperty float z\n"
PLY += "property ushort label\nend_header\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_text("1.25 two 3.75 4\n"), f"line {POINT_COUNT + 1}: 'two' is not a number"),
        (make_text("1.25 2.50\n", "{n}.25 2.50 3.75 {n}\r\n\r"), f"line {2 * POINT_COUNT}: expected 4 values"),
        (make_text("1.25 2.50 3.7", "{n}.25 2.50 3.75", ""), f"line {POINT_COUNT}: truncated file"),
        (
            make_text("", first=f"{POINT_COUNT}\n"),
            f"declares {POINT_COUNT} points in its count line but the file holds {POINT_COUNT - 1}",
        ),
        (make_text("1.25 2.50 3.75 70000\n", first=PLY), f"line {POINT_COUNT + 8}: 70000 does not fit label"),
        (make_text("", first=PLY)[:-9], f"declares {POINT_COUNT} rows but the file holds {POINT_COUNT - 1}"),
        (
            make_text("1 2 3 4\n" * 200, first=PLY),
            f"declares {POINT_COUNT} rows but the file holds {POINT_COUNT + 199}",
        ),
    ],
    ids=["string", "short row", "truncated number", "count line", "ply type", "ply truncated", "ply too long"],
)
def test_read_stored_reports_error_in_last_chunk(data, message, reduce_chunk_size):
    reduce_chunk_size()
    with pytest.raises(FormatError, match=message):
        read_stored(io.BytesIO(data.encode()))


def test_read_stored_widens_ascii_float_for_last_chunk(reduce_chunk_size):
    reduce_chunk_size()
    with read_stored(
        io.BytesIO(make_text("5648349.895 2.50 3.75 4\n", "5648{n:03}.000 2.50 3.75 4", PLY).encode())
    ) as cloud:
        assert not cloud.header.is_float32
        assert cloud.materialize().positions[-1, 0] == 5648349.895


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_chunked_round_trip_preserves_count_and_comment_lines(newline, reduce_chunk_size, encode):
    scans = [[str(size), *(f"{n}.25 2.50 3.75" for n in range(size)), "# é"] for size in (64, 100, 1, 300)]
    data = "".join(line + newline for lines in scans for line in lines).encode()
    reduce_chunk_size()
    with read_stored(io.BytesIO(data)) as cloud:
        assert encode(cloud) == data


@pytest.mark.parametrize("layout", ["laz", "ply", "csv"])
def test_read_stored_spools_large_pipe(layout, reduce_chunk_size, encode, decode, assert_same_cloud):
    data = encode(make_cloud(150_000), layout)
    reduce_chunk_size(4000)
    read_fd, write_fd = os.pipe()

    def write_to_pipe():
        with os.fdopen(write_fd, "wb") as stream:
            stream.write(data)

    with ThreadPoolExecutor() as pool, os.fdopen(read_fd, "rb") as stream:
        pool.submit(write_to_pipe)
        with read_stored(stream) as cloud:
            assert_same_cloud(cloud.materialize(), decode(data))


def test_read_starts_at_stream_position_and_leaves_stream_open(encode, assert_same_cloud):
    stream = io.BytesIO(b"junk" + encode(make_cloud(), "ply"))
    stream.seek(4)
    assert_same_cloud(read(stream), make_cloud())
    assert_same_cloud(read(gzip.open(io.BytesIO(gzip.compress(encode(make_cloud(), "ply"))))), make_cloud())  # noqa: SIM115
    stream = io.BytesIO(b"1 2 3\n")
    assert len(read(stream)) == 1
    assert not stream.closed


@pytest.mark.parametrize("layout", LAYOUTS)
def test_peak_memory_is_independent_of_file_size(layout, tmp_path, reduce_chunk_size, encode, monkeypatch):
    def measure_peak_memory(count):
        (tmp_path / "in").write_bytes(encode_layout(make_cloud(count), layout, encode))
        tracemalloc.start()
        try:
            with read_stored(tmp_path / "in") as cloud:
                write(cloud, tmp_path / "out", format=cloud.header.format)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    reduce_chunk_size(4000)
    monkeypatch.setattr(copc, "MAX_LEAF_POINTS", 2000)
    monkeypatch.setattr(copc, "GRID_SIZE", 8)
    small, large = measure_peak_memory(40_000), measure_peak_memory(80_000)
    # The points alone would take 27 bytes each.
    assert large - small < 40_000 * 5


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(
    "action",
    [
        "read_stored(io.BytesIO(data))",
        "read_stored(io.BufferedRandom(io.BytesIO(data)))",
        "write(cloud, io.BytesIO(), format='las')",
        "write(cloud, io.BytesIO(), format='laz')",
    ],
    ids=["chunks", "pipe", "las", "laz"],
)
def test_full_temporary_directory_is_named_in_error(action, tmp_path):
    code = f"""
import io, resource, numpy
from pcclean.storage import chunked
from pcclean.formats import read_stored, write
stream = io.BytesIO()
write(numpy.random.default_rng(0).random((100_000, 3)), stream)
data, chunked.CHUNK_ROWS, chunked.CHUNK_BYTES = stream.getvalue(), 10_000, 500_000
cloud = read_stored(io.BytesIO(data))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
{action}
"""
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert f"PccleanError: cannot write to the temporary directory {tmp_path}:" in process.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())
