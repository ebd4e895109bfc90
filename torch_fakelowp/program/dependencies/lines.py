"""Reads from bytecode which names each line of a function uses."""

import dis
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_GLOBAL = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}


@dataclass
class Line:
    attributes: set[str] = field(default_factory=set)
    chains: list[list[str]] = field(default_factory=list)  # each a global and its attributes
    strings: set[str] = field(default_factory=set)
    imports: list[str] = field(default_factory=list)  # a relative one starts with dots


@lru_cache(maxsize=4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    numbers = {offset: n for start, end, n in code.co_lines() for offset in range(start, end, 2)}
    lines: dict[int | None, Line] = defaultdict(Line)
    level, chain = 0, list[str]()
    for instruction in dis.get_instructions(code):
        line, argument = lines[numbers.get(instruction.offset)], instruction.argval
        # A chain such as `torch.nn.functional.gelu` may go on over several lines.
        if chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(argument)
        elif instruction.opname != "EXTENDED_ARG":
            chain = []
        if instruction.opname in _GLOBAL:
            line.chains.append(chain := [argument])
        elif instruction.opname == "IMPORT_NAME":
            line.imports.append("." * level + argument)
        elif instruction.opcode in dis.hasname:
            line.attributes.add(argument)
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            if isinstance(argument, int):
                level = argument  # the last number before an import
            for x in argument if isinstance(argument, tuple) else [argument]:
                line.strings.update(filter(None, x.split(".")) if isinstance(x, str) else ())
    return lines
