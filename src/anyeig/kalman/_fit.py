"""Maximum-likelihood estimates of Q and R."""

from typing import Any, Generic, Literal, NamedTuple

from anyeig._base.backend import Array, ArrayT, Nested
from anyeig._base.errors import LinAlgError, first_failure, label
from anyeig._base.matrix import diagonal, epsilon, select
from anyeig._base.options import check_choice
from anyeig.kalman._gain import steady_gain
from anyeig.kalman._maximize import Climb
from anyeig.kalman._model import Model, check_count, with_model
from anyeig.kalman._newton import settle
from anyeig.kalman._objective import Objective
from anyeig.kalman._parameters import Parameters
from anyeig.kalman._search import climb_all, race, starts
from anyeig.kalman._series import Series
from anyeig.kalman._smoother import DEGENERATE, is_degenerate, is_swamped
from anyeig.kalman._uncertainty import standard_errors, undetermined
from anyeig.kalman._whittle import Spectrum

# Up to this many steps, every start climbs the likelihood itself, and not its stand-in.
SHORT_SERIES = 1000
# With more parameters than this, Q and R get few corners each: a corner costs as much as a fit.
FEW_PARAMETERS, FEW_CORNERS = 30, 4
# On a short series the information is a rough Hessian, and may understate the rise that remains.
SHORT_TOLERANCE, LONG_TOLERANCE = 1e-6, 5e-5
# The stand-in needs this share of each output. On 700 series, it hid a maximum at 20% and 44%.
SPARSE = 0.6
# A series is patchy if an output has less than this share, or less than half of some window.
PATCHY, WINDOW = 0.8, 24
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
    structure: str = "full",
    g: Any = None,
    inputs: Any = None,
    b: Any = None,
    d: Any = None,
    multistart: bool | None = None,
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
    check_choice("structure", structure, Literal["full", "diagonal"])
    max_iterations = check_count("max_iterations", max_iterations, 1)
    check_choice("multistart", multistart, Literal[None, True, False])
    if tol is not None and not tol > 0:
        raise ValueError(f"tol must be positive; got {tol!r}")
    backend, (result, shortfall) = with_model(
        lambda model: _fit(model.constant(), structure == "full", multistart, tol, max_iterations),
        y=y, a=a, c=c, g=g, inputs=inputs, b=b, d=d,
    )  # fmt: skip
    index = first_failure(backend, shortfall != 0)
    if index is not None:
        raise LinAlgError(
            f"the fit of {label('y', index)} did not converge in {result.n_evaluations} "
            f"evaluations: its log-likelihood may rise by {float(shortfall[index]):.1e}. "
            'Raise max_iterations or tol, or fit fewer parameters with structure="diagonal" or g.',
            index,
            "no convergence",
            result,
        )
    return result


def _fit(
    model: Model, full: bool, multistart: bool | None, tol: float | None, max_iterations: int
) -> tuple[NoiseFit, Array]:
    """Return the fit, and the rise that it still lacks: zero where it has converged."""
    if tol is None:
        tol = SHORT_TOLERANCE if model.y.shape[-2] <= SHORT_SERIES else LONG_TOLERANCE
    backend, xp = model.backend, model.backend.xp
    space = Parameters(backend, model.a, (model.g.shape[-1], model.c.shape[-2]), full)
    series = Series(model)
    _check_sample_size(series, space, model.batch)
    # Noise smaller than the rounding of y itself is no evidence of noise.
    resolution = 4 * epsilon(xp, model.y) * xp.max(xp.abs(model.y.mT), axis=-1) / series.output_unit

    objective = Objective(series, space, len(model.batch))
    guess = xp.broadcast_to(space.identity, (*model.batch, space.count))
    climb, information = _search(objective, guess, resolution, multistart, tol, max_iterations)
    optimum = settle(space, climb.point, tol)

    q, r = space.split(space.matrix(optimum.parameters))
    noise = series.noise(q, r)
    converged = climb.remaining <= tol
    share = select(xp, converged, xp.full_like(optimum.value, DEGENERATE), STALLED)
    _check_bounded(series, is_degenerate(series, noise, share[..., None], resolution**2))
    index = first_failure(backend, is_swamped(series, noise))
    if index is not None:
        raise LinAlgError(
            f"the fitted covariance of {label('y', index)} is singular to working precision: "
            "some combination of the outputs has next to no noise. Drop one of those outputs.",
            index,
            "not positive definite",
        )
    flat = undetermined(objective, information)
    q_error, r_error = space.split(standard_errors(objective, optimum, flat))
    gain = (
        steady_gain(series, noise) * series.state_unit[..., None] / series.output_unit[..., None, :]
    )
    values = (
        q * series.q_unit,
        r * series.r_unit,
        optimum.value,
        q_error * series.q_unit,
        r_error * series.r_unit,
        gain,
    )
    q, r, value, q_error, r_error, gain = (xp.astype(x, model.dtype) for x in values)
    result = NoiseFit(
        q, r, value, q_error, r_error, gain, ~xp.any(flat, axis=-1), objective.evaluations
    )
    return result, select(xp, ~converged, climb.remaining)


