"""Lists the tensors that a model needs."""

from ast import literal_eval
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ..conversion.finding import Survey, join
from ..conversion.references import members_of, plain_attributes
from ..layers.packed import PackedModule


def attribute_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and tensor attributes: a model on the meta device needs them all."""
    return {
        join(prefix, name): value
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, value in chain(
            module._parameters.items(), module._buffers.items(), vars(module).items()
        )
        # A packed layer's weight only stands for its buffer.
        if isinstance(value, Tensor) and not (name == "weight" and isinstance(module, PackedModule))
    }


def _held_values(survey: Survey) -> dict[str, Any]:
    """What plain attributes hold at any depth, under names such as ``tables[0]``."""
    seen = {id(module) for module in survey.modules}

    def search(start: str, holder: Any) -> Iterator[tuple[str, Any]]:
        pending = [(start, holder)]
        while pending:
            name, value = pending.pop()
            yield name, value
            if not isinstance(value, Tensor) and id(value) not in seen:
                seen.add(id(value))
                pending += [(name + step, member) for step, member in members_of(value)]

    return {
        name: held
        for module, names in survey.modules.items()
        for attribute, value in plain_attributes(module).items()
        # torch's recurrent modules list their own parameters under this name.
        if not isinstance(value, Tensor) and attribute != "_flat_weights"
        for name, held in search(join(names[0], attribute), value)
    }


def held_tensors(survey: Survey) -> dict[str, Tensor]:
    """The tensors inside lists, dicts and plain objects."""
    return {name: held for name, held in _held_values(survey).items() if isinstance(held, Tensor)}


def put_back(survey: Survey, tensors: dict[str, Tensor]) -> list[str]:
    """Adds them to the lists, dicts and objects that held them. Returns any that lack a place."""
    holders, homeless = _held_values(survey), []
    for name in sorted(tensors, key=lambda name: (len(name), name)):  # so a list grows in order
        owner, _, attribute = name.rpartition(".")
        container, _, index = name.removesuffix("]").rpartition("[")
        holder = holders.get(container) if name.endswith("]") else None
        if isinstance(holder, dict) and not index.startswith("#"):
            holder[literal_eval(index)] = tensors[name]
        elif isinstance(holder, list) and int(index) <= len(holder):
            holder[int(index) : int(index) + 1] = [tensors[name]]
        elif attribute.isidentifier() and hasattr(holders.get(owner), "__dict__"):
            vars(holders[owner])[attribute] = tensors[name]
        else:
            homeless.append(name)
    return homeless
