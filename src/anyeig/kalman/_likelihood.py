"""The log-likelihood of given noise covariances, by the O(N) route or from P itself."""

import functools
from typing import Any

from anyeig._base.backend import Array, ArrayT, Nested
from anyeig._base.errors import LinAlgError, first_failure, label
from anyeig._base.matrix import select
from anyeig._base.options import check_choice
from anyeig.kalman._dense import FACTORIZATIONS, dense_log_likelihood
from anyeig.kalman._model import Model, check_count, with_model
from anyeig.kalman._series import Series
from anyeig.kalman._smoother import (
    Smoother,
    gaussian_log_density,
    is_degenerate,
    is_swamped,
    normalized,
)


def log_likelihood(
    y: ArrayT | Nested,
    a: Any,
    c: Any,
    q: Any,
    r: Any,
    *,
    burn_in: int | None = None,
    method: str = "filter",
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
    check_choice("method", method, ("filter", *FACTORIZATIONS))
    if burn_in is not None:
        burn_in = check_count("burn_in", burn_in, 0)
    evaluate = functools.partial(_evaluate, burn_in=burn_in, method=method)
    return with_model(evaluate, y=y, a=a, c=c, q=q, r=r, g=g, inputs=inputs, b=b, d=d)[1]


def _evaluate(model: Model, burn_in: int | None, method: str) -> Array:
    backend, xp = model.backend, model.backend.xp
    if method == "filter":
        value = _by_filter(model, burn_in)
    else:
        value = dense_log_likelihood(model, burn_in, method)
    index = first_failure(backend, ~xp.isfinite(value))
    if index is not None:
        raise LinAlgError(
            f"the covariance of {label('y', index)} is singular to working precision, or it "
            "overflows. Some combination of the outputs gets too little noise from q and r: add "
            "some to the diagonal of r.",
            index,
            "not positive definite",
        )
    return xp.astype(value, model.dtype)


def _by_filter(model: Model, burn_in: int | None) -> Array:
    series, xp = Series(model, burn_in), model.backend.xp
    noise = series.noise(model.q / series.q_unit, model.r / series.r_unit)
    unit_noise, size = normalized(series, noise)
    smoother = Smoother(series, unit_noise)
    log_det = smoother.log_det + series.freedom * xp.log(size) + series.log_jacobian
    value = gaussian_log_density(series.n_observed, log_det, smoother.squares / size)
    is_lost = is_degenerate(series, unit_noise) | is_swamped(series, noise, smoother)
    return select(xp, ~is_lost, value, xp.nan)
