"""Stored scripts and exported programs call the operators as they were released."""

import pytest
import torch
from helpers import DATA

FOLDER = DATA / "format_v1"
SCHEMAS = (FOLDER / "schemas.txt").read_text().splitlines()


@pytest.mark.parametrize("text", SCHEMAS, ids=lambda text: text.partition("(")[0])
def test_operators(text):
    released = torch._C.parse_schema(text)
    current = torch._C._get_schema(released.name, released.overload_name)
    assert current.is_backward_compatible_with(released)
    defaults = {argument.name: argument.default_value for argument in current.arguments}
    assert all(defaults[argument.name] == argument.default_value for argument in released.arguments)
