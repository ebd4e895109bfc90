"""Stops transformers' ``Trainer`` from training a packed model's norms and nothing else.

Its own check goes by ``is_quantized``, which would also forbid evaluating, ``half`` and ``float``.
"""

from typing import Any

from torch import nn
from transformers import TrainerCallback, trainer

from ..layers.packed import PackedModule, has_packed_layers


class RefuseFrozenWeights(TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, *_: Any, model: nn.Module, **__: Any) -> None:
        if not has_packed_layers(model) or any(hasattr(m, "peft_config") for m in model.modules()):
            return
        # Whoever has frozen the norms and biases means to train only the rest, such as a head.
        for module in model.modules():
            own = list(module.parameters(recurse=False))
            is_whole_layer = not isinstance(module, PackedModule) and any(p.dim() > 1 for p in own)
            if not is_whole_layer and any(parameter.requires_grad for parameter in own):
                raise ValueError(
                    "this model's weights are packed and frozen, so Trainer would train little but "
                    "its norms. Add an adapter with peft, or convert the float model with "
                    "trainable=True. To train only some float layers, freeze all the others first"
                )


trainer.DEFAULT_CALLBACKS.append(RefuseFrozenWeights)
