"""A metric b, factorised once for many solves."""

from dataclasses import dataclass, field
from typing import NamedTuple

from anyeig import _errors as errors
from anyeig._backend import Array, Arrays, Backend, device
from anyeig._checks import asymmetry_tolerance, clean
from anyeig._delegate import delegated
from anyeig._eigh_rule import EighRule
from anyeig._inputs import as_mask, as_operands, batch_shape, check_square, with_rank
from anyeig._matrix import adjoint, epsilon
from anyeig._padding import real_pairs, zero_padding
from anyeig._product import product
from anyeig._solve import SCHEMES


@dataclass(frozen=True, eq=False)
class Metric:
    """A factorised b, made by `factorize` and accepted wherever b is.

    Attributes
    ----------
    b, mask, scheme, rcond
        What was factorised, and how. Derivatives reach `b`.
    """

    b: Array = field(repr=False)
    mask: Array | None = field(repr=False)
    scheme: str
    rcond: float | None
    _basis: Array = field(repr=False)  # W, a constant, with Wᴴ B W = I
    _status: Array | None = field(default=None, repr=False)
    _subspace: "Subspace | None" = field(default=None, repr=False)


class Subspace(NamedTuple):
    """What `rcond` keeps. The problem is solved in the eigenbasis of b, with the rest masked."""

    frame: Array  # the eigenvectors U of b, which carry its derivative
    b: Array  # Uᴴ B U
    kept: Array


class _FactorRule(NamedTuple):
    """(b, mask) → (basis, status), for constant input."""

    scheme: str
    tolerance: float | None

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        b, mask = inputs
        if 0 in b.shape:
            xp = backend.xp
            return xp.zeros_like(b), xp.zeros(b.shape[:-2], dtype=xp.int8, device=device(b))
        return SCHEMES[self.scheme](backend, b, mask, self.tolerance)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        return None, None

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        return None, None


@delegated
def factorize(
    b: Array,
    *,
    mask: Array | None = None,
    scheme: str = "chol",
    rcond: float | None = None,
    on_error: str = "raise",
    symmetrize: bool = False,
) -> Metric:
    """Factorise a positive definite b once, for many solves.

    Parameters
    ----------
    b : array, shape (..., n, n)
    mask : bool array, shape (..., n), optional
        True for real rows. Solves with this metric use it too.
    scheme : {"chol", "lowd", "stable"}
        As in `eigh`.
    rcond : float, optional
        Drop the eigenvectors of b whose eigenvalue is at most `rcond` times the largest, or is
        rounding noise. Solves return them as ghosts, with eigenvalue 0.
    on_error, symmetrize
        As in `eigh`.

    Returns
    -------
    Metric
        Pass it as `b`. Derivatives of those solves reach the `b` given here.
    """
    errors.check_choice("scheme", scheme, tuple(SCHEMES))
    errors.check_choice("on_error", on_error, ("raise", "nan"))
    if rcond is not None and not 0 <= rcond < 1:
        raise ValueError(f"rcond must be in [0, 1); got {rcond!r}")
    backend, (b,), input_eps = as_operands(b=b)
    check_square("b", b)
    xp, mask = backend.xp, as_mask(backend, mask, b)
    rank = len(batch_shape(b=b.shape[:-2], mask=() if mask is None else mask.shape[:-1]))
    aligned = with_rank(xp, b, rank + 2), with_rank(xp, mask, rank + 1)
    tolerance = asymmetry_tolerance(input_eps, symmetrize)
    if rcond is None or 0 in b.shape:
        subspace, rule = None, _FactorRule(scheme, tolerance)
        basis, status = backend.apply(rule, backend.detach(aligned[0]), aligned[1])
    else:
        with backend.exact_arithmetic():
            subspace, basis, status = _truncate(backend, *aligned, rcond, tolerance)
    if on_error == "raise":
        errors.raise_failure(backend, status, ("a", "b"), ((), b.shape[:-2]))
    return Metric(b, mask, scheme, rcond, basis, status, subspace)


def _truncate(
    backend: Backend, b: Array, mask: Array | None, rcond: float, tolerance: float | None
) -> tuple[Subspace, Array, Array]:
    xp = backend.xp
    _, status = clean(backend, backend.detach(b), mask, tolerance, "b")
    s, frame, *_ = backend.apply(EighRule(), b, None, None, mask, None)
    s = backend.detach(s)
    cutoff = max(rcond, b.shape[-1] * epsilon(xp, b)) * xp.max(s, axis=-1, keepdims=True)
    kept = s > cutoff if mask is None else (s > cutoff) & real_pairs(xp, mask)
    indefinite = ~xp.all(s >= -cutoff, axis=-1)
    status = xp.maximum(status, errors.flag(xp, indefinite, errors.B_NOT_DEFINITE))
    inner = product(backend, adjoint(xp, frame), zero_padding(xp, b, mask), frame)
    basis, inner_status = backend.apply(_FactorRule("chol", None), backend.detach(inner), kept)
    status = xp.where(status == errors.OK, inner_status, status)
    failed = status != errors.OK  # such a matrix must not pass for one of ghosts alone
    return Subspace(frame, inner, kept | failed[..., None]), errors.blank(xp, failed, basis), status
