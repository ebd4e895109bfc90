"""Turns a graph into the instructions of csrc/ops/program, and plans their memory."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from .graph import Graph, Node, Value
from .memory import NO_SLOT, plan_slots
from .numbers import Atom, Number

# In the order in which torch numbers them.
_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)


@dataclass(eq=False)
class _Instruction:
    """A builtin's result is the instruction itself. A constant operand is its index."""

    name: str
    operands: list[Any]
    results: list[Any]
    overload: str = ""
    released: list[Any] = field(default_factory=list)


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.inputs = graph.weights + graph.inputs
        self.program = torch.classes.fakelowp._Program(len(self.inputs))
        # A number is computed as soon as it can be, so that a failing guard wastes little, and no
        # tensor is kept for its size. Stage 0 is before the first node.
        self.stages: dict[int, list[_Instruction]] = defaultdict(list)
        self._stage_of: dict[Any, int] = {}
        self._known: dict[Any, Any] = {}
        for stage, node in enumerate(graph.nodes, 1):
            self._stage_of.update(dict.fromkeys(node.results, 2 * stage))
        for weight in graph.weights:
            lists = (self._list("List[int]", list(x)) for x in (weight.sizes, weight.strides))
            self._builtin("guard_form", weight, self._constant(weight.dtype), *lists)
        for number, expected in graph.guards.expected.items():
            self._builtin("guard", self.operand(number), self._constant(expected))
        for stage, node in enumerate(graph.nodes, 1):
            self._call(node, 2 * stage - 1)

    def _constant(self, x: Any) -> int:
        x = _FORMATS.index(x) if isinstance(x, torch.memory_format) else x
        key = id(x) if isinstance(x, torch.Tensor) else (type(x), repr(x))
        if key not in self._known:
            self._known[key] = self.program.add_constant(x)
        return self._known[key]

    def _builtin(self, name: str, *operands: Any, stage: int | None = None) -> _Instruction:
        if stage is None and (name, *operands) in self._known:
            return self._known[(name, *operands)]
        instruction = _Instruction(name, list(operands), [])
        instruction.results = [] if name.startswith("guard") else [instruction]
        if stage is None:
            self._known[(name, *operands)] = instruction
            stage = self._stage_of[instruction] = max(self._stage_of.get(x, 0) for x in operands)
        self.stages[stage].append(instruction)
        return instruction

    def _list(self, kind: str, items: list[Any], stage: int | None = None) -> Any:
        operands = [self.operand(item) for item in items]
        if not all(type(x) is int for x in operands):
            return self._builtin(kind, *operands, stage=stage if "Tensor" in kind else None)
        if (kind, *operands) not in self._known:
            self._known[(kind, *operands)] = self.program.add_constant_list(kind, operands)
        return self._known[(kind, *operands)]

    def _atom(self, atom: Atom) -> Any:
        operands = map(self.operand, atom.operands)
        return next(operands) if atom.name == "value" else self._builtin(atom.name, *operands)

    def operand(self, x: Any) -> Any:
        if isinstance(x, Value):
            return x
        if not isinstance(x, Number):
            return self._constant(x)
        if x not in self._known:
            factors = [
                [*map(self._atom, atoms), *[self._constant(n)] * (n != 1 or not atoms)]
                for atoms, n in x.terms.items()
            ]
            terms = [reduce(lambda a, b: self._builtin("mul", a, b), each) for each in factors]
            self._known[x] = reduce(lambda a, b: self._builtin("add", a, b), terms)
        return self._known[x]

    def _call(self, node: Node, stage: int) -> None:
        schema, operands = node.op._schema, []
        for declared, x in zip(schema.arguments, node.args.values(), strict=True):
            if isinstance(x, list):
                is_optional = declared.type.kind() == "OptionalType"
                kind = declared.type.getElementType() if is_optional else declared.type
                operands.append(self._list(str(kind), x, stage))
            else:
                operands.append(self.operand(x))
        self.stages[stage].append(
            _Instruction(schema.name, operands, node.results, schema.overload_name)
        )


def _holds_tensors(x: Value | _Instruction | int) -> bool:
    return (
        x.dtype is not None
        if isinstance(x, Value)
        else not isinstance(x, int) and "Tensor" in x.name
    )


def lower(graph: Graph) -> Any:
    """The program takes the weights first, and then the graph's inputs."""
    lowering = _Lowering(graph)
    outputs = [
        [lowering.operand(x) for x in graph.outputs if isinstance(x, kind)]
        for kind in (Value, Number)
    ]
    instructions = [each for _, stage in sorted(lowering.stages.items()) for each in stage]
    last_use = {x: each for each in instructions for x in each.operands + each.results}
    kept = {*outputs[0], *outputs[1], *lowering.inputs}
    for x, instruction in last_use.items():
        if _holds_tensors(x) and x not in kept:
            instruction.released.append(x)
    slots = plan_slots(graph)
    results = (x for each in instructions for x in each.results)
    registers = {x: register for register, x in enumerate([*lowering.inputs, *results])}
    for each in instructions:
        operands, released = (
            [registers.get(x, x) for x in some] for some in (each.operands, each.released)
        )
        own_slots = [slots.get(x, NO_SLOT) for x in each.results]
        lowering.program.add_instruction(each.name, each.overload, operands, own_slots, released)
    lowering.program.set_outputs(*([registers[x] for x in some] for some in outputs))
    return lowering.program
