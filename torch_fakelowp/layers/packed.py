"""The base of every layer with a packed weight, and the one way in which weights get into it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..native.library import ops
from ..schemes import Config, PlainWeight
from . import loading
from .epilogue import Epilogue
from .opaque_weight import ADVICE, opaque_weight

Layer = TypeVar("Layer", bound="PackedModule")


@dataclass(frozen=True)
class LayerParts:
    """What a packed layer is made from."""

    weight: PlainWeight
    bias: Tensor | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)
    transposed: bool = False  # the float layer stores its weight with a column for each output


def copy_of(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)


def pack_on_device(weight: PlainWeight, config: Config) -> Tensor:
    """On the meta device, a placeholder that a checkpoint will replace."""
    if weight.values.is_meta:
        return torch.empty(len(weight.values) + 1, 0, dtype=torch.uint8, device="meta")
    return config.pack(weight)


class PackedModule(nn.Module):
    """A module whose weight is a matrix of ``out_features`` by ``in_features``, packed once.

    Its state is ``packed``, ``options`` and ``bias``. A subclass gives `forward`.
    """

    # The configs that the class serves. If it serves just one scheme, that has a default.
    config_type: ClassVar[type[Config]] = Config
    __constants__ = ["in_features", "out_features", "relu"]  # noqa: RUF012
    __jit_ignored_attributes__ = ["config"]  # noqa: RUF012
    __jit_unused_properties__ = ["epilogue"]  # noqa: RUF012

    packed: Tensor
    options: Tensor
    if TYPE_CHECKING:  # TorchScript would take these for the attributes' types
        weight: Tensor
        bias: nn.Parameter

    @classmethod
    def from_parts(
        cls: type[Layer], parts: LayerParts, config: Config | None, packed: Tensor | None = None
    ) -> Layer:
        """Adopts the bias, and ``packed`` if the weight has been packed already."""
        self = cls.__new__(cls)
        self._set_up(parts, config, packed)
        return self

    def _set_up(self, parts: LayerParts, config: Any, packed: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        config = self.config_type() if config is None else config
        if not isinstance(config, self.config_type):
            raise TypeError(
                f"{type(self).__name__}: config is {config!r}, expected {self.config_type.__name__}"
            )
        self.config = config
        self.relu = parts.epilogue.relu
        self.out_features, self.in_features = parts.weight.values.shape
        self._loads_transposed = parts.transposed
        self._read_config(config)
        bias = parts.bias
        self.register_parameter("bias", bias if isinstance(bias, nn.Parameter) else copy_of(bias))
        self.register_buffer(
            "packed", pack_on_device(parts.weight, config) if packed is None else packed
        )
        self.register_buffer("options", loading.encode_options(config, self.epilogue))
        self._describe_weight(parts.weight.dtype)

    def _read_config(self, config: Any) -> None:
        """Copies what `forward` needs into attributes, where TorchScript can see it."""

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(bool(self.relu))

    def advice(self) -> str | None:
        """What is worth a warning about this layer."""
        return None if self.packed.is_meta else self.config.advice(self.packed)

    def unpacked_weight(self) -> Tensor:
        """The values that the packed weight stands for, in the layer's dtype."""
        if self.packed.is_meta:
            return self.weight.new_empty(self.weight.shape)
        return ops.unpack(self.packed).to(self.weight.dtype)

    def _describe_weight(self, dtype: torch.dtype) -> None:
        shape = (self.out_features, self.in_features)
        self.__dict__["weight"] = opaque_weight(shape, dtype, self.packed.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(f"cannot assign to this weight: {ADVICE}")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an older release lacks the attributes of options that were added since."""
        super().__setstate__(state)
        self._read_config(self.config)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        packed = self.packed
        super()._apply(fn, recurse)
        if self.packed.dtype != torch.uint8:  # Module.type casts integer buffers too
            self.packed = packed.to(self.packed.device)
        self.options = loading.encode_options(self.config, self.epilogue)  # to_empty wipes them
        if self.packed.device.type == "cpu" and self.packed.is_shared():
            self.options.share_memory_()
        self._describe_weight(fn(self.weight.new_empty(0)).dtype)
        return self

    def load_entries(
        self, entries: dict[str, Tensor], assign: bool, dtype: torch.dtype | None = None
    ) -> None:
        """Takes any of ``packed``, ``options``, ``bias`` and a float ``weight``.

        If one is bad, it raises and takes none. With ``assign`` the layer keeps these very tensors,
        and ``dtype`` becomes its weight's.
        """
        if entries and self.packed.is_meta and not assign:
            raise ValueError("the layer is on the meta device; pass assign=True")
        packed = self._checked_packed(entries)
        self._adopt(packed, entries.get("bias"), assign)
        if self.options.is_meta:
            self.options = loading.encode_options(self.config, self.epilogue)
        typed = entries.get("weight", entries.get("bias")) if assign else None
        self._describe_weight(dtype or (self.weight if typed is None else typed).dtype)

    def _checked_packed(self, entries: dict[str, Tensor]) -> Tensor | None:
        """The packed weight that ``entries`` hold or imply, once all of them have been checked."""
        shape = (self.out_features, self.in_features)
        loading.check_tensors(entries)
        if "bias" in entries:
            loading.check_shape("bias", entries["bias"].shape, shape[:1])
        if "options" in entries or "packed" in entries:
            loading.check_options(entries.get("options"), self.config, self.epilogue)
        if "packed" in entries:
            loading.check_packed(entries["packed"], shape, self.config)
            return entries["packed"]
        if "weight" not in entries:
            return None
        weight = self._as_matrix(entries["weight"].detach())
        loading.check_shape("weight", weight.shape, shape)
        if not weight.is_floating_point():
            raise ValueError(f"the checkpoint's weight is {weight.dtype}, expected floats")
        return pack_on_device(PlainWeight(weight), self.config)

    def _as_matrix(self, weight: Tensor) -> Tensor:
        """The float layer's weight, with a row for each output."""
        if self._loads_transposed and weight.shape == (self.in_features, self.out_features):
            return weight.t()  # from the Conv1D that this layer replaced
        return weight

    @torch.no_grad()
    def _adopt(self, packed: Tensor | None, bias: Tensor | None, assign: bool) -> None:
        if bias is not None and assign:
            self.bias = nn.Parameter(bias, self.bias.requires_grad)
        elif bias is not None:
            self.bias.copy_(bias)
        if packed is None:
            return
        if assign:
            self.packed = packed
        elif packed.shape == self.packed.shape and not self.packed.is_inference():
            self.packed.copy_(packed)
        else:
            self.packed.data = packed.clone()  # the same tensor still, for layers that share it

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
        given = {
            key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)
        }
        is_float = "weight" in given and "packed" not in given
        names = (["weight"] if is_float else ["packed", "options"]) + ["bias"] * (
            self.bias is not None
        )
        missing_keys += [prefix + name for name in names if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in names]
        entries = {name: given[name] for name in names if name in given}
        try:
            self.load_entries(entries, local_metadata.get("assign_to_params_buffers", False))
        except (ValueError, RuntimeError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
