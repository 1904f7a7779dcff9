"""The scripts behind `make gpu-check`, without a GPU."""

import ast
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_backported_sources_have_python_3_12_syntax():
    backport_source = runpy.run_path(ROOT / "benchmarks" / "backport.py")["backport_source"]
    for path in [*(ROOT / "src").rglob("*.py"), ROOT / "benchmarks" / "gpu.py", ROOT / "tests" / "test_cuda.py"]:
        module = ast.parse(backport_source(path.read_text(encoding="utf-8")), path, feature_version=(3, 12))
        assert module.body[ast.get_docstring(module) is not None].module == "__future__"


def test_failed_part_does_not_hide_later_parts(tmp_path):
    # gpu.py rejects this option, so each part fails.
    options = ["--parts", "knn", "tf32", "--logs", tmp_path, "--gpu-arguments=--scale large"]
    result = subprocess.run(
        [sys.executable, ROOT / "benchmarks" / "gpu_check.py", *options], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stdout.splitlines()[-1] == "knn: failed; tf32: failed"
    assert "invalid float value: 'large'" in (tmp_path / "tf32.log").read_text()
