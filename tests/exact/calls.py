"""Calls of torch's operators that the mode has to make exact. Each takes `x` and keeps its batch."""

import torch
import torch.nn.functional as F
from torch import nn


def values(*shape, seed=0):
    """The same on every CPU, which torch.randn is not."""
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randint(-(2**23), 2**23, shape, generator=generator).float() / 2**22


def example(dtype=torch.float32):
    return values(3, 6, 20, 35, seed=1).to(dtype)


def like(x, *shape):
    return (values(*shape) / 4).to(x.dtype)


def other(x):
    return x.flip(-1)


def positive(x):
    return x.abs() + 0.1


def filled(build, x):
    with torch.device("meta"):
        module = build()
    module.to_empty(device="cpu")
    for index, parameter in enumerate(module.parameters()):
        parameter.data = values(*parameter.shape, seed=index) / 8
    return module.to(x.dtype).eval()


def attention(x, **options):
    return filled(lambda: nn.MultiheadAttention(36, 2, batch_first=True), x)(
        *[F.pad(x[:, 0], (0, 1))] * 3, **options
    )


def encoder(x, **options):
    def build():
        layer = nn.TransformerEncoderLayer(20, 2, 24, batch_first=True, **options)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=not layer.norm_first)

    padding = (torch.arange(35) > 30).expand(x.size(0), -1)
    return filled(build, x)(x[:, 0].mT, src_key_padding_mask=padding)


def complex_product(x):
    turned = torch.view_as_complex(x[..., :34].float().unflatten(-1, (17, 2)).contiguous())
    return torch.view_as_real(turned * torch.polar(torch.ones(17), values(17)))


PLACES = torch.arange(35) * 7 % 5

