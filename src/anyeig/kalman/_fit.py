"""Maximum-likelihood estimates of Q and R."""

import math
from typing import Any, Generic, Literal, NamedTuple

from anyeig._base.backend import Array, ArrayT, Nested
from anyeig._base.errors import Cause, first_failure
from anyeig._base.matrix import epsilon, select
from anyeig._base.options import check_choice, whole_number
from anyeig._filter.algebra import sandwich, zeros
from anyeig._filter.recursions import DEGENERATE, steady_gain
from anyeig.kalman._climb import Stopping, settle
from anyeig.kalman._filtering import Filter, gaussian_log_density, is_degenerate
from anyeig.kalman._guess import first_guess
from anyeig.kalman._mean import check_mean
from anyeig.kalman._model import StateSpace, refuse, with_model
from anyeig.kalman._multistart import SHORT_SERIES, Multistart, highest_maximum
from anyeig.kalman._objective import Objective, standard_errors, undetermined
from anyeig.kalman._parameters import Parameters, Structure
from anyeig.kalman._series import Noise, Series

# On a short series the information is a rough Hessian, and may understate the rise that remains.
SHORT_TOLERANCE, LONG_TOLERANCE = 1e-6, 5e-5
# A climb that stalls this close to a singular P was on its way to an infinite likelihood.
STALLED = 1e-8


class NoiseFit(NamedTuple, Generic[ArrayT]):
    """The result of `fit_noise`. Arrays have the batch shape in front.

    With `pool`, only `intercept` has it, and `gain` as far as the model has batch axes.

    Attributes
    ----------
    q, r : array
        The estimates: symmetric, positive semidefinite, and possibly singular. One that was given
        comes back as a matrix, or a stack of them if it was `PerStep`.
    log_likelihood : array
        `kalman.log_likelihood` at the estimates, of y − `intercept`. With `pool`, its sum.
    q_error, r_error : array
        Asymptotic standard error of each entry. Infinite where the data do not determine the
        entry, and zero where it is given or the structure fixes it.
    gain : array, shape (..., n, p)
        The steady-state gain K of the update x ← x + K (y − C x). The predictor's gain is A K.
        NaN if any of A, C, G, Q and R varies, and in the rows of an explosive state that no
        output sees.
    identifiable : array of bool
        False if other Q and R of the same structure give the outputs the same distribution.
        The estimates are then one of many.
    n_evaluations : int
        How many times the likelihood and its derivatives were evaluated.
    intercept : array, shape (..., p)
        The constant in y. Zero unless it was asked for, or where a diffuse state can take it.
    """

    q: ArrayT
    r: ArrayT
    log_likelihood: ArrayT
    q_error: ArrayT
    r_error: ArrayT
    gain: ArrayT
    identifiable: ArrayT
    n_evaluations: int
    intercept: ArrayT


