"""Failure: the status of each matrix, and the error that explains it."""

from typing import Any

import numpy as np

from anyeig._backend import Array, Backend


class LinAlgError(np.linalg.LinAlgError):
    """A problem that could not be solved.

    Attributes
    ----------
    index : tuple of int
        Batch index of the first matrix that failed; empty for a single matrix.
    cause : str
        A short fixed phrase, such as "not finite" or "not positive definite".
    result : object
        What an iterative solver had reached, or None.
    operand : str or None
        The argument in whose batch `index` counts; None for the broadcast batch of all of them.
    """

    def __init__(
        self,
        message: str,
        index: tuple[int, ...] = (),
        cause: str = "",
        result: Any = None,
        operand: str | None = None,
    ) -> None:
        super().__init__(message)
        self.index = index
        self.cause = cause
        self.result = result
        self.operand = operand


# A status is one integer a matrix. Where several apply, the highest is the root cause.
OK = 0
ILL_CONDITIONED = 1
OVERFLOW = 2
NO_CONVERGENCE = 3
B_NOT_DEFINITE = 4
B_NOT_HERMITIAN = 5
B_NOT_FINITE = 6
A_NOT_HERMITIAN = 7
A_NOT_FINITE = 8

_ALWAYS_FITS = 2**26  # bytes that are not worth a question to the system

NOT_SYMMETRIC = (
    "is not symmetric (not Hermitian). Fill both triangles. If they differ only by rounding, since "
    "its entries may have cancelled, pass symmetrize=True to solve its Hermitian part."
)
_FIND_NAN = "Remove its NaN and infinite entries, or mark them as padding with mask."

# status: (which operand, cause, message)
_FAILURES = {
    ILL_CONDITIONED: (1, "ill-conditioned", 'is ill-conditioned. Pass scheme="stable".'),
    OVERFLOW: (0, "overflow", "has eigenvalues too large for its dtype. Scale it down."),
    NO_CONVERGENCE: (0, "no convergence", "did not converge. Try float64, or rescale it."),
    B_NOT_DEFINITE: (
        1,
        "not positive definite",
        "is not positive definite to working precision. If its basis is nearly linearly "
        "dependent, pass factorize(b, rcond=1e-10) (float32: 1e-5) to drop the null space; "
        "if it is padded with zeros, pass mask.",
    ),
    B_NOT_HERMITIAN: (1, "not Hermitian", NOT_SYMMETRIC),
    B_NOT_FINITE: (1, "not finite", f"is not finite. {_FIND_NAN}"),
    A_NOT_HERMITIAN: (0, "not Hermitian", NOT_SYMMETRIC),
    A_NOT_FINITE: (0, "not finite", f"is not finite. {_FIND_NAN}"),
}


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise ValueError unless an option has one of its allowed values."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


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


def first_failure(backend: Backend, failed: Array) -> tuple[int, ...] | None:
    """Return the batch index of the first true entry; None if there is none, or under a trace."""
    xp = backend.xp
    if not backend.is_readable(failed) or not xp.any(failed):
        return None
    position = int(xp.argmax(xp.astype(xp.reshape(failed, (-1,)), xp.int8)))
    return tuple(int(i) for i in np.unravel_index(position, tuple(failed.shape)))


def label(name: str, index: tuple[int, ...]) -> str:
    """Spell one matrix of a batch, as in `b[2, 17]`."""
    return f"{name}{list(index)}" if index else name


def raise_failure(
    backend: Backend, status: Array, names: tuple[str, str], batches: tuple[tuple[int, ...], ...]
) -> None:
    """Raise for the first matrix whose status is not OK, indexed within its own operand."""
    if status.ndim == 0 and backend.is_readable(status) and int(status) == OK:
        return
    index = first_failure(backend, status != OK)
    if index is None:
        return
    operand, cause, message = _FAILURES[int(status[index])]
    batch = batches[operand]
    own = tuple(min(i, size - 1) for i, size in zip(index[::-1], batch[::-1], strict=False))[::-1]
    name = names[operand]
    raise LinAlgError(f"{label(name, own)} {message}", own, cause, operand=name)