CALLS = {
    **{
        name: getattr(torch, name)
        for name in "exp exp2 expm1 sin cos atan erf tanh sigmoid square".split()
    },
    **{
        name: lambda x, name=name: getattr(torch, name)(positive(x))
        for name in "sqrt rsqrt log log2 log10 log1p reciprocal".split()
    },
    **{
        name: lambda x, name=name: getattr(torch, name)(x / 2.5)
        for name in "tan asin acos atanh".split()
    },
    **{
        name: getattr(F, name)
        for name in "gelu silu mish elu selu celu softplus logsigmoid softsign tanhshrink hardswish hardsigmoid leaky_relu relu6 normalize".split()
    },
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "glu": lambda x: F.glu(x, 1),
    "prelu": lambda x: F.prelu(x, like(x, 6)),
    "logit": lambda x: torch.logit(x.abs() / 3, 1e-2),
    "pow": lambda x: positive(x) ** 1.7 + x**3 + positive(x) ** -0.5,
    "pow of tensors": lambda x: positive(x) ** other(x) + 1000 ** (x / 2),
    "atan2": lambda x: torch.atan2(x, other(x)),
    "logaddexp": lambda x: torch.logaddexp(x, other(x)),
    "arithmetic": lambda x: (1 - x * 0.3 + other(x)) / positive(x) / 7 - 0.1,
    "remainder": lambda x: x % 0.5 + x.fmod(0.25) + x // 0.5,
    "alpha": lambda x: torch.add(x, other(x), alpha=0.3).sub(x, alpha=1.7),
    "addcmul": lambda x: torch.addcmul(x, x, other(x), value=0.3).addcdiv(x, positive(x)),
    "lerp": lambda x: torch.lerp(x, other(x), 0.3).lerp(x, x.abs() / 2),
    "in place": lambda x: (x * 1).sigmoid_().clone().add_(x, alpha=0.3).exp_(),
    "complex": complex_product,
    "fft": lambda x: torch.fft.fftn(x.float(), dim=(2, 3), norm="ortho").abs(),
    "irfft": lambda x: torch.fft.irfft2(torch.fft.rfft2(x.float()), (20, 34)),
    "stft": lambda x: torch.stft(
        x.float().flatten(1), 50, window=like(x, 50).float(), return_complex=True
    ).abs(),
    "arange": lambda x: x + torch.arange(-1, 2.45, 0.1) + torch.linspace(-3, 4, 35),
    "of integers": lambda x: x + torch.arange(1, 36).log() + 1.1 ** torch.arange(35),
    "sum": lambda x: x.sum(-1) + x.sum((1, 3), keepdim=True)[..., 0],
    "sum of columns": lambda x: x.sum(2, dtype=torch.float32),
    "mean": lambda x: x.mean((2, 3)) + x.mean((1, 3)).mean(1, True),
    "var": lambda x: x.var(-1) + x.std(-1, correction=0),
    "var_mean": lambda x: torch.stack([*torch.var_mean(x, 2), *torch.std_mean(x, 2)], 1),
    "norms": lambda x: x.norm(dim=-1) + x.norm(1, -1) + x.norm(3, -1) + x.norm(torch.inf, -1),
    "logsumexp": lambda x: x.logsumexp(2),
    "prod": lambda x: (1 + x / 8).prod(-1),
    "cumulative": lambda x: x.cumsum(-1) + (1 + x / 8).cumprod(2),
    "softmax": lambda x: x.softmax(-1) + F.log_softmax(x, 1),
    "cosine": lambda x: F.cosine_similarity(x, other(x), -1),
    "cdist": lambda x: torch.cdist(
        x.float(), values(30, 35), compute_mode="donot_use_mm_for_euclid_dist"
    ),
    "index_add": lambda x: x.index_add(3, PLACES, other(x), alpha=0.3),
    "scatter_add": lambda x: x.scatter_add(3, PLACES.expand_as(x), other(x)),
    "sort": lambda x: x.sort(2, descending=True).values,
    "topk": lambda x: x.flatten(2).topk(5).values + x.topk(5, largest=False).values[:, :, 0],
    "layer_norm": lambda x: F.layer_norm(x, (20, 35), like(x, 20, 35), like(x, 20, 35)),
    "a long layer_norm": lambda x: F.layer_norm(x.flatten(1).repeat(1, 4), (16800,)),
    "rms_norm": lambda x: F.rms_norm(x, (35,), like(x, 35), 1e-6),
    "group_norm": lambda x: F.group_norm(x, 2, like(x, 6), like(x, 6)),
    "instance_norm": F.instance_norm,
    "batch_norm": lambda x: F.batch_norm(x, like(x, 6), positive(like(x, 6)), like(x, 6)),
    "local_response_norm": lambda x: F.local_response_norm(x.float(), 3),
    "weight_norm": lambda x: x * torch._weight_norm(like(x, 20, 35), like(x, 20, 1)),
    "matmul": lambda x: x @ other(x).mT + (x @ like(x, 35))[..., None],
    "linear": lambda x: F.linear(x, like(x, 17, 35), like(x, 17)),
    "baddbmm": lambda x: torch.baddbmm(x[:, 0, :, :20], x[:, 1], x[:, 2].mT, beta=0.3, alpha=0.7),
    "einsum": lambda x: torch.einsum("bhqd,bhkd,d->bqk", x, other(x), like(x, 35)),
    "solve": lambda x: torch.linalg.solve_triangular(
        x[..., :20].float() / 9, x.float(), upper=False, unitriangular=True
    ).contiguous(),
    "attention": lambda x: F.scaled_dot_product_attention(x, other(x), x, like(x, 20, 20)),
    "causal attention": lambda x: F.scaled_dot_product_attention(
        x[:, :, :9], x[:, :2], x[:, 2:4], is_causal=True, enable_gqa=True
    ),
    "more queries than keys": lambda x: F.scaled_dot_product_attention(
        x[:, 0], x[:, 1, :7], x[:, 2, :7, :5], is_causal=True
    ),
    "MultiheadAttention": lambda x: attention(x, need_weights=False)[0],
    "its weights": lambda x: torch.cat(attention(x, attn_mask=values(20, 20) > 1), -1),
    "TransformerEncoder": lambda x: encoder(x)[:, :30],
    "with its norms first": lambda x: encoder(x, norm_first=True, activation="gelu")[:, :30],
    "LSTM": lambda x: filled(lambda: nn.LSTM(35, 9, 2, batch_first=True, bidirectional=True), x)(
        x[:, 0]
    )[0],
    "GRU": lambda x: filled(lambda: nn.GRU(35, 9, batch_first=True), x)(x[:, 0])[0],
    "conv1d": lambda x: F.conv1d(x[:, 0], like(x, 20, 1, 5), padding="same", groups=20),
    "conv2d": lambda x: F.conv2d(x, like(x, 8, 3, 3, 2), like(x, 8), 2, 1, (1, 2), 2),
    "conv3d": lambda x: F.conv3d(x[:, None], like(x, 4, 1, 2, 3, 3)),
    "conv_transpose": lambda x: F.conv_transpose2d(x, like(x, 6, 2, 3, 4), like(x, 4), 2, 1, 1, 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, (3, 4)) + F.adaptive_avg_pool2d(x, 1),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "fold": lambda x: F.fold(F.unfold(x, 3), (20, 35), 3),
    "linear interpolation": lambda x: F.interpolate(x[:, 0], scale_factor=1.7, mode="linear"),
    "bilinear": lambda x: F.interpolate(x, (33, 9), mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, scale_factor=1.3, mode="bicubic"),
    "antialias": lambda x: F.interpolate(x.float(), (7, 50), mode="bicubic", antialias=True),
    "trilinear": lambda x: F.interpolate(x[:, None], (4, 9, 40), mode="trilinear"),
    "nearest": lambda x: F.interpolate(x, scale_factor=1.7),
    "grid_sample": lambda x: F.grid_sample(
        x, values(1, 9, 8, 2).expand(x.size(0), -1, -1, -1).to(x.dtype) / 2, align_corners=False
    ),
}
