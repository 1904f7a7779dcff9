"""Signals that arrive while tiles are in flight."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tiling.scenes import make_noisy_plane

import pcclean

# Every tile is stored on disk, and prints a line when it starts.
PROGRAM = """
import os, signal
from functools import partial
from pcclean import api
from pcclean.cli import main
from pcclean.config import TilingConfig
from pcclean.inference import denoise
from pcclean.storage import temporary
signal.signal(signal.SIGINT, signal.default_int_handler)
temporary._MAX_SPOOLED_BYTES = 1
api.denoise = partial(api.denoise, tiling=TilingConfig(single_tile_size=1, tile_size=1000))
denoise_tile = denoise.denoise_tile
denoise.denoise_tile = lambda *arguments: os.write(1, b"started\\n") and denoise_tile(*arguments)
main()
"""


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc")
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_signal_leaves_no_temporary_file_and_no_output(tmp_path, signal_number, status):
    input_path, temporary_directory = tmp_path / "a.ply", tmp_path / "temporary"
    pcclean.write(make_noisy_plane(200_000), input_path)
    temporary_directory.mkdir()
    command = [sys.executable, "-c", PROGRAM, "denoise", input_path]
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n"
        open_paths = [os.path.realpath(link) for link in Path(f"/proc/{process.pid}/fd").iterdir()]
        process.send_signal(signal_number)
        stdout, stderr = process.communicate()
    assert any(path.startswith(str(temporary_directory)) for path in open_paths)
    assert (process.returncode, stderr) == (status, b"")
    assert stdout.count(b"\n") < 100
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == {input_path}
