"""Seeded random numbers. NumPy draws them, so every library gets the same ones."""

import math
from typing import Any, TypeAlias

import numpy as np

from anyeig._base.backend import Array, device
from anyeig._base.matrix import is_complex

Generator: TypeAlias = "np.random.Generator"  # quoted: NumPy loads `random` on first use


def generator(seed: int | list[int]) -> Generator:
    return np.random.default_rng(seed)


def normal(xp: Any, rng: Generator, shape: tuple[int, ...], like: Array) -> Array:
    """Return standard normal entries."""
    x: Array = rng.standard_normal(shape)
    if is_complex(xp, like):
        x = (x + 1j * rng.standard_normal(shape)) / math.sqrt(2)
    if xp.finfo(like.dtype).bits == 32:  # some devices have no double precision
        x = x.astype(np.complex64 if is_complex(xp, like) else np.float32)
    return xp.asarray(x, dtype=like.dtype, device=device(like))
