"""The values that options may take, and their checks."""

import math
from typing import Any, Literal, TypeAlias

OnError: TypeAlias = Literal["raise", "nan"]
Scheme: TypeAlias = Literal["chol", "lowd", "stable"]
Broadening: TypeAlias = Literal["cond", "lorn", "split", None]


def check_choice(name: str, value: object, choices: Any) -> None:
    """Raise ValueError unless an option has one of the values of a `Literal`."""
    if value not in choices.__args__:
        listed = ", ".join(map(repr, choices.__args__))
        raise ValueError(f"{name} must be one of {listed}; got {value!r}")


def whole_number(name: str, value: Any, least: int, n: float = math.inf) -> int:
    """Return an integer of any type that is from `least` to `n`, as an int."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number; got {value!r}")
    if not least <= value.__index__() <= n:
        allowed = f"at least {least}" if n == math.inf else f"from {least} to n = {n}"
        raise ValueError(f"{name} must be {allowed}; got {value}")
    return int(value)
