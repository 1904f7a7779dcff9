"""Copy the project in a form that Python 3.12 runs, for GPU hosts that have no newer Python.

Usage: backport.py OUTPUT_DIRECTORY, then set PYTHONPATH=OUTPUT_DIRECTORY/src. This script needs only Python 3.12.
"""

import ast
import re
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
UNPARENTHESIZED_EXCEPT = re.compile(r"^(\s*except) ([\w.]+(?:, [\w.]+)+):", re.MULTILINE)
POLYFILLS = '''"""The parts of Python 3.13 and 3.14 that pcclean uses. Python imports this module at start-up."""

import builtins
import concurrent.futures
import os
from collections import deque


def map(function, *iterables, strict=False):
    return (function(*arguments) for arguments in zip(*iterables, strict=strict))


def map_buffered(self, function, *iterables, buffersize=None, **options):
    if buffersize is None:
        return map_unbuffered(self, function, *iterables, **options)
    return iter_buffered(builtins.map(lambda *arguments: self.submit(function, *arguments), *iterables), buffersize)


def iter_buffered(futures, buffersize):
    pending = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > buffersize:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


map_unbuffered = concurrent.futures.Executor.map
concurrent.futures.Executor.map = map_buffered
if not hasattr(os, "process_cpu_count"):
    os.process_cpu_count = (lambda: len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else os.cpu_count
'''


def backport_source(source: str) -> str:
    """Parenthesize exception lists, defer annotations and import `map(strict=)` where it is used."""
    source = UNPARENTHESIZED_EXCEPT.sub(r"\1 (\2):", source)
    module, lines = ast.parse(source), source.split("\n")
    imports = "from __future__ import annotations"
    calls = (node for node in ast.walk(module) if isinstance(node, ast.Call))
    if any(call.keywords and getattr(call.func, "id", None) == "map" for call in calls):
        imports += "; from sitecustomize import map"
    if ast.get_docstring(module) is None:
        return f"{imports}\n{source}"
    # On the docstring's last line, the imports keep the line numbers of tracebacks valid for the original.
    lines[module.body[0].end_lineno - 1] += f"; {imports}"
    return "\n".join(lines)


def backport_project(output_directory: Path) -> None:
    """Write the backported package, tests and benchmarks, and the weights, to `output_directory`."""
    for name in ("src", "tests", "benchmarks", "weights"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, output_directory / name, ignore=ignore, dirs_exist_ok=True)
        for path in (ROOT / name).rglob("*.py"):
            source = backport_source(path.read_text(encoding="utf-8"))
            (output_directory / path.relative_to(ROOT)).write_text(source, encoding="utf-8")
    (output_directory / "src" / "sitecustomize.py").write_text(POLYFILLS, encoding="utf-8")
    shutil.copy(ROOT / "pyproject.toml", output_directory)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    backport_project(Path(sys.argv[1]))
