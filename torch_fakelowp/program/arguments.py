"""Takes a call's arguments apart into a program's inputs and a signature.

Any tuple, list, dict or plain object may hold them, as transformers' caches do.
"""

from collections import defaultdict
from functools import lru_cache
from typing import Any

from torch import Tensor

from .containers import CONSTANTS, base_of, contents_of, create, fill
from .dependencies.opaque import has_state_in_c
from .graph import PLAIN_TENSORS, Untraceable
from .numbers import Number

_MOST_ITEMS = 10_000
_INT64 = range(-(2**63), 2**63)


@lru_cache(maxsize=1024)
def _is_opaque(cls: Any) -> bool:
    is_known = cls in CONSTANTS or cls is float or issubclass(cls, Tensor)
    return not is_known and base_of(cls) is None and has_state_in_c(cls)


class Arguments:
    """Calls with the same ``signature`` differ only in ``tensors`` and ``numbers``.

    The numbers are the integer attributes of objects, such as a cache's length. ``others`` has what
    counts only by its identity, such as a function. ``carried`` has the attributes that list
    objects of C code, such as a tokenizer's encodings. A program only passes those on.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[int] = []
        self.containers: list[Any] = []
        self.others: list[Any] = []
        self.carried: list[tuple[str, Any]] = []
        signature: list[Any] = []
        places: dict[int, int] = {}
        queue: list[Any] = [args, kwargs]
        # This runs for every call, so it is one loop that calls no Python function.
        for x in queue:
            cls: Any = type(x)
            if cls in CONSTANTS:
                signature += cls, x
            elif cls is float:
                signature.append(x.hex())
            elif id(x) in places:
                signature.append(places[id(x)])
            elif cls in PLAIN_TENSORS and not x.__dict__:
                places[id(x)] = len(places)
                signature += Tensor, x.dtype, x.ndim, x.requires_grad
                self.tensors.append(x)
            elif (base := base_of(cls)) is None or (base is object and not x.__dict__):
                if isinstance(x, Tensor):
                    raise Untraceable("an argument is no plain tensor")
                signature += object, id(x)
                self.others.append(x)
            else:
                places[id(x)] = len(places)
                self.containers.append(x)
                signature.append(cls)
                if base is tuple or base is list:
                    signature.append(base.__len__(x))
                    queue += base.__iter__(x)
                elif base is not object:
                    signature.append((*base.keys(x),))
                    queue += base.values(x)
                    if cls is defaultdict:
                        queue.append(x.default_factory)
                for name, value in x.__dict__.items() if cls.__dictoffset__ else ():
                    signature.append(name)
                    if type(value) is int and value in _INT64:
                        signature.append(Number)
                        self.numbers.append(value)
                    elif type(value) is list and value and _is_opaque(value[0].__class__):
                        signature.append(list)
                        self.carried.append((name, value))
                    else:
                        queue.append(value)
                if len(queue) > _MOST_ITEMS:
                    raise Untraceable(f"its arguments hold more than {_MOST_ITEMS:,} items")
        self.signature = tuple(signature)

    def with_proxies(self, tensors: list[Any], numbers: list[Any]) -> list[Any]:
        """A copy of each container, which holds these. The first two are args and kwargs."""
        copies = {id(x): proxy for x, proxy in zip(self.tensors, tensors, strict=True)}
        originals, unused = {id(x) for x in self.containers}, iter(numbers)

        def copy_of(x: Any) -> Any:
            if id(x) in originals and id(x) not in copies:
                items = [copy_of(item) for item in x] if isinstance(x, tuple) else []
                copies[id(x)] = create(type(x), items)
            return copies.get(id(x), x)

        for x in self.containers:
            keys, items, names, values = contents_of(x)
            values = [
                next(unused) if type(v) is int and v in _INT64 else copy_of(v) for v in values
            ]
            fill(copy_of(x), keys, [copy_of(item) for item in items], names, values)
        return [copies[id(x)] for x in self.containers]
