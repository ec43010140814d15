"""Checks of constructor arguments and of the version of a pickle."""

import math
from numbers import Real
from typing import Any

# Raise this when a `__getstate__` changes, and keep reading every earlier version.
STATE_VERSION = 1


def check_version(state: dict[str, Any]) -> None:
    if state["version"] > STATE_VERSION:
        raise ValueError(
            f"this pickle has state version {state['version']}, but this release of anyeig reads "
            f"up to version {STATE_VERSION}. Upgrade anyeig."
        )


def as_positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number; got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite; got {value!r}")
    return float(value)
