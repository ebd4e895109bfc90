"""The pickles, exported program and interface lists in tests/data/format_v1.

Run it with a folder to write a new version's files. Never rewrite a released version's files: they
stand for what users have stored.
"""

import inspect
import json
import pickle
import sys
from pathlib import Path

import torch
from format_fixtures import STORED_CONFIGS
from helpers import keep_blocks
from torch import nn

import torch_fakelowp as flp


def operator_schemas():
    schemas = torch._C._jit_get_all_schemas()
    return sorted(str(schema) for schema in schemas if schema.name.startswith("fakelowp::"))


def parameters_of(function):
    """The name, kind and default of each, with a config's default as its label."""

    def default_of(parameter):
        if parameter.default is parameter.empty:
            return None
        is_config = hasattr(parameter.default, "label")
        return parameter.default.label() if is_config else repr(parameter.default)

    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default_of(p)] for p in parameters]


def public_callables():
    from torch_fakelowp import reference

    found = {name: getattr(flp, name) for name in flp.__all__ if name != "__version__"}
    for name, item in vars(reference).items():
        if not name.startswith("_") and getattr(item, "__module__", "").startswith(flp.__name__):
            found[f"reference.{name}"] = item
    layer = flp.Int8Linear(1, 1)
    report = flp.compare(layer.to_float(), layer, torch.ones(1))
    methods = {
        "layer": (layer, "forward from_float to_float reset_parameters"),
        "config": (flp.Fp16Config(), "caffe2 label to_dict"),
        "attention": (flp.MultiheadAttention(2, 1), "forward"),
        "description": (flp.describe(layer.packed), "offset tiles"),
        "report": (report, "to_json plot"),
    }
    for owner_name, (owner, names) in methods.items():
        found |= {f"{owner_name}.{name}": getattr(owner, name) for name in names.split()}
    return found


def chain():
    """A layer of every scheme, one after another."""
    model = nn.Sequential(*(nn.Linear(12, 12) for _ in STORED_CONFIGS))
    for layer in model:
        layer.weight.copy_(keep_blocks(torch.randn(12, 12) / 2, (2, 4), 0.7))
    overrides = {str(index): config for index, config in enumerate(STORED_CONFIGS)}
    return model, flp.convert(model, overrides=overrides)


def run_parts(model, x):
    """The outputs that are the same bits on every machine.

    Attention gets a single key, so that ATen's softmax is exactly 1.
    """
    one = x[:1]
    return {
        "chain": model["chain"](x),
        "relu": model["relu"](x),
        "float16": model["float16"](x.half()),
        "from_conv1d": model["from_conv1d"](x),
        "tied": model["tied"](x),
        "attention": model["attention"](one, one, one)[0],
        "encoder": model["encoder"].self_attn(one, one, one)[0],
    }


def pickled_model(converted_chain):
    from transformers.pytorch_utils import Conv1D

    tied = nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 12))
    tied[1].weight = tied[0].weight
    encoder = nn.TransformerEncoderLayer(12, 2, 8, batch_first=True)
    parts = {
        "chain": converted_chain,
        "relu": flp.Int8Linear(12, 5, bias=False, relu=True),
        "float16": flp.FloatLinear(12, 5).half(),
        "from_conv1d": flp.convert(Conv1D(12, 12)),
        "tied": flp.convert(tied),
        "attention": flp.MultiheadAttention(12, 3, config=flp.Fp16Config()),
        "encoder": flp.convert(encoder, exclude=["linear2"]),
    }
    return nn.ModuleDict(parts).eval()


def export_without_source_paths(model, x, path, any_batch=True):
    shapes = [{0: torch.export.Dim("rows")}] if any_batch else None
    program = torch.export.export(model, (x,), dynamic_shapes=shapes)
    graphs = (module.graph for module in program.graph_module.modules())
    for node in (node for graph in graphs for node in graph.nodes):
        node.meta.pop("stack_trace", None)
        node.meta.pop("from_node", None)
    torch.export.save(program, path)


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    (plain, converted), x = chain(), torch.randn(3, 12)
    model = pickled_model(converted)
    torch.save(model, folder / "pickled_model.pt")
    torch.save({"x": x, **run_parts(model, x)}, folder / "pickled_model_outputs.pt")
    export_without_source_paths(converted, x, folder / "exported.pt2")

    results = {
        "report": flp.compare(plain, converted, x),
        "summary": flp.summary(model),
        "description": flp.describe(converted[3].packed),
        "configs": STORED_CONFIGS,
    }
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
    printed = {name: str(result) for name, result in results.items()}
    printed["report_json"] = results["report"].to_json()
    (folder / "results.json").write_text(json.dumps(printed, indent=1) + "\n")

    (folder / "schemas.txt").write_text("\n".join(operator_schemas()) + "\n")
    lines = (json.dumps([name, parameters_of(item)]) for name, item in public_callables().items())
    (folder / "signatures.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    write(Path(sys.argv[1]))
