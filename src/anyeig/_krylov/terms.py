"""A matrix as the sum of a dense part, a sparse part and any number of operators."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from anyeig._base.backend import Array, Backend, device, products
from anyeig._base.errors import Status, own_index
from anyeig._base.matrix import adjoint, diagonal, total, widest_dtype
from anyeig._dense.symmetry import Asymmetry, asymmetry_tolerance, clean, is_plain
from anyeig._krylov.operators import Coordinates, Product

# A dense matrix is read once for half a cache line of each row of a block.
_PANEL_BITS = 256
# One that stays in the cache costs by the column, unless it is so small that each step's Python
# costs more. Timed on Wigner and covariance matrices of orders 500 and 1000.
_SMALL_ORDER, _CACHED_ORDER = 700, 1400


@dataclass(frozen=True, eq=False)
class Terms:
    """One matrix, or a stack if the dense part has batch axes. Parts have the dtype of `like`."""

    backend: Backend
    n: int
    like: Array
    dense: Array | None = None
    sparse: Coordinates | None = None
    operators: tuple[Product, ...] = ()
    operator_block_size: int = 1
    is_hermitian: bool = False  # known to be, so that one triangle tells all
    operator_diagonal: Array | None = None  # a column, as users gave it: good only for steering

    @property
    def batch(self) -> tuple[int, ...]:
        return () if self.dense is None else tuple(self.dense.shape[:-2])

    @property
    def is_sparse(self) -> bool:
        return self.dense is None and not self.operators

    @property
    def sparse_values(self) -> Array | None:
        return self.sparse and self.sparse.values

    @property
    def block_size(self) -> int:
        """How many columns are multiplied for about the price of one."""
        if self.operators:
            return self.operator_block_size
        if self.dense is None:
            return 1
        if self.n < _CACHED_ORDER:
            return 4 if self.n < _SMALL_ORDER else 2
        return _PANEL_BITS // self.backend.xp.finfo(self.like.dtype).bits

    @functools.cached_property
    def product(self) -> Product:
        """The function x → A x of a single matrix."""
        parts = list(self.operators)
        if self.dense is not None:
            parts.append(products().dense_product(self.backend, self.dense, self.is_hermitian))
        if self.sparse is not None:
            parts.append(products().sparse_product(self.backend, self.sparse))
        if not parts:
            return self.backend.xp.zeros_like
        return parts[0] if len(parts) == 1 else lambda x: total(*(part(x) for part in parts))

    def to_dense(self) -> Array:
        parts = [self.dense]
        if self.sparse is not None:
            parts.append(products().to_dense(self.backend, self.sparse))
        if self.operators:
            eye = self.backend.xp.eye(self.n, dtype=self.like.dtype, device=device(self.like))
            parts += [operator(eye) for operator in self.operators]
        return total(*parts)

    def densified(self) -> "Terms":
        return Terms(self.backend, self.n, self.like, self.to_dense())

    def row_sums(self) -> Array:
        ones = self.backend.xp.ones((self.n, 1), dtype=self.like.dtype, device=device(self.like))
        return self.product(ones)

    def diagonal(self) -> Array | None:
        """Return the diagonal as a real column, unless an operator hides it."""
        return self._diagonal

    @functools.cached_property
    def _diagonal(self) -> Array | None:
        if self.operators:
            return None
        xp = self.backend.xp
        parts = [] if self.dense is None else [diagonal(xp, self.dense)[:, None]]
        if self.sparse is not None:
            parts.append(xp.real(products().diagonal(self.backend, self.sparse))[:, None])
        return total(*parts)

    def is_diagonal(self) -> bool:
        xp, dense, sparse = self.backend.xp, self.dense, self.sparse
        if self.operators or (
            sparse and xp.any((sparse.rows != sparse.columns) & (sparse.values != 0))
        ):
            return False
        return dense is None or bool(
            xp.count_nonzero(dense) == xp.count_nonzero(diagonal(xp, dense))
        )

    def lower_bound(self) -> float:
        """Return Gershgorin's bound on the eigenvalues of a stored matrix."""
        xp, middle = self.backend.xp, self.diagonal()
        radii = xp.real(self.map(xp.abs).row_sums()) - xp.abs(middle)
        return float(xp.min(middle - radii))

    def scaled(self, scale: Array) -> "Terms":
        """Return D A D, for the real column that is the diagonal of D."""
        xp, hint = self.backend.xp, self.operator_diagonal
        return replace(
            self,
            dense=None if self.dense is None else scale * self.dense * xp.matrix_transpose(scale),
            sparse=self.sparse and self.sparse.scaled(xp, scale),
            operators=tuple(_between(scale, operator) for operator in self.operators),
            operator_diagonal=None if hint is None else scale * hint * scale,
        )

    def at(self, index: tuple[int, ...]) -> "Terms":
        """Return one matrix of a batch to which this stack broadcasts."""
        return replace(self, dense=entry_at(self.dense, index)) if self.batch else self

    def map(self, f: Callable[[Array], Array]) -> "Terms":
        """Apply a linear elementwise function, such as a scaling or a cast, to the matrix."""
        return Terms(
            self.backend,
            self.n,
            f(self.like[None, ...])[0, ...],  # without an axis, NumPy 1 would widen it
            None if self.dense is None else f(self.dense),
            None if self.sparse is None else self.sparse._replace(values=f(self.sparse.values)),
            tuple(_composed(f, operator) for operator in self.operators),
            self.operator_block_size,
            self.is_hermitian,
            None if self.operator_diagonal is None else f(self.operator_diagonal),
        )

    def widened(self) -> "Terms":
        """Return the matrix in the widest precision of its device, unless an operator forbids."""
        xp = self.backend.xp
        dtype = widest_dtype(xp, self.like)
        is_fixed = self.operators or dtype == self.like.dtype
        return self if is_fixed else self.map(lambda x: xp.astype(x, dtype))

    def plus(self, other: "Terms") -> "Terms":
        """Add the stored parts of another matrix. Sparse entries at one place become one."""
        sparse = self.sparse or other.sparse
        if self.sparse and other.sparse:
            sparse = self.sparse.plus(self.backend.xp, other.sparse)
        if other.sparse and sparse:
            sparse = products().merged(self.backend, sparse)
        return replace(self, dense=total(self.dense, other.dense), sparse=sparse)

    def symmetrized(self, sign: int = 1) -> "Terms":
        """Replace the stored parts by their Hermitian part, or with sign −1 their skew part."""
        xp, half = self.backend.xp, replace(self, operators=()).map(lambda x: x / 2)
        other = half.map(lambda x: sign * x)
        dense = None if half.dense is None else half.dense + adjoint(xp, other.dense)
        sparse = half.sparse and other.sparse and half.sparse.plus(xp, other.sparse.adjoint(xp))
        return replace(self, dense=dense, sparse=sparse)


