"""`partial_eigh`: check the options, choose a route, and gather a batch."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from anyeig._base.backend import Array, Backend, device
from anyeig._base.errors import LinAlgError, label
from anyeig._base.integers import call_in_double
from anyeig._base.matrix import epsilon, real
from anyeig._base.options import OnError, check_choice, whole_number
from anyeig._krylov.terms import own_index
from anyeig._partial.costs import check_memory, may_go_dense
from anyeig._partial.direct import solve_densely
from anyeig._partial.iterative import solve_iteratively
from anyeig._partial.operands import Operands, gather
from anyeig._partial.options import Request, as_tolerance, check_method
from anyeig._partial.progress import progress_bar
from anyeig._partial.result import PartialEighResult
from anyeig._partial.search import block_size

# A dense solve is the cheaper up to this order, or up to this many blocks.
_SMALL_ORDER, _SMALL_BLOCKS = 256, 10


def partial_eigh(
    a: Any,
    k: int,
    *,
    b: Any = None,
    which: str = "largest",
    method: str = "auto",
    tol: float | None = None,
    max_matvecs: int | None = None,
    v0: Array | None = None,
    seed: int = 0,
    on_error: str = "raise",
    progress: bool = False,
    preconditioner: Any = None,
    symmetrize: bool = False,
) -> PartialEighResult:
    """Find k eigenpairs at one end of the spectrum of A z = λ z, or of A z = λ B z.

    Parameters
    ----------
    a : matrix, or list of matrices
        Hermitian: a dense array of shape (..., n, n), a SciPy, torch or CuPy sparse matrix, a
        SciPy `LinearOperator` or an `Operator`. A list of these means their sum.
    k : int
        The number of pairs, from 1 to n. A repeated eigenvalue counts as often as it occurs.
    b : matrix, or list of matrices, optional
        Positive definite, in any of the forms of `a`.
    which : {"largest", "smallest", "magnitude"}
        The algebraically largest or smallest values, or the largest in magnitude.
    method : {"auto", "dense", "krylov", "chebyshev", "fpl"}
        "auto" chooses among the next three. "fpl" finds one pair at a time, in O(nk) memory and
        without the `linalg` extension. Neither it nor "chebyshev" takes `b` or a preconditioner.
    tol : float, optional
        The residual ‖A v − λ B v‖ allowed, relative to ‖A‖·‖v‖: by default 1e-10, and 1e-5 in
        single precision. The residual of a nonzero eigenvalue must also be below 0.1/√n of it.
        Where rows differ widely in size, ‖A‖ is that of the entries that v meets.
    max_matvecs : int, optional
        The most columns to multiply by each matrix; the first few blocks and the check of `b`
        are always done. By default the search goes on while the residuals fall.
    v0 : array, shape (n,) or (..., n, m), optional
        A warm start, such as the eigenvectors of a nearby matrix.
    seed : int
        Of the random start. The same seed gives the same bits.
    on_error : {"raise", "nan"}
        With "nan", a matrix that fails gets NaN and the others are untouched.
    progress : bool
        Show a progress bar.
    preconditioner : matrix or callable, optional
        Positive definite, and close to the inverse of ±(A − σ B) for σ just past the wanted end.
        A callable takes and returns an array of shape (n, m).
    symmetrize : bool
        Accept any square dense or sparse matrix, and solve its Hermitian part.

    Returns
    -------
    PartialEighResult
        `.eigenvalues` (ascending), `.eigenvectors`, `.residual_norms`, `.converged` and
        `.n_matvecs`. On torch the first two are differentiable.

    Raises
    ------
    LinAlgError
        If a matrix is not finite or not Hermitian, `b` is not positive definite, or the search
        does not converge. In the last case `.result` holds the pairs reached.
    MemoryError
        At once, if the request cannot fit.

    Examples
    --------
    >>> import anyeig, numpy as np
    >>> anyeig.partial_eigh(np.diag(np.arange(100.0)), 3, which="smallest").eigenvalues
    array([0., 1., 2.])
    """
    check_method(method, which, is_plain=b is None and preconditioner is None)
    check_choice("on_error", on_error, OnError)
    given = gather(a, b, preconditioner, v0)

    def solve(x: Any, y: Any) -> PartialEighResult:
        operands = given if x is a and y is b else gather(x, y, preconditioner, v0)
        request = Request(
            whole_number("k", k, 1, operands.a.n),
            which,
            method,
            as_tolerance(tol, epsilon(operands.a.backend.xp, operands.a.like)),
            math.inf if max_matvecs is None else whole_number("max_matvecs", max_matvecs, 1),
            whole_number("seed", seed, 0),
            symmetrize,
        )
        return _solve(operands, request, on_error, progress)

    pairs = (a, given.a), (b, given.b)
    dense = [x for x, terms in pairs if hasattr(x, "dtype") and terms and terms.dense is not None]
    return call_in_double(given.a.backend, solve, (a, b), {}, dense, is_delegated=False)


def _solve(
    operands: Operands, request: Request, on_error: str, progress: bool
) -> PartialEighResult:
    backend = operands.a.backend
    v0 = operands.v0
    if v0 is not None and backend.is_readable(v0) and not backend.xp.all(backend.xp.isfinite(v0)):
        raise ValueError("v0 is not finite")

    with progress_bar(progress, math.prod(operands.batch)) as advance_to:
        if _is_dense_better(operands, request):
            return _solve_densely(operands, request, on_error)
        check_memory(operands, request, is_dense=False)
        results = []
        for done, index in enumerate(_entries(operands)):
            with backend.exact_arithmetic():
                report = functools.partial(advance_to, done)
                results.append(_solve_entry(operands, index, request, on_error, report))
    return _stacked(backend.xp, results, operands.batch)


def _is_dense_better(operands: Operands, request: Request) -> bool:
    a, method = operands.a, request.method
    if method == "dense" or 0 in operands.batch:
        return True
    stored = [terms.dense for terms in (a, operands.b) if terms and terms.dense is not None]
    if not all(a.backend.is_readable(a.backend.detach(x)) for x in stored):
        return method == "auto"
    is_small = a.n <= max(_SMALL_ORDER, _SMALL_BLOCKS * block_size(a, request.k))
    return method == "auto" and is_small and a.n <= request.max_matvecs


def _entries(operands: Operands) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, operands.batch))


def _solve_densely(operands: Operands, request: Request, on_error: str) -> PartialEighResult:
    """Solve for all pairs, and again by levels where large rows have swamped the wanted ones."""
    backend, xp = operands.a.backend, operands.a.backend.xp
    check_memory(operands, request, is_dense=True)
    with backend.exact_arithmetic():
        operands = operands._replace(
            a=operands.a.densified(), b=operands.b and operands.b.densified()
        )
    result, is_swamped = solve_densely(operands, request, on_error)
    if not backend.is_readable(is_swamped) or not xp.any(is_swamped):
        return result
    # The dense solve has judged symmetry already.
    request = request._replace(method="dense", max_matvecs=math.inf, symmetrize=True)
    results = []
    for index in _entries(operands):
        if is_swamped[index]:
            with backend.exact_arithmetic():
                entry = _solve_entry(operands, index, request, on_error, lambda _: None)
        else:
            w, v, norms, converged = (x[(*index, ...)] for x in result[:4])
            entry = PartialEighResult(w, v, norms, converged, 0)
        results.append(entry)
    return _stacked(xp, results, operands.batch)._replace(n_matvecs=result.n_matvecs)


def _solve_entry(
    operands: Operands,
    index: tuple[int, ...],
    request: Request,
    on_error: str,
    report: Callable[[float], None],
) -> PartialEighResult:
    """Solve one problem of the batch, and name it if it fails."""
    entry = operands.at(index)
    try:
        return _solve_one(entry, request, report)
    except LinAlgError as error:
        if on_error == "nan":
            return _blank(entry, request.k, error.result)
        name, _, rest = str(error).partition(" ")
        own = own_index(operands.b.batch if name == "b" and operands.b else operands.a.batch, index)
        raise LinAlgError(f"{label(name, own)} {rest}", own, error.cause, error.result) from None


def _solve_one(
    operands: Operands, request: Request, report: Callable[[float], None]
) -> PartialEighResult:
    """Iterate; under "auto", only until that has cost as much as a dense solve."""
    a, xp = operands.a, operands.a.backend.xp
    result = solve_iteratively(operands, request, report)
    if not result.converged and may_go_dense(operands, request, result.n_matvecs):
        dense = _solve_densely(operands, request, "raise")
        return dense._replace(n_matvecs=result.n_matvecs + a.n)
    if not result.converged:
        raise _no_convergence(a.backend, result)
    if not xp.all(xp.isfinite(result.eigenvalues)):
        raise LinAlgError(
            "a has eigenvalues too large for its dtype. Scale it down.", (), "overflow"
        )
    return result


def _no_convergence(backend: Backend, result: PartialEighResult) -> LinAlgError:
    worst = int(backend.xp.argmax(result.residual_norms))
    values = backend.detach(result.eigenvalues)
    value, residual = (abs(float(x[worst])) for x in (values, result.residual_norms))
    return LinAlgError(
        f"a did not converge in {result.n_matvecs} products: a residual of {residual:.1e} is left "
        f"on an eigenvalue of size {value:.1e}. Either max_matvecs is too low, or this end of the "
        "spectrum is too ill-conditioned to resolve. Raise max_matvecs or tol, use float64, or "
        'pass a preconditioner or method="dense". The pairs reached are in this error\'s .result.',
        cause="no convergence",
        result=result,
    )


def _blank(operands: Operands, k: int, reached: PartialEighResult | None) -> PartialEighResult:
    xp, like = operands.a.backend.xp, operands.a.like
    v = xp.full((operands.a.n, k), xp.nan, dtype=like.dtype, device=device(like))
    w = xp.full((k,), xp.nan, dtype=real(xp, like).dtype, device=device(like))
    failed = xp.asarray(False, device=device(like))
    if reached is None:
        return PartialEighResult(w, v, 1 * w, failed, 0)
    return PartialEighResult(w, v, reached.residual_norms, failed, reached.n_matvecs)


def _stacked(
    xp: Any, results: list[PartialEighResult], batch: tuple[int, ...]
) -> PartialEighResult:
    if not batch:
        return results[0]
    *arrays, counts = zip(*results, strict=True)
    w, v, norms, converged = (xp.reshape(xp.stack(x), (*batch, *x[0].shape)) for x in arrays)
    return PartialEighResult(w, v, norms, converged, sum(counts))
