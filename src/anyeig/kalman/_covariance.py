"""The mean and covariance of the stacked outputs, written out in full."""

import math
from typing import Any

from anyeig._base.backend import Array, ArrayT, Nested, device
from anyeig._base.errors import LinAlgError, check_room, first_failure, label
from anyeig._base.matrix import hermitian_part, identity, select
from anyeig.kalman._blocks import concat, zeros
from anyeig.kalman._model import Model, check_constant, check_count, with_model
from anyeig.kalman._start import gramian, stability

# Forming P takes this many float64 arrays of its size at once: 4.0 to 4.4 by tracemalloc.
COPIES = 4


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
    n_steps = check_count("n_steps", n_steps, 1)

    def form(model: Model) -> Array:
        for name in "acg":
            check_constant(name, getattr(model, name), n_steps, f"{name}[:, None]")
        covariance = stacked_covariance(model, n_steps, burn_in)
        return model.backend.xp.astype(covariance, model.dtype, copy=False)

    backend, result = with_model(form, a=a, c=c, q=q, r=r, g=g)
    xp = backend.xp
    index = first_failure(backend, ~xp.all(xp.isfinite(result), axis=(-2, -1)))
    if index is not None:
        message = f"{label('P', index)} overflows. Take fewer steps, or scale q and r down."
        raise LinAlgError(message, index, "overflow")
    return result


def stacked_covariance(model: Model, n_steps: int, burn_in: int | None) -> Array:
    """Form P in O(N²): for t ≥ s, its block (t, s) is C A^(t−s) cov(x[s]) Cᵀ."""
    xp, p = model.backend.xp, model.c.shape[-2]
    check_room(
        model.backend,
        model.a,
        8 * COPIES * math.prod(model.batch) * (n_steps * p) ** 2,
        f"forming P of shape {(*model.batch, n_steps * p, n_steps * p)}",
        'Take fewer steps. fit_noise and log_likelihood(method="filter") never form P.',
    )
    noise = model.g @ model.q @ model.g.mT
    start = _start_covariance(model, noise, burn_in)[..., None, :, :]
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
    blocks = xp.where(t >= s, blocks, blocks.mT) + select(
        xp, t == s, model.r[..., None, None, :, :]
    )
    matrix = xp.reshape(xp.moveaxis(blocks, -3, -2), (*blocks.shape[:-4], n_steps * p, n_steps * p))
    return hermitian_part(xp, matrix)


def forced_response(model: Model) -> Array:
    """Return the outputs (..., N, p) that the drive alone causes, from a state of zero."""
    xp, n_steps = model.backend.xp, model.drive.shape[-2]

    def delayed(rows: Array, lag: int) -> Array:
        return concat(xp, [zeros(xp, rows, lag, rows.shape[-1]), rows[..., : n_steps - lag, :]], -2)

    states, power, lag = delayed(model.drive, 1), model.a, 1
    while lag < n_steps:
        states, power, lag = states + delayed(states, lag) @ power.mT, power @ power, 2 * lag
    return states @ model.c.mT


def _start_covariance(model: Model, noise: Array, burn_in: int | None) -> Array:
    xp = model.backend.xp
    if burn_in is not None:
        return gramian(xp, model.a, noise, check_count("burn_in", burn_in, 0))
    stable, n_terms = stability(model.backend, model.a, model.eps)
    index = first_failure(model.backend, ~stable)
    if index is not None:
        raise LinAlgError(
            f"{label('a', index)} is not stable, so the outputs have no stationary covariance. "
            "Pass burn_in.",
            index,
            "not stable",
        )
    return select(xp, stable[..., None, None], gramian(xp, model.a, noise, n_terms), xp.nan)


def _powers(xp: Any, a: Array, count: int) -> Array:
    """Return A⁰, A¹, … along a new third axis from the end."""
    power = a[..., None, :, :]
    powers = xp.broadcast_to(identity(xp, a), power.shape)
    while powers.shape[-3] < count:
        powers, power = xp.concat([powers, powers @ power], axis=-3), power @ power
    return powers[..., :count, :, :]
