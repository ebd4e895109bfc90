"""Turns decisions about layers into a plan that can be carried out on the model or on a copy."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..layers.emulated_attention import ATTENTION
from ..layers.epilogue import Epilogue
from ..layers.float_layers import layout_of
from ..layers.trainable.layer import TRAINABLE
from ..schemes import Config
from .copying import memory_key
from .finding import FoundHost, FoundLayer, Survey
from .kinds import HostKind, LayerKind

# For each role (see roles.py), the names of its modules. One that was left has the reason. Any
# other has its config in stored form, or None.
Roles = dict[str, dict[str, str | dict[str, Any] | None]]


def having(roles: Roles, role: str) -> set[str]:
    """The modules that are to have this role."""
    return {name for name, entry in roles.get(role, {}).items() if not isinstance(entry, str)}


def hosts_to_open(
    survey: Survey, layers: Collection[FoundLayer], also: Collection[FoundHost] = ()
) -> list[FoundHost]:
    around = {*also, *chain.from_iterable(found.hosts for found in layers)}
    # A host that hides layers is opened only for one of those.
    hiding = {*also, *(found.hidden_in for found in layers)}
    return [h for h in survey.hosts if h in around and (h in hiding or not h.hidden_layers)]


@dataclass
class Swap:
    """One layer to replace."""

    names: list[str]
    kind: LayerKind
    config: Config
    # Equal for swaps that are to share one packed weight.
    weight_key: object
    epilogue: Epilogue | None = None  # in place of the float layer's
    # The layers that are packed together with it, itself among them.
    group: tuple[str, ...] = ()

    @classmethod
    def of(cls, found: FoundLayer, config: Config, epilogue: Epilogue | None = None) -> "Swap":
        weight = found.layer._parameters.get("weight")
        # A layer without that parameter makes its weight anew each time that it is read.
        owner = found.name if weight is None else (memory_key(weight), layout_of(found.layer))
        return cls(found.names, found.kind, config, (owner, config), epilogue)


class Plan:
    """Holds names and no modules, so that it fits any copy and keeps no replaced layer alive."""

    def __init__(
        self,
        survey: Survey,
        swaps: Mapping[FoundLayer, Swap],
        reasons: Mapping[FoundLayer, str],
        also_open: Iterable[FoundHost] = (),
        roles: Roles | None = None,
    ) -> None:
        self.swaps, self.roles = list(swaps.values()), roles or {}
        # A host that is to lend its parameters has to keep them until it gets that role.
        attending = having(self.roles, ATTENTION) - having(self.roles, TRAINABLE)
        also_open = [*also_open, *(host for host in survey.hosts if host.names[0] in attending)]
        hosts = hosts_to_open(survey, swaps, also_open)
        self.hosts: list[tuple[HostKind, list[str]]] = [(host.kind, host.names) for host in hosts]
        opened = set(hosts)
        self.reasons: dict[str, str] = {}
        for found, reason in reasons.items():
            host = found.hidden_in
            self.reasons[host.names[0] if host and host not in opened else found.name] = reason
        replaced = {found.layer: found.name for found in swaps}
        replaced |= {host.module: host.names[0] for host in opened if host.hidden_layers}
        self.held = held_names(survey, replaced)


def held_names(survey: Survey, replaced: Mapping[nn.Module, str]) -> set[str]:
    """Those of the modules that a plain attribute or a hook holds, and would go on calling."""
    for attribute, held in survey.held:
        owner = held.__self__ if isinstance(held, MethodType) else None
        # A method of these works on the packed layer too, through its `.weight`.
        is_served = isinstance(
            owner, (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd, nn.RNNBase, nn.RNNCellBase)
        )
        if isinstance(owner, nn.Module) and owner in replaced and not is_served:
            raise ValueError(
                f"the attribute {attribute!r} holds a method of {replaced[owner]!r}, which "
                "is to be replaced; let it hold the module itself, or exclude the module"
            )
    return {replaced[held] for held in survey.held_modules if held in replaced}


def _float_holders(survey: Survey, replaced: Iterable[FoundLayer]) -> Counter[Tensor]:
    """How many places will hold each tensor once these layers have been replaced."""
    holders = Counter(
        tensor
        for module in survey.modules
        for tensor in chain(module._parameters.values(), module._buffers.values())
        if tensor is not None
    )
    holders.update(held for _, held in survey.held if isinstance(held, Tensor))
    holders.subtract(weight for _, weight in _released(replaced))
    return holders


def _released(replaced: Iterable[FoundLayer]) -> set[tuple[nn.Module, Tensor]]:
    """Each weight that replacing these layers lets go of, with the module that held it."""
    released: set[tuple[nn.Module, Tensor]] = set()
    for found in replaced:
        weight = found.layer._parameters.get("weight")
        if weight is None:
            continue
        released.add((found.layer, weight))
        if host := found.hidden_in:
            # Whatever else is still a view of the host's weight gets its own memory in the end.
            memory = weight.untyped_storage()
            own = (whole for whole in host.module.parameters(recurse=False) if whole.dim() >= 2)
            released.update(
                (host.module, whole) for whole in own if whole.untyped_storage() is memory
            )
    return released


def weights_to_drop(survey: Survey, replaced: Iterable[FoundLayer]) -> list[Tensor]:
    """The float weights that nothing will hold once these layers have been replaced."""
    holders = _float_holders(survey, replaced)
    return [weight for _, weight in _released(replaced) if holders[weight] == 0]
