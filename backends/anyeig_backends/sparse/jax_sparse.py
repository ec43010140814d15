"""JAX's BCOO and BCSR matrices."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO, BCSR

from anyeig.extend import Array, Coordinates
from anyeig_backends.sparse import scipy_sparse


def recognise(x: Any) -> Any:
    if not isinstance(x, BCOO | BCSR):
        return x
    if x.ndim != 2 or x.n_batch or x.n_dense:
        raise ValueError(
            f"a {type(x).__name__} matrix must have two axes, both sparse; got shape {x.shape} "
            f"with n_batch={x.n_batch} and n_dense={x.n_dense}"
        )
    x = x.to_bcoo() if isinstance(x, BCSR) else x
    (height, width), (rows, columns) = x.shape, x.indices.astype(int).T
    # JAX pads with entries that lie outside the matrix. They become zeros inside it.
    values = jnp.where((rows < height) & (columns < width), x.data, jnp.zeros_like(x.data))
    return Coordinates(rows % height, columns % width, values, x.shape)


def compress(matrix: Coordinates, merges: bool = True) -> Any:
    places = jnp.stack([matrix.rows, matrix.columns], axis=1)
    entries = BCOO((matrix.values, places), shape=matrix.shape)
    return entries.sum_duplicates(remove_zeros=False) if merges else entries


def differentiable_product(matrix: Coordinates) -> Callable[[Array], Array]:
    return compress(matrix, merges=False).__matmul__


def to_dense(matrix: Coordinates) -> Array:
    return compress(matrix, merges=False).todense()


def gram(matrix: Coordinates) -> Array:
    """Ask SciPy: JAX's product of two sparse matrices pairs each entry with every other."""
    rows, columns, values = map(np.asarray, matrix[:3])
    dense = scipy_sparse.gram(Coordinates(rows, columns, values, matrix.shape))
    return jnp.asarray(dense, device=matrix.values.device)
