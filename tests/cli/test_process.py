"""Behavior that requires a subprocess: start-up, terminals, pipes, signals and a full disk."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from cli.harness import is_fake_denoised, read_all_files, start_process, write_scan

import pcclean

# Blocks with the output half written, after printing a marker.
STALL_WHILE_WRITING = """
import time
from pcclean.formats import ply
def encode(*arguments):
    yield b"ply" * 100_000
    print("writing", flush=True)
    time.sleep(60)
ply.encode = encode
"""


def run_on_terminal(*arguments, stream):
    """Run pcclean with `stream` attached to a pseudoterminal, and return its exit status and output."""
    controller_fd, terminal_fd = pty.openpty()
    process = start_process(*arguments, **{stream: terminal_fd})
    os.close(terminal_fd)
    displayed = b""
    with suppress(OSError):  # Linux raises EIO once the other end is closed.
        while block := os.read(controller_fd, 4096):
            displayed += block
    os.close(controller_fd)
    _, errors = process.communicate()
    return process.returncode, (displayed + (errors or b"")).decode()


@pytest.mark.parametrize(
    ("option", "expected_prefix"), [("--version", f"pcclean {pcclean.__version__}\n"), ("--help", "Usage")]
)
def test_help_and_version_import_no_heavy_modules(option, expected_prefix):
    command = [sys.executable, "-X", "importtime", "-m", "pcclean", option]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith(expected_prefix)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "torch", "scipy", "rich"}


def test_import_torch_loads_all_submodules_and_reenables_gc():
    script = """
import gc
from pcclean.cli.process import import_torch
import_torch()
import torch._decomp
assert gc.isenabled()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("command", ["denoise", "upsample", "info", "metrics", "train"])
def test_help_starts_with_examples(run_cli, command):
    _usage, _summary, examples, *_ = run_cli(f"{command} --help").stdout.split("\n\n")
    assert examples.split()[:3] == ["Examples:", "pcclean", command]


def test_progress_bar_appears_on_terminal_unless_quiet():
    write_scan("[red]a.ply")
    status, displayed = run_on_terminal("denoise", "[red]a.ply", stream="stderr")
    assert status == 0
    assert all(text in displayed for text in ("[red]a.ply ", "%", "left", "wrote [red]a_denoised.ply"))
    assert run_on_terminal("denoise", "[red]a.ply", "--overwrite", "--quiet", stream="stderr") == (0, "")


def test_missing_input_on_terminal_is_usage_error():
    status, displayed = run_on_terminal("denoise", stream="stdin")
    assert status == 2
    assert "specify a file or a directory" in displayed


def test_binary_output_to_terminal_is_rejected():
    status, displayed = run_on_terminal("denoise", str(write_scan("a.laz")), "-o", "-", stream="stdout")
    assert status == 1
    assert "cannot write LAZ to a terminal" in displayed


def test_commands_chain_through_os_pipes():
    with write_scan("a.laz").open("rb") as source, Path("b.laz").open("wb") as target:
        first = start_process("denoise", stdin=source)
        second = start_process("upsample", stdin=first.stdout, stdout=target)
        assert b"\x1b" not in second.communicate()[1] + first.communicate()[1]
    assert (first.returncode, second.returncode) == (0, 0)
    displacements = pcclean.read("b.laz").positions - pcclean.read("a.laz").positions
    assert displacements[:, 2] == pytest.approx(0.5, abs=1e-3)


def test_exit_waits_for_threads_and_handlers_but_skips_teardown():
    prelude = """
import atexit, threading
class Finalized:
    def __del__(self, write=sys.stdout.write): write("finalized")
instance = Finalized()
def denoise(*arguments, **kwargs):
    atexit.register(print, "handler")
    threading.Timer(0.2, print, ["thread"]).start()
    return fake_denoise(*arguments, **kwargs)
pcclean.denoise = denoise
"""
    process = start_process("denoise", str(write_scan("a.ply")), prelude=prelude)
    assert process.communicate()[0].split() == [b"thread", b"handler"]
    assert process.returncode == 0


def test_redirected_stdin_is_never_overwritten():
    before = write_scan("a.ply").read_bytes()
    with Path("a.ply").open("rb") as source:
        process = start_process("denoise", "-o", "a.ply", "--overwrite", stdin=source)
        assert b"also an input" in process.communicate()[1]
    assert read_all_files() == {"a.ply": before}


@pytest.mark.parametrize("line", ["denoise a.xyz -o -", "denoise a.xyz --json -q", "info a.xyz"])
def test_broken_pipe_exits_silently(line):
    write_scan("a.xyz")
    reader, writer = os.pipe()
    os.close(reader)
    process = start_process(*line.split(), stdout=writer)
    os.close(writer)
    assert process.communicate()[1] == b""
    assert process.returncode == 141


@pytest.mark.parametrize(
    ("signal_number", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)],
    ids=["SIGINT", "SIGTERM", "SIGKILL"],
)
def test_signal_during_write_leaves_no_partial_output(signal_number, status):
    write_scan("a.ply")
    Path("a_denoised.ply").write_text("previous output")
    before = read_all_files()
    # A shell starts background jobs, which this test run may be, with SIGINT ignored.
    prelude = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){STALL_WHILE_WRITING}"
    process = start_process("denoise", "a.ply", "--overwrite", prelude=prelude)
    assert process.stdout.readline() == b"writing\n"
    process.send_signal(signal_number)
    assert process.communicate()[1] == b""
    assert process.returncode == status
    assert {name: read_all_files()[name] for name in before} == before
    if signal_number != signal.SIGKILL:  # SIGKILL leaves a hidden temporary file where O_TMPFILE is unsupported.
        assert read_all_files() == before


@pytest.mark.parametrize(
    "reaction",
    ["raise RuntimeError('release unlocked lock')", "pass", "threading.Event().wait()"],
    ids=["replaced", "discarded", "deadlock"],
)
def test_signal_ends_batch_even_if_its_exception_is_lost(reaction):
    write_scan("a.ply")
    write_scan("b.ply")
    prelude = f"""
import signal, threading
from pcclean.cli import process
from pcclean.cli.batch.inputs import Input
process._UNWIND_TIMEOUT_SECONDS = 0.5
read_cloud = Input.read_cloud
def read_after_signal(*arguments):
    try:
        signal.raise_signal(signal.SIGTERM)
    except SystemExit:
        {reaction}
    return read_cloud(*arguments)
Input.read_cloud = read_after_signal
"""
    process = start_process("info", "a.ply", "b.ply", prelude=prelude)
    assert process.communicate(timeout=60) == (b"", b"")
    assert process.returncode == 143


def test_full_disk_fails_only_the_affected_output():
    write_scan("big.ply", count=5000)
    write_scan("small.ply", count=100)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); sys.dont_write_bytecode = 1"
    process = start_process("denoise", "big.ply", "small.ply", "--quiet", prelude=limit)
    assert process.communicate()[1] == b"error: big_denoised.ply: cannot be written: File too large\n"
    assert process.returncode == 1
    assert set(read_all_files()) == {"big.ply", "small.ply", "small_denoised.ply"}
    assert is_fake_denoised("small.ply", "small_denoised.ply")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("line", ["denoise a.xyz -o -", "info a.xyz --json"])
def test_full_disk_on_stdout_prints_one_error_line(line):
    write_scan("a.xyz", count=50)
    with Path("/dev/full").open("wb") as full:
        process = start_process(*line.split(), stdout=full)
        (error,) = process.communicate()[1].splitlines()
    assert error.endswith(b"No space left on device")
    assert process.returncode == 1
