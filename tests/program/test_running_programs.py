"""A program among threads, forks and signals."""

import gc
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from families import inputs_for, output_of, tiny
from helpers import assert_same_bits, run_python
from programs import WARM_CALL, is_program, module_of, plainly, warm

import torch_fakelowp as flp


@pytest.mark.parametrize("family", ["bert", "llama"])
@torch.no_grad()
def test_the_tenth_call_makes_few_calls_in_python(family):
    fast, x, events = flp.optimize(tiny(family)), inputs_for(family), []
    for _ in range(WARM_CALL - 1):
        fast(x)
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        fast(x)
    finally:
        sys.setprofile(None)
    assert is_program(fast)
    assert events.count("call") < 50


def test_callers_on_several_threads_from_the_first_call():
    fast = flp.optimize(tiny("llama"))
    inputs = [inputs_for("llama", 1 + i % 3, 2 + i) for i in range(60)]
    expected = [plainly(fast, x)[0] for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(
            pool.map(lambda x: output_of(fast, x), inputs), expected, strict=True
        ):
            assert_same_bits(actual, wanted)
    warm(fast, inputs[5])


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_team_of_any_size_around_torchs_large_operators(threads):
    torch.set_num_threads(threads)
    layer = flp.convert(torch.nn.Linear(256, 256))
    model = module_of(lambda self, x: self.layer(self.layer(x).flip(0) * x).sum(0), layer=layer)
    warm(model, torch.randn(300, 256))


def slow_model():
    def forward(self, x):
        for _ in range(400):
            x = self.layer(x).tanh()
        return x

    model = module_of(forward, layer=flp.convert(torch.nn.Linear(512, 512)))
    warm(model, torch.randn(1, 512))
    return model


@torch.no_grad()
def test_ctrl_c_stops_a_program_on_its_way():
    model, x = slow_model(), torch.randn(2000, 512)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with torch.profiler.profile() as profile, pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            model(x)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert 0 < sum(event.name == "fakelowp::fused_linear" for event in profile.events()) < 200
    warm(model, x[:3])


def test_other_threads_run_while_a_program_does():
    model, started, go_on = (
        module_of(lambda _, x: torch.ops.tests.wait(x) + 1),
        threading.Event(),
        threading.Event(),
    )

    @torch.library.custom_op("tests::wait", mutates_args=())
    def wait(x: torch.Tensor) -> torch.Tensor:
        if x.sum() > 0:
            started.set()
            assert go_on.wait(60)
        return x.clone()

    warm(model, torch.zeros(2))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(output_of, model, torch.ones(2))
        assert started.wait(60)
        assert output_of(model, torch.zeros(3)).tolist() == [1] * 3
        go_on.set()
    assert waiting.result().tolist() == [2, 2]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork():
    pytest.importorskip("transformers")
    code = """
import os, sys
sys.path.insert(0, "tests")
import torch, torch_fakelowp as flp
from families import inputs_for, output_of, tiny, tiny_resnet
from programs import is_program, warm
torch.set_num_threads(2)
calls = [(flp.optimize(tiny("bert")), inputs_for("bert", 16, 200)), (flp.optimize(tiny_resnet()), torch.randn(4, 3, 128, 128))]
before = [warm(*call)[0].numpy().tobytes() for call in calls]
if os.fork() == 0:
    after = [output_of(*call).numpy().tobytes() for call in calls]
    os._exit(before != after or not all(is_program(model) for model, _ in calls))
sys.exit(os.wait()[1])
"""
    result = run_python(code)
    assert result.returncode == 0, result.stderr


def test_a_dropped_model_is_freed_at_once():
    fast = flp.optimize(tiny("llama"))
    warm(fast, inputs_for("llama"))
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(fast.model.layers[0].mlp.up_proj.packed)
        del fast
        assert weight() is None
    finally:
        gc.enable()
