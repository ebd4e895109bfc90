"""Makes ``from_pretrained`` optimize a float model, without ever holding all of it.

Each weight is packed as soon as it has been read. The model gets a placeholder for it: a tensor
of the same shape, with one row repeated. So transformers ties and checks weights as it always does,
and `optimize` then finds most of its packing done.
"""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

from ..conversion.decision import Decision, act_on
from ..conversion.finding import FoundLayer, join
from ..conversion.kinds.experts import EXPERTS, ExpertsHostKind
from ..conversion.planning import Swap
from ..conversion.swapping import PackedWeights, pack_group
from ..fusion.choices import decide
from ..fusion.optimize import optimize
from .memory import return_freed_memory
from .ties import tied_keys


def _placeholder_of(weight: Tensor, may_be_tied: bool) -> Tensor:
    """transformers ties two weights only if they are equal, so their placeholders hold a digest."""
    row = weight.new_zeros(weight.shape[-1])
    if may_be_tied:
        digest = hashlib.sha256(weight.contiguous().view(torch.uint8).numpy().data).digest()
        row[: len(digest)] = torch.tensor(list(digest[: len(row)]))
    return row.expand(weight.shape)


def _keys_of(found: FoundLayer) -> list[str]:
    """The keys that the layer's weight may have in a checkpoint."""
    host = found.hidden_in
    if host is None or not isinstance(host.kind, ExpertsHostKind):
        return [join(name, "weight") for name in found.names]
    stored = host.kind.sources(host.module)[join(found.name.rpartition(".")[2], "weight")][0]
    return [join(name, stored) for name in host.names]


class FloatFolder:
    """The steps of ``from_pretrained`` for a folder that holds float weights."""

    def prepare(self, model: Any, config: Any, dtype: Any) -> None:
        self._exclude, self._bits, self._attention = config.exclude, config.bits, config.attention
        swaps = decide(model, self._exclude, sparse=False).swaps if self._bits == 8 else {}
        by_key = {key: swap for found, swap in swaps.items() for key in _keys_of(found)}
        self._hosts = {f.name: f.hidden_in for f in swaps if f.kind.name == EXPERTS}
        self._keys = {found.name: _keys_of(found)[0] for found in swaps}
        ties = tied_keys(model)
        # A weight that some module keeps in another form has to stay whole until the end.
        for keys in ties:
            if len({by_key[key].config if key in by_key else None for key in keys}) > 1:
                by_key = {key: swap for key, swap in by_key.items() if key not in keys}
        self._swaps: dict[str, Swap] = by_key
        self._tied = {by_key[key].names[0] for keys in ties for key in keys if key in by_key}
        self._arrived: dict[str, Swap] = {}  # a layer waits for the rest of its group
        self._packed: dict[int, Tensor] = {}  # by the address of the placeholder
        self._placeholders: list[Tensor] = []  # which keeps those addresses taken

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
            owner, attribute = self._keys[swap.names[0]].rpartition(".")[::2]
            if weight.shape != getattr(model.get_submodule(owner), attribute).shape:
                del self._swaps[key]  # so that transformers reports it, or draws a new head
                continue
            results[key] = nn.Parameter(weight)
            setattr(model.get_submodule(owner), attribute, results[key])
            self._arrived[swap.names[0]] = swap
            if self._arrived.keys() >= set(group := swap.group or swap.names[:1]):
                self._pack(model, [self._arrived[name] for name in group])
        return results

    def _layer(self, model: nn.Module, name: str) -> nn.Module:
        if host := self._hosts.get(name):
            return host.kind.hidden_layers(host.module)[name.rpartition(".")[2]]
        return model.get_submodule(name)

    def _pack(self, model: nn.Module, group: list[Swap]) -> None:
        """A weight that cannot be packed is left for `finish`, which names its layer."""
        packed: PackedWeights = {}
        pack_group([(self._layer(model, swap.names[0]), swap) for swap in group], packed)
        for swap in (swap for swap in group if swap.weight_key in packed):
            weight = model.get_parameter(self._keys[swap.names[0]])
            weight.data = placeholder = _placeholder_of(weight.data, swap.names[0] in self._tied)
            self._placeholders.append(placeholder)
            self._packed[placeholder.data_ptr()] = packed[swap.weight_key]
        return_freed_memory()

    def finish(self, model: Any) -> None:
        if self._bits == 4:
            optimize(model, bits=4, attention=self._attention, exclude=self._exclude, inplace=True)
            return

        def decide_with_packed_weights() -> Decision:
            # The schemes were chosen before any weight was read, and a placeholder looks pruned.
            decision = decide(model, self._exclude, attention=self._attention, sparse=False)
            for found, swap in decision.swaps.items():
                if (packed := self._packed.get(found.stored_weight().data_ptr())) is not None:
                    decision.packed[swap.weight_key] = packed
            return decision

        act_on("optimize", decide_with_packed_weights, inplace=True)
        for name, parameter in model.named_parameters():
            if parameter.data_ptr() in self._packed:
                raise ValueError(
                    f"{name} shares a weight that was packed while loading; load the float model, "
                    "and call torch_fakelowp.optimize"
                )
