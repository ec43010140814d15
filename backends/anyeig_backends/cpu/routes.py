"""Choose between the kernel and LAPACK, from shapes alone."""

import functools
import math

from anyeig_backends.cpu.host import has_fast_extra

# Measured on two Zen 3 cores, by timing both routes on each side of the limit.
LARGEST_ORDER = 224  # beyond this the lanes overflow the cache, and LAPACK's blocks win
_SMALLEST_BATCHES = (64, 4), (128, 8), (LARGEST_ORDER, 32)  # by order: fewer leave lanes idle
_LARGEST_PRODUCT = 160  # the same for products, at which BLAS is better still
SMALLEST_BY_STEPS = 192  # below this, a call for each step costs more than the wider blocks gain

# Estimates, which have not been tuned.
_SMALLEST_THREADED = 64  # below this BLAS uses one thread by itself
_LARGEST_UNSHARED = 512  # up to this, one matrix gains little from more cores
_LARGEST_HELD = 1000  # beyond this, the solve outlasts the spinning
_SECONDS_PER_RUN = 4e-4  # enough to hide the Python around a call
_SMALL_JOB = 1.5e-4  # seconds of LAPACK that are not worth the import of numba


def lapack_seconds(n: float) -> float:
    """Estimate one solve with vectors, to within a factor of three."""
    return 3e-7 + 6e-8 * n**2 + 1e-10 * n**3


def kernel_seconds(n: float) -> float:
    """Estimate one matrix's share of a group, on one thread."""
    return 4e-9 * n**2 + 1e-10 * n**3


@functools.lru_cache(1024)
def route(shape: tuple[int, ...]) -> tuple[str, str]:
    """Return "kernel" or "lapack" for a stack of this shape, and the reason."""
    count, n = math.prod(shape[:-2]), shape[-1]
    if n > LARGEST_ORDER:
        return "lapack", f"matrices of order above {LARGEST_ORDER} are too large for the kernel"
    fewest = next(least for order, least in _SMALLEST_BATCHES if n <= order)
    if n == 0 or count < fewest or count * lapack_seconds(n) < _SMALL_JOB:
        return "lapack", "the job is too small to gain from the kernel"
    if not has_fast_extra():
        return "lapack", "the kernel needs the extra 'fast', which installs numba"
    return "kernel", f"{count} matrices of order {n} are solved side by side, in SIMD lanes"


def multiplies_on_kernel(count: int, n: int) -> bool:
    """Tell whether products with the eigenvectors of such a stack belong on the kernel."""
    return n <= _LARGEST_PRODUCT and route((count, n, n))[0] == "kernel"


def takes_steps(n: int) -> bool:
    """Tell whether LAPACK is called step by step, one matrix at a time, and not through NumPy."""
    return n >= SMALLEST_BY_STEPS and has_fast_extra()


def run_length(n: int) -> int:
    """Return how many matrices go to LAPACK in one call."""
    return 1 if takes_steps(n) else math.ceil(_SECONDS_PER_RUN / lapack_seconds(n))


def holds_blas(n: int, has_own_threads: bool) -> bool:
    """Tell whether to keep BLAS's threads asleep for a library that has threads of its own.

    Once woken they spin for 0.1 s, in which each of torch's operations can wait for a time slice.
    """
    return has_own_threads and _SMALLEST_THREADED <= n <= _LARGEST_HELD and has_fast_extra()


def spreads(runs: int, n: int, cores: int) -> bool:
    """Tell whether to give LAPACK's runs a core each, and not all the cores in turn."""
    if n < _SMALLEST_THREADED and runs <= 2:
        return False
    return has_fast_extra() and (runs >= cores or (runs > 1 and n <= _LARGEST_UNSHARED))
