import re

import pytest
import torch
from argument_fuzzer import NOT_FUZZED, fuzz, record_calls


@pytest.mark.filterwarnings("ignore")
def test_it_reaches_every_operator_and_none_crashes():
    calls = record_calls()
    schemas = torch._C._jit_get_all_schemas()
    names = {schema.name for schema in schemas if re.match("fakelowp::(?!_exact_)", schema.name)}
    assert {name.partition("::")[2] for name in names} - {op._opname for op in calls} == NOT_FUZZED
    outcomes = fuzz(calls, seed=0, count=3000)
    assert min(outcomes["answered"], outcomes["refused"]) > 500
