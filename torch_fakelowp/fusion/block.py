"""The base of fused transformer blocks, which run as two operators when that is sure to be right.

A block is inspected, and then tried on a small input, on which it must give the same bits fused and
unfused. The verdict stands until something in the block changes. For any call that fusing cannot
serve, the block runs its original code, on the same layers.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..conversion.families import Family
from ..exactness.compiling import constant_result
from ..exactness.forward import is_fused
from ..exactness.mode import exact
from ..layers.stand_ins import StandIn
from ..layers.weight.functions import is_tracing
from .inspection import skipped_by_fusing
from .operands import Operands, part_of, unfit_part
from .parts import why_not_our_attention
from .snapshot import Snapshot

FUSED = "fused"
PROBE_SHAPE = (2, 3)  # sequences and positions


@dataclass
class _Verdict:
    snapshot: Snapshot
    operands: Operands | None
    reason: str | None  # why it has no operands


@constant_result
def _is_traceable(block: "FusedBlock", _guarded: tuple[int, ...]) -> bool:
    """A tracer's tensors may hold no values, so the last trial has to do."""
    return block._has_passed and block._obstacle() is None


def can_fuse_call(block: nn.Module, x: Any, others: Any = ()) -> bool:
    """Fused operators take plain tensors, and have neither autocast nor a gradient."""
    if not isinstance(x, Tensor) or x.is_nested or torch.is_autocast_enabled("cpu"):
        return False
    # torch.jit.trace checks its graph under no_grad, and has to find the same one there.
    if not torch.is_grad_enabled() or torch.jit.is_tracing():
        return True
    tensors = (x, *tree_leaves(others), *block.parameters())
    return not any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)


class FusedBlock(StandIn):
    _role = FUSED
    _family: ClassVar[Family]
    __jit_ignored_attributes__ = ["_verdict", "_has_passed"]  # noqa: RUF012

    @classmethod
    def _take_over(cls, module: Any) -> None:
        super()._take_over(module)
        vars(module).update(_verdict=None, _has_passed=False)
        module._current_verdict()

    def _hand_back(self) -> None:
        del self._verdict, self._has_passed
        super()._hand_back()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_verdict"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_verdict": None})

    def _why_idle(self) -> str | None:
        return self._current_verdict().reason

    def _obstacle(self) -> str | None:
        reason = skipped_by_fusing(self) or unfit_part(self, self._family)
        return reason or why_not_our_attention(part_of(self, self._family.attention))

    def _try_both_ways(self, operands: Operands, x: Tensor, hidden: Tensor) -> tuple[Any, Any]:
        """The fused and the unfused result. ``hidden`` marks the keys that are padding."""
        raise NotImplementedError

    def _failure_on_trial(self, operands: Operands) -> str | None:
        width = part_of(self, self._family.attention_layers[0]).in_features
        mode = exact() if is_fused(self) else nullcontext()
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _disable_current_modes(), mode:
            x = probe_values(*PROBE_SHAPE, width)
            hidden = torch.tensor([[False, False, False], [False, True, False]], device="cpu")
            try:
                fused, unfused = self._try_both_ways(operands, x, hidden)
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                return f"a trial run failed: {error}"
            is_same = isinstance(unfused, Tensor) and torch.equal(fused, unfused)
        return None if is_same else "on a trial input, its own code gives another result"

    def _current_verdict(self) -> _Verdict:
        verdict: _Verdict | None = self._verdict
        if verdict is None or not verdict.snapshot.still_holds(self):
            operands, reason = None, self._obstacle()
            if reason is None:
                operands = Operands.of(self, self._family)
                reason = self._failure_on_trial(operands)
                self._has_passed: bool = reason is None
            verdict = _Verdict(Snapshot(self), None if reason else operands, reason)
            self._verdict: _Verdict | None = verdict
        return verdict

    def _operands_for(self, x: Any, others: Any) -> Operands | None:
        """``None`` if this call has to run unfused. ``others`` holds its further arguments."""
        if not can_fuse_call(self, x, others):
            return None
        # In half precision the operators round less often than the block's own code. Only a stored
        # model, whose norms are stand-ins, has their bits.
        if x.dtype != torch.float32 and not isinstance(
            part_of(self, self._family.norms[0]), StandIn
        ):
            return None
        if is_tracing():
            # Reading these here has torch.compile trace again when they change.
            counts = (
                m.training + len(m._forward_hooks) + len(m._forward_pre_hooks)
                for m in self.modules()
            )
            return Operands.of(self, self._family) if _is_traceable(self, tuple(counts)) else None
        return self._current_verdict().operands


def probe_values(*shape: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(shape[-1])
    draws = torch.randint(-(2**20), 2**20, shape, generator=generator, device="cpu")
    return draws.float() / 2**19
