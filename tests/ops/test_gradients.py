import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from helpers import error_of, every_config, make_layer, ops
from torch import nn

import torch_fakelowp as flp


@every_config
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("shape", [(32,), (2, 3, 32), (0, 32)])
def test_straight_through(config, relu, shape):
    layer = make_layer(config, relu=relu)
    x, plain = torch.randn(shape, requires_grad=True), layer.to_float()
    y = layer(x)
    grad = torch.randn_like(y)
    expected = torch.autograd.grad(plain(x), [x, plain.bias], grad * (y > 0) if relu else grad)
    torch.testing.assert_close(torch.autograd.grad(y, [x, layer.bias], grad), expected)


def test_alpha_beta_and_a_full_bias():
    w, x, c = (
        torch.randn(4, 6),
        torch.randn(3, 6, requires_grad=True),
        torch.randn(3, 4, requires_grad=True),
    )
    y = ops.float_linear(x, ops.float_pack(w), c, alpha=0.5, beta=-2.0)
    expected = torch.addmm(c, x, w.t(), alpha=0.5, beta=-2.0)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), [x, c]) for out in (y, expected))
    )


def test_groups():
    packed, x = ops.int8_pack(torch.randn(6, 5), groups=3), torch.randn(4, 15, requires_grad=True)
    grad = torch.randn(4, 6)
    ops.int8_linear(x, packed).backward(grad)
    torch.testing.assert_close(x.grad, grad @ torch.block_diag(*ops.unpack(packed).chunk(3)))


@pytest.mark.parametrize("op", [ops.fp16_matmul, ops.tensor_core_matmul])
@pytest.mark.parametrize("a_shape", [(5,), (3, 5), (2, 1, 3, 5)])
@pytest.mark.parametrize("b_shape", [(5,), (5, 4), (6, 5, 4)])
def test_emulated_products(op, a_shape, b_shape):
    tensors = [torch.randn(shape, requires_grad=True) for shape in (a_shape, b_shape)]
    expected = torch.matmul(*tensors)
    if op is ops.tensor_core_matmul:
        tensors.append(torch.randn(expected.shape[-1:], requires_grad=True))
        expected = expected + tensors[2]
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, tensors, grad) for y in (op(*tensors), expected))
    )


def by_columns(matrices):
    return matrices.mT.clone(memory_format=torch.contiguous_format).mT


def unaligned(matrices):
    return torch.cat([torch.zeros(1), matrices.flatten()])[1:].view_as(matrices)


@pytest.mark.parametrize("op", [ops.fp16_matmul, ops.tensor_core_matmul])
@pytest.mark.parametrize(("m", "k", "n"), [(18, 9, 7), (37, 1, 64), (1, 64, 37), (180, 9, 70)])
@pytest.mark.parametrize("moved", [by_columns, unaligned])
def test_an_emulated_products_gradient_is_the_same_in_any_layout(op, m, k, n, moved):
    def gradients(a, b, grad):
        c = [torch.zeros(n)] if op is ops.tensor_core_matmul else []
        tensors = [tensor.detach().requires_grad_() for tensor in (a, b, *c)]
        return torch.autograd.grad(op(*tensors), tensors, grad)

    given = [torch.randn(4, *shape) for shape in ((m, k), (k, n), (m, n))]
    torch.testing.assert_close(gradients(*map(moved, given)), gradients(*given), rtol=0, atol=0)


def test_a_second_derivative_reaches_each_repeat_of_an_expanded_operand():
    a = torch.randn(3, 2, 4, requires_grad=True)
    b = torch.randn(4, 5, requires_grad=True).expand(3, -1, -1)
    grad = torch.randn(2, 5, requires_grad=True).expand(3, -1, -1)

    def second(multiply):
        (first,) = torch.autograd.grad(multiply(a, b), a, grad, create_graph=True)
        return torch.autograd.grad(first, [b, grad], a.detach())

    torch.testing.assert_close(second(ops.fp16_matmul), second(torch.matmul))


