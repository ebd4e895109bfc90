"""Makes scripts and exported programs exact, which run without the mode.

Each of torch's operators that the mode would change has a twin with the same schema, such as
``fakelowp::_exact_softmax``, so a graph only needs other names. A trace records the twins itself.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..native.library import ops

# torch.jit.script calls this attribute of each module before it compiles any.
SCRIPT_HOOK = "__prepare_scriptable__"
# TorchScript shares compiled methods among the modules that have the same attributes. This one
# keeps a fused module apart from any other of its class.
FUSED_MARK = "_fakelowp_is_fused"


@cache
def _twin_of(qualified_name: str) -> Any:
    """Of an operator such as ``aten::softmax.int``, or ``None``."""
    namespace, _, name = qualified_name.partition("::")
    name, _, overload = name.partition(".")
    twins = getattr(ops, f"_exact_{name}", None) if namespace == "aten" else None
    return getattr(twins, overload or "default", None)


def last_exported_node() -> Any:
    """``None`` unless torch.export is recording, which it does before the mode sees an operator."""
    recorder: Any = torch._ops._get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY)
    return recorder and next(reversed(recorder.tracer.graph.nodes), recorder.tracer.graph._root)


def _is_plain(node: Any, values: list[Any]) -> bool:
    """Real arithmetic is exact already. Its operand may be a number, which a twin would refuse."""
    is_arithmetic = node.target._opname.rstrip("_") in ("add", "sub", "rsub", "mul", "div")
    is_real = not any(isinstance(x, Tensor) and x.is_complex() for x in values)
    has_two_tensors = len(node.all_input_nodes) > 1 or node.args[0] is node.args[-1]
    return is_arithmetic and not (has_two_tensors and ("alpha" in node.kwargs or not is_real))


def use_twins_after(node: Any) -> None:
    while node is not None and (node := node.next).op != "root":
        values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
        has_floats = any(
            isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) for x in values
        )
        if (
            has_floats
            and isinstance(node.target, torch._ops.OpOverload)
            and not _is_plain(node, values)
        ):
            node.target = _twin_of(node.target.name()) or node.target


def _use_twins_in(block: Any, graph: Any) -> None:
    for node in list(block.nodes()):
        for inner in node.blocks():
            _use_twins_in(inner, graph)
        if twin := _twin_of(node.schema().partition("(")[0]):
            call = graph.create(twin._schema.name, list(node.inputs()), node.outputsSize())
            for new, old in zip(call.insertBefore(node).outputs(), node.outputs(), strict=True):
                new.copyMetadata(old)
            node.replaceAllUsesWith(call)
            node.destroy()


def compile_with_twins(model: nn.Module) -> None:
    """Scripts the model, and changes the methods of its marked modules in place."""
    scripted: Any = torch.jit.script(model)
    # Children first, because inlining a method fixes the form in which it will run.
    for module in [*scripted.modules()][::-1]:
        for name in module._c._method_names() if hasattr(module, FUSED_MARK) else ():
            graph = module._c._get_method(name).graph
            torch._C._jit_pass_inline(graph)  # since all models share functions such as F.softmax
            _use_twins_in(graph, graph)
