"""Seeded state-space systems, and a textbook Kalman filter to compare with."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import linalg, signal

KINDS = ("ordinary", "slow", "singular", "missing", "walk")


class System(NamedTuple):
    y: np.ndarray
    a: np.ndarray
    c: np.ndarray
    q: np.ndarray
    r: np.ndarray
    structure: str


def real_series(name):
    """Return "nile", "infl_tbill" or "growth" with shape (N, p). series.md gives the credits."""
    with np.load(Path(__file__).with_name("series.npz")) as archive:
        return archive[name].reshape(len(archive[name]), -1)


def covariance(rng, n, structure="full"):
    """Draw a well-conditioned covariance matrix."""
    scale = np.exp(rng.uniform(-0.7, 0.7, n))
    if structure == "diagonal":
        return np.diag(scale**2)
    root = rng.standard_normal((n, n + 2))
    return (root @ root.T / (n + 2) + 0.2 * np.eye(n)) * np.outer(scale, scale)


def dynamics(rng, n, radius):
    """Draw a matrix with this spectral radius."""
    a = rng.standard_normal((n, n))
    return a * radius / np.abs(np.linalg.eigvals(a)).max()


def noise(rng, cov, count):
    values, vectors = np.linalg.eigh(cov)
    return rng.standard_normal((count, len(cov))) @ (vectors * np.sqrt(values.clip(0))).T


def simulate(rng, a, c, q, r, n_steps):
    """Return outputs from a state that starts at zero, one mode of A's Schur form at a time."""
    triangle, basis = linalg.schur(a, output="complex")
    drive = noise(rng, q, n_steps) @ basis.conj()
    modes = np.zeros_like(drive)
    for i in reversed(range(len(a))):
        modes[:, i] = signal.lfilter(
            [0, 1], [1, -triangle[i, i]], drive[:, i] + modes @ triangle[i]
        )
    return (modes @ basis.T).real @ c.T + noise(rng, r, n_steps)


def draw(seed, kind, n, p, structure, n_steps):
    """Draw a system and its outputs.

    "slow" has a pole at 0.999, "singular" a variance of zero, "missing" lacks a tenth of its
    values, and "walk" has A = I.
    """
    rng = np.random.default_rng(seed)
    a = np.eye(n) if kind == "walk" else dynamics(rng, n, 0.999 if kind == "slow" else 0.85)
    c = rng.standard_normal((p, n))
    q, r = covariance(rng, n, structure), covariance(rng, p, structure)
    if kind == "singular":
        quiet = q if n > 1 and seed % 2 else r
        quiet[-1, :] = quiet[:, -1] = 0
    y = simulate(rng, a, c, q, r, n_steps)
    if kind == "missing":
        y[rng.random(y.shape) < 0.1] = np.nan
    return System(y, a, c, q, r, structure)


def random_system(seed):
    """Draw a system of 1 to 3 states and outputs. Consecutive seeds go through the kinds."""
    rng = np.random.default_rng([seed, 1])
    kind = KINDS[seed % len(KINDS)]
    n, p = (int(size) for size in rng.integers(1, 4, 2))
    n = min(n, p) if kind == "walk" else n
    structure = str(rng.choice(["full", "diagonal"]))
    return draw(seed, kind, n, p, structure, int(rng.choice([100, 300, 1000, 2000])))


def textbook_log_likelihood(y, a, c, q, r, start, drive=None):
    """Filter one step at a time, from a first state of mean zero and covariance `start`."""
    mean, cov, total = np.zeros(len(a)), start, 0.0
    for t, row in enumerate(y):
        seen = ~np.isnan(row)
        error, rows = row[seen] - c[seen] @ mean, c[seen]
        spread = rows @ cov @ rows.T + r[np.ix_(seen, seen)]
        total += np.linalg.slogdet(2 * np.pi * spread)[1] + error @ np.linalg.solve(spread, error)
        gain = np.linalg.solve(spread, rows @ cov).T
        mean = a @ (mean + gain @ error) + (0 if drive is None else drive[t])
        cov = a @ (cov - gain @ spread @ gain.T) @ a.T + q
        cov = (cov + cov.T) / 2
    return -total / 2


def dense_states(y, a, c, q, r, initial=None, drive=None):
    """Smooth by one solve with the covariance of all outputs. No `initial` is a flat prior.

    Each matrix is one for all steps, or a stack. Return means, covariances and the log-likelihood.
    """
    count, n = len(y), np.shape(a)[-1]
    a, c, q, r = (np.broadcast_to(x, (count, *np.shape(x)[-2:])) for x in (a, c, q, r))
    mean, first = (np.zeros(n), np.zeros((n, n))) if initial is None else initial
    # The states are a linear map of the first state and each step's noise.
    response = np.eye(count * n).reshape(count, n, count * n)
    for t in range(count - 1):
        response[t + 1] += a[t] @ response[t]
    response = response.reshape(count * n, -1)
    states = response @ linalg.block_diag(first, *q[:-1]) @ response.T
    means = (
        response @ np.vstack([mean, np.zeros((count, n)) if drive is None else drive])[:-1].ravel()
    )
    seen = ~np.isnan(y.ravel())
    design = linalg.block_diag(*c)[seen]
    outputs = design @ states @ design.T + linalg.block_diag(*r)[np.ix_(seen, seen)]
    precision, errors = np.linalg.inv(outputs), y.ravel()[seen] - design @ means
    gain, log_det = states @ design.T @ precision, np.linalg.slogdet(2 * np.pi * outputs)[1]
    states = states - gain @ design @ states
    if initial is None:
        regressors = design @ response[:, :n]
        doubt = np.linalg.inv(regressors.T @ precision @ regressors)
        start, lever = (
            doubt @ regressors.T @ precision @ errors,
            response[:, :n] - gain @ regressors,
        )
        means, errors = means + response[:, :n] @ start, errors - regressors @ start
        states, log_det = states + lever @ doubt @ lever.T, log_det - np.linalg.slogdet(doubt)[1]
    blocks = np.einsum("titj->tij", states.reshape(count, n, count, n))
    value = -(log_det + errors @ precision @ errors) / 2
    return (means + gain @ errors).reshape(count, n), blocks, value


def tracking(rng, n_steps, q=0.04, r=0.09, axes=1):
    """Return fixes at irregular times of a target under random acceleration, and a, c and g."""
    dt = rng.exponential(1.0, n_steps)[:, None, None]
    a = np.kron(np.eye(2) + dt * np.eye(2, k=1), np.eye(axes))
    g = np.kron(np.concatenate([dt**2 / 2, dt], axis=1), np.eye(axes))
    pushes = np.einsum("tij,tj->ti", g, q**0.5 * rng.standard_normal((n_steps, axes)))
    speed = np.cumsum(pushes[:, axes:], axis=0) - pushes[:, axes:]
    moves = dt[:, 0] * speed + pushes[:, :axes]
    y = np.cumsum(moves, axis=0) - moves + r**0.5 * rng.standard_normal(moves.shape)
    return y, a, np.eye(axes, 2 * axes), g
