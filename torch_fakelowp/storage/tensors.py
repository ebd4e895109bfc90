"""Lists the tensors that a model needs."""

from itertools import chain

from torch import Tensor, nn

from ..conversion.finding import join
from ..layers.opaque_weight import OpaqueWeight


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and tensor attributes: a model on the meta device needs them all."""
    tensors: dict[str, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in chain(
            module._parameters.items(), module._buffers.items(), vars(module).items()
        ):
            if isinstance(value, Tensor) and not isinstance(value, OpaqueWeight):
                tensors[join(prefix, name)] = value
    return tensors
