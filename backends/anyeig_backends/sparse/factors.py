"""Factorisations of Hermitian matrices by SciPy or PARDISO, and what they will cost.

A factor is the function x → A⁻¹ x on blocks, with the number of negative eigenvalues if it is
known. All are computed in main memory. The route for CuPy has not run on a GPU.
"""

import functools
import importlib.util
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import splu

from anyeig.extend import Array, Backend, Coordinates
from anyeig_backends.cpu import blas
from anyeig_backends.cpu.host import NDArray, has_fast_extra
from anyeig_backends.sparse import orderings
from anyeig_backends.sparse.scipy_sparse import compress

Solve = Callable[[Array], Array]
Factor = tuple[Solve, int | None]

# Fitted roughly on Zen 4, to meshes of 1e4 to 4e4 rows. Only the choice of a route depends on them.
_KERNEL_SECONDS, _LIBRARY_SECONDS = 7e-11, 7e-10  # for one entry and one column of a filter
_COLUMN_SECONDS, _OVERLAP_SECONDS = 5e-8, 1e-10  # for one row of a column, and of a pair of them
_ENTRY_SECONDS = 9e-8  # for one entry of L: to order, to store, and to use in a search
_BAND_ENTRY_SECONDS = 2e-8
_SUPERLU_FLOPS, _PARDISO_FLOPS, _BAND_FLOPS = 8e9, 5e10, 2e10
# Numbers held for each entry of L, doubled for a poor estimate. SuperLU holds L and U with their
# indices, and the kernel reads a copy.
_COPIES, _PARDISO_COPIES = 12, 3
# With fewer operations for each entry of L, PARDISO's ordering takes longer than it saves.
_LEAST_PARDISO_FLOPS = 300
_LEAST_KERNEL_ENTRIES = 100_000  # a smaller factor would never repay importing numba
# A pivot on the diagonal keeps the ordering. It is taken down to this fraction of its column.
_PIVOT_THRESHOLD = 1e-3


@functools.cache
def _has_pardiso() -> bool:
    return importlib.util.find_spec("pypardiso") is not None


