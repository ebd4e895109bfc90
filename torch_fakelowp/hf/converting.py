"""Makes ``from_pretrained`` optimize a float model, without ever holding all of it.

Each weight is packed as soon as it has been read. The model gets a *ghost* in its place: a tensor
of the same shape, with one row repeated. So transformers ties and checks weights as it always does,
and `optimize` then finds most of its packing done.
"""

from typing import Any

from torch import Tensor, nn

from ..conversion.decision import Decision, act_on
from ..conversion.finding import join
from ..conversion.planning import Swap
from ..fusion.choices import decide


def _ghost_of(weight: Tensor) -> Tensor:
    """Equal weights have equal ghosts, which is how transformers decides to tie two."""
    return weight.amax(0).expand(weight.shape)


class FloatFolder:
    """The steps of ``from_pretrained`` for a folder that holds float weights."""

    def prepare(self, model: Any, config: Any, dtype: Any) -> None:
        self._exclude = config.exclude
        swaps = decide(model, self._exclude).swaps
        by_key = {join(name, "weight"): swap for swap in swaps.values() for name in swap.names}
        ties: dict[str, list[str]] = {}
        for target, source in model.all_tied_weights_keys.items():
            ties.setdefault(source, [source]).append(target)
        # A weight that some module keeps in another form has to stay whole until the end.
        for keys in ties.values():
            if len({by_key[key].config if key in by_key else None for key in keys}) > 1:
                by_key = {key: swap for key, swap in by_key.items() if key not in keys}
        self._swaps: dict[str, Swap] = by_key
        self._waiting: set[str] = (
            set()
        )  # layers that have been read, but not the rest of their group
        self._packed: dict[int, Tensor] = {}  # by the address of the ghost
        self._ghosts: list[Tensor] = []  # which keeps those addresses taken

    def weight_conversions(self, conversions: list[Any]) -> list[Any]:
        return conversions

    def handles(self, key: str) -> bool:
        return key in self._swaps

    def convert(self, tensors: dict[str, Any], model: nn.Module, **_: Any) -> dict[str, Any]:
        """transformers calls this with weights that it has read, and loads what it returns."""
        results = dict(tensors)
        for key, value in tensors.items():
            if swap := self._swaps.get(key):
                results[key] = self._take(
                    model, swap, value[0] if isinstance(value, list) else value
                )
        return results

    def _take(self, model: nn.Module, swap: Swap, weight: Tensor) -> nn.Parameter:
        name = swap.names[0]
        layer: Any = model.get_submodule(name)
        if weight.shape != layer.weight.shape:
            raise ValueError(
                f"the folder's weight for {name!r} has shape {tuple(weight.shape)}, "
                f"but the model's has {tuple(layer.weight.shape)}"
            )
        layer.weight = parameter = nn.Parameter(weight)
        self._waiting.add(name)
        if self._waiting.issuperset(group := swap.group or (name,)):
            layers: list[Any] = [model.get_submodule(member) for member in group]
            weights = [swap.kind.read(member).weight for member in layers]
            if all(map(swap.config.surely_packs, weights)):  # or `finish` names the layer at fault
                packed = (
                    swap.config.pack_together(weights)
                    if swap.group
                    else [swap.config.pack(*weights)]
                )
                for member, tensor in zip(layers, packed, strict=True):
                    member.weight.data = ghost = _ghost_of(member.weight.data)
                    self._ghosts.append(ghost)
                    self._packed[ghost.data_ptr()] = tensor
        return parameter

    def finish(self, model: Any) -> None:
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
