"""What all our layers share: ``nn.Linear``'s contract, around a weight that is packed once."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..native.library import ops
from ..schemes.configs import Config
from . import state_checks
from .float_layers import PlainWeight, linear_from, read_weight
from .opaque_weight import ADVICE, opaque_weight

Layer = TypeVar("Layer", bound="PackedLinear")


def _copy_of(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)


class PackedLinear(nn.Linear):
    """A linear layer whose weight is packed. A subclass gives `_pack` and `forward`."""

    config_type: ClassVar[type[Config]]
    __constants__ = ["in_features", "out_features", "relu"]  # noqa: RUF012
    __jit_ignored_attributes__ = ["config"]  # noqa: RUF012

    packed: Tensor
    options: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        config: Config | None = None,
        relu: bool = False,
    ) -> None:
        source = read_weight(nn.Linear(in_features, out_features, bias, device, dtype))
        self._set_up(source, config, relu)

    @classmethod
    def from_float(
        cls: type[Layer], layer: nn.Module, config: Config | None = None, *, relu: bool = False
    ) -> Layer:
        """Packs an ``nn.Linear``, a Hugging Face ``Conv1D`` or a dynamically quantized ``Linear``.

        The result shares no tensor with ``layer``.
        """
        if isinstance(layer, PackedLinear):
            raise TypeError(f"layer is already a {type(layer).__name__}; call its to_float() first")
        source = read_weight(layer)
        source = replace(source, bias=_copy_of(source.bias))
        self = cls._from_weight(source, config, relu).train(layer.training)
        if advice := self._advice():
            warnings.warn(f"the layer {advice}", stacklevel=2)
        return self

    @classmethod
    def _from_weight(
        cls: type[Layer],
        source: PlainWeight,
        config: Config | None,
        relu: bool,
        packed: Tensor | None = None,
    ) -> Layer:
        """Adopts the source's bias, and ``packed`` if the weight has been packed already."""
        self = cls.__new__(cls)
        self._set_up(source, config, relu, packed)
        return self

    def _set_up(
        self, source: PlainWeight, config: Any, relu: bool, packed: Tensor | None = None
    ) -> None:
        nn.Module.__init__(self)
        config = self.config_type() if config is None else config
        if not isinstance(config, self.config_type):
            raise TypeError(
                f"{type(self).__name__}: config is {config!r}, expected {self.config_type.__name__}"
            )
        self.config = config
        self.relu = bool(relu) or source.relu
        self.out_features, self.in_features = source.weight.shape
        self._loads_transposed = source.transposed
        self._read_config(config)
        bias = source.bias
        self.register_parameter("bias", bias if isinstance(bias, nn.Parameter) else _copy_of(bias))
        self.register_buffer("packed", self._pack_on_device(source) if packed is None else packed)
        self.register_buffer("options", state_checks.encode_options(config, self.relu))
        self._describe_weight(source.dtype)

    def _read_config(self, config: Any) -> None:
        """Copies what `forward` needs into attributes, where TorchScript can see it."""

    @staticmethod
    def _pack(source: PlainWeight, config: Any) -> Tensor:
        raise NotImplementedError

    def _advice(self) -> str | None:
        """What is worth a warning about this weight under this scheme."""
        return None

    def _pack_on_device(self, source: PlainWeight) -> Tensor:
        if source.weight.is_meta:
            return torch.empty(self.out_features + 1, 0, dtype=torch.uint8, device="meta")
        return self._pack(source, self.config)

    def _describe_weight(self, dtype: torch.dtype) -> None:
        shape = (self.out_features, self.in_features)
        self.__dict__["weight"] = opaque_weight(shape, dtype, self.packed.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(f"cannot assign to this weight: {ADVICE}")
        super().__setattr__(name, value)

    def to_float(self) -> nn.Linear:
        """An ``nn.Linear`` with the weight that this layer stands for, and without any ReLU."""
        weight = (
            self.weight.new_empty(self.weight.shape)
            if self.packed.is_meta
            else ops.unpack(self.packed)
        )
        return linear_from(nn.Parameter(weight.to(self.weight.dtype)), _copy_of(self.bias)).train(
            self.training
        )

    def reset_parameters(self) -> None:
        """Initializes the layer as a new ``nn.Linear`` would be."""
        if not self.packed.is_meta:
            fresh = nn.Linear(self.in_features, self.out_features, self.bias is not None, "cpu")
            self.load_state_dict(fresh.state_dict())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, config={self.config}" + (", relu=True" * self.relu)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        packed = self.packed
        super()._apply(fn, recurse)
        if self.packed.dtype != torch.uint8:  # Module.type casts integer buffers too
            self.packed = packed.to(self.packed.device)
        self.options = state_checks.encode_options(self.config, self.relu)  # to_empty wipes them
        if self.packed.device.type == "cpu" and self.packed.is_shared():
            self.options.share_memory_()
        self._describe_weight(fn(self.weight.new_empty(0)).dtype)
        return self

    def _checked_packed(self, entries: dict[str, Tensor]) -> Tensor | None:
        """The packed weight that ``entries`` hold or imply, once all of them have been checked."""
        shape = (self.out_features, self.in_features)
        for name, value in entries.items():
            if not isinstance(value, Tensor):
                raise ValueError(
                    f"the checkpoint's {name} is a {type(value).__name__}, not a tensor"
                )
        if "bias" in entries:
            state_checks.check_shape("bias", entries["bias"].shape, shape[:1])
        if "options" in entries or "packed" in entries:
            expected = state_checks.encode_options(self.config, self.relu)
            state_checks.check_options(entries.get("options"), expected)
        if "packed" in entries:
            sample = self._pack(PlainWeight(torch.zeros(0, 0, device="cpu")), self.config)
            state_checks.check_packed(entries["packed"], shape, sample)
            return entries["packed"]
        if "weight" not in entries:
            return None
        weight = entries["weight"].detach()
        if self._loads_transposed and weight.shape == shape[::-1]:
            weight = weight.t()  # from the Conv1D that this layer replaced
        state_checks.check_shape("weight", weight.shape, shape)
        if not weight.is_floating_point():
            raise ValueError(f"the checkpoint's weight is {weight.dtype}, expected floats")
        return self._pack_on_device(PlainWeight(weight))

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
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            if entries and self.packed.is_meta and not assign:
                raise ValueError("the layer is on the meta device; pass assign=True")
            packed = self._checked_packed(entries)
        except (ValueError, RuntimeError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
            return
        self._adopt(packed, entries.get("bias"), assign)
        typed = entries.get("weight", entries.get("bias")) if assign else None
        self._describe_weight((self.weight if typed is None else typed).dtype)
