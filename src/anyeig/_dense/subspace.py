"""What `rcond` keeps of a singular b.

With its rows scaled to a unit diagonal, b has three kinds of direction: those that are kept, small
ones that are cut off, and null ones, in which it vanishes to rounding. A row whose diagonal is
nothing but rounding cannot be scaled: it is massless, and null as it stands.
"""

from typing import Any, NamedTuple

from anyeig._base import errors
from anyeig._base.backend import Array, Backend
from anyeig._base.errors import Status
from anyeig._base.matrix import (
    adjoint,
    diagonal,
    hermitian_part,
    indices,
    may_hold,
    pairs,
    select,
)
from anyeig._base.product import product
from anyeig._dense.daleckii_krein import FunctionRule
from anyeig._dense.divided import make_jet
from anyeig._dense.padding import place_ghosts, real_pairs, zero_padding
from anyeig._dense.rule import EighRule
from anyeig._dense.symmetry import clean

_ONE_UNIT = 100  # diagonal entries within this ratio are taken to share their units
_FAINT = 100  # in eps: the most that a constant channel may leave, beside the largest variance
_WELL_CONDITIONED = 1e3  # Cholesky's factor serves up to here, even in float32 and under a trace


class Subspace(NamedTuple):
    """A basis in which to solve, with what is not kept masked. Fields broadcast over the batch."""

    frame: Array  # T, whose kept columns follow their span as b changes
    b: Array  # Tᴴ B T
    kept: Array  # marks columns
    units: Array  # D, by which the rows are scaled
    massive: Array  # marks rows
    residue: Array  # the diagonal of b over its largest entry: in a massless row, its rounding
    null: Array  # the orthogonal projector on the null space of D B D
    noise: Array  # the most that D B D may be there
    blur: (
        Array  # the other eigenvectors, each times the angle by which the null space may lean to it
    )


class _Spectrum(NamedTuple):
    """The constant eigenpairs of D B D without its massless rows, which give the ghosts."""

    s: Array
    u: Array
    kept: Array
    null: Array
    indefinite: Array


def split(
    backend: Backend,
    b: Array,
    mask: Array | None,
    rcond: float,
    tolerance: float | None,
    eps: float,
) -> tuple[Subspace, Array]:
    """Return the subspace and a status. `eps` is that of the rounding in b."""
    xp, n = backend.xp, b.shape[-1]
    fixed, status = clean(backend, backend.detach(b), mask, tolerance, "b")
    b = hermitian_part(xp, zero_padding(xp, b, mask))
    masses = diagonal(xp, fixed)
    heaviest = xp.max(xp.abs(masses), axis=-1, keepdims=True)
    heaviest = select(xp, heaviest > 0, heaviest, 1.0)
    massive = _massive_rows(backend, fixed / heaviest[..., None], eps)
    rounding = max(n, 16) * eps  # even a small b has the rounding of its entries and its scaling

    units = xp.where(massive, diagonal(xp, b), heaviest) ** -0.5
    spectrum = _decompose(backend, fixed, backend.detach(units), massive, rcond, rounding)
    # In one unit, the directions to cut are the eigenvectors of b itself, if they are as many.
    is_even = xp.all(~massive | (_ONE_UNIT * masses >= heaviest), axis=-1, keepdims=True)
    is_even = is_even & (_count(xp, spectrum.kept) < _count(xp, massive))
    if may_hold(backend, is_even):
        plain = _decompose(backend, fixed, heaviest**-0.5, massive, rcond, rounding)
        is_even = is_even & (_count(xp, plain.kept) == _count(xp, spectrum.kept))
        units = xp.where(is_even, heaviest**-0.5, units)
        conditions = is_even, is_even[..., None], is_even, is_even, is_even[..., 0]
        spectrum = _Spectrum(*map(xp.where, conditions, plain, spectrum))
    s, u, kept, null, indefinite = spectrum

    roots = xp.sqrt(xp.maximum(masses, max(rcond, rounding) * heaviest))
    is_stray = ~massive[..., None] & (xp.abs(fixed) > xp.multiply(*pairs(roots)))
    indefinite = indefinite | xp.any(is_stray, axis=(-2, -1))
    status = xp.maximum(status, errors.flag(xp, indefinite, Status.B_NOT_DEFINITE))

    # A b that needs no turning keeps its rows, and so does a, whose grading then survives.
    largest = xp.max(s, axis=-1, keepdims=True)
    is_clear = ~real_pairs(xp, massive) | (kept & (_WELL_CONDITIONED * s > largest))
    places = xp.cumulative_sum(xp.astype(massive, indices(xp, s).dtype), axis=-1) - 1
    rows = place_ghosts(xp, xp.astype(places[..., None] == indices(xp, s), u.dtype), massive)
    frame = xp.where(xp.all(is_clear, axis=-1)[..., None, None], rows, u)

    u = u if mask is None else select(xp, mask[..., None], u)  # padding is in no space
    scaled = scale(b, units)
    if backend.is_tracked(b) and may_hold(backend, ~kept):
        # The span has a derivative where single eigenvectors have none.
        span = spectral_function(backend, scaled, s, u, xp.astype(kept, s.dtype))
        turn = product(backend, span - backend.detach(span), frame)
        frame = frame + select(xp, kept[..., None, :], turn)
    frame = units[..., None] * frame
    noise = eps * largest[..., 0] + xp.max(select(xp, null, xp.abs(s)), axis=-1)
    angles = select(xp, ~null, 2 * eps * largest / select(xp, ~null, xp.abs(s), 1.0))
    subspace = Subspace(
        *(frame, product(backend, adjoint(xp, frame), b, frame), kept),
        *(units, massive, xp.abs(masses) / heaviest),
        spectral_function(backend, scaled, s, u, xp.astype(null, s.dtype)),
        *(noise, u * angles[..., None, :]),
    )
    return subspace, status


