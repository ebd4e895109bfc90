"""The released names. Programs are written against them: add, but never change or remove."""

import inspect
import shutil

import torch
from expecttest import assert_expected_inline
from helpers import ROOT, run_python

import torch_fakelowp as flp

PUBLIC = {name: getattr(flp, name) for name in flp.__all__ if name != "__version__"}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])


def test_operator_schemas():
    schemas = sorted(
        str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("fakelowp::")
    )
    assert_expected_inline("\n".join(schemas).replace("fakelowp::", ""), """""")


def test_signatures():
    description = type(flp.describe(flp.Int8Linear(1, 1).packed))
    methods = [flp.Int8Linear.from_float, flp.Int8Linear.to_float, flp.Fp16Config.caffe2]
    methods += [flp.MultiheadAttention.forward, description.offset, description.tiles]
    methods += [flp.report.Report.to_json, flp.report.Report.plot]
    lines = [f"{item.__qualname__}{signature(item)}" for item in (*PUBLIC.values(), *methods)]
    assert_expected_inline("\n".join(lines), """""")


def test_every_public_name_has_a_docstring_and_is_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text()
    for name, item in PUBLIC.items():
        assert item.__doc__, name
        assert f"`{name}" in manual, name


def test_import_is_silent():
    code = "import warnings, torch; warnings.simplefilter('error'); import torch_fakelowp"
    result = run_python(code)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_another_torch_gets_an_import_error_before_the_library_is_loaded(tmp_path):
    package = shutil.copytree(flp.__path__[0], tmp_path / "torch_fakelowp")
    (package / "built_for_torch.txt").write_text("2.5.0+cpu")
    (package / "_C.abi3.so").write_bytes(b"loading this would fail in another way")
    result = run_python(
        "import sys; sys.path.insert(0, sys.argv[1]); import torch_fakelowp", tmp_path
    )
    assert "ImportError: torch_fakelowp was built for torch 2.5.0+cpu, but this is" in result.stderr
    assert "-m pip install --force-reinstall --no-deps" in result.stderr
