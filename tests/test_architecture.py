"""The dependency rules of docs/code.md: the import order of the packages, and which of them import no torch."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"
# A layer may import only itself and the layers after it.
LAYERS = (
    "cli",
    "training",
    "reports",
    "api",
    "metrics",
    "pipeline",
    "inference",
    "networks",
    "tiling",
    "attributes",
    "formats",
    "geometry",
    "storage",
    "shared",
)
SHARED_MODULES = {"cloud", "config", "errors", "field_names", "outcome", "parallel"}
TORCH_FREE_LAYERS = {"reports", "metrics", "tiling", "attributes", "formats", "geometry", "storage", "shared"}
TENSOR_MODULES = {f"pcclean.geometry.{name}" for name in ("gpu_knn", "gpu_search", "triton_knn", "vectors")}

# pcclean/__init__.py and __main__.py only forward to other modules, so they belong to no layer.
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(SOURCE.glob("pcclean/**/*.py"))
    if path.parent != SOURCE / "pcclean" or not path.name.startswith("__")
}


def get_layer(name):
    """Return the layer of a dotted name in `pcclean`. Names that `pcclean/__init__.py` exports count as `api`."""
    component = name.split(".")[1]
    if component in SHARED_MODULES or component == "__version__":
        return "shared"
    return component if f"pcclean.{component}" in MODULES else "api"


def iter_internal_imports(path):
    """Yield each `pcclean.*` name that the file imports, including in functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path}:{node.lineno} uses a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (name for alias in node.names if (name := prefix + alias.name).startswith("pcclean."))


def find_first_importer(modules, library):
    """Import `modules` in order in a new interpreter, and return the first that loads `library`, or ""."""
    script = (
        "import importlib, sys\n"
        "library, *modules = sys.argv[1:]\n"
        "print(next((name for name in modules if importlib.import_module(name) and library in sys.modules), ''))"
    )
    return subprocess.check_output([sys.executable, "-c", script, library, *modules], text=True).strip()


def test_layers_cover_every_module():
    assert {get_layer(module) for module in MODULES} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_imports_only_lower_layers(layer):
    higher_layers = LAYERS[: LAYERS.index(layer)]
    violations = [
        f"{module} imports {name}"
        for module, path in MODULES.items()
        if get_layer(module) == layer
        for name in iter_internal_imports(path)
        if get_layer(name) in higher_layers
    ]
    assert violations == []


def test_torch_free_layers_do_not_load_torch():
    modules = [module for module in MODULES if get_layer(module) in TORCH_FREE_LAYERS and module not in TENSOR_MODULES]
    assert find_first_importer(modules, "torch") == ""


def test_help_modules_do_not_load_numpy():
    assert find_first_importer(["pcclean", "pcclean.config", "pcclean.cli.app", "numpy"], "numpy") == "numpy"


def test_code_map_lists_layers_in_import_order():
    page = (ROOT / "docs" / "code.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)(?:/|\.py)`.*\| (yes|no) \|$", page, re.MULTILINE)
    documented = [(get_layer(f"pcclean.{name}"), uses_torch == "no") for name, uses_torch in rows]
    assert documented == [(layer, layer in TORCH_FREE_LAYERS) for layer in LAYERS]