def _search(
    objective: Objective,
    guess: Array,
    resolution: Array,
    multistart: bool | None,
    tol: float,
    max_iterations: int,
) -> tuple[Climb, Array]:
    """Return the highest climb, and the information at the guess."""
    series, space, xp = objective.series, objective.space, objective.series.xp
    smoother = objective.smoother(guess)
    size = xp.mean(diagonal(xp, series.noise(*space.split(space.matrix(guess))).step), axis=-1)
    scale = smoother.squares / series.freedom / size
    has_noise = scale > xp.min(resolution, axis=-1) ** 2
    _check_bounded(series, ~(xp.isfinite(smoother.log_det + scale) & has_noise))
    series.center(smoother.states())
    guess = scale[..., None] * guess
    most = space.order if multistart or space.count <= FEW_PARAMETERS else FEW_CORNERS
    points = guess[None, ...] if multistart is False else starts(space, guess, most)
    is_exact = multistart or series.n_steps <= SHORT_SERIES or _has_less(series, SPARSE)
    spectrum = None if is_exact else Spectrum(series, space, smoother)
    del smoother  # its memory
    is_patchy = spectrum is not None and _is_patchy(series)
    # Gaps can leave a parameter undetermined, which the stand-in does not know.
    if spectrum is None or is_patchy:
        first = objective.at(guess)
        information = first.axes.mT @ first.information @ first.axes
    else:
        information = spectrum.information()
    if spectrum is None:
        return climb_all(objective, points, tol, max_iterations), information
    refill = is_patchy and multistart is None
    return race(objective, spectrum, points, refill, tol, max_iterations), information


def _is_patchy(series: Series) -> bool:
    """Tell whether gaps are many or long, so that what fills them shapes the stand-in."""
    if series.observed is None:
        return False
    xp = series.xp
    seen = xp.cumulative_sum(series.sharing.expand(series.observed[..., None]), axis=-3)
    has_hole = xp.any(seen[..., WINDOW:, :, :] - seen[..., :-WINDOW, :, :] < WINDOW / 2)
    return bool(has_hole) or _has_less(series, PATCHY)


def _has_less(series: Series, share: float) -> bool:
    return bool(series.xp.any(series.counts < share * series.n_steps))


def _check_sample_size(series: Series, space: Parameters, batch: tuple[int, ...]) -> None:
    backend, xp = series.backend, series.xp
    index = first_failure(backend, series.counts == 0)
    if index is not None:
        raise ValueError(
            f"output {index[-1]} of {label('y', index[:-1])} is NaN throughout. "
            "Drop it, and its row of c."
        )
    freedom = xp.broadcast_to(series.freedom, batch)
    index = first_failure(backend, freedom <= space.count)
    if index is not None:
        raise ValueError(
            f"{label('y', index)} has too few samples: {space.count} parameters need more than "
            f"the {int(freedom[index])} values that are observed and not used up by a diffuse start"
        )


def _check_bounded(series: Series, unbounded: Array) -> None:
    index = first_failure(series.backend, unbounded)
    if index is not None:
        raise LinAlgError(
            f"the likelihood of {label('y', index)} has no maximum: the model predicts some "
            "combination of its outputs exactly. Drop outputs that are constant or that repeat "
            "others, or use a longer series. If A is explosive, a long gap may also overflow.",
            index,
            "unbounded likelihood",
        )
