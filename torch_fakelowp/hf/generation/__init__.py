"""Our loop behind a fused model's ``generate``.

transformers prepares the call as always, and then hands it over through ``custom_generate``.
Whatever our loop does not cover goes on to transformers' own.
"""

import copy
import inspect
from functools import partial
from typing import Any

import transformers
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ...program.runner import GENERATORS, has_our_forward
from ...version import OLDEST_TRANSFORMERS_TO_GENERATE, is_at_least
from .batch import Batch
from .beams import search_beams
from .guessing import Guesser
from .rules import chooser_for, vocabulary_size
from .sequences import extend_sequences
from .stopping import Stopping

# The other classes that have a `generate` of their own give its arguments other meanings.
_GENERATES = ("GenerationMixin.generate", "WhisperGenerationMixin.generate")
_MODES = ("greedy_search", "sample", "beam_search")
# With any of these, transformers has to prepare the call for its own loop.
_OPTIONS_OF_TRANSFORMERS = (
    *("assistant_model", "custom_generate", "synced_gpus", "token_healing", "low_memory"),
    *("compile_config", "no_speech_threshold"),
)
_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def _options_in_force(model: Any, given: dict[str, Any]) -> Any:
    """A generation config that has all of a call's arguments too."""
    merged = copy.copy(model.generation_config)
    defaults = merged._get_default_generation_params()
    for config in (defaults, vars(model.generation_config), given.get("generation_config") or {}):
        entries = config if isinstance(config, dict) else vars(config)
        vars(merged).update({name: x for name, x in entries.items() if x is not None})
    vars(merged).update(given)
    return merged


def _is_set(option: Any) -> bool:
    return option is not None and option is not False


def _generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    stock = type(model).generate
    names = list(inspect.signature(stock).parameters)[1:] if len(args) > 1 else ["inputs"]
    given = dict(zip(names, args, strict=False)) | kwargs
    options, streamer = _options_in_force(model, given), given.get("streamer")
    mode, has_strings = options.get_generation_mode(), options.stop_strings is not None
    criteria = given.get("stopping_criteria") or ()
    kwargs.pop("guess_ahead", None)
    if (
        not has_our_forward(model)
        or mode not in _MODES
        or (mode == "beam_search" and streamer is not None)
        or any(_is_set(getattr(options, name, None)) for name in _OPTIONS_OF_TRANSFORMERS)
        or (has_strings and (len(args) > 1 or kwargs.get("tokenizer") is None))
        or (has_strings and StopStringCriteria in map(type, criteria))
    ):
        return stock(model, *args, **kwargs)
    if has_strings:  # transformers drops the tokenizer for a loop of ours
        strings = StopStringCriteria(kwargs["tokenizer"], options.stop_strings)
        kwargs |= {
            "stop_strings": None,
            "stopping_criteria": StoppingCriteriaList([strings, *criteria]),
        }
    guess_ahead = getattr(options, "guess_ahead", True)
    loop = partial(_run_loop, streamer=streamer, guess_ahead=guess_ahead)
    return stock(model, *args, **kwargs | {"custom_generate": loop})


def _is_covered(config: Any, tokens: Tensor) -> bool:
    has_beams = config.num_beams > 1
    return (
        tokens.is_cpu
        and tokens.dim() == 2
        and not any(getattr(config, name) for name in _OUTPUTS)
        and not (has_beams and (config.do_sample or config.return_dict_in_generate))
    )


def _run_loop(
    model: Any,
    tokens: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    inputs_tensor: Tensor,
    streamer: Any,
    guess_ahead: bool,
    **inputs: Any,
) -> Any:
    """transformers calls it, and finds ``inputs_tensor`` in its signature."""
    config, has_beams = generation_config, generation_config.num_beams > 1
    is_covered = _is_covered(config, tokens)
    chooser = chooser_for(model, logits_processor, config, len(tokens)) if is_covered else None
    if chooser is None:
        stock = (
            type(model)._beam_search
            if has_beams
            else partial(type(model)._sample, streamer=streamer)
        )
        return stock(model, tokens, logits_processor, stopping_criteria, config, **inputs)
    stopping = Stopping(stopping_criteria)
    with Batch(model, tokens, config, inputs, _runs_users_code(streamer, stopping)) as batch:
        if has_beams:
            return search_beams(batch, chooser, stopping, config)
        guesser = None
        if guess_ahead and len(tokens) == 1:
            guesser = Guesser(_text_to_quote(model, inputs_tensor) + tokens[0].tolist())
        sequences = extend_sequences(batch, chooser, stopping, config, streamer, guesser)
    if not config.return_dict_in_generate:
        return sequences
    is_seq2seq = model.config.is_encoder_decoder
    output = GenerateEncoderDecoderOutput if is_seq2seq else GenerateDecoderOnlyOutput
    return output(sequences=sequences, cache=batch.cache)


def _runs_users_code(streamer: Any, stopping: Stopping) -> bool:
    """Between two steps, where it could change the model."""
    callbacks = [*stopping.others, *([] if streamer is None else [streamer])]
    return not all(type(each).__module__.startswith("transformers.") for each in callbacks)


def _text_to_quote(model: Any, source: Tensor) -> list[int]:
    """An encoder's input, as long as the decoder can take its tokens."""
    if not model.config.is_encoder_decoder or source.is_floating_point() or source.dim() != 2:
        return []
    known = vocabulary_size(model)
    return [token for token in source[0].tolist() if token < known]


def _generator_for(cls: Any) -> Any:
    has_stock_loops = all(
        getattr(cls, name, None) is getattr(GenerationMixin, name)
        for name in ("_sample", "_beam_search")
    )
    return _generate if has_stock_loops and cls.generate.__qualname__ in _GENERATES else None


if is_at_least(transformers.__version__, OLDEST_TRANSFORMERS_TO_GENERATE):
    GENERATORS.append(_generator_for)
