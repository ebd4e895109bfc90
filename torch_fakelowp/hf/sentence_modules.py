"""Lets sentence-transformers load its own modules, such as ``Dense``, with packed layers."""

from functools import wraps
from typing import Any

from sentence_transformers.base.modules.module import Module

from ..conversion.finding import Survey, join
from ..conversion.kinds import EVERY_KIND
from ..conversion.swapping import carry_out, finish_hosts
from ..layers.loading import decode_options
from ..storage.loading import plan_for
from ..storage.manifest import LayerEntry

_load_torch_weights = Module.load_torch_weights.__func__


@wraps(_load_torch_weights)
def load_torch_weights(cls: type, *args: Any, **kwargs: Any) -> Any:
    """Converts the layers whose saved state is packed, before the state is loaded."""
    if (model := kwargs.get("model")) is not None:
        state, survey = (
            _load_torch_weights(cls, *args, **kwargs | {"model": None}),
            Survey(model, EVERY_KIND),
        )
        entries = {}
        for found in survey.layers:
            if (options := state.get(join(found.name, "options"))) is not None:
                weight = found.read().weight
                outputs, inputs = weight.values.shape
                entries[found.name] = LayerEntry(
                    *decode_options(options), weight.dtype, inputs, outputs
                )
        plan = plan_for(survey, entries, {})
        finish_hosts(plan, carry_out(plan, model, {}))
    return _load_torch_weights(cls, *args, **kwargs)


Module.load_torch_weights = classmethod(load_torch_weights)
