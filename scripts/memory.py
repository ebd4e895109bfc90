"""Measures the peak resident memory of convert and of load, each in a fresh process. Linux only."""

import argparse
import gc
import multiprocessing
import re
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_fakelowp as flp
from torch_fakelowp.display.tables import format_bytes


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def start_measuring() -> int:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    return resident("VmRSS")


def measure_convert(name: str, path: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.sum()  # a mapped file is not resident until it is read
    sizes = {layer.name: layer.nbytes for layer in flp.summary(model).layers}
    before = start_measuring()
    flp.convert(model, inplace=True)
    growth = resident("VmHWM") - before
    largest = max(sizes[layer.name] for layer in flp.summary(model).layers if layer.converted)
    print(
        f"convert in place: {format_bytes(growth)} above the float model; its largest layer is "
        f"{format_bytes(max(sizes.values()))}, and the largest converted {format_bytes(largest)}"
    )
    flp.save(model, path)


def measure_load(name: str, path: Path) -> None:
    with torch.device("meta"):
        architecture = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    before = start_measuring()
    flp.load(architecture, path)
    growth, size = resident("VmHWM") - before, path.stat().st_size
    print(f"load: {format_bytes(growth)}, {growth / size:.2f}x the file's {format_bytes(size)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    with tempfile.TemporaryDirectory() as folder:
        for measure in (measure_convert, measure_load):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(measure, (name, Path(folder) / "model.safetensors"))


if __name__ == "__main__":
    main()
