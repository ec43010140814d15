"""The CuPy adapter. It has not run on a GPU."""

import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import array_api_compat.cupy
import cupy
import cupyx

from anyeig.extend import Array
from anyeig_backends import cuda
from anyeig_backends.cuda import audit
from anyeig_backends.generic import GenericBackend

# array-api-compat writes these two with boolean indices, which wait for the device. Unlike the
# method, `cupy.clip` lacks the standard's keywords.
xp: Any = types.ModuleType("anyeig_backends.cupy.xp")
vars(xp).update(vars(array_api_compat.cupy), clip=cupy.ndarray.clip, sign=cupy.sign)


def _suits_jacobi(count: int, n: int) -> bool:
    """Choose between one call of batched Jacobi and one call of syevd for each matrix.

    Jacobi does several times the arithmetic, and a loop pays each call's latency. The crossover
    is an estimate, not a measurement; benchmarks/gpu_check.py times stacks on both sides.
    """
    return count > 1 and n <= min(16 * count, 256)


def _stack(arrays: Sequence[Array]) -> Array:
    return arrays[0][None] if len(arrays) == 1 else xp.stack(arrays)


class CupyGpu(cuda.Gpu):
    backend: GenericBackend
    # Jacobi's workspace is reported to overflow near two million small matrices (cupy#7261).
    matrices_per_call = 2**18

    def routine(self, count: int, n: int) -> str:
        if _suits_jacobi(count, n):
            return "cuSOLVER's batched Jacobi routine solves them"
        return "cuSOLVER's syevd solves them one by one"

    def library_eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        # CuPy gives Jacobi any stack, and syevd any single matrix.
        with cupyx.errstate(linalg="ignore"):
            if _suits_jacobi(len(a), a.shape[-1]):
                return self.backend.library_eigh(a, vectors=vectors)
            w, v = zip(*(self.backend.library_eigh(x, vectors=vectors) for x in a), strict=True)
        return _stack(w), _stack([x.T for x in v]).mT if vectors else None  # columns stay whole

    def contiguous(self, x: Array) -> Array:
        return cupy.ascontiguousarray(x)

    def address(self, x: Array) -> int:
        return x.data.ptr

    def queue(self, x: Array) -> tuple[int, int]:
        return x.device.id, cupy.cuda.get_current_stream().ptr


class CupyBackend(GenericBackend):
    def eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        w, v = _GPU.eigh(a, vectors=vectors)
        return audit.eigenvalues(xp, a, w) if a.size else w, v

    def cholesky(self, b: Array) -> Array:
        with cupyx.errstate(linalg="ignore"):
            return audit.cholesky_factor(xp, b, xp.linalg.cholesky(b))

    def invert_upper(self, u: Array) -> Array:
        from cupyx.scipy.linalg import solve_triangular  # importing it loads cuBLAS

        if not u.size:  # CuPy would take an empty stack for one matrix
            return u
        identities = cupy.zeros(u.shape, u.dtype)
        identities.diagonal(0, -2, -1).fill(1)
        return solve_triangular(u, identities.mT, overwrite_b=True)  # in the order of cuBLAS

    def accelerate(self, primitive: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
        return _GPU.accelerate(primitive, *arrays, **options)

    def route(self, shape: tuple[int, ...], like: Array) -> tuple[str, str]:
        return _GPU.route(shape)

    def asarray(self, x: Array) -> Array:
        # CuPy computes and allocates on the current device, wherever the operands are.
        current = cupy.cuda.runtime.getDevice()
        if x.device.id != current:
            raise TypeError(
                f"the array is on GPU {x.device.id}, but CuPy's current device is GPU {current}. "
                "Make the call inside `with array.device:`."
            )
        return x

    def signature(self, x: Array) -> Hashable | None:
        return x.dtype, x.shape, x.device.id, cupy.cuda.runtime.getDevice()

    def is_readable(self, x: Array) -> bool:
        return True

    def has_room(self, size: int, like: Array) -> bool:
        return size <= like.device.mem_info[1]


BACKEND: Any = CupyBackend(xp, "cupy")
_GPU = CupyGpu(BACKEND)
