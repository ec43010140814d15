"""Turn the matrices that users pass into `Terms` of one library, device and dtype."""

from typing import Any, NamedTuple

from anyeig._base.backend import Array, Backend, backend_of, device, products
from anyeig._base.inputs import as_operands, batch_shape, check_square, to_array
from anyeig._base.matrix import epsilon, is_complex, total
from anyeig._dense.metric import Metric
from anyeig._krylov.operators import Coordinates, Operator, Product
from anyeig._krylov.terms import Terms, entry_at


class Operands(NamedTuple):
    a: Terms
    b: Terms | None
    preconditioner: Terms | None
    v0: Array | None  # (..., n, columns)
    batch: tuple[int, ...]
    input_eps: float

    def at(self, index: tuple[int, ...]) -> "Operands":
        """Return one problem of the batch."""
        a, (b, preconditioner) = self.a.at(index), (x and x.at(index) for x in self[1:3])
        v0 = None if self.v0 is None else entry_at(self.v0, index)
        return Operands(a, b, preconditioner, v0, (), self.input_eps)


def gather(a: Any, b: Any, preconditioner: Any, v0: Any) -> Operands:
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
        preconditioner = _preconditioner(a, preconditioner)
    if v0 is not None:
        v0 = _start(a, v0)
    batch = batch_shape(
        a=a.batch,
        b=b.batch if b else (),
        preconditioner=preconditioner.batch if preconditioner else (),
        v0=() if v0 is None else tuple(v0.shape[:-2]),
    )
    return Operands(a, b, preconditioner, v0, batch, input_eps)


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
        check_square(name, _Shape(tuple(shaped.shape)), n)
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
    return Terms(backend, n, like, total(*dense.values()), sparse, tuple(operators), block_size)


class _Shape(NamedTuple):
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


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


def _preconditioner(a: Terms, given: Any) -> Terms:
    """Accept a function too. It only steers the search, so it does not set the precision."""
    if callable(given) and not hasattr(given, "shape"):
        given = Operator(given, a.n, like=a.like)
    terms = _split("preconditioner", given)
    entries = {name: _cast(a.backend, name, _entries(term), a.like) for name, term in terms.items()}
    return _sum(a.backend, a.like, terms, entries, a.n)


def _start(a: Terms, given: Any) -> Array:
    v0 = a.backend.detach(_cast(a.backend, "v0", given, a.like))
    v0 = v0[:, None] if v0.ndim == 1 else v0
    if v0.ndim < 2 or v0.shape[-2] != a.n or v0.shape[-1] == 0:
        raise ValueError(f"v0 must have shape ({a.n},) or (..., {a.n}, m); got {tuple(v0.shape)}")
    return v0
