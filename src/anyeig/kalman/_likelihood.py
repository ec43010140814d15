"""The distribution of the outputs under given noise: their covariance P, and their density."""

import math
from typing import Any, Literal, TypeAlias

from anyeig._base.backend import Array, Arrays, ArrayT, Backend, Nested
from anyeig._base.errors import Cause, check_room
from anyeig._base.matrix import diagonal, epsilon, hermitian_part, identity, select, to_basis
from anyeig._base.options import check_choice, whole_number
from anyeig._dense.eigh import eigh
from anyeig._filter.algebra import concat, flatten, matvec, outer, sandwich, transposed, zeros
from anyeig._filter.recursions import in_full, propagate
from anyeig._filter.scan import covariance_scan
from anyeig.kalman._filtering import Filter, gaussian_log_density
from anyeig.kalman._model import StateSpace, refuse, with_model
from anyeig.kalman._series import Series

LikelihoodMethod: TypeAlias = Literal["filter", "cholesky", "eigh", "fpl"]

# Forming P takes this many float64 arrays of its size at once: 4.0 to 4.4 by tracemalloc.
COVARIANCE_COPIES = 4

# The error of Yᵀ P⁻¹ Y is about this times the condition number of P.
FPL_TOLERANCE = 1e-13


def log_likelihood(
    y: ArrayT | Nested,
    a: Any,
    c: Any,
    q: Any,
    r: Any,
    *,
    initial: Any = None,
    burn_in: int | None = None,
    method: LikelihoodMethod = "filter",
    g: Any = None,
    inputs: Any = None,
    b: Any = None,
    d: Any = None,
) -> ArrayT:
    """Return the Gaussian log-likelihood −½ (N p ln 2π + ln det P + Yᵀ P⁻¹ Y) of a series.

    It is differentiable in every array argument, also where Q or R is singular. Any matrix may be
    `PerStep`.

    Parameters
    ----------
    y : array, shape (..., N, p) or (N,)
        The outputs. NaN marks a missing value.
    a, c : array, shapes (..., n, n) and (..., p, n)
        The dynamics.
    q, r : array, shapes (..., n, n) and (..., p, p)
        Covariances of the process and measurement noise. A vector stands for a diagonal.
    initial : (mean, covariance), shapes (..., n) and (..., n, n), optional
        The first state, before y[0] is seen. By default it is stationary if A is constant and
        stable, and exactly diffuse otherwise. A number serves for every state.
    burn_in : int, optional
        Instead of `initial`: the state was zero this many steps before the first output.
    method : {"filter", "cholesky", "eigh", "fpl"}
        "filter" takes O(N) time and little memory. The others factorise `output_covariance` in
        O(N³) time, by Cholesky, `eigh` or `partial_eigh(method="fpl")`, and have no diffuse start.
    g, inputs, b, d : array, optional
        As in `fit_noise`.

    Returns
    -------
    array, shape (...)

    Raises
    ------
    LinAlgError
        If Q or R is not a covariance matrix, or P is singular to working precision. Under a
        trace, such a P gives NaN.

    Examples
    --------
    >>> from anyeig import kalman
    >>> round(float(kalman.log_likelihood([0.3, -0.1, 0.4], 0.5, 1.0, 1.0, 0.2)), 4)
    -3.3135
    """
    check_choice("method", method, LikelihoodMethod)

    def evaluate(model: StateSpace) -> Array:
        series = Series(model)
        if method != "filter":
            return checked_log_likelihood(model, _by_definition(series, method))
        sweep = Filter(series, series.noise(model.q, model.r)).run()
        return checked_log_likelihood(model, sweep.log_likelihood())

    model = {"y": y, "a": a, "c": c, "q": q, "r": r, "g": g, "inputs": inputs, "b": b, "d": d}
    return with_model(evaluate, "yacqr", "acgbd", initial=initial, burn_in=burn_in, **model)[1]


