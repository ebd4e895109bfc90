"""Measures the peak memory of optimizing and of loading, each in a fresh process. Linux only.

The pages of a mapped file count as resident, though the system can drop them at any time. So it
also gives the peak without them, which it samples.
"""

import argparse
import gc
import multiprocessing
import re
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import torch_fakelowp as flp
from torch_fakelowp.display.tables import format_bytes, format_table
from torch_fakelowp.hf import QuantizationConfig


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def growth_during(work: Callable[[], object]) -> tuple[int, int]:
    """Of all resident memory, and of the part that no file backs."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, samples, is_done = resident("VmRSS"), [resident("RssAnon")], threading.Event()

    def sample() -> None:
        while not is_done.wait(0.001):
            samples.append(resident("RssAnon"))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        work()
    finally:
        is_done.set()
        sampler.join()
    return resident("VmHWM") - before, max(samples) - samples[0]


def on_meta(name: str) -> torch.nn.Module:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))


def optimizing_in_place(name: str, folder: Path) -> tuple[int, int]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.sum()  # a mapped file is not resident until it is read
    growth = growth_during(partial(flp.optimize, model, inplace=True))
    flp.save(model, folder / "file")
    model.save_pretrained(folder)
    return growth


def loading_the_file(name: str, folder: Path) -> tuple[int, int]:
    return growth_during(partial(flp.load, on_meta(name), folder / "file"))


def loading_the_folder(name: str, folder: Path) -> tuple[int, int]:
    on_meta(name)  # for the imports
    return growth_during(partial(AutoModelForCausalLM.from_pretrained, folder))


def optimizing_while_loading(name: str, folder: Path) -> tuple[int, int]:
    on_meta(name)
    options = {"dtype": torch.float32, "quantization_config": QuantizationConfig(bits=8)}
    return growth_during(partial(AutoModelForCausalLM.from_pretrained, name, **options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    rows = [["", "peak growth", "without mapped files"]]
    with tempfile.TemporaryDirectory() as folder:
        for measure in (
            optimizing_in_place,
            loading_the_file,
            loading_the_folder,
            optimizing_while_loading,
        ):
            context = multiprocessing.get_context("spawn")
            with context.Pool(1, transformers.logging.disable_progress_bar) as pool:
                peaks = pool.apply(measure, (name, Path(folder)))
                pool.close()
                pool.join()
            size = (Path(folder) / "file").stat().st_size
            cells = [f"{format_bytes(peak)}, {peak / size:.2f}x" for peak in peaks]
            rows.append([measure.__name__.replace("_", " "), *cells])
    print(f"The file has {format_bytes(size)}.\n{format_table(rows, '<>>')}")


if __name__ == "__main__":
    main()
