"""The distribution of the outputs under given noise: their covariance P, and their density."""

import math
from typing import Any, Literal, TypeAlias

from anyeig._base.backend import Array, ArrayT, Backend, Nested, device
from anyeig._base.errors import Cause, check_room
from anyeig._base.matrix import diagonal, epsilon, hermitian_part, identity, select, to_basis
from anyeig._base.options import check_choice, whole_number
from anyeig._dense.eigh import eigh
from anyeig.kalman._algebra import concat, flatten, gramian, matvec, outer, zeros
from anyeig.kalman._model import StateSpace, check_constant, refuse, with_model
from anyeig.kalman._series import Series
from anyeig.kalman._smoother import (
    Smoother,
    gaussian_log_density,
    is_degenerate,
    is_swamped,
    normalized,
)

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
    burn_in: int | None = None,
    method: LikelihoodMethod = "filter",
    g: Any = None,
    inputs: Any = None,
    b: Any = None,
    d: Any = None,
) -> ArrayT:
    """Return the Gaussian log-likelihood −½ (N p ln 2π + ln det P + Yᵀ P⁻¹ Y) of a series.

    It is differentiable in every array argument, also where Q or R is singular.

    Parameters
    ----------
    y : array, shape (..., N, p) or (N,)
        The outputs. NaN marks a missing value.
    a, c : array, shapes (..., n, n) and (..., p, n)
        The dynamics.
    q, r : array, shapes (..., n, n) and (..., p, p)
        Covariances of the process and measurement noise. A vector stands for a diagonal.
    burn_in : int, optional
        The state was zero this many steps before the first output. By default it is stationary
        if A is stable, and exactly diffuse otherwise.
    method : {"filter", "cholesky", "eigh", "fpl"}
        "filter" takes O(N) time and memory. The others factorise `output_covariance` in O(N³)
        time, by Cholesky, `eigh` or `partial_eigh(method="fpl")`, and have no diffuse start.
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
        xp = model.backend.xp
        value = _by_filter(model) if method == "filter" else _by_definition(model, method)
        message = (
            "is singular to working precision, or it overflows. Some combination of the outputs "
            "gets too little noise from q and r: add some to the diagonal of r."
        )
        failed = ~xp.isfinite(value)
        refuse(model.backend, failed, Cause.NOT_DEFINITE, "the covariance of y", message)
        return xp.astype(value, model.dtype)

    _, result = with_model(evaluate, burn_in, y=y, a=a, c=c, q=q, r=r, g=g, inputs=inputs, b=b, d=d)
    return result


def output_covariance(
    a: ArrayT | Nested,
    c: Any,
    q: Any,
    r: Any,
    n_steps: int,
    *,
    burn_in: int | None = None,
    g: Any = None,
) -> ArrayT:
    """Return the covariance P = 𝕆 (I ⊗ Q) 𝕆ᵀ + I ⊗ R of `n_steps` stacked outputs.

    Block (t, i) of 𝕆 is C A^(K+t−1−i) for i < K + t, where K is the burn-in.

    Parameters
    ----------
    a, c : array, shapes (..., n, n) and (..., p, n)
        The dynamics.
    q, r : array, shapes (..., n, n) and (..., p, p)
        Covariances of the process and measurement noise. A vector stands for a diagonal.
    n_steps : int
        The number of outputs, N.
    burn_in : int, optional
        The state was zero this many steps before the first output. By default it is
        stationary, which needs a stable A.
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
        for name in "acg":
            check_constant(name, getattr(model, name), n_steps, f"{name}[:, None]")
        covariance = _stacked_covariance(model, n_steps)
        return model.backend.xp.astype(covariance, model.dtype, copy=False)

    backend, result = with_model(form, burn_in, a=a, c=c, q=q, r=r, g=g)
    failed = ~backend.xp.all(backend.xp.isfinite(result), axis=(-2, -1))
    message = "overflows. Take fewer steps, or scale q and r down."
    refuse(backend, failed, Cause.OVERFLOW, "P", message)
    return result


def _by_filter(model: StateSpace) -> Array:
    series, xp = Series(model), model.backend.xp
    noise = series.noise(model.q / series.q_unit, model.r / series.r_unit)
    unit_noise, size = normalized(series, noise)
    smoother = Smoother(series, unit_noise)
    log_det = smoother.log_det + series.freedom * xp.log(size) + series.log_jacobian
    value = gaussian_log_density(series.n_observed, log_det, smoother.squares / size)
    is_lost = is_degenerate(series, unit_noise) | is_swamped(series, noise, smoother)
    return select(xp, ~is_lost, value, xp.nan)


