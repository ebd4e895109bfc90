"""What all our layers share: packing once, and loading state."""

import json
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .configs import Config
from .description import describe
from .library import ops
from .sources import Source, read_source

Layer = TypeVar("Layer", bound="PackedLinear")


def encode_options(config: Config, relu: bool) -> bytes:
    options = config.to_dict() | {"relu": relu}
    return json.dumps(options, sort_keys=True, separators=(",", ":")).encode()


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
        source = read_source(nn.Linear(in_features, out_features, bias, device, dtype))
        self._set_up(source, config, relu)

    @classmethod
    def from_float(
        cls: type[Layer], layer: nn.Module, config: Config | None = None, *, relu: bool = False
    ) -> Layer:
        """Packs a float layer. The result shares no tensor with it."""
        self = cls.__new__(cls)
        self._set_up(read_source(layer), config, relu)
        return self.train(layer.training)

    def _set_up(self, source: Source, config: Any, relu: bool) -> None:
        nn.Module.__init__(self)
        config = self.config_type() if config is None else config
        if not isinstance(config, self.config_type):
            raise TypeError(
                f"{type(self).__name__}: config is {config!r}, expected {self.config_type.__name__}"
            )
        self.config = config
        self.relu = bool(relu) or source.relu
        self.out_features, self.in_features = source.weight.shape
        self._read_config(config)
        bias = source.bias
        self.register_parameter(
            "bias",
            None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad),
        )
        self.register_buffer("packed", self._pack(source, config))
        options = list(encode_options(config, self.relu))
        self.register_buffer("options", torch.tensor(options, dtype=torch.uint8, device="cpu"))

    def _read_config(self, config: Any) -> None:
        """Copies what `forward` needs into attributes, where TorchScript can see it."""

    @staticmethod
    def _pack(source: Source, config: Any) -> Tensor:
        raise NotImplementedError

    def to_float(self) -> nn.Linear:
        """An ``nn.Linear`` with the weight that this layer stands for."""
        layer = nn.Linear(1, 1, bias=False, device="meta")
        layer.out_features, layer.in_features = self.out_features, self.in_features
        layer.weight = nn.Parameter(ops.unpack(self.packed))
        if self.bias is not None:
            layer.bias = nn.Parameter(self.bias.detach().clone(), self.bias.requires_grad)
        return layer.train(self.training)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + "weight" in state_dict:
            weight = state_dict.pop(prefix + "weight")
            state_dict[prefix + "packed"] = self._pack(Source(weight.detach()), self.config)
            state_dict[prefix + "options"] = self.options
        if (packed := state_dict.get(prefix + "packed")) is not None:
            header = describe(packed, verify=True)
            shape = (header.out_features, header.in_features)
            if shape != (self.out_features, self.in_features):
                raise RuntimeError(f"{prefix}packed has shape {shape}, which is not this layer's")
            self.packed = torch.empty_like(packed)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, config={self.config}" + (", relu=True" * self.relu)
