"""Measures the largest error of each function in the exact mode, against float64.

An ulp is the spacing of float32 at the true result.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fakelowp as flp
from torch_fakelowp.display.tables import format_table

Function = Callable[[Tensor], Tensor]
STEP = 257  # between the bit patterns that are tried

OF_ANY_FLOAT: dict[str, Function] = {
    name: getattr(torch, name)
    for name in """
    sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atanh erf tanh
    """.split()
} | {
    "pow(x, 1.75)": lambda x: x**1.75,
    "pow(x, 3)": lambda x: x**3,
    "pow(10000, x)": lambda x: 10000**x,
    "atan2(x, -3)": lambda x: torch.atan2(x, x.new_tensor(-3)),
    "softplus": F.softplus,
    "logsigmoid": F.logsigmoid,
    "elu": F.elu,
}
# These are tiny far below 0, where their error is small but is many ulps.
ACTIVATIONS: dict[str, Function] = {
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "mish": F.mish,
    "gelu": F.gelu,
    "gelu, tanh form": partial(F.gelu, approximate="tanh"),
}
OF_ROWS: dict[str, Function] = {
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "sum of squares": lambda x: x.square().sum(-1),
    "mean of squares": lambda x: x.square().mean(-1),
    "var": lambda x: x.var(-1),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
}


def largest_error(function: Function, x: Tensor, least_size: float = 2**-126) -> str:
    """A result under ``least_size`` is measured in the ulps of that."""
    with flp.exact():
        ours = function(x)
    truth = function(x.double())
    ulps = (truth.abs().clamp(min=least_size).log2().floor() - 23).exp2()
    errors = (ours - truth).abs() / ulps
    return f"{errors.masked_fill(ours == truth.float(), 0).nan_to_num().max().clamp(min=0.5):.3f}"


def main() -> None:
    floats = torch.arange(-(2**31), 2**31, STEP).int().view(torch.float32)
    floats = floats[floats.isfinite()]
    torch.manual_seed(0)
    rows = [["function", "ulps", "in ulps of 1, for results under 1"]]
    rows += [[name, largest_error(f, floats), ""] for name, f in OF_ANY_FLOAT.items()]
    for name, function in ACTIVATIONS.items():
        from_minus_one = largest_error(function, floats[floats >= -1])
        rows.append([f"{name}, from -1", from_minus_one, largest_error(function, floats, 1)])
    normal = 3 * torch.randn(4096, 4096)
    rows += [[name, largest_error(f, normal), ""] for name, f in OF_ROWS.items()]
    print(format_table(rows, "<>>"))


if __name__ == "__main__":
    main()
