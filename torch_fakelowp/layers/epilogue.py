"""What a layer does to its product after adding the bias."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Epilogue:
    """Stored beside a layer's config. `to_dict` must leave out a later field that is not in use."""

    relu: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {"relu": self.relu}

    @classmethod
    def take_from(cls, stored: dict[str, Any]) -> "Epilogue":
        """Removes its own keys from ``stored``."""
        relu = stored.pop("relu", False)
        if not isinstance(relu, bool):
            raise ValueError(f"relu is {relu!r}, expected true or false")
        return cls(relu)

    def apply(self, y: Tensor) -> Tensor:
        """The same in plain torch, for a float layer's output."""
        return y.relu() if self.relu else y