def _massive_rows(backend: Backend, b: Array, eps: float) -> Array:
    """Mark the rows whose diagonal is more than rounding, in a b whose largest entry is 1.

    The variance of a constant channel is the squared error of its mean, so a large constant looks
    like a channel in small units. But it correlates by rounding alone with the channels that vary,
    and fully with other constants.
    """
    xp = backend.xp
    masses = diagonal(xp, b)
    massive = masses > (b.shape[-1] * eps) ** 2
    is_tiny = masses < _FAINT * eps
    if not may_hold(backend, massive & is_tiny):
        return massive
    correlation = xp.abs(scale(b, select(xp, massive, masses, xp.inf) ** -0.5))
    is_faint = correlation < eps**0.5
    is_alike = (correlation > 1 - eps**0.5) & is_tiny[..., None, :]
    is_noisy = xp.any(is_faint & (correlation > 0), axis=-1)
    return massive & ~(is_tiny & is_noisy & xp.all(is_faint | is_alike, axis=-1))


def _decompose(
    backend: Backend, b: Array, units: Array, massive: Array, rcond: float, rounding: float
) -> _Spectrum:
    xp = backend.xp
    s, u = constant_eigh(backend, scale(b, units), massive)
    largest = xp.max(s, axis=-1, keepdims=True)
    cutoff = max(rcond, rounding) * largest
    return _Spectrum(
        s, u, s > cutoff, xp.abs(s) <= rounding * largest, ~xp.all(s >= -cutoff, axis=-1)
    )


def _count(xp: Any, marked: Array) -> Array:
    return xp.count_nonzero(marked, axis=-1, keepdims=True)


def scale(x: Array, units: Array) -> Array:
    """Return D X D."""
    return units[..., :, None] * x * units[..., None, :]


def constant_eigh(backend: Backend, x: Array, mask: Array | None = None) -> tuple[Array, Array]:
    """Return eigenpairs that carry no derivative; NaN for a matrix that is not finite."""
    w, v, *_ = backend.apply(EighRule(broadening=None), backend.detach(x), None, None, mask, None)
    return backend.detach(w), backend.detach(v)


def spectral_function(backend: Backend, x: Array, w: Array, v: Array, *jet: Array) -> Array:
    """Return f(X), from constant eigenpairs and f, f′ and f″, with derivatives exact at ties."""
    return backend.apply(FunctionRule(False), x, None, w, v, make_jet(backend.xp, *jet))[0]
