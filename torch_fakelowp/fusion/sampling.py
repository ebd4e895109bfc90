"""Has a language model write its own calibration text."""

from typing import Any

import torch
from torch import Tensor

from ..conversion.calibration.batches import Batch
from ..display.progress import progress

# Many short texts cover more subjects than a few long ones, and calibrate better.
SEQUENCES, LENGTH = 128, 64
_BATCH = 16
# Scores that are turned into probabilities at once. Many more would not fit the CPU's cache.
_SCORES_AT_ONCE = 1 << 16


def why_no_text(model: Any) -> str | None:
    if not (callable(getattr(model, "can_generate", None)) and model.can_generate()):
        return "the model cannot generate text of its own"
    if model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        return "the model needs an input before it can generate"
    return None


def _draw(scores: Tensor, generator: torch.Generator) -> Tensor:
    """In float64, where the CPU's last bits all but never change a token."""
    points = torch.rand(len(scores), 1, generator=generator, dtype=torch.float64, device="cpu")
    rows = max(1, _SCORES_AT_ONCE // scores.shape[-1])
    tokens = torch.empty_like(points, dtype=torch.int64)
    for part, point, token in zip(*(t.split(rows) for t in (scores, points, tokens)), strict=True):
        torch.searchsorted(part.double().softmax(-1).cumsum_(-1), point, out=token)
    return tokens.clamp(max=scores.shape[-1] - 1)


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def sample_text(model: Any) -> list[Batch]:
    """From random first tokens and a fixed seed. ``model`` is a private copy."""
    generator = torch.Generator("cpu").manual_seed(0)
    config = model.config.get_text_config()
    first = torch.randint(config.vocab_size, (SEQUENCES, 1), generator=generator, device="cpu")
    length = min(LENGTH, getattr(config, "max_position_embeddings", None) or LENGTH)
    length = length if length > 1 else LENGTH  # some say -1 for no limit

    def choose(_tokens: Tensor, scores: Tensor) -> Tensor:
        bar.update()
        tokens = _draw(scores, generator)
        return scores.fill_(-torch.inf).scatter_(-1, tokens, 0)

    # With no token that ends a text, and none of the penalties that the model came with.
    plain = type(model.generation_config)(max_new_tokens=length - 1, do_sample=False)
    for module in model.modules():  # a wrapper, such as peft's, leaves generating to an inner one
        if "generation_config" in vars(module):
            module.generation_config = plain
    try:
        with progress(None, "Sampling", "token", length - 1) as bar, torch.random.fork_rng([]):
            text = model.generate(
                first, attention_mask=torch.ones_like(first), logits_processor=[choose]
            )
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"the model could not sample its own text; pass calibration. {error}"
        ) from error
    return [Batch((), {"input_ids": part}) for part in text.split(_BATCH)]
