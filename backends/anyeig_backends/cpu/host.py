"""What the CPU routes need from an adapter, and how they see its arrays."""

import functools
import importlib.util
import math
from typing import Any, Protocol, TypeAlias

import numpy as np

from anyeig.extend import Array, Backend
from anyeig_backends.cpu.threads import Team

NDArray: TypeAlias = np.ndarray[Any, Any]


class Host(Backend, Protocol):
    """A backend whose arrays NumPy can view without a copy."""

    def to_numpy(self, x: Array) -> NDArray: ...

    def from_numpy(self, x: NDArray) -> Array: ...

    def team(self) -> Team: ...


@functools.cache
def has_fast_extra() -> bool:
    """Tell whether the `fast` extra is installed, without importing it."""
    return all(map(importlib.util.find_spec, ("numba", "scipy", "threadpoolctl")))


@functools.cache
def kernels(name: str) -> Any:
    """Return a module of `cpu.kernels`. The first call imports numba."""
    return importlib.import_module(f"anyeig_backends.cpu.kernels.{name}")


def flatten(x: NDArray, batch: tuple[int, ...]) -> NDArray:
    """Merge the batch axes into one: of length 1 if `x` is shared, and else the whole batch."""
    core = x.shape[len(batch) :]
    if math.prod(x.shape[: len(batch)]) == 1:
        return x.reshape(1, *core)
    if x.shape[: len(batch)] != batch:
        x = np.broadcast_to(x, (*batch, *core))
    return x.reshape(-1, *core)


def as_input(x: NDArray) -> NDArray:
    """Give an array the one layout that kernels are compiled for, copying only if it must."""
    x = x.view() if x.flags.c_contiguous and x.flags.aligned else x.copy()
    x.flags.writeable = False
    return x