def entry_at(x: Array, index: tuple[int, ...]) -> Array:
    """Return the matrix of a stack that broadcasts to a batch index."""
    return x[(*own_index(tuple(x.shape[:-2]), index), ...)]


def is_asymmetric(terms: Terms, input_eps: float) -> bool:
    """Judge the finite stored parts by the rule of `anyeig._dense.symmetry`."""
    backend, xp = terms.backend, terms.backend.xp
    stored, tolerance = replace(terms, operators=()), asymmetry_tolerance(input_eps, False) or 0.0
    if stored.dense is not None:
        return int(clean(backend, stored.to_dense(), None, tolerance)[1]) != Status.OK
    if stored.sparse is None:
        return False
    moduli, skew = _moduli(stored), _moduli(stored.symmetrized(-1).map(lambda x: 2 * x))
    rows = moduli.row_sums()  # the sums stand in for the largest entries
    if not xp.any(is_plain(xp, skew.row_sums(), rows, xp.max(rows))):
        return False
    one_sided = _moduli(moduli.map(xp.sign).symmetrized(-1))
    whole = Asymmetry(
        *(xp.linalg.vector_norm(x.sparse_values / xp.max(rows)) for x in (skew, moduli)),
        *(xp.count_nonzero(x.sparse_values) for x in (skew, one_sided)),
    )
    return not whole.is_rounding(tolerance, terms.n)


def _moduli(terms: Terms) -> Terms:
    merged = replace(terms, sparse=products().merged(terms.backend, terms.sparse))
    return merged.map(terms.backend.xp.abs)


def _between(scale: Array, operator: Product) -> Product:
    return lambda x: scale * operator(scale * x)


def _composed(f: Callable[[Array], Array], operator: Product) -> Product:
    return lambda x: f(operator(x))
