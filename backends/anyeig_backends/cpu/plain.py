"""`eigh` and `eigvalsh` with no options, on jobs so small that the general way would show.

The plan is one call of a kernel. Whatever that flags goes the general way after all.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from anyeig.extend import DECLARATIONS, EighResult
from anyeig_backends.cpu import lapack, routes, single
from anyeig_backends.cpu.host import NDArray, as_input, kernels
from anyeig_backends.cpu.solve import plan_launch
from anyeig_backends.cpu.stacks import Schedule

SOLVED_AS_GIVEN = frozenset(map(np.dtype, "fdFD"))
_WANTS_VECTORS = {
    f: f.__name__ == "eigh" for f in DECLARATIONS if f.__name__ in ("eigh", "eigvalsh")
}
_LONGEST_JOB = 2e-4  # seconds; a longer one is worth a second thread
_ALL = Schedule(0, 0)


def solve(function: Callable[..., Any], a: Any = None, b: Any = None, *others: Any) -> Any:
    """Return the result of the function, or None if the call needs the general way."""
    if type(a) is not np.ndarray or others or not a.flags.aligned:
        return None
    if b is not None and not (
        type(b) is np.ndarray and b.shape == a.shape and b.dtype == a.dtype and b.flags.aligned
    ):
        return None
    run = _plan(function, a.dtype, a.shape, b is not None)
    return run and run(a, b)


@functools.lru_cache(1024)
def _plan(function: Any, dtype: np.dtype[Any], shape: tuple[int, ...], has_b: bool) -> Any:
    is_square = len(shape) in (2, 3) and shape[-1] == shape[-2] and 0 not in shape
    if function not in _WANTS_VECTORS or dtype not in SOLVED_AS_GIVEN or not is_square:
        return None
    count, n, route = math.prod(shape[:-2]), shape[-1], routes.route(shape)[0]
    if (
        count * (routes.kernel_seconds if route == "kernel" else routes.single_seconds)(n)
        > _LONGEST_JOB
    ):
        return None
    vectors, real, is_one = _WANTS_VECTORS[function], np.finfo(dtype).dtype, len(shape) == 2
    planner = {"kernel": _in_lanes, "single": _one_at_a_time, "lapack": _on_lapack}[route]
    fill, nothing = planner(count, n, dtype, has_b), np.empty((0, 0, 0), dtype)

    def run(a: NDArray, b: Any) -> Any:
        if is_one:
            a, b = a[None], b if b is None else b[None]
        w, rows = np.empty((count, n), real), np.empty(a.shape, dtype) if vectors else nothing
        if fill(a, b, w, rows):
            return None
        if not vectors:
            return w[0] if is_one else w
        # `EighResult(...)` would take a tenth of the time of a small solve.
        return tuple.__new__(EighResult, (w[0], rows[0].T) if is_one else (w, rows.swapaxes(1, 2)))

    return run


def _one_at_a_time(count: int, n: int, dtype: np.dtype[Any], has_b: bool) -> Callable[..., Any]:
    kind = kernels("solve").MATRIX if has_b else kernels("solve").NO_METRIC
    plan, unread = single.solver(n, dtype, kind, 1), np.empty(count, np.int8)
    return lambda a, b, w, rows: plan.kernel(
        *plan.arguments(_ALL, a, b, None, w, rows, unread), 0, count
    )


def _in_lanes(count: int, n: int, dtype: np.dtype[Any], has_b: bool) -> Callable[..., Any]:
    lanes, (launch, limits) = kernels("solve"), plan_launch(n, dtype, has_b)

    def fill(a: NDArray, b: Any, w: NDArray, rows: NDArray) -> Any:
        memory, b = (
            kernels("groups").workspace(dtype, n, launch.rows, launch.lanes),
            b if b is None else as_input(b),
        )
        piece, flags = (0, count, *memory, _ALL.members, _ALL.sizes), np.zeros(count, np.int8)
        lanes.solve_groups(piece, as_input(a), b, b, lanes.MATRIX, limits, w, rows, flags)
        return any(flags.tobytes())

    return fill


def _on_lapack(*_: Any) -> Callable[..., Any]:
    def fill(a: NDArray, b: Any, w: NDArray, rows: NDArray) -> Any:
        with np.errstate(all="ignore"):
            w[:], found, status = lapack.solve(a, b, None, lapack.Options(len(rows) > 0, 0.0))
        rows[:] = 0 if found is None else found
        return any(status.tobytes())

    return fill
