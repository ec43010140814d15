"""What `partial_eigh` is asked, checked without reading a value, and the form of its answer."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias

from anyeig._base.backend import Array, ArrayT, Backend, backend_of, device, products
from anyeig._base.inputs import as_operands, batch_shape, check_square, to_array
from anyeig._base.matrix import epsilon, is_complex, total
from anyeig._base.options import OnError, check_choice
from anyeig._dense.metric import Metric
from anyeig._krylov.operators import Coordinates, Operator, Product
from anyeig._krylov.terms import Terms, entry_at

Which: TypeAlias = Literal["largest", "smallest", "magnitude"]
PartialMethod: TypeAlias = Literal["auto", "dense", "krylov", "chebyshev", "fpl"]
Report: TypeAlias = Callable[[float], None]  # takes the fraction of one problem that is done


class _Sparse(Protocol):
    def tocoo(self) -> Any: ...


class _JaxSparse(Protocol):
    def todense(self) -> Any: ...


class _Chunked(Protocol):
    def rechunk(self) -> Any: ...


class _Multiplier(Protocol):
    def matmat(self, x: Any, /) -> Any: ...


# These have a shape, as arrays do, but their results are not of their own type.
NotDense: TypeAlias = Operator | _Sparse | _JaxSparse | _Chunked | _Multiplier


class PartialEighResult(NamedTuple, Generic[ArrayT]):
    """A few eigenpairs, with the evidence for them.

    Attributes
    ----------
    eigenvalues : array, shape (..., k)
        Ascending.
    eigenvectors : array, shape (..., n, k)
        Columns, with Vᴴ B V = I and the sign rule of `eigh`.
    residual_norms : array, shape (..., k)
        ‖A v − λ B v‖ for each pair.
    converged : bool array, shape (...)
        Whether all k pairs of a matrix met the tolerance.
    n_matvecs : int
        Columns multiplied by A, over the whole batch. A dense solve counts as n.
    """

    eigenvalues: ArrayT
    eigenvectors: ArrayT
    residual_norms: ArrayT
    converged: ArrayT
    n_matvecs: int


class Request(NamedTuple):
    """The checked options of `partial_eigh`."""

    k: int
    which: Which
    method: PartialMethod
    tol: float
    max_matvecs: float
    seed: int
    symmetrize: bool
    on_error: OnError
    sigma: float | None = None
    is_retry: bool = False  # a dense solve under "auto" has failed, perhaps on a singular b

    @property
    def may_factorize(self) -> bool:
        return self.sigma is not None or (self.which == "smallest" and self.method == "auto")


def check_method(method: PartialMethod, which: Which, is_plain: bool) -> None:
    """Raise unless a method can find this end. A plain problem has no b or preconditioner."""
    check_choice("which", which, Which)
    check_choice("method", method, PartialMethod)
    if method in ("chebyshev", "fpl") and not is_plain:
        raise ValueError(f'method="{method}" takes no b or preconditioner; use "auto" or "krylov"')
    if method == "chebyshev" and which == "magnitude":
        raise ValueError('method="chebyshev" finds one end; for which="magnitude" use "auto"')


def as_shift(
    sigma: Any, solve: Any, which: Which, method: PartialMethod, preconditioner: Any
) -> float | None:
    """Return sigma as a number, or raise if the other options contradict it."""
    if sigma is None:
        if solve is not None:
            raise ValueError("solve applies inv(a - sigma * b), so it needs sigma")
        return None
    if isinstance(sigma, (complex, str)) or not math.isfinite(sigma):
        raise ValueError(f"sigma must be a finite real number; got {sigma!r}")
    if which != "largest":
        raise ValueError(f'sigma asks for the pairs nearest it; leave out which="{which}"')
    if method in ("chebyshev", "fpl") or preconditioner is not None:
        raise ValueError('sigma takes no preconditioner, and neither "chebyshev" nor "fpl"')
    return float(sigma)


def as_tolerance(tol: float | None, eps: float) -> float:
    if tol is None:
        return 1e-10 if eps < 1e-10 else 1e-5
    if not 4 * eps <= tol < 1:
        raise ValueError(
            f"tol must be below 1 and at least {4 * eps:.1e}, the rounding error of the matrix's "
            f"dtype; got {tol!r}"
        )
    return float(tol)


class Matrices(NamedTuple):
    """The operands, in one library, device and dtype."""

    a: Terms
    b: Terms | None
    preconditioner: Terms | None
    v0: Array | None  # (..., n, columns)
    batch: tuple[int, ...]
    input_eps: float
    solve: Terms | None = None

    def at(self, index: tuple[int, ...]) -> "Matrices":
        """Return one problem of the batch."""
        parts = self.b, self.preconditioner, self.solve
        b, preconditioner, solve = (x and x.at(index) for x in parts)
        v0 = None if self.v0 is None else entry_at(self.v0, index)
        return Matrices(self.a.at(index), b, preconditioner, v0, (), self.input_eps, solve)


def gather(a: Any, b: Any, preconditioner: Any, v0: Any, solve: Any = None) -> Matrices:
    """Check the kinds, shapes and dtypes of the operands. No value is read."""
    if a is None:
        raise TypeError("a must be a matrix, an Operator or a list of them; got None")
    if isinstance(b, Metric):
        if b.mask is not None or b.rcond is not None:
            raise ValueError("partial_eigh takes no Metric with a mask or rcond; use eigh")
        b = b.b
    given = {"a": _split("a", a), "b": _split("b", b)}
    entries = {name: _entries(x) for terms in given.values() for name, x in terms.items()}
    backend, arrays, input_eps = as_operands(**entries)
    converted = dict(zip(entries, arrays, strict=True))
    like = backend.xp.zeros((), dtype=arrays[0].dtype, device=device(arrays[0]))

    a = _sum(backend, like, given["a"], converted, None)
    b = _sum(backend, like, given["b"], converted, a.n) if given["b"] else None
    if preconditioner is not None:
        preconditioner = _inverse(a, "preconditioner", preconditioner)
    if solve is not None:
        solve = _inverse(a, "solve", solve)
    if v0 is not None:
        v0 = _start(a, v0)
    batch = batch_shape(
        a=a.batch,
        b=b.batch if b else (),
        preconditioner=preconditioner.batch if preconditioner else (),
        v0=() if v0 is None else tuple(v0.shape[:-2]),
    )
    if solve is not None and batch:
        raise ValueError(f"solve serves one problem; got a batch of shape {batch}")
    return Matrices(a, b, preconditioner, v0, batch, input_eps, solve)


def _split(name: str, x: Any) -> dict[str, Any]:
    """Name the terms of a sum. A nested list of numbers, or a list of rows, is one matrix."""
    if x is None:
        return {}
    if isinstance(x, (list, tuple)) and any(len(getattr(t, "shape", ())) >= 2 for t in x):
        return {f"{name}[{i}]": products().recognise(term) for i, term in enumerate(x)}
    if callable(x) and not hasattr(x, "shape"):
        raise TypeError(f"{name} is a function; wrap it in anyeig.Operator(f, n, like=...)")
    return {name: products().recognise(x)}


def _entries(term: Any) -> Any:
    """Return an array that tells the library, device and dtype of a term."""
    if isinstance(term, Coordinates):
        return term.values
    return term.like if isinstance(term, Operator) else term


def _sum(
    backend: Backend, like: Array, terms: dict[str, Any], entries: dict[str, Array], n: int | None
) -> Terms:
    dense, sparse, operators = {}, None, []
    for name, term in terms.items():
        shaped = term if isinstance(term, (Coordinates, Operator)) else entries[name]
        check_square(name, SimpleNamespace(shape=shaped.shape, ndim=len(shaped.shape)), n)
        n = shaped.shape[-1]
        if isinstance(term, Operator):
            operators.append(_adapt(backend, name, term, like))
        elif isinstance(term, Coordinates):
            term = term._replace(values=entries[name])
            sparse = term if sparse is None else sparse.plus(backend.xp, term)
        else:
            dense[name] = shaped
    if dense:
        batch_shape(**{name: tuple(x.shape[:-2]) for name, x in dense.items()})
    assert n is not None
    block_size = max((x.block_size for x in terms.values() if isinstance(x, Operator)), default=1)
    parts = total(*dense.values()), sparse, tuple(operators)
    return Terms(
        backend, n, like, *parts, block_size, operator_diagonal=_diagonal(backend, terms, like)
    )


def _diagonal(backend: Backend, terms: dict[str, Any], like: Array) -> Array | None:
    """Return the sum of the diagonals that operators were given, as a column."""
    given = {name: x.diagonal for name, x in terms.items() if isinstance(x, Operator)}
    columns = (
        backend.detach(_cast(backend, f"the diagonal of {name}", x, like))[:, None]
        for name, x in given.items()
        if x is not None
    )
    return total(*columns)


def _adapt(backend: Backend, name: str, operator: Operator, like: Array) -> Product:
    """Return the operator's product on columns with the dtype of `like`."""
    xp = backend.xp
    own = as_operands(like=operator.like).arrays[0]
    if epsilon(xp, own) != epsilon(xp, like):
        raise TypeError(f"{name} works in {own.dtype}, among matrices of {like.dtype}")

    def product(x: Array) -> Array:
        if is_complex(xp, x) and not is_complex(xp, own):
            parts = (product(xp.asarray(part(x), copy=True)) for part in (xp.real, xp.imag))
            re, im = (xp.astype(part, x.dtype) for part in parts)
            return re + 1j * im
        return _cast(backend, f"the product of {name}", operator @ x, x)

    return product


