"""Run the CUDA tests and the sections of gpu.py on a backported copy of the project, in under five minutes.

Each part has its own process and timeout, so that a failure does not hide the other parts' results.
This script needs only Python 3.12.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from contextlib import suppress
from pathlib import Path

from backport import backport_project

TIMEOUT_SECONDS = {"knn": 60, "timing": 90, "tests": 120, "profile": 30, "tf32": 30, "training": 50, "compile": 120}
"""The parts, most important first. The later ones also end at the total timeout."""
MAX_PRINTED_CHARACTERS = 1500
"""Of a failed part's output, or twice this of a successful one's. The log file has all of it."""


def build_command(part: str, gpu_arguments: list[str]) -> list[str]:
    if part == "tests":
        return [
            sys.executable,
            "-m",
            "pytest",
            "tests/test_cuda.py",
            "-v",
            "--no-header",
            "--tb=short",
            "--disable-warnings",
        ]
    return [sys.executable, "benchmarks/gpu.py", part, *gpu_arguments]


def run_part(command: list[str], directory: Path, environment: dict[str, str], timeout: float, log_path: Path) -> str:
    """Run `command` with its output in `log_path`. Return "passed", "failed" or "timed out"."""
    with log_path.open("w") as log:
        process = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        return "failed" if process.wait(timeout) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        # Data loader and compiler workers would outlive a killed parent and distort the later timings.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def shorten_output(output: str, max_length: int) -> str:
    head_length = max_length // 3
    return output if len(output) <= max_length else f"{output[:head_length]}\n...\n{output[head_length - max_length :]}"


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=list(TIMEOUT_SECONDS), default=list(TIMEOUT_SECONDS))
    parser.add_argument("--timeout", type=float, default=290, help="the total, in seconds (default: 290)")
    parser.add_argument("--logs", type=Path, default=Path("build/gpu-check"), help="the directory for the log files")
    parser.add_argument("--gpu-arguments", type=shlex.split, default=[], help="options for gpu.py, as one string")
    options = parser.parse_args()
    deadline, statuses = time.monotonic() + options.timeout, {}
    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as directory:
        backport_project(Path(directory))
        python_path = os.pathsep.join(filter(None, [f"{directory}/src", os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1"}
        for part in options.parts:
            start_time, log_path = time.monotonic(), options.logs / f"{part}.log"
            timeout = min(TIMEOUT_SECONDS[part], deadline - start_time)
            if timeout <= 0:
                statuses[part] = "not started"
                continue
            command = build_command(part, options.gpu_arguments)
            status = statuses[part] = run_part(command, Path(directory), environment, timeout, log_path)
            print(f"\n== {part}: {status} after {time.monotonic() - start_time:.0f} s")
            max_length = MAX_PRINTED_CHARACTERS * (2 if status == "passed" else 1)
            print(shorten_output(log_path.read_text(errors="replace").strip(), max_length), flush=True)
            if part == "knn" and status != "passed":
                print("The remaining parts use the torch search.")
                environment["PCCLEAN_DISABLE_TRITON"] = "1"
    print("\n" + "; ".join(f"{part}: {status}" for part, status in statuses.items()))
    sys.exit(any(status != "passed" for status in statuses.values()))


if __name__ == "__main__":
    main()
