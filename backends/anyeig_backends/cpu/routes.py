"""Choose between the kernel and LAPACK, from shapes alone."""

import math

from anyeig_backends.cpu.host import has_numba

# Measured on two AVX-512 cores with benchmarks/dense.py.
LARGEST_ORDER = 160  # beyond this the lanes overflow the cache, and LAPACK's blocks win
SMALLEST_BATCH = 8  # fewer matrices leave too many lanes idle
_SMALL_JOB = 1.5e-4  # seconds of LAPACK that are not worth the import of numba


def lapack_seconds(n: float) -> float:
    """Estimate one solve with vectors, to within a factor of three."""
    return 3e-7 + 1.1e-7 * n**2


def kernel_seconds(n: float) -> float:
    """Estimate one matrix's share of a group, on one thread."""
    return 4e-9 * n**2 + 1e-10 * n**3


def route(shape: tuple[int, ...]) -> tuple[str, str]:
    """Return "kernel" or "lapack" for a stack of this shape, and the reason."""
    count, n = math.prod(shape[:-2]), shape[-1]
    if n > LARGEST_ORDER:
        return "lapack", f"matrices of order above {LARGEST_ORDER} are too large for the kernel"
    if n == 0 or count < SMALLEST_BATCH or count * lapack_seconds(n) < _SMALL_JOB:
        return "lapack", "the job is too small to gain from the kernel"
    if not has_numba():
        return "lapack", "the kernel needs numba, which the extra 'fast' installs"
    return "kernel", f"{count} matrices of order {n} are solved side by side, in SIMD lanes"


def multiplies_on_kernel(count: int, n: int) -> bool:
    """Tell whether products with the eigenvectors of such a stack belong on the kernel."""
    return route((count, n, n))[0] == "kernel"
