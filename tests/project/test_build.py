"""Losing a kernel set or the threads changes no bit, so only these tests would notice."""

import ctypes
import platform
import re
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import run_python

import torch_fakelowp as flp

on_linux = pytest.mark.skipif(platform.system() != "Linux", reason="reads Linux's /proc")

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
NEEDS = {
    "portable": set(),
    "avx2": AVX2,
    "avx_vnni": AVX2 | {"avx_vnni"},
    "avx512bw": AVX512,
    "avx512": AVX512 | {"avx512_vnni"},
    "amx": AVX512 | {"avx512_vnni", "amx_int8"},
    "neon": {"asimd"},
    "neon_dot": {"asimddp"},
    "neon_i8mm": {"asimddp", "i8mm"},
}


@on_linux
def test_every_set_that_the_system_says_the_cpu_can_run_is_available():
    listed = re.search(r"^(?:flags|Features)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    flags = set(listed[1].split())
    expected = [name for name, needs in NEEDS.items() if needs <= flags]
    assert flp.available_isas() == expected


SET_UP_MATRIX_UNIT = """
extern "C" void put(const char* shapes) { asm volatile("ldtilecfg (%0)" : : "r"(shapes)); }
extern "C" void get(char* shapes) { asm volatile("sttilecfg (%0)" : : "r"(shapes)); }
"""


@pytest.mark.skipif("amx" not in flp.available_isas(), reason="needs AMX")
def test_the_matrix_unit_stays_as_another_library_set_it_up(tmp_path):
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "unit.so"]
    subprocess.run(command, input=SET_UP_MATRIX_UNIT, text=True, check=True)
    unit, found = ctypes.CDLL(tmp_path / "unit.so"), ctypes.create_string_buffer(64)
    layer = flp.convert(torch.nn.Linear(64, 32), flp.Int8Config(rotate=True))
    for shapes in (struct.pack("B15xH30xB15x", 1, 64, 5), bytes(64)):
        unit.put(shapes)
        layer(torch.ones(20, 64))
        unit.get(found)
        assert found.raw == shapes


COUNT_NEW_THREADS = """
import os, numpy, torch, torch_fakelowp

ops = torch.ops.fakelowp
x = torch.from_numpy(numpy.ones((512, 512), "float32"))  # ATen would start threads itself
torch.set_num_threads(1)
packed = ops.int8_pack(x)
for threads, call in enumerate(
    [
        lambda: ops.int8_linear(x, packed),
        lambda: ops.int8_pack(x),
        lambda: ops.sparse_pack(x),
        lambda: ops.float_pack(x),
    ],
    start=2,
):
    torch.set_num_threads(threads)
    before = set(os.listdir("/proc/self/task"))
    call()
    print(bool(set(os.listdir("/proc/self/task")) - before))
"""


@on_linux
def test_products_and_packing_start_the_threads_that_torch_allows():
    result = run_python(COUNT_NEW_THREADS)
    assert result.stdout.split() == ["True"] * 4, result.stderr
