"""The base of every layer with a packed weight, and the one way in which weights get into it."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..schemes import Config, PlainWeight
from . import loading
from .epilogue import Epilogue
from .layer_weight import LayerSource, release_views, weight_of
from .weight import PackedWeight
from .weight_sources import CastSource

Layer = TypeVar("Layer", bound="PackedModule")

# Called whenever a packed layer comes into being, so that other libraries can be told of them.
NEW_LAYER_HOOKS: list[Callable[[], None]] = []

# Marks a tensor whose memory is another model's, and must not be written to.
BORROWED = "_fakelowp_borrowed"

# What a layer keeps about itself, with the values that a pickle from an older release implies.
_NOTES: dict[str, Any] = {
    "_name": "",  # in the model that was converted, for messages
    "_warned": (),
    "_float_type": None,  # the class that it replaced, unless that was a stock one
    "_was_frozen": False,  # its float weight did not require grad
    "_tie": None,  # a weak reference to a float parameter that was the same weight
}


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
    by_row: ClassVar[bool] = False  # see `PlainWeight`
    __constants__ = ["in_features", "out_features", "relu"]  # noqa: RUF012
    __jit_ignored_attributes__ = ["config"]  # noqa: RUF012
    __jit_unused_properties__ = ["epilogue"]  # noqa: RUF012

    packed: Tensor
    options: Tensor
    if TYPE_CHECKING:  # TorchScript would take these for the attributes' types
        bias: nn.Parameter
        config: Config
        relu: bool
        _float_type: type[nn.Module] | None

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
        vars(self).update(_NOTES, config=config, relu=parts.epilogue.relu)
        self.out_features, self.in_features = parts.weight.values.shape
        self._loads_transposed = parts.transposed
        self._weight_dtype = parts.weight.dtype
        vars(self).update(self._call_options())
        bias = parts.bias
        self.register_parameter("bias", bias if isinstance(bias, nn.Parameter) else copy_of(bias))
        self.register_buffer(
            "packed", pack_on_device(parts.weight, config) if packed is None else packed
        )
        self.register_buffer("options", loading.encode_options(config, self.epilogue))
        for hook in NEW_LAYER_HOOKS:
            hook()

    def _call_options(self) -> dict[str, Any]:
        """What `forward` needs of the config, as attributes that TorchScript can see."""
        return {"_scheme_options": self.config.scheme_options()}

    def weight_shape(self) -> list[int]:
        """Of ``.weight``. A subclass whose weight is no matrix has this and the next two."""
        return [self.out_features, self.in_features]

    def _from_matrix(self, matrix: Tensor) -> Tensor:
        return matrix

    def plain(self, weight: Tensor) -> PlainWeight:
        """Values in the form of ``.weight``, ready to be packed for this layer."""
        return PlainWeight(weight.detach())

    def own_attributes(self) -> set[str]:
        """The plain attributes that the float layer did not have."""
        return {
            *_NOTES,
            *self._call_options(),
            "config",
            "relu",
            "in_features",
            "out_features",
            "_loads_transposed",
            "_weight_dtype",
        }

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """``F.linear`` with this layer's weight and arithmetic, but without its epilogue."""
        return self.config.multiply(x, self.packed, bias)

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(bool(self.relu))

    def float_nbytes(self) -> int:
        """The size that the weight would have unpacked."""
        return self.in_features * self.out_features * self._weight_dtype.itemsize

    def advice(self) -> str | None:
        """What is worth a warning about this layer."""
        return None if self.packed.is_meta else self.config.advice(self.packed)

    @property
    def weight(self) -> Tensor:
        if torch.jit.is_scripting():
            warnings.warn(
                "a scripted model gets an unpacked copy each time that it uses a packed layer's "
                "weight. That is slow, and a write to the copy is lost",
                stacklevel=2,
            )
            return self.unpacked_weight()
        else:
            return weight_of(self)

    def unpacked_weight(self) -> Tensor:
        """The values that the packed weight stands for, in the layer's dtype."""
        if self.packed.is_meta:
            return torch.empty(self.weight_shape(), dtype=self._weight_dtype, device="meta")
        matrix = torch.ops.fakelowp.unpack(self.packed).view(self.out_features, self.in_features)
        return self._from_matrix(matrix).to(self._weight_dtype)

    def tie_to(self, parameter: Tensor | None) -> None:
        """Writes to the weight will also reach ``parameter``, for as long as someone holds that."""
        self._tie = None if parameter is None else weakref.ref(parameter)

    def tied_parameter(self) -> Tensor | None:
        tied = self._tie() if self._tie else None
        fits = tied is not None and list(tied.shape) == self.weight_shape()
        return tied if fits else None

    @torch.no_grad()
    def write_weight(self, values: Tensor) -> None:
        """Packs new values, for this layer and for all that is tied to it."""
        weight = self.plain(values)
        self._write_packed(
            self.packed if values.is_meta else self.config.repack(weight, self.packed)
        )
        if (tied := self.tied_parameter()) is not None:
            tied.copy_(values)
            torch.autograd.graph.increment_version(tied)

    def _write_packed(self, packed: Tensor) -> None:
        """Keeps the same tensor, for the layers that share it."""
        CastSource.make_all_copies()
        is_writable = not (self.packed.is_inference() or vars(self.packed).pop(BORROWED, False))
        if is_writable and packed.shape == self.packed.shape:
            self.packed.copy_(packed)
        else:
            self.packed.data = packed.clone()
        # So that a backward pass that needs the old weight fails, as it would for a float layer.
        torch.autograd.graph.increment_version(self.packed)

    def _assign_weight(self, weight: Any) -> None:
        rank = len(self.weight_shape())
        if not (isinstance(weight, Tensor) and weight.dim() == rank and weight.is_floating_point()):
            expected = "a float matrix" if rank == 2 else f"floats in {rank} dimensions"
            raise TypeError(f"cannot assign {weight!r} to a packed weight; expected {expected}")
        if not isinstance(weight, PackedWeight):
            LayerSource(self).warn_of_orientation()
        if weight is self.tied_parameter():
            return self._write_packed(pack_on_device(self.plain(weight), self.config))
        is_whole = isinstance(weight, PackedWeight) and weight.is_whole()
        source = weight.source if is_whole else None  # type: ignore[attr-defined]
        other = source.layer if isinstance(source, LayerSource) else None
        if other is self:
            return  # the last step of `layer.weight += change`
        if other is not None and (other.config, other.by_row) == (self.config, self.by_row):
            packed, tied = other.packed, other.tied_parameter()
        elif isinstance(weight, PackedWeight):
            packed, tied = pack_on_device(self.plain(weight.unpacked()), self.config), None
        else:
            packed = pack_on_device(self.plain(weight), self.config)
            tied = weight if isinstance(weight, nn.Parameter) else None
        release_views(self)
        self.packed, self._weight_dtype = packed, weight.dtype
        self.out_features, self.in_features = weight.shape[0], weight.shape[1:].numel()
        self.tie_to(tied)

    def _change_options(self, config: Any, epilogue: Epilogue) -> None:
        """The config, what `forward` reads and the stored options change together."""
        if not isinstance(config, self.config_type) or not loading.pack_alike(config, self.config):
            raise ValueError(
                f"the weight is packed for {self.config}, and not for {config}; "
                "convert its to_float() instead"
            )
        vars(self).update(config=config, relu=epilogue.relu)
        vars(self).update(self._call_options())
        self.options = loading.encode_options(config, epilogue)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._assign_weight(value)
        elif name == "config":
            self._change_options(value, self.epilogue)
        elif name == "relu":
            if value and not isinstance(self, nn.Linear):
                raise TypeError(
                    f"a {type(self).__name__} cannot apply relu; only a linear layer can"
                )
            self._change_options(self.config, Epilogue(bool(value)))
        elif name in vars(self) and name in self._call_options():
            self._change_options(replace(self.config, **{name: value}), self.epilogue)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tie": self.tied_parameter()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_NOTES | state)
        if "weight" in state:  # the first release kept a tensor here, for its dtype
            self._weight_dtype = vars(self).pop("weight").dtype
        vars(self).update(self._call_options() | vars(self))
        self.tie_to(self._tie)  # type: ignore[arg-type]
        for hook in NEW_LAYER_HOOKS:
            hook()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        packed = self.packed
        super()._apply(fn, recurse)
        if self.packed.dtype != torch.uint8:  # Module.type casts integer buffers too
            self.packed = packed.to(self.packed.device)
        self.options = loading.encode_options(self.config, self.epilogue)  # to_empty wipes them
        if self.packed.device.type == "cpu" and self.packed.is_shared():
            self.options.share_memory_()
        self._weight_dtype = fn(
            torch.empty(0, dtype=self._weight_dtype, device=packed.device)
        ).dtype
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
        self._weight_dtype = dtype or (self._weight_dtype if typed is None else typed.dtype)

    def _checked_packed(self, entries: dict[str, Tensor]) -> Tensor | None:
        """The packed weight that ``entries`` hold or imply, once all of them have been checked."""
        shape = (self.out_features, self.in_features)
        loading.check_tensors(entries)
        if "bias" in entries:
            loading.check_shape("bias", entries["bias"].shape, shape[:1])
        if "options" in entries or "packed" in entries:
            loading.check_options(entries.get("options"), self.config, self.epilogue)
        if "packed" in entries:
            loading.check_packed(entries["packed"], shape, self.config, self.by_row)
            return entries["packed"]
        if "weight" not in entries:
            return None
        weight = self._as_own_weight(entries["weight"].detach())
        loading.check_shape("weight", weight.shape, tuple(self.weight_shape()))
        if not weight.is_floating_point():
            raise ValueError(f"the checkpoint's weight is {weight.dtype}, expected floats")
        return pack_on_device(self.plain(weight), self.config)

    def _as_own_weight(self, weight: Tensor) -> Tensor:
        """The float layer's weight, in the form of ``.weight``."""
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
            release_views(self)
            self.packed = loading.aligned(packed)
        else:
            self._write_packed(packed)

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
        given = loading.with_usual_names(given, self.options)
        is_float = "weight" in given and "packed" not in given
        names = (["weight"] if is_float else ["packed", "options"]) + ["bias"] * (
            self.bias is not None
        )
        missing_keys += [prefix + name for name in names if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in names]
        entries = {name: given[name] for name in names if name in given}
        try:
            if is_float and self._loads_transposed and self.in_features == self.out_features:
                entries["weight"] = loading.as_conv1d_weight(
                    entries["weight"], prefix, local_metadata
                )
            self.load_entries(entries, local_metadata.get("assign_to_params_buffers", False))
        except (ValueError, RuntimeError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")
