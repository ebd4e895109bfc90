"""The pickles, exported program and operator schemas in tests/data/format_v1.

Run it with a folder to write a new version's files. Never rewrite a released version's files: they
stand for what users have stored.
"""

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


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    write(Path(sys.argv[1]))