def fit_noise(
    y: ArrayT | Nested,
    a: Any,
    c: Any,
    *,
    q: Any = None,
    r: Any = None,
    structure: Structure | tuple[Structure, Structure] = "full",
    pool: bool = False,
    intercept: bool = False,
    initial: Any = None,
    g: Any = None,
    inputs: Any = None,
    b: Any = None,
    d: Any = None,
    multistart: Multistart = None,
    tol: float | None = None,
    max_iterations: int = 500,
) -> NoiseFit[ArrayT]:
    """Estimate the noise covariances of a known linear system from its outputs.

    The model is

        x[t+1] = A x[t] + B u[t] + G w[t],    w ~ N(0, Q)
        y[t]   = C x[t] + D u[t] + v[t],      v ~ N(0, R)

    Any matrix that is given may be `PerStep`. No starting guess is needed. Time is O(N), and
    memory hardly grows with N.

    Parameters
    ----------
    y : array, shape (..., N, p) or (N,)
        The outputs. NaN marks a missing value.
    a, c : array, shapes (..., n, n) and (..., p, n)
        The dynamics.
    q, r : array, optional
        One of the two covariances, if it is known. It is held fixed.
    structure : {"full", "diagonal", "scalar"}, or a pair for Q and for R
        Which matrices the estimates may be. A scalar one is a multiple of the identity.
    pool : bool
        Fit one Q and one R to the whole batch, and not one to each series. Pad shorter trials
        with NaN.
    intercept : bool
        Also fit a constant in each output of each series. With `pool`, Q and R then maximise the
        restricted likelihood (REML), since so many constants would bias the plain one.
    initial : (mean, covariance), optional
        The first state, as in `log_likelihood`. By default it is stationary with mean zero if A
        is constant and stable, and exactly diffuse otherwise.
    g : array, shape (..., n, m), optional
        The noise-shaping matrix G, which makes Q m × m. By default the identity.
    inputs : array, shape (..., N, k) or (N,), optional
        Known inputs u. They need `b`, `d` or both.
    b, d : array, shapes (..., n, k) and (..., p, k), optional
        How the inputs enter the state and the outputs.
    multistart : bool, optional
        By default several starts compete for the highest maximum, beyond 1000 steps on a cheap
        stand-in for the likelihood. True climbs the likelihood itself from every start, and
        False from only one.
    tol : float, optional
        Stop when the log-likelihood is expected to rise by less than this. By default 1e-6 for
        up to 1000 steps, and 5e-5 beyond, which is a hundredth of a standard error.
    max_iterations : int
        Raise if that takes more steps than this.

    Returns
    -------
    NoiseFit
        Check its `identifiable` before interpreting `q` and `r`. It carries no derivatives.

    Raises
    ------
    ValueError
        If the shapes do not fit together or are ambiguous, there are too few samples, or y has a
        mean that is plainly not zero and that no state can hold, without `intercept`.
    LinAlgError
        If the likelihood has no maximum, or the iteration does not converge. In the second
        case the error's `result` holds the fit that was reached.

    References
    ----------
    M. A. Zagrobelny and J. B. Rawlings (2014) pose the problem over semidefinite Q and R.

    Examples
    --------
    >>> import numpy as np
    >>> from anyeig import kalman
    >>> rng = np.random.default_rng(0)
    >>> y = np.cumsum(rng.normal(0, 1, 20_000)) + rng.normal(0, 2, 20_000)
    >>> fit = kalman.fit_noise(y, 1.0, 1.0)
    >>> fit.q.round(1), fit.r.round(1)
    (array([[1.]]), array([[4.1]]))
    """
    pair = tuple(structure) if isinstance(structure, tuple | list) else (structure, structure)
    if len(pair) != 2:
        raise ValueError(f"structure must be one name, or a pair for Q and R; got {structure!r}")
    for own in pair:
        check_choice("structure", own, Structure)
    for name, flag in {"pool": pool, "intercept": intercept}.items():
        check_choice(name, flag, Literal[True, False])
    if q is not None and r is not None:
        raise ValueError("q and r are both given, so no noise is left to fit. See log_likelihood.")
    structures = (pair[0] if q is None else None), (pair[1] if r is None else None)
    max_iterations = whole_number("max_iterations", max_iterations, 1)
    check_choice("multistart", multistart, Multistart)
    if tol is not None and not tol > 0:
        raise ValueError(f"tol must be positive; got {tol!r}")

    def fit(model: StateSpace) -> tuple[NoiseFit, Array]:
        default = SHORT_TOLERANCE if model.y.shape[-2] <= SHORT_SERIES else LONG_TOLERANCE
        stop = Stopping(default if tol is None else tol, max_iterations)
        series, xp = Series(model.constant(), pool), model.backend.xp
        sizes = series.n if model.g is None else model.g.shape[-1], series.p
        space = Parameters(model.backend, model.a, sizes, structures)
        result, shortfall = _fit(Objective(series, space, pool, intercept), multistart, stop)
        return result, xp.reshape(shortfall, ()) if pool else shortfall

    model = {"y": y, "a": a, "c": c, "q": q, "r": r, "g": g, "inputs": inputs, "b": b, "d": d}
    backend, (result, shortfall) = with_model(fit, "yac", "acgbdqr", initial=initial, **model)
    index = first_failure(backend, shortfall != 0)
    if index is not None:
        message = (
            f"did not converge in {result.n_evaluations} evaluations: its log-likelihood may rise "
            f"by {float(shortfall[index]):.1e}. Raise max_iterations or tol, or fit fewer "
            'parameters with structure="diagonal" or g.'
        )
        raise Cause.NO_CONVERGENCE.error("the fit of y", index, message, result)
    return result


