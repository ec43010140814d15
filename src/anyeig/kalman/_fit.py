"""Maximum-likelihood estimates of Q and R."""

from typing import Any, Generic, Literal, NamedTuple, TypeAlias

from anyeig._base.backend import Array, ArrayT, Nested
from anyeig._base.errors import Cause, first_failure
from anyeig._base.matrix import epsilon, select
from anyeig._base.options import check_choice, whole_number
from anyeig.kalman._climb import Stopping, settle
from anyeig.kalman._model import StateSpace, refuse, with_model
from anyeig.kalman._multistart import SHORT_SERIES, Multistart, highest_maximum
from anyeig.kalman._objective import Objective, Parameters, standard_errors, undetermined
from anyeig.kalman._series import Series
from anyeig.kalman._smoother import DEGENERATE, is_degenerate, is_swamped, steady_gain

Structure: TypeAlias = Literal["full", "diagonal"]

# On a short series the information is a rough Hessian, and may understate the rise that remains.
SHORT_TOLERANCE, LONG_TOLERANCE = 1e-6, 5e-5
# A climb that stalls this close to a singular P was on its way to an infinite likelihood.
STALLED = 1e-8


class NoiseFit(NamedTuple, Generic[ArrayT]):
    """The result of `fit_noise`. Arrays have the batch shape in front.

    Attributes
    ----------
    q, r : array
        The estimates: symmetric, positive semidefinite, and possibly singular.
    log_likelihood : array
        `kalman.log_likelihood` at the estimates.
    q_error, r_error : array
        Asymptotic standard error of each entry. Infinite where the data do not determine the
        entry, and zero where the structure fixes it.
    gain : array, shape (..., n, p)
        The steady-state gain K of the update x ← x + K (y − C x). The predictor's gain is A K.
        NaN in the rows of an explosive state that no output sees.
    identifiable : array of bool
        False if other Q and R of the same structure give the outputs the same distribution.
        The estimates are then one of many.
    n_evaluations : int
        How many times the likelihood and its derivatives were evaluated.
    """

    q: ArrayT
    r: ArrayT
    log_likelihood: ArrayT
    q_error: ArrayT
    r_error: ArrayT
    gain: ArrayT
    identifiable: ArrayT
    n_evaluations: int


def fit_noise(
    y: ArrayT | Nested,
    a: Any,
    c: Any,
    *,
    structure: Structure = "full",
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

    The first state is stationary with mean zero if A is stable, and exactly diffuse otherwise.
    No starting guess is needed. Time and memory are O(N).

    Parameters
    ----------
    y : array, shape (..., N, p) or (N,)
        The outputs. NaN marks a missing value. Each series of a batch gets its own estimates.
    a, c : array, shapes (..., n, n) and (..., p, n)
        The dynamics.
    structure : {"full", "diagonal"}
        Whether Q and R may have entries off the diagonal.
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
        If the shapes do not fit together or are ambiguous, or there are too few samples.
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
    check_choice("structure", structure, Structure)
    max_iterations = whole_number("max_iterations", max_iterations, 1)
    check_choice("multistart", multistart, Multistart)
    if tol is not None and not tol > 0:
        raise ValueError(f"tol must be positive; got {tol!r}")

    def fit(model: StateSpace) -> tuple[NoiseFit, Array]:
        default = SHORT_TOLERANCE if model.y.shape[-2] <= SHORT_SERIES else LONG_TOLERANCE
        stop = Stopping(default if tol is None else tol, max_iterations)
        return _fit(model.constant(), structure, multistart, stop)

    backend, (result, shortfall) = with_model(fit, y=y, a=a, c=c, g=g, inputs=inputs, b=b, d=d)
    index = first_failure(backend, shortfall != 0)
    if index is not None:
        message = (
            f"did not converge in {result.n_evaluations} evaluations: its log-likelihood may rise "
            f"by {float(shortfall[index]):.1e}. Raise max_iterations or tol, or fit fewer "
            'parameters with structure="diagonal" or g.'
        )
        raise Cause.NO_CONVERGENCE.error("the fit of y", index, message, result)
    return result


def _fit(
    model: StateSpace, structure: Structure, multistart: Multistart, stop: Stopping
) -> tuple[NoiseFit, Array]:
    """Return the fit, and the rise that it still lacks: zero where it has converged."""
    backend, xp = model.backend, model.backend.xp
    m, p = model.g.shape[-1], model.c.shape[-2]
    space = Parameters(backend, model.a, m, p, full=structure == "full")
    series = Series(model)
    _check_sample_size(series, space, model.batch)
    # Noise smaller than the rounding of y itself is no evidence of noise.
    resolution = 4 * epsilon(xp, model.y) * xp.max(xp.abs(model.y.mT), axis=-1) / series.output_unit

    objective = Objective(series, space, len(model.batch))
    guess = xp.broadcast_to(space.identity, (*model.batch, space.count))
    climb, information = highest_maximum(objective, guess, resolution, multistart, stop)
    optimum = settle(space, climb.point, stop.tol)

    q, r = space.split(space.matrix(optimum.parameters))
    noise = series.noise(q, r)
    converged = climb.remaining <= stop.tol
    share = select(xp, converged, xp.full_like(optimum.value, DEGENERATE), STALLED)
    unbounded = is_degenerate(series, noise, share[..., None], resolution**2)
    refuse(backend, unbounded, Cause.UNBOUNDED_LIKELIHOOD, "the likelihood of y")
    message = (
        "is singular to working precision: some combination of the outputs has next to no noise. "
        "Drop one of those outputs."
    )
    swamped = is_swamped(series, noise)
    refuse(backend, swamped, Cause.NOT_DEFINITE, "the fitted covariance of y", message)

    flat = undetermined(objective, information)
    q_error, r_error = space.split(standard_errors(objective, optimum, flat))
    gain = steady_gain(series, noise) * series.state_unit[..., None]
    result = NoiseFit(
        q=xp.astype(q * series.q_unit, model.dtype),
        r=xp.astype(r * series.r_unit, model.dtype),
        log_likelihood=xp.astype(optimum.value, model.dtype),
        q_error=xp.astype(q_error * series.q_unit, model.dtype),
        r_error=xp.astype(r_error * series.r_unit, model.dtype),
        gain=xp.astype(gain / series.output_unit[..., None, :], model.dtype),
        identifiable=~xp.any(flat, axis=-1),
        n_evaluations=objective.evaluations,
    )
    return result, select(xp, ~converged, climb.remaining)


def _check_sample_size(series: Series, space: Parameters, batch: tuple[int, ...]) -> None:
    backend, xp = series.backend, series.xp
    index = first_failure(backend, series.counts == 0)
    if index is not None:
        *place, output = index
        raise ValueError(
            f"output {output} of y{place or ''} is NaN throughout. Drop it, and its row of c."
        )
    freedom = xp.broadcast_to(series.freedom, batch)
    index = first_failure(backend, freedom <= space.count)
    if index is not None:
        raise ValueError(
            f"y{list(index) or ''} has too few samples: {space.count} parameters need more than "
            f"the {int(freedom[index])} values that are observed and not used up by a diffuse start"
        )
