"""The jets of powers, the logarithm and their like, each with the check of its domain."""

from typing import Any

from anyeig._base.backend import Array
from anyeig._base.errors import Cause
from anyeig._base.matrix import epsilon, forms, may_hold, select
from anyeig._dense.broadening import tie_fraction
from anyeig._dense.padding import zero_padding
from anyeig._functions.spectrum import Spectrum

JetRows = tuple[Array, Array, Array]  # f, f′ and f″ at the eigenvalues

_WALKS = 32  # the roundings that an entry may have gathered, as in a sum over many samples


def exponential(spectrum: Spectrum) -> JetRows:
    value = spectrum.problem.backend.xp.exp(spectrum.w)
    return value, value, value


def logarithm(spectrum: Spectrum) -> JetRows:
    w = _nonsingular(spectrum, _nonnegative(spectrum, True), True)
    slope = 1 / w
    return spectrum.problem.backend.xp.log(w), slope, -slope * slope


def positive_part(spectrum: Spectrum) -> JetRows:
    xp, w = spectrum.problem.backend.xp, spectrum.w
    return select(xp, ~(w < 0), w), xp.astype(w > 0, w.dtype), None


def power(spectrum: Spectrum, p: Array | float) -> JetRows:
    """At w = 0, a derivative that is infinite counts as 0, as in the pseudo-inverse."""
    xp = spectrum.problem.backend.xp
    w = _nonsingular(spectrum, _nonnegative(spectrum, p % 1 != 0), p < 0)
    is_zero = w == 0
    has_zeros = may_hold(spectrum.problem.backend, is_zero)
    base = select(xp, ~is_zero, w, 1.0) if has_zeros else w
    rows = [base**p, p * base ** (p - 1), p * (p - 1) * base ** (p - 2)]
    if has_zeros:
        rows = [select(xp, ~is_zero | (p == order), row) for order, row in enumerate(rows)]
    return rows[0], rows[1], rows[2]


def _radius(xp: Any, w: Array) -> Array:
    return xp.max(xp.abs(w), axis=-1, keepdims=True)


def _rounding(xp: Any, w: Array) -> Array:
    return tie_fraction(epsilon(xp, w), w.shape[-1]) * _radius(xp, w)


def _entries(spectrum: Spectrum) -> Array:
    problem = spectrum.problem
    return zero_padding(problem.backend.xp, problem.backend.detach(problem.a), problem.mask)


def _nonnegative(spectrum: Spectrum, applies: Array | bool) -> Array:
    """Return w with what is negative only by rounding set to zero. The rest is an error."""
    problem, w, xp = spectrum.problem, spectrum.w, spectrum.problem.backend.xp
    if applies is False or not may_hold(problem.backend, w[..., :1] < 0):
        return w
    negative = (w < 0) & applies
    beyond = negative & (w < -_rounding(xp, w))
    if may_hold(problem.backend, beyond):
        beyond = beyond & (-w > _inherited(spectrum))
    failed = xp.any(beyond, axis=-1)
    return problem.reject(select(xp, ~negative, w), failed, Cause.NOT_SEMIDEFINITE, value=w)


def _inherited(spectrum: Spectrum) -> Array:
    """Return how negative the arithmetic that made the matrix may have left each eigenvalue."""
    xp, w, a = spectrum.problem.backend.xp, spectrum.w, _entries(spectrum)
    eps, radius = spectrum.problem.plan.noise, _radius(xp, w)
    # Each vector is judged by the entries that it sees, so that no large row excuses a small one.
    seen = xp.minimum(forms(xp, xp.abs(a), xp.abs(spectrum.v)), radius)
    if eps < 1e-10:
        return 1e-5 * seen  # it may have been formed in single precision
    scaled = a * (1 + 2**-10 / epsilon(xp, w))  # Veltkamp's rounding to 11 bits
    was_half = xp.all(scaled - (scaled - a) == a, axis=(-2, -1))[..., None]
    share = xp.where(was_half, 2**-8 * seen, 4e-5 * seen)
    # The rows of diag(p) − ppᵀ sum to zero, but that of a likely class has cancelled from 1 − 1.
    underflow = w.shape[-1] * float(xp.finfo(w.dtype).smallest_normal)
    is_off = xp.abs(xp.sum(a, axis=-1)) > 32 * eps * xp.sum(xp.abs(a), axis=-1) + underflow
    has_cancelled = (xp.count_nonzero(is_off, axis=-1) <= 1) & (xp.sum(w, axis=-1) > 0)
    return xp.where(has_cancelled[..., None], xp.clip(share, min=2 * eps), share)


def _nonsingular(spectrum: Spectrum, w: Array, applies: Array | bool) -> Array:
    """Return w, unless an eigenvalue is zero or cannot be told from zero."""
    problem, xp = spectrum.problem, spectrum.problem.backend.xp
    if applies is False:
        return w
    doubtful = (xp.abs(w) <= _rounding(xp, w)) & applies
    if not may_hold(problem.backend, doubtful):
        return w
    # A graded matrix can fix its tiny eigenvalues well. The Rayleigh quotient shows whether it has.
    a, unit = _entries(spectrum), select(xp, _radius(xp, w) > 0, _radius(xp, w), 1.0)
    sizes, weights = xp.abs(a) / unit[..., None], xp.abs(spectrum.v)
    # Among many entries, rounding errors add up as a random walk does, far below their bound.
    bound, walk = forms(xp, sizes, weights), xp.sqrt(forms(xp, sizes**2, weights**2))
    noise = epsilon(xp, w) * unit * xp.where(walk > 0, xp.minimum(bound, _WALKS * walk), bound)
    error = xp.abs(forms(xp, a, spectrum.v) - w) + noise
    doubtful = doubtful & (4 * error >= xp.abs(w))
    doubtful = doubtful if spectrum.real is None else doubtful & spectrum.real
    return problem.reject(w, xp.any(doubtful, axis=-1), Cause.SINGULAR)
