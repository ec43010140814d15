"""A metric b, factorised once for many solves."""

from dataclasses import dataclass, field
from typing import NamedTuple, cast

from anyeig._base import errors
from anyeig._base.backend import Array, Arrays, Backend, backend_of, device
from anyeig._base.declaration import declare
from anyeig._base.errors import Status
from anyeig._base.inputs import as_mask, as_operands, batch_shape, check_square
from anyeig._base.matrix import epsilon, with_rank
from anyeig._base.options import OnError, Scheme, check_choice
from anyeig._dense.singular import Subspace, split
from anyeig._dense.solve import SCHEMES
from anyeig._dense.symmetry import asymmetry_tolerance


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
    scheme: Scheme
    rcond: float | None
    _basis: Array = field(repr=False)  # W, a constant, with Wᴴ B W = I
    _status: Array = field(repr=False)
    _subspace: Subspace | None = field(default=None, repr=False)

    @property
    def rank(self) -> Array:
        """The number of real pairs of each matrix, as an integer array. The rest are ghosts.

        Padding and what `rcond` drops do not count. A matrix that failed has rank 0.
        """
        xp = cast(Backend, backend_of(self.b)).xp
        rows = self.mask if self._subspace is None else self._subspace.kept
        if rows is None:
            rows = xp.ones(self.b.shape[-1], dtype=xp.bool, device=device(self.b))
        return xp.asarray(xp.count_nonzero(rows & (self._status == Status.OK)[..., None], axis=-1))

    def _whole_factor(self) -> Arrays:
        """Return b and its triangular W, if a solve needs nothing else; or None twice."""
        is_whole = self.mask is None and self.rcond is None and self.scheme != "lowd"
        is_alike = (self._basis.dtype, self._basis.shape) == (self.b.dtype, self.b.shape)
        return (self.b, self._basis) if is_whole and is_alike else (None, None)


class FactorRule(NamedTuple):
    """(b, mask) → (basis, status), for constant input."""

    scheme: Scheme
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


@declare("b", stacks=(1, 0))
def factorize(
    b: Array,
    *,
    mask: Array | None = None,
    scheme: Scheme = "chol",
    rcond: float | None = None,
    on_error: OnError = "raise",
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
        Allow a singular b. Scaled to a unit diagonal, it loses the directions whose eigenvalue is
        at most `rcond` times the largest, or is rounding noise. Solves return `Metric.rank` pairs,
        and then ghosts with eigenvalue 0. Where b vanishes and a does not, as at a node without
        mass, those pairs are the finite ones of the pencil.
    on_error, symmetrize
        As in `eigh`.

    Returns
    -------
    Metric
        Pass it as `b`. Derivatives of those solves reach the `b` given here.
    """
    check_choice("scheme", scheme, Scheme)
    check_choice("on_error", on_error, OnError)
    if rcond is not None and not 0 <= rcond < 1:
        raise ValueError(f"rcond must be in [0, 1); got {rcond!r}")
    backend, (b,), input_eps = as_operands(b=b)
    check_square("b", b)
    mask = as_mask(backend, mask, b)
    tolerance = asymmetry_tolerance(input_eps, symmetrize)
    metric = _factorize(backend, b, mask, scheme, rcond, tolerance, epsilon(backend.xp, b))
    if on_error == "raise":
        errors.raise_failure(backend, metric._status, ("a", "b"), ((), b.shape[:-2]))
    return metric


def refactorize(backend: Backend, metric: Metric, b: Array, mask: Array | None) -> Metric:
    """Factorise again, in the precision of `b` or with more padding."""
    if metric.mask is not None:
        mask = metric.mask if mask is None else mask & metric.mask
    # A wider dtype removes none of the rounding, so it must not change the rank.
    eps = epsilon(backend.xp, metric.b)
    tolerance = asymmetry_tolerance(eps, symmetrize=False)
    return _factorize(backend, b, mask, metric.scheme, metric.rcond, tolerance, eps)


def _factorize(
    backend: Backend,
    b: Array,
    mask: Array | None,
    scheme: Scheme,
    rcond: float | None,
    tolerance: float | None,
    eps: float,
) -> Metric:
    xp = backend.xp
    ndim = len(batch_shape(b=b.shape[:-2], mask=() if mask is None else mask.shape[:-1]))
    stack, rows = with_rank(b, ndim + 2), with_rank(mask, ndim + 1)
    if rcond is None or 0 in b.shape:
        basis, status = backend.apply(FactorRule(scheme, tolerance), backend.detach(stack), rows)
        return Metric(b, mask, scheme, rcond, basis, status)
    with backend.exact_arithmetic():
        subspace, status = split(backend, stack, rows, rcond, tolerance, eps)
        inner = backend.detach(subspace.b)
        basis, inner_status = backend.apply(FactorRule("chol", None), inner, subspace.kept)
        status = xp.where(status == Status.OK, inner_status, status)
        failed = status != Status.OK  # such a matrix must not pass for one of ghosts alone
        subspace = subspace._replace(kept=subspace.kept | failed[..., None])
        return Metric(b, mask, scheme, rcond, errors.blank(xp, failed, basis), status, subspace)
