"""Failure: the status of each matrix, its cause, and the error that explains it."""

from enum import StrEnum
from typing import Any, Self

import numpy as np

from anyeig._base.backend import Array, Backend, Shape

_ALWAYS_FITS = 2**26  # bytes that are not worth a question to the system


class LinAlgError(np.linalg.LinAlgError):
    """A problem that could not be solved.

    Attributes
    ----------
    index : tuple of int
        Batch index of the first matrix that failed; empty for a single matrix.
    cause : str
        A member of an enumeration, equal to a fixed phrase such as "not positive definite".
    result : object
        What an iterative solver had reached, or None.
    operand : str or None
        The argument in whose batch `index` counts; None for the broadcast batch of all of them.
    """

    subject = predicate = ""  # the message, before and after the index

    def __init__(
        self,
        message: str,
        index: Shape = (),
        cause: str = "",
        result: Any = None,
        operand: str | None = None,
    ) -> None:
        super().__init__(message)
        self.index, self.cause, self.result, self.operand = index, cause, result, operand

    def at(self, index: Shape) -> "LinAlgError":
        """Return this error for another place, as when its batch is part of a larger one."""
        details = self.subject, index, self.predicate, self.result, self.operand
        return Cause(self.cause).error(*details) if self.subject else self  # or it is a user's


class Cause(StrEnum):
    """Why a problem failed. Each equals its phrase, and carries what is said of the operand."""

    message: str
    __repr__ = str.__repr__

    def __new__(cls, phrase: str, message: str = "") -> Self:
        cause = str.__new__(cls, phrase)
        cause._value_, cause.message = phrase, message
        return cause

    def error(
        self,
        subject: str,
        index: Shape = (),
        message: str | None = None,
        result: Any = None,
        operand: str | None = None,
        **figures: Any,
    ) -> LinAlgError:
        """Return the error for `subject[index]`. `message` serves where the remedy is another."""
        predicate = message or self.message
        predicate = predicate.format(**figures) if figures else predicate
        text = f"{subject}{list(index) if index else ''} {predicate}"
        error = LinAlgError(text, index, self, result, operand)
        error.subject, error.predicate = subject, predicate
        return error

    NOT_FINITE = (
        "not finite",
        "is not finite. Fill its NaN, missing or infinite entries, or mark padding with mask.",
    )
    NOT_HERMITIAN = (
        "not Hermitian",
        "is not symmetric (not Hermitian). Fill both triangles. If they differ only by rounding, "
        "since its entries may have cancelled, pass symmetrize=True to solve its Hermitian part.",
    )
    NOT_SYMMETRIC = "not symmetric", "is not symmetric, so it is not a covariance matrix."
    NOT_DEFINITE = (
        "not positive definite",
        "is not positive definite to working precision. If its basis is nearly linearly "
        "dependent, pass factorize(b, rcond=1e-10) (float32: 1e-5) to drop the null space; "
        "if it is padded with zeros, pass mask.",
    )
    NOT_SEMIDEFINITE = (
        "not positive semidefinite",
        "is not positive semidefinite (it has the negative eigenvalue {value:.3g}). To drop the "
        "negative part, apply nearest_psd first, or pass floor to invsqrtm, logm or powm.",
    )
    SINGULAR = (
        "singular",
        "is singular to working precision, so it is not positive definite. Pass a positive floor, "
        "to which smaller eigenvalues are raised, or pass mask if its zero rows are padding.",
    )
    SINGULAR_PENCIL = (
        "singular pencil",
        "is singular in the null space of {b}, and yet couples that space to the rest, as a "
        "Lagrange multiplier does. Eliminate such constraints from {a} and {b} first, or mark "
        "their rows as padding with mask.",
    )
    ILL_CONDITIONED = "ill-conditioned", 'is ill-conditioned. Pass scheme="stable".'
    OVERFLOW = "overflow", "has eigenvalues too large for its dtype. Scale it down."
    UNDERFLOW = "underflow", "is too small: its squares underflow. Scale the stream up."
    NO_CONVERGENCE = "no convergence", "did not converge. Try float64, or rescale it."
    TIED = (
        "tied eigenvalues",
        "has tied eigenvalues at {value:.6g}, and k = {k:g} cuts that degenerate group. Choose a k "
        "at a gap, or use density_matrix, which shares a level equally.",
    )
    IMPOSSIBLE_COUNT = (
        "impossible count",
        "has {count:g} eigenvalues, so k must be a whole number from 0 to that; got {k:g}.",
    )
    IMPOSSIBLE_KT = "impossible kt", "needs a finite kt from 0 to inf; got {value:g}."
    IMPOSSIBLE_LEVEL = "impossible fermi_level", "needs a finite fermi_level; got {value:g}."
    IMPOSSIBLE_FLOOR = "impossible floor", "needs a finite floor; got {value:g}."
    IMPOSSIBLE_WEIGHT = "impossible weight", "needs a finite weight, 0 or more; got {value:g}."
    IMPOSSIBLE_ELECTRONS = (
        "impossible n_electrons",
        "needs a finite n_electrons from 0 to {most:g}; got {value:g}.",
    )
    NOT_STABLE = (
        "not stable",
        "is not stable, so the outputs have no stationary covariance. Pass burn_in.",
    )
    UNBOUNDED_LIKELIHOOD = (
        "unbounded likelihood",
        "has no maximum: the model predicts some combination of its outputs exactly. Drop outputs "
        "that are constant or that repeat others, or use a longer series. If A is explosive, a "
        "long gap may also overflow.",
    )