def test_an_expanded_operand_is_copied_once():
    a, b = torch.randn(50, 1, 64, requires_grad=True), torch.randn(64, 64)
    y = ops.fp16_matmul(a, b.expand(50, -1, -1))
    with torch.profiler.profile(profile_memory=True) as profile:
        y.sum().backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < 5 * b.nbytes
    torch.testing.assert_close(a.grad, b.sum(1).expand_as(a))


@every_config
def test_backward_unpacks_a_slice_at_a_time(config):
    layer, x = make_layer(config, 1024, 777), torch.randn(3, 1024, requires_grad=True)
    y, grad = layer(x), torch.randn(3, 777)
    with torch.profiler.profile(record_shapes=True) as profile:
        y.backward(grad)
    slices = [event.input_shapes[2] for event in profile.events() if event.name == "aten::addmm_"]
    assert slices == [[256, 1024]] * 3 + [[9, 1024]]
    torch.testing.assert_close(x.grad, grad @ layer.unpacked_weight())


@pytest.mark.parametrize("groups", [1, 2, 30])
def test_a_convolution_in_several_slices(groups):
    conv = nn.Conv2d(120 * groups, 600, 3, groups=groups)
    packed = flp.convert(conv, flp.FloatConfig(), kinds=["conv"])
    x, grad = torch.randn(1, 120 * groups, 4, 4, requires_grad=True), torch.randn(1, 600, 2, 2)
    torch.testing.assert_close(*(torch.autograd.grad(each(x), x, grad) for each in (packed, conv)))


@every_config
def test_torch_func(config):
    layer, x = make_layer(config, relu=True), torch.randn(3, 32, requires_grad=True)

    def loss(bias, x):
        return torch.func.functional_call(layer, {"bias": bias}, (x,)).square().sum()

    expected = torch.autograd.grad(loss(layer.bias, x), [layer.bias, x])
    gradients = torch.func.grad(loss, (0, 1))
    torch.testing.assert_close(gradients(layer.bias, x), expected)
    torch.testing.assert_close(torch.func.vmap(gradients, (None, 0))(layer.bias, x)[1], expected[1])


@pytest.mark.parametrize("op", ["fp16_fc", "float_fc", "float_matmul"])
def test_any_other_backward_raises(op):
    y = getattr(ops, op)(torch.ones(2, 2, requires_grad=True), torch.ones(2, 2))
    assert "not implemented" in error_of(y.sum().backward)


def test_second_and_forward_derivatives_raise():
    layer, x = flp.Int8Linear(4, 4), torch.ones(4, requires_grad=True)
    (grad,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    assert "not implemented" in error_of(grad.sum().backward)
    with forward_ad.dual_level(), torch.no_grad():
        assert "jvp" in error_of(layer, forward_ad.make_dual(x, x))


def test_an_adapter_trains_through_a_frozen_layer():
    frozen, adapter = flp.Int8Linear(16, 8).requires_grad_(False), nn.Linear(16, 16)
    x = torch.randn(64, 16)
    target, optimizer = frozen(x.flip(1)), torch.optim.Adam(adapter.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        loss = (frozen(adapter(x)) - target).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 1e-3


@pytest.mark.parametrize("scheme", ["fp16", "int8", "sparse", "float", "tensor_core"])
def test_a_weight_that_wants_a_gradient_is_not_ignored(scheme):
    w, x = torch.randn(4, 4, requires_grad=True), torch.ones(4, requires_grad=True)
    y = getattr(ops, f"{scheme}_linear")(x, getattr(ops, f"{scheme}_pack")(w))
    assert "trainable=True" in error_of(y.sum().backward)


def test_more_groups_than_outputs_are_refused_at_once():
    packed = ops.int8_pack(torch.ones(24, 40))
    assert "in_features is" in error_of(ops._input_gradient, torch.ones(2, 24), packed, 2**32 + 1)
