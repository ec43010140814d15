"""What the learners share: where their arrays live, and the checks of what they are given."""

import math
from numbers import Real
from typing import Any

from anyeig._base.backend import Array, backend_of, device
from anyeig._base.errors import Cause, check_room
from anyeig._base.inputs import as_operands, to_array
from anyeig._base.matrix import is_complex, real, widest_dtype
from anyeig._base.random import Generator, normal
from anyeig._krylov.bases import small_eigh
from anyeig._krylov.columns import entry_size, squared_norm

# Raise this when a `__getstate__` changes, and keep reading every earlier version.
STATE_VERSION = 2


class Space:
    """Results have the dtype of `like`; sums use the widest precision of its device.

    In single precision a sum stops growing after 2²⁴ terms, and a Gram matrix loses every
    direction whose spread is below a thousandth of the largest.
    """

    def __init__(self, like: Any) -> None:
        self.backend, (like,), _ = as_operands(like=like)
        self.xp = xp = self.backend.xp
        self.device = device(like)
        self.like = xp.zeros(0, dtype=like.dtype, device=self.device)
        self.is_complex = is_complex(xp, like)
        self.dtype = widest_dtype(xp, like)
        self.limits = xp.finfo(self.dtype)

    def accept(self, name: str, x: Any) -> Array:
        """Return dense input in the working precision. It may share memory with `x`."""
        if backend_of(x) is not None:
            x = to_array(self.backend, name, x, self.like)
        if backend_of(x) is None or x.dtype != self.like.dtype:
            x = as_operands(**{name: x, "like": self.zeros(0)}).arrays[0]
        if is_complex(self.xp, x) and not self.is_complex:
            raise TypeError(
                f"{name} is complex, but this learner is real. Make its `like`, or the first "
                "batch of a StreamingPCA, complex."
            )
        return x if x.dtype == self.dtype else self.xp.astype(x, self.dtype)

    def export(self, x: Array) -> Array:
        """Return a copy in the precision of results, real if `x` is."""
        like = self.like if is_complex(self.xp, x) else real(self.xp, self.like)
        return self.xp.astype(x, like.dtype, copy=True)

    def check_room(self, entries: int, request: str, remedy: str) -> None:
        """Raise MemoryError unless so many entries of the working precision fit."""
        size = entries * entry_size(self.xp, self.zeros(0))
        check_room(self.backend, self.like, size, request, remedy)

    def zeros(self, *shape: int) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype, device=self.device)

    def normal(self, rng: Generator, *shape: int) -> Array:
        """Draw standard normal entries, which are the same on every backend."""
        return normal(self.xp, rng, shape, self.zeros(0))

    def squared_norm(self, x: Array) -> float:
        return squared_norm(self.xp, x)

    def norm(self, x: Array) -> float:
        return math.sqrt(self.squared_norm(x))

    def orthonormalize(self, columns: Array) -> Array:
        is_single = columns.shape[1] == 1
        return columns / self.norm(columns) if is_single else self.xp.linalg.qr(columns)[0]

    def checked_squared_norm(self, name: str, x: Array) -> float:
        """Return the squared norm of input; the same pass finds NaN, infinity and overflow."""
        size = self.squared_norm(x)
        if size < float(self.limits.max) * float(self.limits.eps):  # room for 1/eps such terms
            return size
        if self.xp.all(self.xp.isfinite(x)):
            message = "is too large: its squares overflow. Scale the stream down."
            raise Cause.OVERFLOW.error(name, message=message)
        message = "is not finite. Fill or remove its NaN, missing and infinite entries."
        raise Cause.NOT_FINITE.error(name, message=message)

    def eigh(self, a: Array) -> tuple[Array, Array]:
        """Solve one matrix that is Hermitian by construction; the values descend."""
        return self.descending(*small_eigh(self.backend, a))

    def is_swamped(self, values: Array, k: int) -> bool:
        """Tell whether `eigh` has lost two thirds of the digits of its k-th value."""
        return float(values[k - 1]) < float(self.limits.eps) ** (2 / 3) * float(values[0])

    def descending(self, values: Array, vectors: Array) -> tuple[Array, Array]:
        return self.xp.flip(values, axis=0), self.xp.flip(vectors, axis=1)


def check_version(state: dict[str, Any]) -> None:
    if state["version"] > STATE_VERSION:
        raise ValueError(
            f"this pickle has state version {state['version']}, but this release of anyeig reads "
            f"up to version {STATE_VERSION}. Upgrade anyeig."
        )


def as_positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number; got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite; got {value!r}")
    return float(value)
