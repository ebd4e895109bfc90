"""Makes ``resize_token_embeddings`` work on a packed table and head."""

from functools import wraps
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..conversion.copying import memory_key
from ..conversion.finding import Survey
from ..conversion.kinds import EVERY_KIND
from ..conversion.planning import Plan, Swap
from ..conversion.restoring import restore_layers
from ..conversion.swapping import carry_out
from ..conversion.trainable import make_trainable
from ..layers.packed import PackedModule
from ..layers.trainable.layer import Trainable
from ..schemes import Config

_resize_token_embeddings = PreTrainedModel.resize_token_embeddings


def _pack_again(model: Any, before: dict[str, tuple[Config, Tensor]]) -> None:
    survey = Survey(model, EVERY_KIND)
    swaps, packed = {}, {}
    for found in (found for found in survey.layers if found.name in before):
        config, old = before[found.name]
        swaps[found] = swap = Swap.of(found, config)
        if swap.weight_key not in packed:
            packed[swap.weight_key] = config.repack(found.read().weight, old)
    carry_out(Plan(survey, swaps, {}), model, packed)


def _resize_trainable(model: Any, ends: tuple[Any, Any], *args: Any, **kwargs: Any) -> Any:
    """transformers may build a new head, which would be a float one."""
    names = {module: name for name, module in model.named_modules()}
    role = {}
    for end in (end for end in ends if isinstance(end, Trainable)):
        role[names[end]] = end.config.to_dict()
        end._hand_back()
    try:
        return model.resize_token_embeddings(*args, **kwargs)
    finally:
        make_trainable(model, role)


def _asks_for_no_size(
    new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *_: Any, **__: Any
) -> bool:
    return new_num_tokens is None and pad_to_multiple_of is None


@wraps(_resize_token_embeddings)
def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
    """They are float for as long as transformers' own method runs."""
    if _asks_for_no_size(*args, **kwargs):  # packing again would change some bits
        return _resize_token_embeddings(self, *args, **kwargs)
    ends = (self.get_input_embeddings(), self.get_output_embeddings())
    if any(isinstance(end, Trainable) for end in ends):
        return _resize_trainable(self, ends, *args, **kwargs)
    tables = {memory_key(end.packed) for end in ends if isinstance(end, PackedModule)}
    if not tables:
        return _resize_token_embeddings(self, *args, **kwargs)
    survey = Survey(self)
    layers = [f for f in survey.layers if f.packed and memory_key(f.packed.packed) in tables]
    before = {f.name: (f.packed.config, f.packed.packed) for f in layers if f.packed}
    restore_layers(survey, layers)
    try:
        _resize_token_embeddings(self, *args, **kwargs)
    finally:
        _pack_again(self, before)
    return self.get_input_embeddings()


PreTrainedModel.resize_token_embeddings = resize_token_embeddings