class SparseSystem:
    """The sums of multiples of some sparse matrices, whose pattern is analysed once.

    `size` is the bytes of a factor, and `depth` about the steps that cross the graph.
    """

    def __init__(self, backend: Backend, parts: Sequence[Coordinates], has_kernel: bool) -> None:
        self.product_seconds = _KERNEL_SECONDS if has_kernel else _LIBRARY_SECONDS
        self.backend, like = backend, _on_host(backend, parts[0].values[:0])
        pattern = _assembled(backend, [x._replace(values=x.values != 0) for x in parts])
        self.graph = pattern.astype(np.float32)
        self.sweep = orderings.sweep(self.graph)
        entries, flops = self.sweep.fill()
        is_real = like.dtype == np.float64 and backend.name != "cupy"
        self.uses_pardiso = is_real and _has_pardiso() and flops > _LEAST_PARDISO_FLOPS * entries
        rate = _PARDISO_FLOPS if self.uses_pardiso else _SUPERLU_FLOPS
        self.seconds = _ENTRY_SECONDS * entries + flops / rate
        copies = _PARDISO_COPIES if self.uses_pardiso else _COPIES
        self.size, self.depth = int(entries) * like.itemsize * copies, self.sweep.depth

        self.is_slender = False
        if is_real and has_fast_extra() and self._band_seconds(self.sweep.front) < self.seconds:
            self.band_order, self.band_width = orderings.narrowest(self.graph, self.sweep)
            if (seconds := self._band_seconds(self.band_width)) < self.seconds:
                self.is_slender, self.seconds = True, seconds

    def _band_seconds(self, width: float) -> float:
        entries = self.graph.shape[0] * width
        is_suitable = _LEAST_KERNEL_ENTRIES <= entries < self.size / 8
        return entries * (_BAND_ENTRY_SECONDS + width / _BAND_FLOPS) if is_suitable else math.inf

    def price(self, columns: int) -> float:
        """Return the products that take as long as a factor, and a search on so many columns."""
        n = self.graph.shape[0]
        seconds = self.seconds + n * columns * (_COLUMN_SECONDS + columns * _OVERLAP_SECONDS)
        return seconds / (self.product_seconds * (self.graph.nnz + 4 * n))

    def factorize(
        self, sums: Iterable[list[Coordinates]], scale: Array, counts: bool
    ) -> Factor | None:
        """Factorise the first sum that is not exactly singular. Their rows have about unit size.

        The solve is multiplied by `scale` on both sides. With `counts`, the sums are nearly
        definite and the negative eigenvalues are wanted.
        """
        matrices, scale = (_assembled(self.backend, x) for x in sums), _on_host(self.backend, scale)
        first, again = itertools.tee(x for x in matrices if np.diff(x.indptr).all())
        factors = itertools.chain(
            (self._banded(x, scale) for x in (first if counts and self.is_slender else ())),
            (self._general(x, scale, counts) for x in again),
        )
        factor = next(filter(None, factors), None)
        if factor is None or self.backend.name == "cupy":
            return factor
        return _through_host(self.backend, factor[0]), factor[1]

    def _general(self, matrix: Any, scale: NDArray, counts: bool) -> Factor | None:
        if not self.uses_pardiso:
            return self._superlu(matrix, scale, counts)
        from anyeig_backends.sparse.pardiso import factorize

        found = factorize(matrix, counts)
        return found and (_scaled(found[0], scale), found[1])

    def _banded(self, matrix: Any, scale: NDArray) -> Factor | None:
        """On a slender body, LAPACK's banded Cholesky is several times as fast as SuperLU."""
        from anyeig_backends.sparse.substitution import by_band

        n, entries, places = matrix.shape[0], matrix.tocoo(), orderings.inverse(self.band_order)
        rows, columns = places[entries.row], places[entries.col]
        band, is_lower = np.zeros((-(-n // 4) * 4, self.band_width + 3)), rows >= columns
        band[columns[is_lower], (rows - columns)[is_lower]], band[n:, 0] = entries.data[is_lower], 1
        with blas.single_threaded():  # its blocks are so small that threads slow it
            lower, info = linalg.lapack.dpbtrf(band.T, lower=True, overwrite_ab=True)
        return None if info else (by_band(lower.T, self.band_order, scale[:, 0].copy()), 0)

    @functools.cached_property
    def _order(self) -> NDArray:
        """Return the order for a solid, or else one in which minimum degree runs fast."""
        sweep = self.sweep
        is_bulky = sweep.is_solid and not sweep.is_beam
        return orderings.dissect(self.graph, sweep.order) if is_bulky else sweep.order

    def _superlu(self, matrix: Any, scale: NDArray, counts: bool) -> Factor | None:
        # Where many pivots must leave the diagonal, only the default ordering bounds the fill.
        is_symmetric = counts or np.mean(np.abs(matrix.diagonal()) < _PIVOT_THRESHOLD) < 0.1
        order = self._order if is_symmetric else self.sweep.order
        options = {
            "permc_spec": "NATURAL" if self.sweep.is_solid else "MMD_AT_PLUS_A",
            "diag_pivot_thresh": 0.0 if counts else _PIVOT_THRESHOLD,
            "options": {"SymmetricMode": True},
            "relax": 1,  # merging small columns took up to twice as long on surfaces
        }
        try:
            lu = splu(matrix[order].tocsc()[:, order], **(options if is_symmetric else {}))
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            return None
        shows_signs = counts and np.array_equal(lu.perm_r, lu.perm_c)
        negatives = int(np.sum(lu.U.diagonal().real < 0)) if shows_signs else None
        back, solve = orderings.inverse(order), lu.solve
        if self.backend.name == "cupy":
            from cupyx.scipy.sparse.linalg import SuperLU

            solve = SuperLU(lu).solve
            order, back, scale = map(self.backend.xp.asarray, (order, back, scale))
        elif matrix.dtype.kind == "f" and lu.nnz >= _LEAST_KERNEL_ENTRIES and has_fast_extra():
            from anyeig_backends.sparse.substitution import by_superlu

            return by_superlu(lu, order, scale[:, 0].copy()), negatives
        return _scaled(lambda x: solve(x[order])[back], scale), negatives


class DenseSystem:
    """The same for a dense matrix in main memory."""

    def __init__(self, backend: Backend, parts: Sequence[Array]) -> None:
        self.backend, like = backend, parts[0]
        self.n, self.size, self.depth = like.shape[-1], 2 * _on_host(backend, like).nbytes, 1

    def price(self, columns: int) -> float:
        return self.n / 2 + 2 * columns

    def factorize(self, sums: Iterable[list[Array]], scale: Array, counts: bool) -> Factor | None:
        return next(filter(None, (self._lu(parts, scale, counts) for parts in sums)), None)

    def _lu(self, parts: list[Array], scale: Array, counts: bool) -> Factor | None:
        matrix, negatives = _on_host(self.backend, sum(parts)), None
        if counts:
            # Only this factorisation shows the signs, in blocks of order 1 and 2 on a diagonal.
            name = "hetrf" if matrix.dtype.kind == "c" else "sytrf"
            factor, query = linalg.get_lapack_funcs((name, name + "_lwork"), (matrix,))
            packed, pivots, _ = factor(matrix, lwork=int(query(len(matrix))[0].real))
            negatives = int(np.sum(packed.diagonal().real[pivots > 0] < 0) + np.sum(pivots < 0) / 2)
        with warnings.catch_warnings(action="ignore", category=linalg.LinAlgWarning):
            lu = linalg.lu_factor(matrix, check_finite=False)
        if not lu[0].diagonal().all():
            return None
        solve = functools.partial(linalg.lu_solve, lu, check_finite=False)
        return _scaled(_through_host(self.backend, solve), scale), negatives


def _scaled(solve: Solve, scale: Array) -> Solve:
    return lambda x: scale * solve(scale * x)


def _assembled(backend: Backend, parts: Sequence[Coordinates]) -> Any:
    """Add two or more matrices in CSR form, which drops their explicit zeros."""
    matrices = []
    for part in parts:
        rows, columns, values = (_on_host(backend, x) for x in part[:3])
        matrices.append(compress(Coordinates(rows, columns, values, part.shape), merges=False))
    return sum(matrices[1:], start=matrices[0])


def _on_host(backend: Any, x: Array) -> NDArray:
    if backend.name == "cupy":
        return x.get()
    return np.asarray(x) if backend.name == "jax" else backend.to_numpy(x)


def _through_host(backend: Any, solve: Solve) -> Solve:
    if backend.name == "numpy":
        return solve
    return lambda x: backend.xp.asarray(solve(_on_host(backend, x)), device=x.device)
