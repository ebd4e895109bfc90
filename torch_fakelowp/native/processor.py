"""Says what a measurement ran on."""

import platform
import re
from pathlib import Path

import torch

from .library import isa


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text(), re.M)) if info.exists() else {}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines often give no more than the brand.
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


def machine_summary() -> str:
    return f"CPU: {cpu_name()}; kernels: {isa()}; threads: {torch.get_num_threads()}"