def _cast(backend: Backend, name: str, x: Any, like: Array) -> Array:
    xp = backend.xp
    found = to_array(backend, name, x, like)
    if is_complex(xp, found) and not is_complex(xp, like):
        raise TypeError(f"{name} is complex, but the matrix is real ({like.dtype})")
    if backend_of(x) is None:
        return to_array(backend, name, x, like, like.dtype)
    return xp.astype(found, like.dtype, copy=False)


def _inverse(a: Terms, label: str, given: Any) -> Terms:
    """Accept a function too. It only steers the search, so it does not set the precision."""
    if callable(given) and not hasattr(given, "shape"):
        given = Operator(given, a.n, like=a.like)
    terms = _split(label, given)
    entries = {name: _cast(a.backend, name, _entries(term), a.like) for name, term in terms.items()}
    return _sum(a.backend, a.like, terms, entries, a.n)


def _start(a: Terms, given: Any) -> Array:
    v0 = a.backend.detach(_cast(a.backend, "v0", given, a.like))
    v0 = v0[:, None] if v0.ndim == 1 else v0
    if v0.ndim < 2 or v0.shape[-2] != a.n or v0.shape[-1] == 0:
        raise ValueError(f"v0 must have shape ({a.n},) or (..., {a.n}, m); got {tuple(v0.shape)}")
    return v0
