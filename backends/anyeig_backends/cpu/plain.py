"""`eigh` and `eigvalsh` with no option but b, on jobs so small that the general way would show.

The plan is one call of a kernel. Whatever that flags goes the general way after all.
"""

import functools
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
_UNLISTED = Schedule(0, 0).members

Outputs = tuple[tuple[int, int], np.dtype[Any], tuple[int, int, int]]  # of w, its dtype, and of v
Run = Callable[..., tuple[NDArray, NDArray, Any]]  # (a, b, basis) → (w, rows, is any flagged)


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
    b = b.b if is_factorised else b
    is_square = len(shape) in (2, 3) and shape[-1] == shape[-2] and 0 not in shape
    is_alike = b is None or (type(b) is np.ndarray and b.dtype == dtype and b.shape == shape)
    if not (is_square and is_alike and dtype in SOLVED_AS_GIVEN):
        return None
    count, n, route = math.prod(shape[:-2]), shape[-1], routes.route(shape)[0]
    seconds = count * (routes.kernel_seconds if route == "kernel" else routes.single_seconds)(n)
    if seconds > (_LONG if route == "single" else _SHORT * (not is_factorised)):
        return None
    vectors, is_one = function.__name__ == "eigh", len(shape) == 2
    outputs = (count, n), np.finfo(dtype).dtype, (count * vectors, n, n)
    if route == "single":
        forms = kernels("solve")
        kind = (
            forms.TRIANGULAR_BASIS if is_factorised else forms.MATRIX if has_b else forms.NO_METRIC
        )
        run = _one_at_a_time(outputs, dtype, kind, team if seconds > _SHORT else None)
    elif route == "kernel":
        run = _in_lanes(outputs, dtype, has_b)
    else:
        run = functools.partial(_on_lapack, lapack.Options(vectors, 0.0))

    def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        a, b = args if len(args) == 2 else (args[0] if args else None, kwargs.get("b"))
        basis = None
        if is_factorised:
            b, basis = b._whole_factor() if isinstance(b, Metric) else (None, None)
            basis = basis[None] if is_one and b is not None else basis
        if a is None or not a.flags.aligned or (kwargs and "b" not in kwargs):
            return general(function, args, kwargs)
        if has_b and (b is None or not b.flags.aligned):
            return general(function, args, kwargs)
        if is_one:
            a, b = a[None], b if b is None else b[None]
        w, rows, is_flagged = run(a, b, basis)
        if is_flagged:
            return general(function, args, kwargs)
        if not vectors:
            return w[0] if is_one else w
        # `EighResult(...)` would take a tenth of the time of a small solve.
        return tuple.__new__(EighResult, (w[0], rows[0].T) if is_one else (w, rows.swapaxes(1, 2)))

    return call


def _one_at_a_time(outputs: Outputs, dtype: np.dtype[Any], kind: int, team: Any) -> Run:
    (count, n), real, shape = outputs
    solver, whole, unread = single.solver(n, dtype, kind, 1), _UNLISTED, np.empty(count, "i1")

    def alone(a: NDArray, b: Any, basis: Any) -> tuple[NDArray, NDArray, Any]:
        w, rows = np.empty((count, n), real), np.empty(shape, dtype)
        if basis is None:
            b, basis = (a, a) if b is None else (b, np.empty(solver.basis_shape, dtype))
        memory = np.empty(solver.length, dtype)
        return w, rows, solver.kernel(
            memory, 1, whole, whole, a, b, basis, kind, solver.limits, w, rows, unread, 0, 0, count
        )  # fmt: skip

    def together(a: NDArray, b: Any, basis: Any) -> tuple[NDArray, NDArray, Any]:
        w, rows, flags = np.empty((count, n), real), np.empty(shape, dtype), np.empty(count, "i1")
        single.solve(team(), Schedule(count, n), kind, a, b, basis, w, rows, flags)
        return w, rows, any(flags.tobytes())

    return together if team else alone


def _in_lanes(outputs: Outputs, dtype: np.dtype[Any], has_b: bool) -> Run:
    (count, n), real, shape = outputs
    lanes, (launch, limits) = kernels("solve"), plan_launch(n, dtype, has_b)

    def run(a: NDArray, b: Any, _: None) -> tuple[NDArray, NDArray, Any]:
        w, rows, flags = np.empty((count, n), real), np.empty(shape, dtype), np.zeros(count, "i1")
        memory = kernels("groups").workspace(dtype, n, launch.rows, launch.lanes)
        piece, b = (0, count, *memory, _UNLISTED, _UNLISTED), b if b is None else as_input(b)
        lanes.solve_groups(piece, as_input(a), b, b, lanes.MATRIX, limits, w, rows, flags)
        return w, rows, any(flags.tobytes())

    return run


def _on_lapack(
    options: lapack.Options, a: NDArray, b: Any, _: None
) -> tuple[NDArray, NDArray, Any]:
    with np.errstate(all="ignore"):
        w, rows, status = lapack.solve(a, b, None, options)
    return w, rows, any(status.tobytes())
