"""Makes ``save_pretrained`` write packed layers in a form that ``from_pretrained`` can read."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..conversion.finding import Survey, join
from ..conversion.roles import roles_of
from ..layers.attention import MultiheadAttention
from ..layers.expert_hosts import ExpertsHost
from ..layers.recurrent import RecurrentHost
from ..layers.trainable.loans import LENDS
from ..layers.weight import PackedWeight
from .config import METHOD, QuantizationConfig

_save_pretrained = PreTrainedModel.save_pretrained


@contextmanager
def _temporarily(owner: object, name: str, value: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _as_stored(survey: Survey, state_dict: dict[str, Any]) -> dict[str, Any]:
    stored = {k: v.unpacked() if isinstance(v, PackedWeight) else v for k, v in state_dict.items()}
    for name in (name for found in survey.layers if found.packed for name in found.names):
        stored.pop(join(name, "options"), None)
        if isinstance(packed := stored.pop(join(name, "packed"), None), Tensor):
            stored[join(name, "weight")] = packed
    return stored


def _check_that_a_shape_differs(survey: Survey) -> None:
    """That is what stops transformers from loading the folder without us."""
    under_new_keys: set[Any] = set()
    for module in (host.module for host in survey.hosts if LENDS not in vars(host.module)):
        if isinstance(module, MultiheadAttention):
            under_new_keys |= {module.q_proj, module.k_proj, module.v_proj}
        elif isinstance(module, (ExpertsHost, RecurrentHost)):
            under_new_keys |= set(module.modules())
    if under_new_keys and all(
        found.layer in under_new_keys for found in survey.layers if found.packed
    ):
        raise ValueError(
            "only experts, recurrent layers or the input projections of attention are converted, "
            "so a program without torch_fakelowp would load random ones and no error; convert "
            "out_proj too, or any other layer"
        )


@wraps(_save_pretrained)
def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    survey = Survey(self)
    if not any(found.packed for found in survey.layers) and not roles_of(survey):
        # A float model can be built from the config of a packed one.
        if METHOD in str(vars(self.config).get("quantization_config")):
            del self.config.quantization_config
        return _save_pretrained(self, *args, **kwargs)
    _check_that_a_shape_differs(survey)
    call = inspect.signature(_save_pretrained).bind(self, *args, **kwargs)
    state_dict = call.arguments.get("state_dict")
    call.arguments["state_dict"] = _as_stored(
        survey, self.state_dict() if state_dict is None else state_dict
    )
    # The original format may split or fuse weights, which cannot be done to packed bytes.
    call.arguments["save_original_format"] = False
    with _temporarily(self.config, "quantization_config", QuantizationConfig.of(survey)):
        return _save_pretrained(*call.args, **call.kwargs)


PreTrainedModel.save_pretrained = save_pretrained
