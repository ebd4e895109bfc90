"""Reads from bytecode which names each line of a function uses."""

import dis
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

_GLOBAL = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}


@dataclass
class Line:
    # Strings count too, since they may be given to getattr.
    attributes: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    imports: list[str] = field(default_factory=list)  # a relative one starts with dots


@lru_cache(maxsize=4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    numbers = {offset: n for start, end, n in code.co_lines() for offset in range(start, end, 2)}
    lines: dict[int | None, Line] = defaultdict(Line)
    level, chain = 0, None
    for instruction in dis.get_instructions(code):
        line, argument = lines[numbers.get(instruction.offset)], instruction.argval
        # A chain such as `torch.nn.functional.gelu` may go on over several lines.
        if chain is not None and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.attributes.add(argument)
        elif instruction.opname != "EXTENDED_ARG":
            chain = line if instruction.opname in _GLOBAL else None
        if instruction.opname in _GLOBAL:
            line.globals.add(argument)
        elif instruction.opname == "IMPORT_NAME":
            line.imports.append("." * level + argument)
        elif instruction.opcode in dis.hasname:
            line.attributes.add(argument)
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            if isinstance(argument, int):
                level = argument  # the last number before an import
            elif isinstance(argument, str):
                line.attributes.add(argument)
    return lines
