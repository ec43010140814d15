"""A Dask matrix, which stays in its chunks: only narrow NumPy blocks travel."""

from typing import Any

import numpy as np

from anyeig._krylov.operators import Operator

# Each product loads or recomputes every chunk, which costs far more than a few more columns.
_BLOCK_SIZE = 32


def recognise(x: Any) -> Operator:
    if x.ndim != 2 or x.shape[0] != x.shape[1]:
        raise ValueError(
            f"a Dask matrix must be square, unbatched and of known shape; got shape {x.shape}"
        )
    like = np.zeros((), dtype=x.dtype)
    return Operator(lambda v: (x @ v).compute(), x.shape[0], like=like, block_size=_BLOCK_SIZE)
