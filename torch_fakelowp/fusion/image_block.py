"""The stand-in for any module of convolutions whose data flow can be proven.

It takes over the call and not ``forward``, so TorchScript compiles the original code. As for a
transformer's block, the proof stands until something in the module changes.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..conversion.kinds.conv import CONVOLUTIONS
from ..exactness.compiling import constant_result
from ..exactness.forward import runner_of
from ..layers.stand_ins import StandIn
from ..layers.watching import GLOBAL_HOOKS, runs_only_its_forward
from .block import FUSED, can_fuse_call
from .dataflow import Unproven, takes_one_tensor, trace
from .image_plan import ImagePlan
from .puppets import attributes_of
from .snapshot import Snapshot


@dataclass
class _Verdict:
    snapshot: Snapshot
    plan: ImagePlan | None
    reason: str | None  # why it has no plan


@constant_result
def _has_plan(block: "FusedImageBlock", _guarded: tuple[Any, ...]) -> bool:
    return block._current_verdict().plan is not None


def _guarded_state(value: Any) -> Any:
    """Reading all this has torch.compile trace again when any of it changes."""
    if isinstance(value, nn.Module):
        own = value.__dict__
        names = [*attributes_of(value), "_parameters", "_buffers", "_modules"]
        hooks = len(value._forward_hooks) + len(value._forward_pre_hooks)
        return id(value), hooks, *[_guarded_state(own[name]) for name in names]
    if isinstance(value, (dict, list, tuple)):
        items = value.values() if isinstance(value, dict) else value
        return tuple([_guarded_state(item) for item in items])
    if isinstance(value, Tensor):
        return id(value)
    if isinstance(value, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value if isinstance(value, str) else value is None


class FusedImageBlock(StandIn):
    _role = FUSED
    _verdict: Any = None
    __jit_ignored_attributes__ = ["_verdict"]  # noqa: RUF012

    def _hand_back(self) -> None:
        vars(self).pop("_verdict", None)
        super()._hand_back()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_verdict"}

    def _why_idle(self) -> str | None:
        return self._current_verdict().reason

    def _obstacle(self) -> str | None:
        if any(GLOBAL_HOOKS):
            return "a hook is registered for all modules"
        for name, module in self.named_modules():
            if module.training:
                return f"{name or 'it'} is in training mode; call eval()"
            if name and not runs_only_its_forward(module):
                return f"{name} has a hook, or a forward of its own"
        return None

    def _current_verdict(self) -> _Verdict:
        verdict: _Verdict | None = self._verdict
        if verdict is None or not verdict.snapshot.still_holds(self):
            plan, reason = None, self._obstacle()
            try:
                plan = None if reason else ImagePlan(trace(self))
            except Unproven as error:
                reason = f"its forward {error}"
            for module in self.modules():  # so that a later verdict adds no attribute
                if isinstance(module, FusedImageBlock):
                    vars(module).setdefault("_verdict", None)
            verdict = vars(self)["_verdict"] = _Verdict(Snapshot(self, attributes_of), plan, reason)
        return verdict

    def _plan_for(self, x: Any) -> ImagePlan | None:
        if not can_fuse_call(self, x) or self.training or not runs_only_its_forward(self):
            return None
        if torch.compiler.is_dynamo_compiling():
            plan = self._verdict.plan if _has_plan(self, _guarded_state(self)) else None
        else:
            plan = self._current_verdict().plan
        return plan if plan is not None and plan.takes(x) else None

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._plan_for(args[0]) if len(args) == 1 and not kwargs else None
        if plan is None:
            return super()._call_impl(*args, **kwargs)
        runner = runner_of(self)
        return plan(*args) if runner is None else runner.run(plan, args, {})


def find_image_block(module: nn.Module) -> type[StandIn] | str | None:
    """Only a module that holds both a convolution and a batch norm itself is worth a reason."""
    inner = list(module.modules())[1:]
    if (
        len(inner) < 2
        or not any(isinstance(m, CONVOLUTIONS) for m in inner)
        or isinstance(module, torch.jit.ScriptModule)
    ):
        return None
    is_expected = all(
        any(isinstance(m, kind) for m in module.children()) for kind in (CONVOLUTIONS, _BatchNorm)
    )
    try:
        if not takes_one_tensor(module):
            raise Unproven("takes more than one tensor")
        steps = trace(module)
    except Unproven as error:
        return f"its forward {error}" if is_expected else None
    has_convolution = any(
        isinstance(step.call, CONVOLUTIONS) and not step.is_opaque for step in steps
    )
    return FusedImageBlock if has_convolution and len(steps) > 1 else None
