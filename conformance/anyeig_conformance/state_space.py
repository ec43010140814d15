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
