"""`partial_eigh`: check the options, choose a route, and gather a batch."""

import contextlib
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from anyeig._base.backend import Array, ArrayT, Backend, Nested, device
from anyeig._base.declaration import call_in_double
from anyeig._base.errors import Cause, LinAlgError, check_room, own_index
from anyeig._base.matrix import epsilon, real
from anyeig._base.options import OnError, check_choice, whole_number
from anyeig._krylov.columns import entry_size
from anyeig._partial.all_pairs import solve_all_pairs
from anyeig._partial.iterative import may_go_dense, solve_iteratively
from anyeig._partial.request import (
    Matrices,
    NotDense,
    PartialEighResult,
    PartialMethod,
    Report,
    Request,
    Which,
    as_shift,
    as_tolerance,
    check_method,
    gather,
)
from anyeig._partial.searches import block_width

# A dense solve is the cheaper up to this order, or up to this many blocks.
_SMALL_ORDER, _SMALL_BLOCKS = 256, 10
# The least that is held at once, so that nothing is refused that would fit: matrices of order n
# in a dense solve, and columns for each wanted pair in a search.
_DENSE_COPIES, _SEARCH_COPIES, _LEADER_COPIES = 3, 5, 3
_BAR_CELLS = 30


def partial_eigh(
    a: ArrayT | Nested | NotDense,
    k: int,
    *,
    b: Any = None,
    which: Which = "largest",
    method: PartialMethod = "auto",
    tol: float | None = None,
    max_matvecs: int | None = None,
    v0: Array | None = None,
    seed: int = 0,
    on_error: OnError = "raise",
    progress: bool = False,
    preconditioner: Any = None,
    symmetrize: bool = False,
    sigma: float | None = None,
    solve: Any = None,
) -> PartialEighResult[ArrayT]:
    """Find k eigenpairs of A z = λ z or A z = λ B z, at one end of the spectrum or near a value.

    Parameters
    ----------
    a : matrix, or list of matrices
        Hermitian: a dense array of shape (..., n, n), a SciPy, torch, JAX or CuPy sparse matrix,
        a SciPy `LinearOperator` or an `Operator`. A list of these means their sum.
    k : int
        The number of pairs, from 1 to n. A repeated eigenvalue counts as often as it occurs.
    b : matrix, or list of matrices, optional
        Positive definite, in any of the forms of `a`. It may be semidefinite, as with nodes that
        have no mass, under `sigma`, or under "smallest" and "auto" for stored matrices.
    which : {"largest", "smallest", "magnitude"}
        The algebraically largest or smallest values, or the largest in magnitude.
    method : {"auto", "dense", "krylov", "chebyshev", "fpl"}
        "auto" chooses among the next three, and for "smallest" may factorise the matrix. "fpl"
        finds one pair at a time, in O(nk) memory and without the `linalg` extension. Neither it
        nor "chebyshev" takes `b`, `sigma` or a preconditioner.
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
    sigma : float, optional
        Find the k pairs nearest this value, in place of an end. It may be an eigenvalue. A − σ B
        is factorised, each column solved counts as a product, and `v0` is not used.
    solve : callable or matrix, optional
        Applies the inverse of A − σ B to an array of shape (n, m), in place of that factor.
        Operators need it.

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
    sigma = as_shift(sigma, solve, which, method, preconditioner)
    given = gather(a, b, preconditioner, v0, solve)

    def run(x: Any, y: Any) -> PartialEighResult:
        matrices = given if x is a and y is b else gather(x, y, preconditioner, v0, solve)
        request = Request(
            whole_number("k", k, 1, matrices.a.n),
            which,
            method,
            as_tolerance(tol, epsilon(matrices.a.backend.xp, matrices.a.like)),
            math.inf if max_matvecs is None else whole_number("max_matvecs", max_matvecs, 1),
            whole_number("seed", seed, 0),
            symmetrize,
            on_error,
            sigma,
        )
        return _solve(matrices, request, progress)

    pairs = (a, given.a), (b, given.b)
    dense = [x for x, terms in pairs if hasattr(x, "dtype") and terms and terms.dense is not None]
    return call_in_double(given.a.backend, run, (a, b), {}, dense, is_delegated=False)


def _solve(matrices: Matrices, request: Request, progress: bool) -> PartialEighResult:
    backend, v0 = matrices.a.backend, matrices.v0
    if v0 is not None and backend.is_readable(v0) and not backend.xp.all(backend.xp.isfinite(v0)):
        raise ValueError("v0 is not finite")

    with _progress_bar(progress, math.prod(matrices.batch)) as advance_to:
        if _is_dense_better(matrices, request):
            return _solve_densely(matrices, request)
        _check_memory(matrices, request, is_dense=False)
        results = []
        for done, index in enumerate(_entries(matrices)):
            report = functools.partial(advance_to, done)
            results.append(_solve_entry(matrices, index, request, report))
    return _stacked(backend.xp, results, matrices.batch)


def _is_dense_better(matrices: Matrices, request: Request) -> bool:
    a, method = matrices.a, request.method
    if method == "dense" or 0 in matrices.batch:
        return True
    stored = [terms.dense for terms in (a, matrices.b) if terms and terms.dense is not None]
    if not all(a.backend.is_readable(a.backend.detach(x)) for x in stored):
        return method == "auto"
    is_small = a.n <= max(_SMALL_ORDER, _SMALL_BLOCKS * block_width(a, request.k))
    return method == "auto" and is_small and a.n <= request.max_matvecs


def _entries(matrices: Matrices) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, matrices.batch))


def _solve_densely(matrices: Matrices, request: Request) -> PartialEighResult:
    """Solve for all pairs, and again by levels where large rows have swamped the wanted ones."""
    backend, xp = matrices.a.backend, matrices.a.backend.xp
    _check_memory(matrices, request, is_dense=True)
    with backend.exact_arithmetic():
        a, b = matrices.a.densified(), matrices.b and matrices.b.densified()
    matrices = matrices._replace(a=a, b=b)
    result, is_swamped = solve_all_pairs(matrices, request)
    if not backend.is_readable(is_swamped) or not xp.any(is_swamped):
        return result
    # The dense solve has judged symmetry already, unless it left its failures to the retry.
    is_retry = matrices.b is not None and request.may_factorize
    symmetrize = request.symmetrize or not is_retry
    again = request._replace(
        method="dense", max_matvecs=math.inf, symmetrize=symmetrize, is_retry=is_retry
    )
    arrays = result.eigenvalues, result.eigenvectors, result.residual_norms, result.converged

    def entry(index: tuple[int, ...]) -> PartialEighResult:
        if is_swamped[index]:
            return _solve_entry(matrices, index, again, lambda _: None)
        if is_retry:  # the NaN of a failed neighbour would reach the gradient of a shared operand
            return _solve_densely(matrices.at(index), request)
        return PartialEighResult._make([*(x[(*index, ...)] for x in arrays), 0])

    results = [entry(index) for index in _entries(matrices)]
    return _stacked(xp, results, matrices.batch)._replace(n_matvecs=result.n_matvecs)


def _solve_entry(
    matrices: Matrices, index: tuple[int, ...], request: Request, report: Report
) -> PartialEighResult:
    """Solve one problem of the batch, and name it if it fails."""
    entry = matrices.at(index)
    try:
        with entry.a.backend.exact_arithmetic():
            return _solve_one(entry, request, report)
    except LinAlgError as error:
        if request.on_error == "nan":
            return _blank(entry, request.k, error.result)
        if not error.subject:  # a user's operator raised it
            raise
        blamed = matrices.b if error.subject == "b" and matrices.b else matrices.a
        raise error.at(own_index(blamed.batch, index)) from None


def _solve_one(matrices: Matrices, request: Request, report: Report) -> PartialEighResult:
    """Iterate; under "auto", only until that has cost as much as a dense solve."""
    a, xp = matrices.a, matrices.a.backend.xp
    result = solve_iteratively(matrices, request, report)
    if not result.converged and may_go_dense(matrices, request, result.n_matvecs):
        dense = _solve_densely(matrices, request._replace(on_error="raise"))
        return dense._replace(n_matvecs=result.n_matvecs + a.n)
    if not result.converged:
        raise _no_convergence(a.backend, result)
    if not xp.all(xp.isfinite(result.eigenvalues)):
        raise Cause.OVERFLOW.error("a")
    return result


def _no_convergence(backend: Backend, result: PartialEighResult) -> LinAlgError:
    worst = int(backend.xp.argmax(result.residual_norms))
    values = backend.detach(result.eigenvalues)
    value, residual = (abs(float(x[worst])) for x in (values, result.residual_norms))
    message = (
        f"did not converge in {result.n_matvecs} products: a residual of {residual:.1e} is left "
        f"on an eigenvalue of size {value:.1e}. Either max_matvecs is too low, or this end of the "
        "spectrum is too ill-conditioned to resolve. Raise max_matvecs or tol, use float64, or "
        'pass a preconditioner or method="dense". The pairs reached are in this error\'s .result.'
    )
    return Cause.NO_CONVERGENCE.error("a", message=message, result=result)


def _blank(matrices: Matrices, k: int, reached: PartialEighResult | None) -> PartialEighResult:
    xp, like = matrices.a.backend.xp, matrices.a.like
    v = xp.full((matrices.a.n, k), xp.nan, dtype=like.dtype, device=device(like))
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


def _check_memory(matrices: Matrices, request: Request, is_dense: bool) -> None:
    """Raise MemoryError at once if the route cannot fit."""
    a, k, count = matrices.a, request.k, math.prod(matrices.batch)
    column = a.n * entry_size(a.backend.xp, a.like)
    if is_dense:
        # A dense array is one of the copies already.
        columns = (_DENSE_COPIES - (a.dense is not None)) * a.n * math.prod(a.batch)
        what, remedy = "a dense solve", "Ask for fewer pairs, by an iterative method."
    else:
        columns = (_LEADER_COPIES if request.method == "fpl" else _SEARCH_COPIES) * k
        what, remedy = "a search", "Ask for fewer pairs."
    asked = f"{what} for {k:,} pairs of a matrix of order {a.n:,}"
    check_room(a.backend, a.like, column * (columns + count * k), asked, remedy)


@contextlib.contextmanager
def _progress_bar(is_shown: bool, total: int) -> Iterator[Callable[[int, float], None]]:
    """Yield a function that takes the number of problems done, and the fraction of the next."""
    start, shown = time.monotonic(), -1

    def show(done: int, fraction: float = 0.0) -> None:
        nonlocal shown
        percent = int(100 * (done + fraction) / total) if total else 100
        if is_shown and percent > shown:
            shown, bar = percent, "#" * (percent * _BAR_CELLS // 100)
            seconds = time.monotonic() - start
            line = f"\rpartial_eigh {percent:3d}% |{bar:{_BAR_CELLS}}| {seconds:.0f} s"
            print(line, end="", file=sys.stderr, flush=True)

    show(0)
    try:
        yield show
        show(total)
    finally:
        if is_shown:
            print(file=sys.stderr)
