"""The Triton search, as far as a CPU can test it: under Triton's interpreter, and by compiling it."""

import os
import subprocess
import sys

import pytest

triton = pytest.importorskip("triton")

import triton_cases  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from pcclean.geometry import triton_knn  # noqa: E402

INDEX_POINTERS = {"point_order", "query_order", "start_indices", "output_indices", "keys"}
INTEGERS = {"point_count", "query_count", "depth", "k"}


def compile_kernel(kernel, capability, options, **constants):
    """Return the PTX of `kernel`, after assembling it for the compute `capability`."""
    types = dict.fromkeys(INDEX_POINTERS, "*i64") | dict.fromkeys(INTEGERS, "i32")
    types |= dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


def test_interpreted_search_matches_brute_force():
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, triton_cases.__file__], env=environment, text=True)
    assert output.splitlines() == [*triton_cases.make_cases(1), "k above the point count"]


@pytest.mark.parametrize(
    ("capability", "slot_count", "is_split"),
    [(75, 4, True), (80, 1, False), (86, 8, False), (89, 1, True), (90, 16, True)],
)
def test_kernels_compile_without_float64(capability, slot_count, is_split):
    sizes = {"SLOTS": slot_count, "LEAF": triton_knn.LEAF_SIZE, "BLOCK": triton_knn.QUERY_BLOCK_SIZE}
    search_ptx = compile_kernel(
        triton_knn.search_kernel, capability, triton_knn.SEARCH_OPTIONS, IS_SPLIT=is_split, **sizes
    )
    morton_ptx = compile_kernel(
        triton_knn.morton_kernel, capability, triton_knn.MORTON_OPTIONS, BLOCK=triton_knn.KEY_BLOCK_SIZE
    )
    assert ".f64" not in search_ptx + morton_ptx
