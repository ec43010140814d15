"""`eigh` and `eigvalsh` with no option but b, on jobs so small that the general way would show.

The plan is one call of a kernel. Whatever that flags goes the general way after all.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anyeig.extend import EighResult, Metric
from anyeig_backends.cpu import lapack, routes, single
from anyeig_backends.cpu.host import NDArray, as_input, kernels
from anyeig_backends.cpu.solve import plan_launch
from anyeig_backends.cpu.stacks import Schedule
from anyeig_backends.cpu.threads import Team

SOLVED_AS_GIVEN = frozenset(map(np.dtype, "fdFD"))
# In seconds: a job that is worth a second thread, and one that hides the general way.
_SHORT, _LONG = 1.5e-4, 2e-3
_, _, *_EVERY_MATRIX = Schedule(0, 0)

Fill = Callable[[NDArray, Any, NDArray, NDArray], Any]  # (a, b, w, rows) → whether any is flagged


def plan(
    team: Callable[[], Team], general: Callable[..., Any], function: Any, *arguments: Any
) -> Any:
    """Return a stand-in for `general`, which is a `Backend.call`, or None."""
    a, b, *others = *arguments, None
    if (
        function.__name__ not in ("eigh", "eigvalsh")
        or len(others) > 1
        or type(a) is not np.ndarray
    ):
        return None
    dtype, shape, has_b, is_factorised = a.dtype, a.shape, b is not None, isinstance(b, Metric)
    b = b.b if is_factorised else b  # so small a b is sooner factorised again
    is_square = len(shape) in (2, 3) and shape[-1] == shape[-2] and 0 not in shape
    is_alike = b is None or (type(b) is np.ndarray and b.dtype == dtype and b.shape == shape)
    if not (is_square and is_alike and dtype in SOLVED_AS_GIVEN):
        return None
    count, n, route = math.prod(shape[:-2]), shape[-1], routes.route(shape)[0]
    seconds = count * (routes.kernel_seconds if route == "kernel" else routes.single_seconds)(n)
    if seconds > (_LONG if route == "single" and not is_factorised else _SHORT):
        return None
    if route == "single":
        fill = _one_at_a_time(count, n, dtype, has_b, team if seconds > _SHORT else None)
    else:
        fill = _in_lanes(count, n, dtype, has_b) if route == "kernel" else _on_lapack
    vectors, real, is_one = function.__name__ == "eigh", np.finfo(dtype).dtype, len(shape) == 2
    nothing, lengths = np.empty((0, 0, 0), dtype), (count, n)

    def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        a, b = args if len(args) == 2 else (args[0] if args else None, kwargs.get("b"))
        if is_factorised:
            b = b.b if b is not None and b.mask is None and b.rcond is None else None
        if a is None or not a.flags.aligned or (kwargs and "b" not in kwargs):
            return general(function, args, kwargs)
        if has_b and (b is None or not b.flags.aligned):
            return general(function, args, kwargs)
        if is_one:
            a, b = a[None], b if b is None else b[None]
        w, rows = np.empty(lengths, real), np.empty(a.shape, dtype) if vectors else nothing
        if fill(a, b, w, rows):
            return general(function, args, kwargs)
        if not vectors:
            return w[0] if is_one else w
        # `EighResult(...)` would take a tenth of the time of a small solve.
        return tuple.__new__(EighResult, (w[0], rows[0].T) if is_one else (w, rows.swapaxes(1, 2)))

    return call


def _one_at_a_time(count: int, n: int, dtype: np.dtype[Any], has_b: bool, team: Any) -> Fill:
    kind = kernels("solve").MATRIX if has_b else kernels("solve").NO_METRIC
    solver, unread, (members, sizes) = (
        single.solver(n, dtype, kind, 1),
        np.empty(count, np.int8),
        _EVERY_MATRIX,
    )
    kernel, limits, nothing = solver.kernel, solver.limits, np.empty((0, 0, 0), dtype)

    def alone(a: NDArray, b: Any, w: NDArray, rows: NDArray) -> Any:
        memory, basis = (
            np.empty(solver.length, dtype),
            np.empty(solver.basis_shape, dtype) if has_b else nothing,
        )
        return kernel(
            memory,
            1,
            members,
            sizes,
            a,
            b if has_b else a,
            basis,
            kind,
            limits,
            w,
            rows,
            unread,
            0,
            0,
            count,
        )

    def together(a: NDArray, b: Any, w: NDArray, rows: NDArray) -> Any:
        flags = np.empty(count, np.int8)
        single.solve(team(), Schedule(count, n), kind, a, b, None, w, rows, flags)
        return any(flags.tobytes())

    return together if team else alone


def _in_lanes(count: int, n: int, dtype: np.dtype[Any], has_b: bool) -> Fill:
    lanes, (launch, limits) = kernels("solve"), plan_launch(n, dtype, has_b)

    def fill(a: NDArray, b: Any, w: NDArray, rows: NDArray) -> Any:
        memory = kernels("groups").workspace(dtype, n, launch.rows, launch.lanes)
        b, flags = b if b is None else as_input(b), np.zeros(count, np.int8)
        piece = 0, count, *memory, *_EVERY_MATRIX
        lanes.solve_groups(piece, as_input(a), b, b, lanes.MATRIX, limits, w, rows, flags)
        return any(flags.tobytes())

    return fill


def _on_lapack(a: NDArray, b: Any, w: NDArray, rows: NDArray) -> Any:
    with np.errstate(all="ignore"):
        w[:], found, status = lapack.solve(a, b, None, lapack.Options(len(rows) > 0, 0.0))
    rows[:] = 0 if found is None else found
    return any(status.tobytes())
