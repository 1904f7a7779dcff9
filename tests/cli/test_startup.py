"""What a new process imports, how it reports a failed import, and shell completion."""

import subprocess
import sys

import pytest
from cli.harness import install_launcher, write_scan


def run_with_failing_torch(line, error):
    """Run the command `line` in a process in which importing torch raises `error`, a Python expression."""
    script = f"""
import sys
class Finder:
    def find_spec(self, name, *arguments):
        if name == "torch":
            raise {error}
sys.meta_path.insert(0, Finder())
from pcclean.cli import main
main()
"""
    return subprocess.run([sys.executable, "-c", script, *line.split()], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("line", "expected_status", "expected_message"),
    [
        ("downsample a.ply --points 100 --json", 0, "downsampled 500 points to 100"),
        ("denoise a.ply --strength 0 --outliers flag", 0, "examined 500 points"),
        ("denoise a.ply --noise-scale -1", 2, "--noise-scale must be"),
        ("train ounet -o w.safetensors --minutes 0", 2, "minutes must be"),
        ("train ounet -o a.ply", 1, "already exists"),
    ],
)
def test_command_finishes_without_importing_torch(line, expected_status, expected_message):
    write_scan("a.ply")
    result = run_with_failing_torch(line, "SystemExit(99)")
    assert result.returncode == expected_status, result.stderr
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("denoise a.ply", "ImportError('libtorch_cpu.so: failed to map segment from shared object')"),
        ("upsample a.ply", "OSError(22, 'The paging file is too small for this operation to complete')"),
        ("train ounet -o w.safetensors", "MemoryError()"),
    ],
)
def test_out_of_memory_while_importing_torch_is_one_line(line, error):
    write_scan("a.ply")
    result = run_with_failing_torch(line, error)
    assert (result.returncode, result.stderr) == (1, "error: out of memory\n")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("pcclean do", ["downsample"]),
        ("pcclean denoise --vie", ["--viewpoint"]),
        ("pcclean denoise --normals e", ["estimate"]),
        ("pcclean upsample --format la", ["las", "laz"]),
    ],
)
def test_bash_completion_lists_commands_flags_and_values(monkeypatch, words, expected):
    install_launcher(monkeypatch)
    script = f"""
eval "$(pcclean --show-completion)"
COMP_WORDS=({words}) COMP_CWORD={len(words.split()) - 1}
_pcclean_completion pcclean
echo "${{COMPREPLY[@]}}"
"""
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == expected
