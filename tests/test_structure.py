"""Dependencies point one way."""

import ast
import re
from graphlib import TopologicalSorter

from helpers import ROOT

NATIVE_LAYERS = ["base", "format", "kernels", "linear", "ops"]
PYTHON_LAYERS = [
    "library version tables reference",
    "configs description fake_kernels machine",
    "sources opaque_weight layer_state packed_linear modules attention",
    "sites selection replacement probing lockstep block_masks model_file report",
    "conversion model_summary saving comparison budget pruning",
    "pretrained demo cli __main__ __init__",
]


def test_includes():
    for path in (ROOT / "csrc").rglob("*.*"):
        layer, text = path.relative_to(ROOT / "csrc").parts[0], path.read_text()
        allowed = NATIVE_LAYERS[: NATIVE_LAYERS.index(layer) + 1]
        assert set(re.findall(r'#include "(\w+)', text)) <= set(allowed), path
        assert layer == "ops" or not re.search(r"#include <(torch|ATen|c10)/", text), path


def imports_of(path):
    nodes = [
        n
        for n in ast.walk(ast.parse(path.read_text()))
        if isinstance(n, ast.ImportFrom) and n.level
    ]
    return {node.module or alias.name for node in nodes for alias in node.names}


def test_imports():
    heights = {name: height for height, names in enumerate(PYTHON_LAYERS) for name in names.split()}
    graph = {path.stem: imports_of(path) for path in (ROOT / "torch_fakelowp").glob("*.py")}
    assert graph.keys() == heights.keys()
    for module, imported in graph.items():
        assert all(heights[name] <= heights[module] for name in imported), module
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)
    assert graph["reference"] == set()
