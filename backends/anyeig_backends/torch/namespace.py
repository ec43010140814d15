"""array-api-compat's torch namespace, with the functions replaced that vmap cannot batch, that
dynamo cannot trace, or that are slow."""

import builtins
from typing import Any

import array_api_compat.torch as compat
import torch
from array_api_compat.torch import *  # noqa: F403

from anyeig.extend import batch_shape

conj = torch.conj
moveaxis = torch.movedim
sign = torch.sgn
__array_namespace_info__ = compat.__array_namespace_info__  # the star of 1.12 leaves it out


def matrix_transpose(x: torch.Tensor, /) -> torch.Tensor:
    return x.mT


def broadcast_to(x: torch.Tensor, /, shape: tuple[int, ...]) -> torch.Tensor:
    return x.expand(shape)


def broadcast_arrays(*arrays: torch.Tensor) -> list[torch.Tensor]:
    shape = batch_shape(**{f"array {i}": x.shape for i, x in enumerate(arrays)})
    return [x.expand(shape) for x in arrays]


def argsort(x: torch.Tensor, /, *, axis: int = -1, stable: bool = True, **options: Any) -> Any:
    return torch.argsort(x, dim=axis, stable=stable, **options)  # 1.12 is unstable by default


def clip(x: torch.Tensor, /, min: Any = None, max: Any = None) -> torch.Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


def cumulative_sum(x: torch.Tensor, /, *, axis: int = -1, **options: Any) -> torch.Tensor:
    return compat.cumulative_sum(x, axis=axis, **options) if options else x.cumsum(axis)


def sum(x: torch.Tensor, /, *, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
    # torch spends 30 ns on each row that is shorter than a SIMD register.
    if axis == -1 and not options and x.is_cpu and x.is_floating_point() and 1 < x.shape[-1] < 8:
        first, *others = x.unbind(-1)
        total = builtins.sum(others, start=first)
        return total[..., None] if keepdims else total
    return compat.sum(x, axis=axis, keepdims=keepdims, **options)