def _by_definition(model: StateSpace, method: LikelihoodMethod) -> Array:
    """Return the log-likelihood from a factorisation of the whole of P; NaN if it is singular."""
    backend, xp = model.backend, model.backend.xp
    covariance = _stacked_covariance(model, model.y.shape[-2])
    y = flatten(xp, model.y if model.drive is None else model.y - _forced_response(model))
    has_gaps = model.observed is not None
    observed = flatten(xp, model.observed) if has_gaps else xp.ones_like(y, dtype=xp.bool)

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
        y = matvec(vectors.mT, y)
        if not backend.is_tracked(matrix):
            return values, y
        # Eigenvectors have no derivative at a tie, and P often has ties. So they stay fixed,
        # and the derivative passes through the matrix that they diagonalise.
        matrix = to_basis(xp, vectors, matrix)
    lower = backend.cholesky(matrix)
    roots = diagonal(xp, lower)
    return roots**2, roots * matvec(backend.invert_upper(lower.mT).mT, y)


def _stacked_covariance(model: StateSpace, n_steps: int) -> Array:
    """Form P in O(N²): for t ≥ s, its block (t, s) is C A^(t−s) cov(x[s]) Cᵀ."""
    xp, p = model.backend.xp, model.c.shape[-2]
    check_room(
        model.backend,
        model.a,
        8 * COVARIANCE_COPIES * math.prod(model.batch) * (n_steps * p) ** 2,
        f"forming P of shape {(*model.batch, n_steps * p, n_steps * p)}",
        'Take fewer steps. fit_noise and log_likelihood(method="filter") never form P.',
    )
    noise = model.g @ model.q @ model.g.mT
    proper, n_terms = model.start()
    refuse(model.backend, ~proper, Cause.NOT_STABLE, "a")
    start = gramian(xp, model.a, noise, n_terms)
    start = select(xp, proper[..., None, None], start, xp.nan)[..., None, :, :]
    powers = _powers(xp, model.a, n_steps)
    added = powers @ noise[..., None, :, :] @ powers.mT
    added = xp.cumulative_sum(added, axis=-3, include_initial=True)[..., :n_steps, :, :]
    c = model.c[..., None, :, :]
    cross = (powers @ start @ powers.mT + added) @ c.mT
    by_lag = (c @ powers)[..., :, None, :, :] @ cross[..., None, :, :, :]
    by_lag = xp.reshape(by_lag, (*by_lag.shape[:-4], n_steps**2, p, p))

    steps = xp.arange(n_steps, device=device(start))
    t, s = steps[:, None], steps[None, :]
    blocks = xp.take(by_lag, xp.reshape(xp.abs(t - s) * n_steps + xp.minimum(t, s), (-1,)), axis=-3)
    blocks = xp.reshape(blocks, (*blocks.shape[:-3], n_steps, n_steps, p, p))
    t, s = t[..., None, None], s[..., None, None]
    r = select(xp, t == s, model.r[..., None, None, :, :])
    blocks = xp.where(t >= s, blocks, blocks.mT) + r
    matrix = xp.reshape(xp.moveaxis(blocks, -3, -2), (*blocks.shape[:-4], n_steps * p, n_steps * p))
    return hermitian_part(xp, matrix)


def _powers(xp: Any, a: Array, count: int) -> Array:
    """Return A⁰, A¹, … along a new third axis from the end."""
    power = a[..., None, :, :]
    powers = xp.broadcast_to(identity(xp, a), power.shape)
    while powers.shape[-3] < count:
        powers, power = xp.concat([powers, powers @ power], axis=-3), power @ power
    return powers[..., :count, :, :]


def _forced_response(model: StateSpace) -> Array:
    """Return the outputs (..., N, p) that the drive alone causes, from a state of zero."""
    xp, n_steps = model.backend.xp, model.drive.shape[-2]

    def delayed(rows: Array, lag: int) -> Array:
        return concat(xp, [zeros(xp, rows, lag, rows.shape[-1]), rows[..., : n_steps - lag, :]], -2)

    states, power, lag = delayed(model.drive, 1), model.a, 1
    while lag < n_steps:
        states, power, lag = states + delayed(states, lag) @ power.mT, power @ power, 2 * lag
    return states @ model.c.mT
