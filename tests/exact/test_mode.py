"""`exact` as a context manager."""

import os
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_bits, needs_torchscript, ops, run_python
from torch.utils.flop_counter import FlopCounterMode

import torch_fakelowp as flp

X = torch.linspace(-4, 4, 999)


def is_on():
    return torch.equal(F.gelu(X), ops.apply_function(X, "gelu"))


def test_it_nests_and_ends_with_an_exception_too():
    with pytest.raises(KeyboardInterrupt), flp.exact():
        with flp.exact():
            assert is_on()
        assert is_on()
        raise KeyboardInterrupt
    assert not is_on()


def test_it_belongs_to_one_thread():
    seen = []
    with flp.exact():
        other = threading.Thread(target=lambda: seen.append(is_on()))
        other.start()
        other.join()
    assert seen == [False]


def test_an_operator_without_a_form_runs_and_is_listed():
    with flp.exact() as outer:
        y = X.lgamma()
        with flp.exact() as inner:
            X.double().tan()
            torch.randn(3)
            assert inner.inexact == ["randn", "tan"]
        torch.arange(9).sum()
        torch.empty(0).lgamma_().cos()
        X.to("meta").erfinv()
    X.erfinv()
    assert_same_bits(y, X.lgamma())
    assert (outer.inexact, inner.inexact) == (["lgamma", "randn", "tan"], ["randn", "tan"])


def test_another_librarys_operator_is_listed():
    @torch.library.custom_op("tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    with flp.exact() as mode:
        twice(X)
    assert mode.inexact == ["tests::twice"]


def activate(x):
    return F.gelu(x)


@needs_torchscript
def test_it_reaches_into_a_scripted_function():
    scripted = torch.jit.script(activate)
    with flp.exact():
        for _ in range(3):  # TorchScript optimizes after two calls
            assert_same_bits(scripted(X), ops.apply_function(X, "gelu"))


def test_a_composite_stays_exact_under_a_mode_of_pythons():
    with flp.exact():
        expected = X.std() * X.softmax(0)
        with torch.inference_mode(), FlopCounterMode(display=False):
            assert_same_bits(X.std() * X.softmax(0), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gradient_mode", [torch.enable_grad, torch.inference_mode])
def test_a_product_inside_one_of_torchs_functions_runs_on_the_packed_weight(gradient_mode):
    layer, x = flp.convert(torch.nn.Linear(37, 40)), X.view(27, 37)
    with flp.exact(), gradient_mode():
        with torch._C.DisableTorchFunctionSubclass():  # as in multi_head_attention_forward
            y = F.linear(x, layer.weight, layer.bias)
        assert_same_bits(y, layer(x))


def test_autocast_still_casts():
    x = X.view(27, 37)
    with flp.exact() as mode, torch.autocast("cpu"):
        y = (x @ x.T).exp()
    with flp.exact():
        assert_same_bits(y, (x.bfloat16() @ x.T.bfloat16()).exp())
    assert mode.inexact == []


def test_the_transforms_of_torch_func():
    def function(row):
        return F.layer_norm(F.gelu(row), row.shape).softmax(0)[0]

    x = X.view(27, 37)
    with flp.exact():
        assert_same_bits(torch.vmap(function)(x), torch.stack([function(row) for row in x]))
        gradient, value = torch.func.grad_and_value(function)(x[0])
        assert_same_bits(value, function(x[0]))
        tangent = torch.func.jvp(function, (x[0],), (x[1],))[1]
    torch.testing.assert_close(gradient, torch.func.grad(function)(x[0]))
    torch.testing.assert_close(tangent, gradient @ x[1])


def test_a_function_with_the_mode_inside_compiles():
    def function(x):
        with flp.exact():
            y = F.gelu(x).softmax(0)
        return y + 1

    torch.compiler.reset()
    assert_same_bits(torch.compile(function, fullgraph=True, backend="aot_eager")(X), function(X))
    assert not is_on()


def test_flushing_subnormals_plays_no_part():
    tiny = torch.tensor([1e-38])
    torch.set_flush_denormal(True)
    try:
        with flp.exact():
            inside = tiny / 4
        outside = tiny / 4
    finally:
        torch.set_flush_denormal(False)
    assert (inside.item() > 0, outside.item() > 0) == (True, False)


FORK = """
import os, torch, torch_fakelowp as flp
torch.set_num_threads(2)
x = torch.ones(1 << 20)
x + 1
if os.fork() == 0:
    with flp.exact():
        os._exit(int((x + 1).mean()))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_torchs_operators_do_not_hang_after_a_fork():
    assert run_python(FORK).stdout == "2\n"
