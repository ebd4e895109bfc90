"""The base of every layer with a packed weight, and the one way in which weights get into it."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..exactness.compiling import compiled_only_inline
from ..schemes import Config, PlainWeight
from ..schemes.base import OPERATOR_OPTIONS
from . import loading
from .epilogue import Epilogue
from .weight.sources import PackedSource, overwrite
from .weight.spec import WeightSpec, in_layout, pack_on_device
from .weight.tensor import FROZEN, PackedWeight

Layer = TypeVar("Layer", bound="PackedModule")

# What a layer keeps about itself, with the values of a layer that replaced none.
NOTES: dict[str, Any] = {
    "_name": "",  # in the model that was converted, for messages
    "_float_type": None,  # the class that it replaced, unless that was a stock one
    "_was_frozen": False,  # its float weight did not require grad
}


@dataclass(frozen=True)
class LayerParts:
    """What a packed layer is made from."""

    weight: PlainWeight
    bias: Tensor | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)


def copy_of(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)


def has_packed_layers(model: nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


class PackedModule(nn.Module):
    """A module whose weight is a matrix of ``out_features`` by ``in_features``, packed once.

    Its state is the buffers ``packed`` and ``options``, and ``bias``. The parameter ``weight``
    stands for ``packed``, and is not stored. A subclass gives `forward`.
    """

    # The configs that the class serves. If it serves just one scheme, that has a default.
    config_type: ClassVar[type[Config]] = Config
    _layout = "linear"  # see `WeightSpec`
    __constants__ = ["in_features", "out_features", "relu", "_layout"]  # noqa: RUF012
    __jit_ignored_attributes__ = ["config", "weight"]  # noqa: RUF012
    __jit_unused_properties__ = ["epilogue", "packed", "spec"]  # noqa: RUF012

    options: Tensor
    _version = 2  # in a state dict's metadata; see stored/states.py
    if TYPE_CHECKING:  # TorchScript would take these for the attributes' types
        bias: nn.Parameter
        config: Config
        relu: bool
        _name: str
        _float_type: type[nn.Module] | None

    @classmethod
    def from_parts(
        cls: type[Layer],
        parts: LayerParts,
        config: Config | None,
        packed: Tensor | None = None,
        **attributes: Any,
    ) -> Layer:
        """Adopts the bias, and ``packed`` if the weight has been packed already."""
        self = cls.__new__(cls)
        self._set_up(parts, config, packed, **attributes)
        return self

    @classmethod
    def check_config(cls, config: object) -> None:
        if not isinstance(config, cls.config_type):
            raise TypeError(
                f"{cls.__name__}: config is {config!r}, expected {cls.config_type.__name__}"
            )

    def _set_up(
        self, parts: LayerParts, config: Any, packed: Tensor | None = None, **attributes: Any
    ) -> None:
        nn.Module.__init__(self)
        config = self.config_type() if config is None else config
        self.check_config(config)
        vars(self).update(NOTES | attributes)
        self.out_features, self.in_features = parts.weight.values.shape
        self._weight_dtype = parts.weight.dtype
        bias = parts.bias
        self._parameters["weight"] = None  # so that it comes first, as in a float layer
        self.register_parameter("bias", bias if isinstance(bias, nn.Parameter) else copy_of(bias))
        self._buffers["packed"] = pack_on_device(parts.weight, config) if packed is None else packed
        self._take_options(config, parts.epilogue)

    def _take_options(self, config: Config, epilogue: Epilogue) -> None:
        """The config, what `forward` reads and the stored options change together."""
        vars(self).update(config.operator_options(), config=config, relu=epilogue.relu)
        # TorchScript can see these two, and not the config.
        vars(self).update(_operator=config.operator, _scheme_options=config.scheme_options())
        self._buffers["options"] = loading.encode_options(config, epilogue)
        self._take_packed(self._buffers["packed"])

    def _take_packed(self, packed: Any) -> None:
        self._buffers["packed"] = packed
        self._parameters["weight"] = PackedWeight.of(packed, self.spec)  # type: ignore[assignment]
        vars(self)["_packed_id"] = id(packed)

    def own_attributes(self) -> set[str]:
        """The plain attributes that the float layer did not have."""
        names = "config relu in_features out_features _operator _scheme_options _weight_dtype"
        return {*NOTES, *self.config.operator_options(), *names.split(), "_packed_id"}

    def weight_shape(self) -> list[int]:
        """That of the float layer's weight."""
        return [self.out_features, self.in_features]

    @property
    def spec(self) -> WeightSpec:
        shape = tuple(self.weight_shape())
        return WeightSpec(self.config, shape, self._weight_dtype, self._layout, self._name)

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(bool(self.relu))

    @property
    def packed(self) -> Tensor:
        packed: Any = self._buffers["packed"]
        weight = self._parameters.get("weight")
        if torch.compiler.is_exporting() or getattr(weight, "packed", None) is packed:
            return packed
        return packed if weight is None else self._packed_for_a_functional_call(weight, packed)

    @compiled_only_inline
    def _packed_for_a_functional_call(self, weight: Tensor, packed: Tensor) -> Tensor:
        """``torch.func.functional_call`` has put another tensor in one place, or in both."""
        if weight.requires_grad:
            raise RuntimeError(FROZEN)
        if id(packed) != self._packed_id:
            return packed
        source = weight._operand(False) if isinstance(weight, PackedWeight) else None
        if isinstance(source, PackedSource) and source.spec == self.spec:
            return source.packed
        values = weight.unpacked() if isinstance(weight, PackedWeight) else weight
        return packed if values.equal(self.spec.unpack(packed)) else self.spec.pack(values)

    @property
    def weight(self) -> Tensor:
        if torch.jit.is_scripting():
            warnings.warn(
                "a scripted model gets an unpacked copy each time that it uses a packed layer's "
                "weight, which is slow",
                stacklevel=2,
            )
            values = in_layout(
                torch.ops.fakelowp.unpack(self.packed), self.weight_shape(), self._layout
            )
            return torch.ops.fakelowp._read_only_copy(values.to(self._weight_dtype))
        else:
            return self._weight()

    def _weight(self) -> Any:
        weight = self._parameters.get("weight")
        if weight is None:  # torch.nn.utils.weight_norm removes it, and then fails
            self._take_packed(self.packed)
        elif not torch.compiler.is_compiling() and isinstance(weight, PackedWeight):
            packed: Any = self._buffers["packed"]  # another one, in a functional call
            return weight if id(packed) == self._packed_id else PackedWeight.of(packed, self.spec)
        return self._parameters["weight"]

    def unpacked_weight(self) -> Tensor:
        """The values that the packed weight stands for, in the layer's dtype."""
        return self.spec.unpack(self.packed)

    def float_nbytes(self) -> int:
        """The size that the weight would have unpacked."""
        return self.in_features * self.out_features * self._weight_dtype.itemsize

    def advice(self) -> str | None:
        """What is worth a warning about this layer."""
        return None if self.packed.is_meta else self.config.advice(self.packed)

    def _assign_weight(self, weight: Any) -> None:
        shape = self.weight_shape()
        if not (isinstance(weight, Tensor) and weight.is_floating_point()) or (
            weight.dim() != len(shape)
        ):
            expected = "a float matrix" if len(shape) == 2 else f"floats in {len(shape)} dimensions"
            raise TypeError(f"cannot assign {weight!r} to a packed weight; expected {expected}")
        if len(shape) > 2 and weight.shape[2:] != tuple(shape[2:]) and self._layout == "conv":
            raise ValueError(
                f"the weight has shape {tuple(weight.shape)}, but kernel_size is {tuple(shape[2:])}"
            )
        spec = replace(self.spec, shape=tuple(weight.shape), dtype=weight.dtype)
        source = weight._operand(False) if isinstance(weight, PackedWeight) else None
        if isinstance(source, PackedSource) and source.spec == spec:
            packed = source.packed  # which ties the two
        else:
            values = weight.unpacked() if isinstance(weight, PackedWeight) else weight
            # A copy, so that whoever holds the old weight keeps it.
            packed = self._packed_from(values).clone() if spec == self.spec else spec.pack(values)
        self.out_features, self.in_features = spec.outputs, spec.inputs
        self._weight_dtype = weight.dtype
        self._take_packed(packed)

    def _packed_from(self, weight: Tensor) -> Tensor:
        """The layer's own values keep their bytes, since packing again could round again."""
        with suppress(RuntimeError):  # after to_empty it has none
            if not weight.is_meta and weight.equal(self.unpacked_weight()):
                return self.packed
        return self.spec.pack(weight)

    def _change_options(self, config: Any, epilogue: Epilogue) -> None:
        if not isinstance(config, self.config_type) or not loading.pack_alike(config, self.config):
            raise ValueError(
                f"the weight is packed for {self.config}, and not for {config}; "
                "convert its to_float() instead"
            )
        self._take_options(config, epilogue)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._assign_weight(value)
        elif name == "packed":
            loading.check_packed(value, self.spec)
            self._take_packed(value)
        elif name == "options":
            loading.check_options(value, self.config, self.epilogue)
        elif name == "config":
            self._change_options(value, self.epilogue)
        elif name == "relu":
            if value and not isinstance(self, nn.Linear) and self._layout != "transposed":
                raise TypeError(
                    f"a {type(self).__name__} cannot apply relu; only a linear layer can"
                )
            self._change_options(self.config, Epilogue(bool(value)))
        elif name in OPERATOR_OPTIONS and hasattr(vars(self).get("config"), name):
            self._change_options(replace(self.config, **{name: value}), self.epilogue)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            raise RuntimeError(
                f"{self.spec.subject} is packed, and cannot be removed or parametrized; exclude "
                "the layer from convert, or start from torch_fakelowp.to_float(model)"
            )
        super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """stored/pickles.py first brings the state of an earlier release up to date."""
        super().__setstate__(state)
        # A shallow copy would otherwise change the weight of the layer that it was made from.
        self._parameters, self._buffers = dict(self._parameters), dict(self._buffers)
        self._take_options(self.config, self.epilogue)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # The old parameter stays alive here, and so is used again if nothing about it changes.
        weight, packed = self.weight, self.packed
        self._parameters["weight"] = None
        try:
            super()._apply(fn, recurse)
            self._weight_dtype = fn(weight.new_empty(0)).dtype
        finally:
            if self.packed.dtype != torch.uint8:  # Module.type casts integer buffers too
                self._buffers["packed"] = packed.to(self.packed.device)
            self._take_options(self.config, self.epilogue)  # to_empty wipes them
        if self.packed.device.type == "cpu" and self.packed.is_shared():
            self.options.share_memory_()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        stored = {**self._parameters, **self._buffers}
        for name in stored.keys() & {"weight", *self._non_persistent_buffers_set}:
            del stored[name]
        for name, tensor in stored.items():
            if tensor is not None:
                destination[prefix + name] = tensor if keep_vars else tensor.detach()

    def load_entries(
        self, entries: dict[str, Tensor], assign: bool, dtype: torch.dtype | None = None
    ) -> None:
        """Takes any of ``packed``, ``options``, ``bias`` and a float ``weight``.

        If one is bad, it raises and takes none. With ``assign`` the layer keeps these very tensors,
        and ``dtype`` becomes its weight's.
        """
        if entries and self.packed.is_meta and not assign:
            raise ValueError("the layer is on the meta device; pass assign=True")
        config, packed = self._checked_packing(entries)
        bias = entries.get("bias")
        with torch.no_grad():
            if bias is not None and assign:
                self.bias = nn.Parameter(bias, self.bias.requires_grad)
            elif bias is not None:
                self.bias.copy_(bias)
        typed = entries.get("weight", bias) if assign else None
        self._weight_dtype = dtype or (self._weight_dtype if typed is None else typed.dtype)
        if packed is not None and (assign or config != self.config):
            self._buffers["packed"] = loading.aligned(packed) if assign else packed.clone()
        elif packed is not None and packed is not self.packed:
            overwrite(self.packed, packed)
        if assign or config != self.config:
            self._take_options(config, self.epilogue)

    def _checked_packing(self, entries: dict[str, Tensor]) -> tuple[Config, Tensor | None]:
        """The packed weight that ``entries`` hold or imply, once all of them have been checked."""
        config = self.config
        loading.check_tensors(entries)
        if "bias" in entries:
            loading.check_shape("bias", entries["bias"].shape, (self.out_features,))
        if "options" in entries or "packed" in entries:
            config = loading.check_options(entries.get("options"), config, self.epilogue, True)
        if "packed" in entries:
            loading.check_packed(entries["packed"], replace(self.spec, config=config))
            return config, entries["packed"]
        if "weight" not in entries:
            return self.config, None
        weight = entries["weight"].detach()
        loading.check_shape("weight", weight.shape, self.spec.shape)
        if not weight.is_floating_point():
            raise ValueError(f"the checkpoint's weight is {weight.dtype}, expected floats")
        weight = weight.unpacked() if isinstance(weight, PackedWeight) else weight
        return config, self._packed_from(weight)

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
        lists = missing_keys, unexpected_keys, error_msgs
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, *lists)
        given = {
            key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)
        }
        given = loading.with_usual_names(given, self.options)
        names = ["weight"] if "weight" in given else ["packed", "options"]
        names += ["bias"] * (self.bias is not None)
        missing_keys += [prefix + name for name in names if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in names]
        entries = {name: given[name] for name in names if name in given}
        try:
            self.load_entries(entries, local_metadata.get("assign_to_params_buffers", False))
        except (ValueError, RuntimeError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