class Status:
    """One int8 for each matrix of a solve. Where several apply, the highest is the root cause.

    These are plain integers: members of an enumeration would widen the arrays that they meet.
    """

    OK = 0
    ILL_CONDITIONED = 1
    OVERFLOW = 2
    NO_CONVERGENCE = 3
    B_NOT_DEFINITE = 4
    B_NOT_HERMITIAN = 5
    B_NOT_FINITE = 6
    A_NOT_HERMITIAN = 7
    A_NOT_FINITE = 8


_BLAMES_A = {
    Status.OVERFLOW: Cause.OVERFLOW,
    Status.NO_CONVERGENCE: Cause.NO_CONVERGENCE,
    Status.A_NOT_HERMITIAN: Cause.NOT_HERMITIAN,
    Status.A_NOT_FINITE: Cause.NOT_FINITE,
}
_BLAMES_B = {
    Status.ILL_CONDITIONED: Cause.ILL_CONDITIONED,
    Status.B_NOT_DEFINITE: Cause.NOT_DEFINITE,
    Status.B_NOT_HERMITIAN: Cause.NOT_HERMITIAN,
    Status.B_NOT_FINITE: Cause.NOT_FINITE,
}


def check_room(backend: Backend, like: Array, size: int, request: str, remedy: str) -> None:
    """Raise MemoryError, before any work, if a request needs more bytes than there are."""
    if size > _ALWAYS_FITS and not backend.has_room(size, like):
        raise MemoryError(
            f"{request} needs {size / 1e9:,.1f} GB, which does not fit in memory. {remedy}"
        )


def flag(xp: Any, failed: Array, status: int) -> Array:
    """Return `status` where `failed`, and OK elsewhere."""
    return xp.astype(failed, xp.int8) * status


def blank(xp: Any, failed: Array, x: Array) -> Array:
    """Return `x` with NaN throughout each batch entry that failed."""
    failed = xp.reshape(failed, (*failed.shape, *[1] * (x.ndim - failed.ndim)))
    return xp.where(failed, xp.full_like(x, xp.nan), x)


def first_failure(backend: Backend, failed: Array) -> Shape | None:
    """Return the batch index of the first true entry; None if there is none, or under a trace."""
    xp = backend.xp
    if not backend.is_readable(failed) or not xp.any(failed):
        return None
    position = int(xp.argmax(xp.astype(xp.reshape(failed, (-1,)), xp.int8)))
    return tuple(int(i) for i in np.unravel_index(position, tuple(failed.shape)))


def own_index(batch: Shape, index: Shape) -> Shape:
    """Return the place, in an operand with this batch shape, that was broadcast to `index`."""
    return tuple(min(i, size - 1) for i, size in zip(index[::-1], batch[::-1], strict=False))[::-1]


def raise_failure(
    backend: Backend, status: Array, names: tuple[str, str], batches: tuple[Shape, Shape]
) -> None:
    """Raise for the first matrix whose status is not OK, indexed within its own operand."""
    index = first_failure(backend, status != Status.OK)
    if index is not None:
        code = int(status[index])
        cause, which = (_BLAMES_A[code], 0) if code in _BLAMES_A else (_BLAMES_B[code], 1)
        raise cause.error(names[which], own_index(batches[which], index), operand=names[which])