def checked_log_likelihood(model: StateSpace, value: Array) -> Array:
    xp = model.backend.xp
    message = (
        "is singular to working precision, or it overflows. Either some combination of the outputs "
        "gets too little noise, and the diagonal of r needs more, or a gap lets the state "
        "grow too uncertain, and the series must be split there."
    )
    refuse(model.backend, ~xp.isfinite(value), Cause.NOT_DEFINITE, "the covariance of y", message)
    return xp.astype(value, model.dtype)


def output_covariance(
    a: ArrayT | Nested,
    c: Any,
    q: Any,
    r: Any,
    n_steps: int,
    *,
    initial: Any = None,
    burn_in: int | None = None,
    g: Any = None,
) -> ArrayT:
    """Return the covariance P = 𝕆 (I ⊗ Q) 𝕆ᵀ + I ⊗ R of `n_steps` stacked outputs.

    Block (t, i) of 𝕆 is C A^(K+t−1−i) for i < K + t, where K is the burn-in. Any matrix may be
    `PerStep`.

    Parameters
    ----------
    a, c : array, shapes (..., n, n) and (..., p, n)
        The dynamics.
    q, r : array, shapes (..., n, n) and (..., p, p)
        Covariances of the process and measurement noise. A vector stands for a diagonal.
    n_steps : int
        The number of outputs, N.
    initial, burn_in : optional
        As in `log_likelihood`. Without either, A must be constant and stable.
    g : array, shape (..., n, m), optional
        Noise-shaping matrix: the process noise is G w, and `q` is m × m.

    Returns
    -------
    array, shape (..., N p, N p)
        Row t p + i belongs to output i at step t.

    Examples
    --------
    >>> from anyeig import kalman
    >>> kalman.output_covariance(1.0, 1.0, 1.0, 0.5, 3, burn_in=1)
    array([[1.5, 1. , 1. ],
           [1. , 2.5, 2. ],
           [1. , 2. , 3.5]])
    """
    n_steps = whole_number("n_steps", n_steps, 1)

    def form(model: StateSpace) -> Array:
        return model.backend.xp.astype(_stacked_covariance(Series(model)), model.dtype, copy=False)

    start = {"initial": initial, "burn_in": burn_in}
    backend, result = with_model(
        form, "acqr", "acg", n_steps=n_steps, a=a, c=c, q=q, r=r, g=g, **start
    )
    failed = ~backend.xp.all(backend.xp.isfinite(result), axis=(-2, -1))
    message = "overflows. Take fewer steps, or scale q and r down."
    refuse(backend, failed, Cause.OVERFLOW, "P", message)
    return result


def _by_definition(series: Series, method: LikelihoodMethod) -> Array:
    """Return the log-likelihood from a factorisation of the whole of P; NaN if it is singular."""
    backend, xp = series.backend, series.xp
    covariance, y = _stacked_covariance(series), flatten(xp, _deviations(series))
    has_gaps = series.observed is not None
    observed = flatten(xp, series.observed) if has_gaps else xp.ones_like(y, dtype=xp.bool)

    # Unlike P, the correlation matrix has eigenvalues that do not depend on the outputs' units.
    variances = select(xp, observed, backend.detach(diagonal(xp, covariance)), 1.0)
    weights = select(xp, observed, variances**-0.5)
    correlation = covariance * outer(weights)
    finite = xp.all(xp.isfinite(correlation), axis=(-2, -1))[..., None]
    correlation = xp.where((observed & finite)[..., None], correlation, identity(xp, covariance))

    pivots, coordinates = _decorrelate(backend, correlation, weights * y, method)
    noise = 8 * epsilon(xp, y) * xp.max(pivots, axis=-1, keepdims=True)
    pivots = select(xp, finite & (pivots > noise), pivots, xp.nan)
    return gaussian_log_density(
        xp.sum(xp.astype(observed, y.dtype), axis=-1),
        xp.sum(xp.log(pivots) + xp.log(variances), axis=-1),
        xp.sum(coordinates**2 / pivots, axis=-1),
    )


