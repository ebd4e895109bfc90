"""Dependencies point one way."""

import ast
import re
from graphlib import TopologicalSorter

from helpers import ROOT

PACKAGE = ROOT / "torch_fakelowp"
NATIVE_LAYERS = ["base", "runtime", "quant", "format", "kernels", "drivers", "ops"]
PYTHON_LAYERS = "version display reference native exactness program schemes layers conversion fusion storage analysis training stored hf cli".split()


def test_includes():
    for path in (ROOT / "csrc").rglob("*.*"):
        layer, text = path.relative_to(ROOT / "csrc").parts[0], path.read_text()
        allowed = NATIVE_LAYERS[: NATIVE_LAYERS.index(layer) + 1]
        assert set(re.findall(r'#include "(\w+)', text)) <= set(allowed), path
        assert layer == "ops" or not re.search(r"#include <(torch|ATen|c10)/", text), path


def imports_of(path):
    """The modules of the package that a file imports, as paths."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                options = (base / f"{alias.name}.py", base / alias.name / "__init__.py")
                options += (base.with_suffix(".py"), base / "__init__.py")
                yield next(option for option in options if option.exists())


def height_of(path):
    """The package's own top-level files may import from any folder."""
    name = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    is_on_top = path.parent == PACKAGE and name not in PYTHON_LAYERS
    return len(PYTHON_LAYERS) if is_on_top else PYTHON_LAYERS.index(name)


def test_imports():
    graph = {path: set(imports_of(path)) for path in PACKAGE.rglob("*.py")}
    for path, imported in graph.items():
        assert all(height_of(other) <= height_of(path) for other in imported), path
        if path.parent.name == "reference":
            assert all(other.parent == path.parent for other in imported), path
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_kernels_include_nothing_inside_their_sets_code():
    """A shared header that is first included there would be compiled for that set's instructions."""
    marked = [
        path for path in (ROOT / "csrc").rglob("*.h") if "\nFLP_BEGIN_SET_CODE" in path.read_text()
    ]
    assert marked
    for path in marked:
        assert "#include" not in path.read_text().partition("\nFLP_BEGIN_SET_CODE")[2], path


def test_the_unit_of_operators_includes_every_file():
    folder = ROOT / "csrc" / "ops"
    included = re.findall(r'#include "ops/(.*)"', (folder / "all.cpp").read_text())
    assert {*included, "all.cpp"} == {
        str(path.relative_to(folder)) for path in folder.rglob("*.cpp")
    }
