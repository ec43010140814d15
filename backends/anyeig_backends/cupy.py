"""The CuPy adapter, on CuPy's own `linalg`. It has not run on a GPU."""

import array_api_compat.cupy as xp
import cupyx

from anyeig._backend import Array
from anyeig._matrix import diagonal, epsilon, select
from anyeig_backends.generic import GenericBackend


class CupyBackend(GenericBackend):
    def eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        return self.library_eigh(a, vectors=vectors)

    def cholesky(self, b: Array) -> Array:
        # cuSOLVER stops at a bad pivot and leaves finite numbers, and asking it whether it did
        # would synchronise. A finished factor reproduces the diagonal of b.
        with cupyx.errstate(linalg="ignore"):
            lower = xp.linalg.cholesky(b)
        target = diagonal(xp, b)
        error = xp.abs(xp.sum(xp.abs(lower) ** 2, axis=-1) - target)
        finished = xp.all(error <= 8 * b.shape[-1] * epsilon(xp, b) * target, axis=-1)
        return select(xp, finished[..., None, None], lower, xp.nan)

    def is_readable(self, x: Array) -> bool:
        return True


BACKEND = CupyBackend(xp, "cupy")
