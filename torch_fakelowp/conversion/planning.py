"""Turns decisions about layers into a plan that can be carried out on the model or on a copy."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..layers.epilogue import Epilogue
from ..schemes import Config
from .copying import memory_key
from .finding import FoundHost, FoundLayer, Survey
from .kinds import HostKind, LayerKind


@dataclass
class Swap:
    """One layer to replace."""

    names: list[str]
    kind: LayerKind
    config: Config
    # Equal for swaps that are to share one packed weight.
    weight_key: object
    epilogue: Epilogue | None = None  # in place of the float layer's

    @classmethod
    def of(cls, found: FoundLayer, config: Config, epilogue: Epilogue | None = None) -> "Swap":
        weight = found.layer._parameters.get("weight")
        # A layer without that parameter makes its weight anew each time that it is read.
        owner = found.name if weight is None else (memory_key(weight), found.read().transposed)
        return cls(found.names, found.kind, config, (owner, config), epilogue)


class Plan:
    """Holds names and no modules, so that it fits any copy and keeps no replaced layer alive."""

    def __init__(
        self,
        survey: Survey,
        swaps: Mapping[FoundLayer, Swap],
        reasons: Mapping[FoundLayer, str],
        also_open: Iterable[FoundHost] = (),
    ) -> None:
        self.swaps = list(swaps.values())
        opened = {*also_open, *chain.from_iterable(found.hosts for found in swaps)}
        # A host that hides layers is opened only for one of those.
        hiding = {*also_open, *(found.hidden_in for found in swaps)}
        opened = {host for host in opened if host in hiding or not host.hidden_layers}
        self.hosts: list[tuple[HostKind, list[str]]] = [
            (host.kind, host.names) for host in survey.hosts if host in opened
        ]
        self.reasons: dict[str, str] = {}
        for found, reason in reasons.items():
            host = found.hidden_in
            self.reasons[host.names[0] if host and host not in opened else found.name] = reason
        self.holders = plain_attributes(survey, nn.Module)


def plain_attributes(survey: Survey, holding: type) -> list[tuple[str, str]]:
    """The unregistered attributes that are, or hold in a list or dict, an instance of ``holding``.

    Each comes as its module's name and its own.
    """
    return [
        (names[0], attribute)
        for module, names in survey.modules.items()
        for attribute, value in vars(module).items()
        if attribute not in ("_modules", "_parameters", "_buffers")
        and any(isinstance(leaf, holding) for leaf in tree_leaves(value))
    ]


def weights_to_drop(survey: Survey, replaced: Iterable[FoundLayer]) -> list[Tensor]:
    """The float weights that nothing will hold once these layers have been replaced."""
    holders = Counter(
        tensor
        for module in survey.modules
        for tensor in chain(module._parameters.values(), module._buffers.values())
    )
    dropped: set[tuple[nn.Module, Tensor]] = set()
    for found in replaced:
        weight = found.layer._parameters.get("weight")
        if weight is None:
            continue
        dropped.add((found.layer, weight))
        if host := found.hidden_in:
            # Whatever else is still a view of the host's weight gets its own memory in the end.
            memory = weight.untyped_storage()
            own = (whole for whole in host.module.parameters(recurse=False) if whole.dim() == 2)
            dropped.update(
                (host.module, whole) for whole in own if whole.untyped_storage() is memory
            )
    holders.subtract(weight for _, weight in dropped)
    return [weight for _, weight in dropped if holders[weight] == 0]
