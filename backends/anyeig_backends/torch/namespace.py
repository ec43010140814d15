"""array-api-compat's torch namespace, with the functions replaced that vmap cannot batch."""

import torch
from array_api_compat.torch import *  # noqa: F403

from anyeig._inputs import batch_shape

conj = torch.conj
sign = torch.sgn


def matrix_transpose(x: torch.Tensor, /) -> torch.Tensor:
    return x.mT


def broadcast_to(x: torch.Tensor, /, shape: tuple[int, ...]) -> torch.Tensor:
    return x.expand(shape)


def broadcast_arrays(*arrays: torch.Tensor) -> list[torch.Tensor]:
    shape = batch_shape(**{f"array {i}": x.shape for i, x in enumerate(arrays)})
    return [x.expand(shape) for x in arrays]
