"""Lists the tensors that a model needs."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ..conversion.finding import Survey, join
from ..conversion.references import members_of, plain_attributes


def attribute_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and tensor attributes: a model on the meta device needs them all."""
    return {
        join(prefix, name): value
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, value in chain(
            module._parameters.items(), module._buffers.items(), vars(module).items()
        )
        if isinstance(value, Tensor)
    }


def held_tensors(survey: Survey) -> dict[str, Tensor]:
    """The tensors inside lists, dicts and plain objects, under names such as ``tables[0]``."""
    seen = {id(module) for module in survey.modules}

    def search(start: str, holder: Any) -> Iterator[tuple[str, Tensor]]:
        pending = [(start, holder)]
        while pending:
            name, value = pending.pop()
            if isinstance(value, Tensor):
                yield name, value
            elif id(value) not in seen:
                seen.add(id(value))
                pending += [(name + step, member) for step, member in members_of(value)]

    return {
        name: tensor
        for module, names in survey.modules.items()
        for attribute, value in plain_attributes(module).items()
        # torch's recurrent modules list their own parameters under this name.
        if not isinstance(value, Tensor) and attribute != "_flat_weights"
        for name, tensor in search(join(names[0], attribute), value)
    }
