"""Measures of error, on NumPy arrays. A check that fails raises AssertionError."""

import contextlib
from typing import NamedTuple

import numpy as np

from anyeig_conformance.families import adjoint, pad

RATIO_LIMIT = 20  # the lower of the two thresholds in LAPACK's own tests
TIE_STEP = 7.3e-12  # by which a derivative sets tied doubles apart, relative to their size
TIE_RATIO = 0.99173  # entries this near the largest modulus tie with it, in the phase rule


class Figure(NamedTuple):
    """A measured error, and the most that it may be."""

    name: str
    error: float
    limit: float

    @property
    def ratio(self) -> float:
        return self.error / self.limit


_RECORDERS: list[list[Figure]] = []


@contextlib.contextmanager
def recording():
    """Collect the figures of the checks that run inside."""
    _RECORDERS.append([])
    try:
        yield _RECORDERS[-1]
    finally:
        _RECORDERS.pop()


def within(name, errors, limit):
    """Check that every error is at most `limit`. NaN fails."""
    errors = np.nan_to_num(np.asarray(errors, float), nan=np.inf, posinf=np.inf)
    worst = float(errors.max(initial=0))
    for figures in _RECORDERS:
        figures.append(Figure(name, worst, float(limit)))
    if worst > limit:
        index = [int(i) for i in np.unravel_index(errors.argmax(), errors.shape)]
        raise AssertionError(f"{name} is {worst:.3g} at {index}, above the limit {limit:.3g}")


def epsilon(x):
    return float(np.finfo(x.dtype).eps)


def widen(x):
    return np.asarray(x).astype(np.promote_types(np.asarray(x).dtype, float))


def close(actual, expected, limit=None, *, scale=None, axis=None, name="error"):
    """Check the largest difference, relative to `scale` or to the largest expected entry.

    With `axis`, each slice over those axes has its own scale. The default limit is 20·n·eps.
    """
    expected = widen(expected)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    if limit is None:
        limit = RATIO_LIMIT * max([1, *actual.shape[-1:]]) * epsilon(actual)
    if scale is None:
        scale = np.abs(expected).max(axis=axis, keepdims=True, initial=0)
    within(name, np.abs(widen(actual) - expected) / np.where(scale == 0, 1, scale), limit)


def _norm(x):
    return np.abs(x).sum(axis=-2).max(axis=-1, initial=0)


def residual_ratio(a, w, v, b=None):
    """Return ‖A − V W Vᴴ‖/(‖A‖ n eps), or ‖A V − B V W‖/(‖A‖ ‖V‖ n eps), in 1-norms."""
    unit, a, v = a.shape[-1] * epsilon(w), widen(a), widen(v)
    size = np.where(_norm(a) > 0, _norm(a), 1)[..., None, None]
    a, scaled = a / size, v * (widen(w)[..., None, :] / size)
    if b is None:
        return _norm(a - scaled @ adjoint(v)) / unit
    return _norm(a @ v - widen(b) @ scaled) / (_norm(v) * unit)


def orthogonality_ratio(v, b=None):
    """Return ‖I − V Vᴴ‖/(n eps), or ‖I − Vᴴ B V‖/(n eps), in the 1-norm."""
    n, eps, v = v.shape[-1], epsilon(v), widen(v)
    gram = v @ adjoint(v) if b is None else adjoint(v) @ widen(b) @ v
    return _norm(np.eye(n) - gram) / (n * eps)


def check_eigenpairs(a, w, v, b=None, *, label=""):
    """Check dtypes, shapes, ascending order and LAPACK's two ratios."""
    assert (w.dtype, v.dtype) == (a.real.dtype, a.dtype), f"dtypes {w.dtype} and {v.dtype}"
    assert (w.shape, v.shape) == (a.shape[:-1], a.shape), f"shapes {w.shape} and {v.shape}"
    within(f"{label} residual ratio".strip(), residual_ratio(a, w, v, b), RATIO_LIMIT)
    within(f"{label} orthogonality ratio".strip(), orthogonality_ratio(v, b), RATIO_LIMIT)
    assert np.all(w[..., :-1] <= w[..., 1:]), "the eigenvalues are not in ascending order"


def check_small_pairs(a, expected, w, v=None, b=None):
    """Check each value, and each vector's Rayleigh quotient, against that value's own size."""
    limit = 1e-3 if epsilon(w) > 1e-10 else 1e-9
    close(w, expected, limit, scale=np.abs(expected), name="graded value")
    if v is not None:
        within("graded orthogonality ratio", orthogonality_ratio(v, b), RATIO_LIMIT)
        quotients = np.sum(v.conj() * (widen(a) @ v), axis=-2).real
        close(quotients, expected, limit, scale=np.abs(expected), name="graded Rayleigh quotient")


def check_phase(v):
    """Check that the first of the largest entries of each column is real and positive."""
    moduli = np.abs(widen(v))
    moduli /= moduli.max(axis=-2, keepdims=True)
    # An entry within rounding of the threshold may count either way.
    margin = 8 * epsilon(v)
    is_tied = moduli >= TIE_RATIO + margin
    is_candidate = (moduli >= TIE_RATIO - margin) & (np.cumsum(is_tied, axis=-2) <= is_tied)
    is_pivot = is_candidate & (v.real > 0) & (v.imag == 0)
    assert is_pivot.any(axis=-2).all(), "a vector breaks the sign and phase rule"


def check_padded(a, mask, w, v, b=None, *, label=""):
    """Check that real pairs come first, and then a zero and a unit vector for each ghost."""
    assert (w.shape, v.shape) == (a.shape[:-1], a.shape), "a ghost or a real pair is lost"
    n = a.shape[-1]
    mask = np.broadcast_to(mask, w.shape).reshape(-1, n)
    order, sizes = np.argsort(~mask, axis=-1, kind="stable"), mask.sum(axis=-1)

    def real_first(x):
        x = np.broadcast_to(x, v.shape).reshape(-1, n, n)
        return np.take_along_axis(x, order[:, :, None], axis=1)

    a, b = (
        None if x is None else np.take_along_axis(real_first(x), order[:, None, :], axis=2)
        for x in (a, b)
    )
    w, v = w.reshape(-1, n), real_first(v)
    is_real = np.arange(n) < sizes[:, None]
    assert not w[~is_real].any(), "a ghost has an eigenvalue other than 0"
    ghosts = np.eye(n) * ~is_real[:, None, :]
    assert np.array_equal(v - pad(v, is_real), ghosts), "a ghost is lost or mixed with real vectors"
    for size in np.unique(sizes[sizes > 0]):
        block = np.s_[sizes == size, :size, :size]
        metric = None if b is None else b[block]
        check_eigenpairs(a[block], w[block[:2]], v[block], metric, label=label)