def _fit(objective: Objective, multistart: Multistart, stop: Stopping) -> tuple[NoiseFit, Array]:
    """Return the fit, and the rise that it still lacks: zero where it has converged."""
    series, space, model = objective.series, objective.space, objective.series.model
    backend, xp = model.backend, model.backend.xp
    # Noise smaller than the rounding of y itself is no evidence of noise.
    resolution = 4 * epsilon(xp, model.y) * series.largest()
    guess, smoother, offset = first_guess(objective, resolution)
    climb, information = highest_maximum(objective, guess, smoother, multistart, stop)
    optimum, series = settle(space, climb.point, stop.tol), objective.series

    noise = objective.noise(optimum.parameters)
    last = Filter(series, noise, intercept=objective.intercept)
    if objective.intercept:
        offset = offset + last.run().intercept()
        if objective.is_restricted:
            value = gaussian_log_density(series.n_observed, last.log_det, last.squares)
            optimum = optimum._replace(value=objective.total(value))
    else:
        check_mean(objective, optimum)
    converged = climb.remaining <= stop.tol
    share = select(xp, converged, xp.full_like(optimum.value, DEGENERATE), STALLED)
    unbounded = is_degenerate(series, noise, share[..., None], resolution**2)
    refuse(backend, unbounded, Cause.UNBOUNDED_LIKELIHOOD, "the likelihood of y")
    message = (
        "is singular to working precision: some combination of the outputs has next to no noise. "
        "Drop one of those outputs."
    )
    refuse(backend, last.is_swamped(), Cause.NOT_DEFINITE, "the fitted covariance of y", message)

    def result(x: Array, core: int) -> Array:
        own = x.shape[x.ndim - core :]
        x = xp.reshape(x, own) if objective.pool else xp.broadcast_to(x, (*model.batch, *own))
        return xp.astype(x, x.dtype if x.dtype == xp.bool else model.dtype)

    def as_given(name: str) -> Array:
        x = getattr(model, name)
        return xp.astype(x if name in model.varying else x[..., 0, :, :], model.dtype)

    flat = undetermined(objective, information)
    q, r = (
        result(x[..., 0, :, :], 2) if getattr(model, name) is None else as_given(name)
        for name, x in zip("qr", noise, strict=False)
    )
    q_error, r_error = objective.blocks(standard_errors(objective, optimum, flat))
    fit = NoiseFit(
        q=q,
        r=r,
        log_likelihood=result(optimum.value, 0),
        q_error=result(q_error, 2),
        r_error=result(r_error, 2),
        gain=xp.astype(_gain(objective, noise), model.dtype),
        identifiable=result(~xp.any(flat, axis=-1), 0),
        n_evaluations=objective.evaluations,
        intercept=xp.astype(offset + zeros(xp, model.a, *model.batch, series.p), model.dtype),
    )
    return fit, select(xp, ~converged, climb.remaining)


def _gain(objective: Objective, noise: Noise) -> Array:
    series, model, xp = objective.series, objective.series.model, objective.series.xp
    if model.varying - {"b", "d"}:
        batch = () if objective.pool else model.batch
        return zeros(xp, model.a, *batch, series.n, series.p) + xp.nan
    arrays = series.a, model.c, sandwich(xp, model.g, noise.q), noise.r, series.spread(noise)
    gain = steady_gain(series.backend, *arrays)
    if series.untracked is not None:
        gain = select(xp, ~series.untracked[..., None], gain, xp.nan)
    if objective.pool and math.prod(gain.shape[:-2]) == 1:
        return xp.reshape(gain, gain.shape[-2:])
    return gain
