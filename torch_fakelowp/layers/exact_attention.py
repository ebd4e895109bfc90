"""Attention modules on our operator, in a model that does not enter the exact mode."""

from ..schemes import Config
from .attention import MultiheadAttention
from .attention_interface import attention_functions, our_sdpa, register_our_sdpa
from .emulated_attention import AttentionStandIn, EmulatedAttention, implementation_of


class ExactMultiheadAttention(AttentionStandIn, MultiheadAttention):
    _original_type = MultiheadAttention
    _is_exact = True


class ExactAttention(AttentionStandIn):
    """For a module of transformers."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        register_our_sdpa()

    def _configure(self, config: Config | None) -> None:
        super()._configure(config)
        self._become_emulated()

    def _become_emulated(self) -> None:
        self.__class__ = self._original_type  # type: ignore[assignment]
        EmulatedAttention._take_over(self)

    def _why_idle(self) -> str | None:
        if (name := implementation_of(self)) != "sdpa":
            return f"the model's attention implementation is {name!r}, and not 'sdpa'"
        return (
            None
            if attention_functions()["sdpa"] is our_sdpa
            else "another function is registered as 'sdpa'"
        )
