"""Every call that a release accepted is still accepted, with the same defaults."""

import json

import pytest
import torch
from helpers import DATA
from object_fixtures import parameters_of, public_callables

FOLDER = DATA / "format_v1"
SCHEMAS = (FOLDER / "schemas.txt").read_text().splitlines()
SIGNATURES = dict(map(json.loads, (FOLDER / "signatures.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("text", SCHEMAS, ids=lambda text: text.partition("(")[0])
def test_operators(text):
    released = torch._C.parse_schema(text)
    current = torch._C._get_schema(released.name, released.overload_name)
    assert current.is_backward_compatible_with(released)
    defaults = {argument.name: argument.default_value for argument in current.arguments}
    assert all(defaults[argument.name] == argument.default_value for argument in released.arguments)


@pytest.mark.parametrize("name", SIGNATURES)
def test_functions(name):
    released, current = SIGNATURES[name], parameters_of(public_callables()[name])
    by_position = [parameter for parameter in released if "POSITIONAL" in parameter[1]]
    assert current[: len(by_position)] == by_position
    assert all(parameter in current for parameter in released)
    assert all(parameter[2] is not None for parameter in current if parameter not in released)
