"""Read and write paths and pipes, and replace files atomically."""

import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pcclean.errors import FormatError, MissingExtraError
from pcclean.formats import read, write
from pcclean.formats.registry import WRITABLE_FORMATS, get_format_by_extension, get_output_extension
from pcclean.storage import atomic

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_registry_imports_no_heavy_library():
    loaded = run_python(
        "import sys, pcclean.formats.registry, pcclean.storage.atomic; print(*sys.modules)"
    ).stdout.split()
    assert "pcclean.formats.registry" in loaded
    assert not {"numpy", "laspy", "plyfile"} & set(loaded)


@pytest.mark.parametrize(
    ("name", "format", "extension"),
    [
        ("a.PLY", "ply", ".PLY"),
        ("a.b.copc.laz", "copc", ".copc.laz"),
        ("a.e57", "e57", ".e57"),
        ("a.xyzn", "xyz", ".xyzn"),
    ],
)
def test_registry_maps_extension_to_format(name, format, extension):
    assert get_format_by_extension(name).name == format
    assert get_output_extension(name) == extension


def test_write_rejects_unknown_extension(tmp_path, colored_cloud):
    with pytest.raises(FormatError, match=r"no format.* \.copc\.laz"):
        write(colored_cloud, tmp_path / "a.doc")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", [name for name in WRITABLE_FORMATS if name != "bin"])
def test_every_format_round_trips_through_pipe(colored_cloud, encode, decode, assert_same_cloud, format):
    cloud = decode(encode(colored_cloud.take(np.arange(9000) % 300), format), format)
    read_fd, write_fd = os.pipe()

    def write_to_pipe():
        with os.fdopen(write_fd, "wb", buffering=0) as stream:
            write(cloud, stream)

    with ThreadPoolExecutor() as pool, os.fdopen(read_fd, "rb") as stream:
        future = pool.submit(write_to_pipe)
        received = read(stream)
        future.result()
    assert_same_cloud(received, cloud)
    assert received.header.format == {"txt": "xyz", "asc": "xyz"}.get(format, format)


def test_write_propagates_broken_pipe_error(colored_cloud):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "wb", buffering=0) as stream, pytest.raises(BrokenPipeError):
        write(colored_cloud, stream)


def test_read_prefers_signature_to_extension(tmp_path, colored_cloud):
    write(colored_cloud, tmp_path / "scan.xyz", format="laz")
    assert read(tmp_path / "scan.xyz").header.format == "laz"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.ply", b"1 2 3\n", "not a point cloud in PLY"),
        ("a.xyz", b"", "empty"),
        ("a.las", b"", "empty"),
        ("a.pts", b"\x89PNG\r\n\x1a\n\0\0", "binary"),
        ("a.xyz", "1 2 3\n".encode("utf-16")[:-1], "invalid UTF-16"),
        ("a.ply", b"\x1f\x8b\x08\0", "gzip"),
        ("a.xyz", b"1 2 3\n" * 20_000 + bytes(9), "line 20001"),
        ("a.xyz", b"1 2 3 " * 400_000, "line 1 exceeds the maximum length"),
        ("missing.ply", None, "No such file"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_read_error_names_file_and_cause(tmp_path, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(FormatError, match=f"{name}: .*{message}"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("extra", "library", "data"), [("pcd", "pypcd4", b"FIELDS x\nSIZE 4"), ("e57", "pye57", b"ASTM-E57")]
)
def test_read_names_pip_command_for_missing_extra(monkeypatch, extra, library, data):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"pcclean.formats.{extra}", raising=False)
    with pytest.raises(MissingExtraError, match=rf"pip install .*\[{extra}\]"):
        read(io.BytesIO(data))


def test_write_replaces_source_file_and_keeps_mode(tmp_path, colored_cloud, assert_same_cloud):
    path = tmp_path / "nuage écrêté 点云.ply"
    write(colored_cloud, path)
    path.chmod(0o640)
    write(read(path), path)
    assert_same_cloud(read(path), colored_cloud)
    assert list(tmp_path.iterdir()) == [path]
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("has_tmpfile", [True, False])
def test_open_atomic_keeps_old_file_on_interrupt(tmp_path, monkeypatch, has_tmpfile):
    if not has_tmpfile:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    path = tmp_path / "out"
    with atomic.open_atomic(path) as stream:
        stream.write(b"old")
    with pytest.raises(KeyboardInterrupt), atomic.open_atomic(path) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@linux_only
def test_open_atomic_leaves_no_file_after_sigkill(tmp_path):
    code = """
import os, sys
from pcclean.storage.atomic import open_atomic
with open_atomic(sys.argv[1]) as stream:
    stream.write(bytes(1 << 20))
    os.kill(os.getpid(), 9)
"""
    assert run_python(code, tmp_path / "out").returncode == -9
    assert not list(tmp_path.iterdir())


@linux_only
def test_write_leaves_no_file_when_disk_is_full(tmp_path):
    code = """
import resource, sys, numpy, pcclean
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
pcclean.write(numpy.ones((10_000, 3)), sys.argv[1])
"""
    assert "out.ply: cannot be written: File too large" in run_python(code, tmp_path / "out.ply").stderr
    assert not list(tmp_path.iterdir())


def test_write_follows_symlink(tmp_path, colored_cloud):
    (tmp_path / "link.ply").symlink_to(tmp_path / "real.ply")
    write(colored_cloud, tmp_path / "link.ply")
    assert (tmp_path / "link.ply").is_symlink()
    assert len(read(tmp_path / "real.ply")) == len(colored_cloud)


def test_write_rejects_symlink_loop(tmp_path, colored_cloud):
    loop = tmp_path / "loop.ply"
    loop.symlink_to(loop)
    with pytest.raises(FormatError, match="symbolic links"):
        write(colored_cloud, loop)
    assert loop.is_symlink()
