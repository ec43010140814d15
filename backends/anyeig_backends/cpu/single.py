"""Run the kernel for one matrix at a time: a matrix on each thread, or all threads on one."""

import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from anyeig.extend import Limits
from anyeig_backends.cpu import routes, threads
from anyeig_backends.cpu.host import NDArray, kernels
from anyeig_backends.cpu.stacks import Schedule

# Seconds of each stage that threads share, for each entry of the matrix and each row of a block.
# Only the division of the work depends on them.
_SHARED_STAGES = {
    "invert": 8e-12,
    "transform": 2.4e-11,
    "combine_vectors": 2e-11,
    "finish_vectors": 4e-11,
}
_SECULAR_STAGES = {"find_values": 1.5e-9, "order_values": 4e-10}  # for each pole and root
_SERIAL_STAGES = "take", "normalize", "solve_leaves", "set_aside", "multiply_reflectors", "judge"
_ROW_PADDING = 8  # keeps the columns of a basis apart in the cache


class Solver:
    """What is decided once, for matrices of one dtype and up to one order."""

    def __init__(self, n: int, dtype: np.dtype[Any], kind: int, seats: int) -> None:
        self.dtype, self.real, self.kind = dtype, np.finfo(dtype).dtype, kind
        self.shape = kernels("groups").lanes_for(dtype), dtype.itemsize // self.real.itemsize, seats
        self.length = kernels("single.layout").lay_out.py_func(n, *self.shape).end // self.shape[1]
        self.limits = tuple(Limits.of(float(np.finfo(dtype).eps), n))
        self.nothing = np.empty((0, 0, 0), dtype)
        self.basis_shape = (1, n, n + _ROW_PADDING) if kind == kernels("solve").MATRIX else None
        stack, everything = self.nothing, Schedule(0, 0)
        b = None if kind == kernels("solve").NO_METRIC else stack
        self.kernel = kernels("compiler").entry_point(
            kernels("single.driver").solve_members,
            *(
                np.empty(0, dtype),
                self.shape,
                everything.members,
                everything.sizes,
                stack,
                b,
                stack,
            ),
            *(kind, self.limits, np.empty((0, 0), self.real), stack, np.empty(0, np.int8), 0, 0),
        )

    def arguments(self, taken: Schedule, a: NDArray, b: Any, basis: Any, *results: NDArray) -> Any:
        """Return the kernel's arguments but the last two, with new scratch memory."""
        if basis is None:
            basis = np.empty(self.basis_shape, self.dtype) if self.basis_shape else self.nothing
        memory = np.empty(self.length, self.dtype)
        arguments = memory, self.shape, taken.members, taken.sizes, a, b, basis, self.kind
        return (*arguments, self.limits, *results)


solver = functools.lru_cache(1024)(Solver)


def solve(team: threads.Team, taken: Schedule, kind: int, a: NDArray, *others: Any) -> None:
    """Solve aligned stacks. `others` are b, the basis, w, v and the flags."""
    in_turn = routes.count_in_turn(taken.total, taken.n, team.size)
    if in_turn < taken.total:
        plan = solver(taken.n, a.dtype, kind, 1)

        def work(pieces: Iterator[tuple[int, int]]) -> None:
            arguments = plan.arguments(taken, a, *others)
            for start, stop in pieces:
                plan.kernel(*arguments, in_turn + start, in_turn + stop)

        count = taken.total - in_turn
        threads.share(work, count, 1, count * routes.single_seconds(taken.n), team)
    if in_turn:
        team = team._replace(size=min(team.size, routes.most_threads(taken.n)))
        _by_stages(team)(
            *solver(taken.n, a.dtype, kind, team.size).arguments(taken, a, *others), 0, in_turn
        )


@functools.lru_cache(16)
def _by_stages(team: threads.Team) -> Callable[..., int]:
    """Return the kernel's own driver as a Python function, whose stages go to the threads."""
    driver = kernels("single.driver")
    names = vars(driver) | {"lay_out": driver.lay_out.py_func}
    for name in _SERIAL_STAGES:
        names[name] = functools.partial(_call, names[name])
    for name in *_SHARED_STAGES, *_SECULAR_STAGES, "factorize", "tridiagonalize":
        names[name] = functools.partial(_spread, name, names[name], team)
    return types.FunctionType(driver.solve_members.py_func.__code__, names)


_entry_points: dict[tuple[Any, np.dtype[Any]], Callable[..., Any]] = {}


def _call(stage: Any, memory: NDArray, *arguments: Any) -> Any:
    if (stage, memory.dtype) not in _entry_points:
        _entry_points[stage, memory.dtype] = kernels("compiler").entry_point(
            stage, memory, *arguments
        )
    return _entry_points[stage, memory.dtype](memory, *arguments)


def _spread(name: str, stage: Any, team: threads.Team, *arguments: Any) -> int:
    *arguments, _, _, count = arguments
    n, seats, flags = arguments[1].n, itertools.count(), [0]
    block = n >> arguments[2] if name in (*_SECULAR_STAGES, "combine_vectors") else n
    if name == "tridiagonalize":
        seconds = math.inf
    elif name == "factorize":
        team, seconds = threads.Team(), _SHARED_STAGES["invert"] * n**3
    else:
        seconds = n * block * (_SECULAR_STAGES.get(name) or _SHARED_STAGES[name] * block)

    def work(pieces: Iterator[tuple[int, int]]) -> None:
        seat = next(seats)
        flags.extend(_call(stage, *arguments, seat, *piece) or 0 for piece in pieces)

    threads.share(work, count, 1, min(seconds, 1e3), team)
    return max(flags)
