"""Compares torch.matmul and torch._scaled_mm on a CUDA GPU with our emulation of it.

Prints the share of outputs with equal bits. We model the instruction, so a library kernel that
splits K, or that does not use tensor cores, will differ.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial

import torch
from torch import Tensor

import torch_fakelowp as flp
from torch_fakelowp.display.tables import format_table

SHAPES = [(64, 32, 64), (128, 256, 128), (256, 1024, 256), (512, 4096, 512)]
GPUS_BY_CAPABILITY = {
    (7, 0): "V100",
    (8, 0): "A100",
    (8, 6): "A2",
    (8, 9): "Ada",
    (9, 0): "H100",
    (10, 0): "B200",
}


@dataclass(frozen=True)
class Check:
    call: str
    multiply: Callable[[Tensor, Tensor], Tensor]
    dtype: torch.dtype
    inputs: str
    accumulate: str = "fp32"
    promote: int = 0


def matmul(a: Tensor, b: Tensor, fp16_sums: bool = False) -> Tensor:
    flags = torch.backends.cuda.matmul
    flags.allow_tf32 = True
    flags.allow_fp16_reduced_precision_reduction = fp16_sums
    flags.allow_bf16_reduced_precision_reduction = False
    flags.allow_fp16_accumulation = fp16_sums
    return torch.matmul(a, b)


def scaled_mm(a: Tensor, b: Tensor, fast: bool) -> Tensor:
    one = torch.ones((), device=a.device)
    return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=fast)


CHECKS = [
    Check("matmul", matmul, torch.float16, "fp16"),
    Check("matmul", partial(matmul, fp16_sums=True), torch.float16, "fp16", "fp16"),
    Check("matmul", matmul, torch.bfloat16, "bf16"),
    Check("matmul", matmul, torch.float32, "tf32"),
    Check("_scaled_mm, fast", partial(scaled_mm, fast=True), torch.float8_e4m3fn, "e4m3"),
    Check("_scaled_mm", partial(scaled_mm, fast=False), torch.float8_e4m3fn, "e4m3", promote=128),
]


def equal_shares(check: Check, gpu: str, device: str) -> Iterator[str]:
    try:
        config = flp.TensorCoreConfig(gpu, check.inputs, check.accumulate, check.promote)
    except ValueError:
        yield from ["not modelled"] * len(SHAPES)
        return
    for m, k, n in SHAPES:
        # Through float16, so that it cannot matter how the library rounds float32 to tf32.
        a, w = (torch.randn(rows, k).half().to(check.dtype) for rows in (m, n))
        theirs = check.multiply(a.to(device), w.to(device).t()).cpu()
        ours = torch.ops.fakelowp.tensor_core_matmul(a.float(), w.float().t(), **asdict(config))
        yield f"{(ours.to(theirs.dtype) == theirs).float().mean():.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", help="the GPU to emulate; by default, the one that is found")
    parser.add_argument("--device", default="cuda", help="cpu tries the script out without a GPU")
    arguments = parser.parse_args()
    gpu, name = arguments.gpu or "H100", "the CPU"
    if arguments.device != "cpu":
        if not torch.cuda.is_available():
            raise SystemExit("check_gpu.py needs a CUDA GPU, and a build of torch that can use it")
        name = torch.cuda.get_device_name(arguments.device)
        gpu = arguments.gpu or GPUS_BY_CAPABILITY.get(
            torch.cuda.get_device_capability(arguments.device)
        )
        if gpu is None:
            raise SystemExit(f"there is no model of {name}; choose the nearest with --gpu")
    torch.manual_seed(0)
    rows = [["call", "inputs", "sums", *("x".join(map(str, shape)) for shape in SHAPES)]]
    rows += [
        [c.call, c.inputs, c.accumulate, *equal_shares(c, gpu, arguments.device)] for c in CHECKS
    ]
    print(
        f"{name} against our {gpu}, by M x K x N\n{format_table(rows, '<<<' + '>' * len(SHAPES))}"
    )


if __name__ == "__main__":
    main()
