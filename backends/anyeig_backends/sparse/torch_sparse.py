"""torch's sparse layouts."""

import warnings
from collections.abc import Callable

import torch

from anyeig.extend import Array, Coordinates


def recognise(x: torch.Tensor) -> torch.Tensor | Coordinates:
    if x.layout == torch.strided:
        return x
    if x.ndim != 2 or x.dense_dim():
        raise ValueError(f"a sparse tensor must have two sparse axes; got shape {tuple(x.shape)}")
    if x.layout == torch.sparse_csr:
        # Its values are differentiable as they are, and not through a conversion.
        rows = torch.repeat_interleave(x.crow_indices().diff().long())
        values = x.values().clone() if x.is_complex() else x.values()  # the view has no conj
        return Coordinates(rows, x.col_indices().long(), values, tuple(x.shape))
    x = x.to_sparse_coo().coalesce()
    rows, columns = x.indices()
    return Coordinates(rows, columns, x.values(), tuple(x.shape))


def compress(matrix: Coordinates, merges: bool = True) -> torch.Tensor:
    places, values = torch.stack([matrix.rows, matrix.columns]), matrix.values.resolve_conj()
    with warnings.catch_warnings():
        # torch 2.11 warns that checks are off by default even where they are turned off by name.
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
        entries = torch.sparse_coo_tensor(
            places, values, matrix.shape, device=values.device, check_invariants=False
        )
        return entries.coalesce().to_sparse_csr()


def differentiable_product(matrix: Coordinates) -> Callable[[Array], Array]:
    """Multiply entry by entry: the backward pass of torch's own product is dense."""

    def product(x: Array) -> Array:
        terms = matrix.values[:, None] * x[matrix.columns]
        return torch.zeros_like(x).index_add(0, matrix.rows, terms)

    return product


def to_dense(matrix: Coordinates) -> Array:
    zeros = matrix.values.new_zeros(matrix.shape)
    return zeros.index_put((matrix.rows, matrix.columns), matrix.values, accumulate=True)


def gram(matrix: Coordinates) -> Array:
    x = compress(matrix).to_sparse_coo()  # a product of two in CSR needs MKL
    return torch.sparse.mm(x, x.t().conj()).to_dense()


def csr_arrays(compressed: torch.Tensor) -> tuple[Array, Array, Array]:
    return compressed.crow_indices(), compressed.col_indices(), compressed.values()
