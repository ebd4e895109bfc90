"""Tells whether a model's results depend on nothing but each sequence's own earlier tokens.

Only then may the loop check guesses, drop finished sequences, and read a repeated prompt once.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules
from transformers import GenerationMixin

from ...program.runner import own_forward, runner_of
from .caches import holds_only_positions

# These have a row for each sequence, and transformers extends those of the decoder at each step.
BY_SEQUENCE = ("attention_mask", "position_ids", "decoder_attention_mask", "decoder_position_ids")
_LIBRARIES = frozenset({"torch", "torch_fakelowp", "transformers", "peft"})


def _is_librarys(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _is_known_input(name: str, x: Any, rows: int) -> bool:
    if name in BY_SEQUENCE:
        return x is None or (isinstance(x, Tensor) and x.dim() == 2 and len(x) == rows)
    if name == "encoder_outputs":
        return isinstance(x, dict) and all(isinstance(each, Tensor) for each in x.values())
    is_empty = x is None or (isinstance(x, dict) and not x)
    return holds_only_positions(x) if name == "cache" else is_empty or isinstance(x, int)


def _is_known_module(module: nn.Module) -> bool:
    """The user's own code, as a hook that steers the last position, could tell the difference."""
    state = vars(module)
    hooks = (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values())
    if state["training"] or not all(map(_is_librarys, (type(module), *hooks))):
        return False
    # These scale their frequencies by the longest sequence in a call.
    scaling = str(state.get("rope_type", ""))
    runner = runner_of(module)
    is_exact = runner is None or not runner.inexact
    return (
        is_exact
        and not own_forward(module)
        and "dynamic" not in scaling
        and "longrope" not in scaling
    )


def is_independent(model: Any, inputs: dict[str, Any], rows: int) -> bool:
    """As far as that shows before the prompt is read. `caches.is_filled` tells the rest."""
    extend, modules = model._update_model_kwargs_for_generation, list(model.modules())
    return (
        # Older attention code may count positions from the last key.
        (model._supports_sdpa or model._supports_attention_backend)
        and getattr(model.config, "is_causal", True)
        and any(vars(module).get("is_causal") for module in modules)
        and getattr(extend, "__func__", None) is GenerationMixin._update_model_kwargs_for_generation
        and _is_librarys(model.prepare_inputs_for_generation)
        and inputs["use_cache"]
        and "cache" in inputs
        and all(_is_known_input(name, x, rows) for name, x in inputs.items())
        and not (torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)
        and all(map(_is_known_module, modules))
    )