def _decorrelate(
    backend: Backend, matrix: Array, y: Array, method: LikelihoodMethod
) -> tuple[Array, Array]:
    """Factorise the matrix as T diag(d) Tᵀ with |det T| = 1, and return d and T⁻¹ y."""
    xp = backend.xp
    if method != "cholesky":
        constant = backend.detach(matrix)
        if method == "eigh":
            values, vectors = eigh(constant)
        else:
            from anyeig._partial import partial_eigh  # slow to import, and seldom needed

            pairs = partial_eigh(constant, matrix.shape[-1], method="fpl", tol=FPL_TOLERANCE)
            values, vectors = pairs.eigenvalues, pairs.eigenvectors
        y = matvec(transposed(xp, vectors), y)
        if not backend.is_tracked(matrix):
            return values, y
        # Eigenvectors have no derivative at a tie, and P often has ties. So they stay fixed,
        # and the derivative passes through the matrix that they diagonalise.
        matrix = to_basis(xp, vectors, matrix)
    lower = backend.cholesky(matrix)
    roots = diagonal(xp, lower)
    return roots**2, roots * (y[..., None, :] @ backend.invert_upper(transposed(xp, lower)))[
        ..., 0, :
    ]


def _stacked_covariance(series: Series) -> Array:
    """Form P in O(N²), by joining the steps in pairs, then those pairs, and so on."""
    model, xp, count = series.model, series.xp, series.n_steps
    order = count * series.p
    check_room(
        model.backend,
        model.a,
        8 * COVARIANCE_COPIES * math.prod(model.batch) * order**2,
        f"forming P of shape {(*model.batch, order, order)}",
        'Take fewer steps. fit_noise and log_likelihood(method="filter") never form P.',
    )
    start = series.noise(model.q, model.r).start if model.covariance is None else model.covariance
    if series.is_diffuse is not None:
        message = "varies, so its start is diffuse. Pass initial." if "a" in model.varying else None
        refuse(model.backend, series.is_diffuse, Cause.NOT_STABLE, "a", message)
        start = select(xp, ~series.is_diffuse[..., None, None], start, xp.nan)
    noise = sandwich(xp, model.g, model.q)
    states = covariance_scan(xp, model.a, noise, count, start[..., None, :, :])[..., :-1, :, :]
    cross = hermitian_part(xp, states) @ transposed(xp, model.c)
    runs = model.c @ cross + model.r, model.c, model.a @ cross, model.a
    runs = tuple(in_full(xp, x, count) for x in runs)
    left_over: list[Arrays] = []
    while count > 1:
        if count % 2:
            left_over.insert(0, tuple(x[..., -1:, :, :] for x in runs))
        early, late = (tuple(x[..., i : count - 1 + i : 2, :, :] for x in runs) for i in (0, 1))
        runs, count = _join_runs(xp, early, late), count // 2
    for late in left_over:
        runs = _join_runs(xp, runs, late)
    return hermitian_part(xp, runs[0][..., 0, :, :])


def _join_runs(xp: Any, early: Arrays, late: Arrays) -> Arrays:
    """Join runs of steps. A run has the covariance of its outputs, their response to the state
    that enters, their covariance with the state that leaves, and the transition between those."""
    (own, response, cross, transition), between = early, late[1] @ early[2]
    rows = [own, transposed(xp, between)], [between, late[0]]
    return (
        concat(xp, [concat(xp, row, axis=-1) for row in rows], axis=-2),
        concat(xp, [response, late[1] @ transition], axis=-2),
        concat(xp, [late[3] @ cross, late[2]], axis=-1),
        late[3] @ transition,
    )


def _deviations(series: Series) -> Array:
    """Return the outputs (..., N, p) less their means."""
    xp, mean = series.xp, series.model.mean
    a, c, _, _, y, drive = series.steps(slice(0, series.n_steps))
    if drive is not None or mean is not None:
        length = max(a.shape[-3], c.shape[-3])
        table = transposed(xp, concat(xp, [in_full(xp, x, length) for x in (a, c)], axis=-2))
        start = zeros(xp, a, 1, series.n) if mean is None else mean
        y = y - propagate(series.backend, table, y[..., :0], drive, start)[1]
    return y[..., 0, :, :]
