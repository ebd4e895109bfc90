"""Tells torch.compile how to treat a function, without the seconds that importing it takes."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled_only_inline(function: Function) -> Function:
    """After a graph break, torch.compile would compile it by itself. It does not look at a tensor's
    attributes then, and so would reuse one layer's graph for the next."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def constant_result(function: Function) -> Function:
    """``torch.compiler.assume_constant_result``: it is called once, while a graph is traced."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
