"""Makes ``from_pretrained`` optimize a float model, without ever holding all of it.

Each weight is packed as soon as it has been read. The model gets a *ghost* in its place: a tensor
of the same shape, with one row repeated. So transformers ties and checks weights as it always does,
and `optimize` then finds most of its packing done.
"""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from ..conversion.decision import Decision, act_on
from ..conversion.finding import join
from ..conversion.planning import Swap
from ..fusion.choices import decide
from .memory import return_freed_memory
from .ties import tied_keys


def _ghost_of(weight: Tensor, may_be_tied: bool) -> Tensor:
    """transformers ties two weights only if they are equal, so their ghosts hold a digest."""
    row = weight.new_zeros(weight.shape[1])
    if may_be_tied:
        digest = hashlib.sha256(weight.contiguous().view(torch.uint8).numpy().data).digest()
        row[: len(digest)] = torch.tensor(list(digest[: len(row)]))
    return row.expand(weight.shape)


class FloatFolder:
    """The steps of ``from_pretrained`` for a folder that holds float weights."""

    def prepare(self, model: Any, config: Any, dtype: Any) -> None:
        self._exclude = config.exclude
        swaps = decide(model, self._exclude).swaps
        by_key = {join(name, "weight"): swap for swap in swaps.values() for name in swap.names}
        ties = tied_keys(model)
        # A weight that some module keeps in another form has to stay whole until the end.
        for keys in ties:
            if len({by_key[key].config if key in by_key else None for key in keys}) > 1:
                by_key = {key: swap for key, swap in by_key.items() if key not in keys}
        self._swaps: dict[str, Swap] = by_key
        self._tied = {by_key[key].names[0] for keys in ties for key in keys if key in by_key}
        self._arrived: set[str] = set()  # a layer waits for the rest of its group
        self._packed: dict[int, Tensor] = {}  # by the address of the ghost
        self._ghosts: list[Tensor] = []  # which keeps those addresses taken

    def weight_conversions(self, conversions: list[Any]) -> list[Any]:
        return conversions

    def handles(self, key: str) -> bool:
        return key in self._swaps

    def convert(self, tensors: dict[str, Any], model: nn.Module, **_: Any) -> dict[str, Any]:
        """transformers calls this with weights that it has read, and loads what it returns."""
        results = dict(tensors)
        for key in tensors.keys() & self._swaps.keys():
            weight = tensors[key][0] if isinstance(tensors[key], list) else tensors[key]
            swap = self._swaps[key]
            layer: Any = model.get_submodule(swap.names[0])
            if weight.shape != layer.weight.shape:
                del self._swaps[key]  # so that transformers reports it, or draws a new head
                continue
            results[key] = layer.weight = nn.Parameter(weight)
            self._arrived.add(swap.names[0])
            if self._arrived.issuperset(group := swap.group or swap.names[:1]):
                self._pack(swap, {name: model.get_submodule(name) for name in group})
        return results

    def _pack(self, swap: Swap, layers: dict[str, Any]) -> None:
        config, weights = swap.config, [swap.kind.read(layer).weight for layer in layers.values()]
        if not all(map(config.surely_packs, weights)):
            return  # `finish` will name the layer at fault
        packed = config.pack_together(weights) if swap.group else [config.pack(*weights)]
        for (name, layer), tensor in zip(layers.items(), packed, strict=True):
            layer.weight.data = ghost = _ghost_of(layer.weight.data, name in self._tied)
            self._ghosts.append(ghost)
            self._packed[ghost.data_ptr()] = tensor
        return_freed_memory()

    def finish(self, model: Any, files: list[str]) -> None:
        def decide_with_packed_weights() -> Decision:
            decision = decide(model, self._exclude)
            for found, swap in decision.swaps.items():
                if (packed := self._packed.get(found.read().weight.values.data_ptr())) is not None:
                    decision.packed[swap.weight_key] = packed
            return decision

        act_on("optimize", decide_with_packed_weights, inplace=True)
        for name, parameter in model.named_parameters():
            if parameter.data_ptr() in self._packed:
                raise ValueError(
                    f"{name} shares a weight that was packed while loading; load the float model, "
                    "and call torch_fakelowp.optimize"
                )
