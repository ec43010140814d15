"""The routes for arrays on a GPU, shared by CuPy and torch. None has run on one."""

import abc
import importlib
import math
from collections.abc import Callable
from typing import Any

from anyeig import extend
from anyeig.extend import Array, Arrays, Backend
from anyeig_backends.cuda import filling, screened
from anyeig_backends.cuda.kernel import LARGEST_ORDER, CudaJob, Variant

# cuSOLVER counts its workspace in 32 bits. This leaves room for 16 times the matrices.
_ENTRIES_PER_CALL = 2**27

_kernel_is_on = False


def use_kernel(enabled: bool = True) -> bool:
    """Switch the CUDA kernel on or off, for all threads, and return the former setting.

    It is off by default, because it has not run on a GPU. It needs the package cuda-bindings.
    """
    global _kernel_is_on
    if enabled:
        importlib.import_module("anyeig_backends.cuda.driver")  # fail here, not in a solve
    former, _kernel_is_on = _kernel_is_on, enabled
    return former


def _suits_kernel(n: int) -> bool:
    return _kernel_is_on and 0 < n <= LARGEST_ORDER


class Gpu(abc.ABC):
    """Implements `eigh`, `accelerate` and `route` of a backend. A library fills in the rest."""

    matrices_per_call: int

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @abc.abstractmethod
    def routine(self, count: int, n: int) -> str:
        """Describe how `library_eigh` solves a stack."""

    @abc.abstractmethod
    def library_eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        """Implement `Backend.eigh` for one chunk, of shape (count, n, n)."""

    @abc.abstractmethod
    def contiguous(self, x: Array) -> Array:
        """Return an array whose memory holds the values of `x` in C order."""

    @abc.abstractmethod
    def address(self, x: Array) -> int:
        """Return the address of the first entry."""

    @abc.abstractmethod
    def queue(self, x: Array) -> tuple[int, int]:
        """Return the number of the device of `x`, and the handle of the caller's stream there."""

    def route(self, shape: tuple[int, ...]) -> tuple[str, str]:
        count, n = math.prod(shape[:-2]), shape[-1]
        if _suits_kernel(n):
            return "cuda", f"the CUDA kernel is switched on, and takes matrices of order {n}"
        why = f"takes orders 1 to {LARGEST_ORDER}" if _kernel_is_on else "is not switched on"
        routine = self.routine(min(count, self._chunk_length(n)), n)
        return "linalg", f"the CUDA kernel {why}, so {routine}"

    def accelerate(self, primitive: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
        if kernel := KERNELS[primitive]:
            return kernel(self, *arrays, **options)
        return primitive(self.backend, *arrays, **options)

    def eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        xp, n = self.backend.xp, a.shape[-1]
        if 0 in a.shape:
            w = xp.empty(a.shape[:-1], dtype=xp.real(a).dtype, device=a.device)
            return w, xp.empty_like(a) if vectors else None
        if _suits_kernel(n):
            return _on_kernel(self, a, None, None, None, vectors=vectors, tolerance=None)[:2]
        return self.by_library(a, vectors=vectors)

    def by_library(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        """Call `library_eigh` on chunks that it can take."""
        xp, n = self.backend.xp, a.shape[-1]
        stack, length = xp.reshape(a, (-1, n, n)), self._chunk_length(n)
        chunks = (stack[i : i + length, ...] for i in range(0, stack.shape[0], length))
        w, v = zip(*(self.library_eigh(x, vectors=vectors) for x in chunks), strict=True)
        return _join(xp, w, a.shape[:-1]), _join(xp, v, a.shape) if vectors else None

    def launch(self, variant: Variant, job: CudaJob, like: Array) -> None:
        """Queue a job behind the caller's work on the device of `like`."""
        from anyeig_backends.cuda import driver

        driver.launch(variant, job, *self.queue(like))

    def _chunk_length(self, n: int) -> int:
        return max(1, min(self.matrices_per_call, _ENTRIES_PER_CALL // max(n * n, 1)))


def _solve(gpu: Gpu, a: Array, *others: Array | None, **options: Any) -> Arrays:
    if _suits_kernel(a.shape[-1]):
        return _on_kernel(gpu, a, *others, **options)
    if options.get("after") == "look":
        del options["after"]
        return screened.solve(gpu, a, *others, **options)
    return extend.solve(gpu.backend, a, *others, **options)


def _fill_levels(gpu: Gpu, *arrays: Array, full: float, plan: Any) -> Arrays:
    *_, w, _, electrons, _, _ = arrays
    # The search for a Fermi level waits in any case.
    must_not_wait = _suits_kernel(w.shape[-1]) and not plan.rule.may_wait and electrons is None
    fill = extend.fill_levels if must_not_wait else filling.fill_levels
    return fill(gpu.backend, *arrays, full=full, plan=plan)


# A primitive whose kernel is None runs its portable definition, on the library's own operations.
KERNELS: dict[Callable[..., Any], Callable[..., Any] | None] = {
    extend.solve: _solve,
    extend.refine: None,
    extend.coupled_rows: None,
    extend.assemble: None,
    extend.ties.part_ties: None,
    extend.pull_back: None,
    extend.gradients: None,
    extend.fermi.fermi_shift: None,
    extend.fill_levels: _fill_levels,
    extend.recursions.filter_gains: None,
    extend.recursions.propagate: None,
    extend.recursions.propagate_variance: None,
}


def _on_kernel(
    gpu: Gpu,
    a: Array,
    b: Array | None,
    basis: Array | None,
    mask: Array | None,
    *,
    vectors: bool,
    tolerance: float | None,
    triangular: bool = False,
    after: str = "refine",
) -> tuple[Array, Array, Array]:
    # Both libraries reuse memory in stream order, so a copy may be dropped once it is queued.
    xp, batch, n = gpu.backend.xp, a.shape[:-2], a.shape[-1]
    is_double, count = xp.finfo(a.dtype).bits == 64, math.prod(batch)
    w = xp.empty(a.shape[:-1], dtype=xp.float64 if is_double else xp.float32, device=a.device)
    v = xp.empty(a.shape, dtype=a.dtype, device=a.device) if vectors else None
    status = xp.empty(batch, dtype=xp.int8, device=a.device)
    variant = Variant(n, is_double, is_complex=a.dtype != w.dtype)
    factors = 0 if b is None else variant.teams(count)
    scratch = xp.empty((factors, n, n), dtype=a.dtype, device=a.device)

    def laid_out(x: Array | None, shape: tuple[int, ...]) -> tuple[Array | None, int]:
        """Return an operand in C order, and the entries from one problem's part to the next."""
        if x is None:
            return None, 0
        size = math.prod(shape)
        if math.prod(x.shape) == size:
            return gpu.contiguous(x), 0
        return gpu.contiguous(xp.broadcast_to(x, (*batch, *shape))), size

    operands, steps = zip(*map(laid_out, (a, b, basis, mask), [(n, n)] * 3 + [(n,)]), strict=True)
    addresses = (None if x is None else gpu.address(x) for x in (*operands, scratch, w, v, status))
    flags = tolerance is not None, triangular or basis is None, after != "nothing"
    gpu.launch(variant, CudaJob(*addresses, *steps, count, *flags), a)
    return w, v, status


def _join(xp: Any, chunks: tuple[Array, ...], shape: tuple[int, ...]) -> Array:
    return xp.reshape(chunks[0] if len(chunks) == 1 else xp.concat(chunks), shape)
