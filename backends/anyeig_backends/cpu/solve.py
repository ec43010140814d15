"""The dense solve on the CPU: each matrix goes to the kernel or to LAPACK, without its padding."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from anyeig import extend
from anyeig.extend import Array, Arrays, Limits, Status, clean, default_backend, is_graded
from anyeig_backends.cpu import blas, direct, routes, threads
from anyeig_backends.cpu.direct import Options
from anyeig_backends.cpu.host import Host, NDArray, as_input, flatten, kernels
from anyeig_backends.cpu.stacks import Launch, Schedule

_SECONDS_PER_ENTRY = 5e-10  # of the search for padding


@functools.lru_cache(1024)
def _plan_launch(n: int, dtype: np.dtype[Any], has_b: bool) -> tuple[Launch, tuple[float, ...]]:
    rows, lanes = kernels("solve").scratch_rows(n, has_b), kernels("groups").lanes_for(dtype, n)
    limits = Limits.of(float(np.finfo(dtype).eps), n)
    return Launch(rows, lanes, routes.kernel_seconds(n)), tuple(limits)


def solve(
    host: Host, a: Array, b: Array, basis: Array, mask: Array, **named: Any
) -> tuple[Array, Array | None, Array]:
    """Do what its namesake does. `a` has the whole batch shape."""
    batch, n, options = tuple(a.shape[:-2]), a.shape[-1], Options(**named)
    if not batch and mask is None and (n < routes.SMALLEST_BY_STEPS or host.team().size > 1):
        return _solve_one(host, a, b, basis, options)
    a = flatten(host.to_numpy(a), batch)
    b = None if b is None else flatten(host.to_numpy(b), batch)
    basis = None if basis is None else flatten(host.to_numpy(basis), batch)
    if mask is None:
        stack = _Batch(host, a, b, basis, options, padded=False)
        if routes.route(a.shape)[0] == "lapack":
            stack.on_lapack(np.arange(len(a)), np.full(len(a), n))
        elif n > 1 or b is not None or not stack.copy_scalars():
            stack.on_kernel(Schedule(len(a), n))
        v: NDArray = stack.rows
    else:
        mask = np.broadcast_to(flatten(host.to_numpy(mask), batch), a.shape[:-1])
        stack, v = _solve_padded(host, a, b, basis, mask, options)
    return (
        host.from_numpy(stack.w.reshape(*batch, n)),
        host.from_numpy(v.reshape(*batch, n, n).swapaxes(-1, -2)) if options.vectors else None,
        host.from_numpy(stack.status.reshape(batch)),
    )


def _solve_one(host: Host, a: Array, b: Array, basis: Array, options: Options) -> Any:
    """Skip the bookkeeping of a batch, which would cost more than a small solve."""
    if b is not None:
        b, basis = host.to_numpy(b)[None], None if basis is None else host.to_numpy(basis)[None]
    with np.errstate(all="ignore"):
        w, rows, status = _solve_in_turn(host, host.to_numpy(a)[None], b, basis, options)
    v = None if rows is None else host.from_numpy(rows[0].T)
    return host.from_numpy(w[0]), v, host.from_numpy(status[0, ...])


def _solve_in_turn(host: Host, a: NDArray, b: Any, basis: Any, options: Options) -> Any:
    """Give each matrix all the cores: through BLAS's threads, or through anyeig's."""
    if not routes.holds_blas(a.shape[-1], has_own_threads=host.name != "numpy"):
        return direct.solve(a, b, basis, options)
    with blas.single_threaded():
        return direct.solve(a, b, basis, options, host.team())


def _solve_padded(
    host: Host, a: NDArray, b: Any, basis: Any, mask: NDArray, options: Options
) -> tuple["_Batch", NDArray]:
    order = None
    if (mask[:, 1:] > mask[:, :-1]).any():  # move the padding to the end
        order = np.argsort(~mask, axis=-1, kind="stable")
        a = _permute(a, order)
        b, basis = (None if x is None else _permute(x, order) for x in (b, basis))
    stack = _Batch(host, a, b, basis, options, padded=True)
    _, _, schedule, sizes = Schedule.by_size(np.count_nonzero(mask, axis=-1))
    cut = _count_for_lapack(sizes)
    stack.on_lapack(schedule[:cut], sizes[:cut])
    if cut < len(sizes):
        stack.on_kernel(Schedule.of(schedule[cut:], sizes[cut:]))
    stack.blank_failures()
    if order is None or not options.vectors:
        return stack, stack.rows
    return stack, np.take_along_axis(stack.rows, np.argsort(order, axis=-1)[:, None, :], axis=-1)


def _permute(x: NDArray, order: NDArray) -> NDArray:
    which = np.arange(len(x))[:, None, None]
    return x[which, order[:, :, None], order[:, None, :]]


def _count_for_lapack(sizes: NDArray) -> int:
    """Count the leading matrices, of descending size, that the kernel would not speed up."""
    cut = int(np.count_nonzero(sizes > routes.LARGEST_ORDER))
    while cut < len(sizes):
        n, group = int(sizes[cut]), sizes[cut : cut + 16]
        if routes.route((len(sizes) - cut, n, n))[0] == "lapack":
            break
        # A group costs the same however small its other members are.
        if 16 * routes.kernel_seconds(n) < sum(map(routes.lapack_seconds, group)):
            return cut
        cut += 1
    return len(sizes)


class _Batch:
    """Flat stacks with trailing padding, and their results. The vectors are `rows`."""

    def __init__(
        self, host: Host, a: NDArray, b: Any, basis: Any, options: Options, padded: bool
    ) -> None:
        self.host, self.a, self.b, self.basis, self.options = host, a, b, basis, options
        allocate = np.zeros if padded else np.empty
        self.w = allocate(a.shape[:-1], a.real.dtype)
        self.rows = allocate(a.shape if options.vectors else (0, 0, 0), a.dtype)
        self.status = np.zeros(len(a), np.int8)

    def on_kernel(self, taken: Schedule) -> None:
        lanes, (_, n, schedule, sizes) = kernels("solve"), taken
        a, flags = as_input(self.a), np.zeros(len(self.a), np.int8)
        b = None if self.b is None else as_input(self.b)
        if self.basis is None:
            metric, kind = b, lanes.MATRIX
        else:
            metric = as_input(self.basis)
            kind = lanes.TRIANGULAR_BASIS if self.options.triangular else lanes.FULL_BASIS
        launch, limits = _plan_launch(n, a.dtype, b is not None)
        arguments = a, b, metric, kind, limits, self.w, self.rows, flags
        launch.run(self.host, lanes.solve_groups, taken, *arguments)
        if np.logical_or.reduce(flags):
            if not len(sizes):
                schedule = np.flatnonzero(flags != 0)
                sizes = np.full(len(schedule), n)
            flags = flags[schedule]
            unsolved, asymmetric = flags == lanes.UNSOLVED, flags & lanes.ASYMMETRIC != 0
            inexact = flags & lanes.ILL_CONDITIONED != 0
            self.status[schedule[inexact]] = Status.ILL_CONDITIONED
            if b is None and n > kernels("graded").LARGEST_BY_JACOBI:
                self._acquit(schedule[inexact], sizes[inexact])
            if (unsolved | asymmetric).any():
                self.on_lapack(schedule[unsolved], sizes[unsolved])
                self._check(schedule[asymmetric], sizes[asymmetric])
                self.blank_failures()

    def copy_scalars(self) -> bool:
        """Solve matrices of order 1, if they are all real and finite."""
        if self.a.dtype.kind == "c" or not np.isfinite(self.a).all():
            return False
        self.w[:], self.rows[:] = self.a[:, 0], 1
        return True

    def on_lapack(self, members: NDArray, sizes: NDArray) -> None:
        """Solve matrices of descending sizes, with one thread for each where that is faster."""
        tasks, ghosts = list(_runs(members, sizes)), np.arange(self.a.shape[-1])
        team = self.host.team()
        spreads = bool(tasks) and routes.spreads(len(tasks), int(sizes[0]), team.size)
        solve_run = direct.solve if spreads else functools.partial(_solve_in_turn, self.host)

        def work(pieces: Iterator[tuple[int, int]]) -> None:
            for chosen, n in (task for start, stop in pieces for task in tasks[start:stop]):
                if self.options.vectors and n < len(ghosts):
                    self.rows[chosen[:, None], ghosts[n:], ghosts[n:]] = 1
                if n:
                    with np.errstate(all="ignore"):
                        w, rows, status = solve_run(*self._operands(chosen, n), self.options)
                    self.w[chosen, :n], self.status[chosen] = w, status
                    if rows is not None:
                        self.rows[chosen, :n, :n] = rows

        if spreads:
            with blas.single_threaded():
                blas.share(work, len(tasks), 1, team)
        else:
            work(iter([(0, len(tasks))]))

    def _acquit(self, members: NDArray, sizes: NDArray) -> None:
        """Clear the matrices that the kernel took for graded, and that are only of low rank."""
        for chosen, n in _runs(members, sizes):
            with np.errstate(all="ignore"):
                a, w = self._operands(chosen, n)[0], self.w[chosen, :n]
                self.status[chosen[~is_graded(default_backend(), a, None, None, w)]] = Status.OK

    def _check(self, members: NDArray, sizes: NDArray) -> None:
        """Judge asymmetry that is more than rounding noise."""
        tolerance = self.options.tolerance
        for chosen, n in () if tolerance is None else _runs(members, sizes):
            a, b, basis = self._operands(chosen, n)
            for name, x in (("b", b if basis is None else None), ("a", a)):
                if x is not None:
                    with np.errstate(all="ignore"):
                        _, status = clean(default_backend(), x, None, tolerance, name)
                    self.status[chosen] = np.maximum(self.status[chosen], status)

    def _operands(self, chosen: NDArray, n: int) -> tuple[NDArray, Any, Any]:
        def pick(x: Any) -> Any:
            if x is None or len(x) == 1:
                return None if x is None else x[:, :n, :n]
            return x[chosen, :n, :n] if len(chosen) > 1 else x[chosen[0], None, :n, :n]

        return pick(self.a), pick(self.b), pick(self.basis)

    def blank_failures(self) -> None:
        failed = self.status > Status.ILL_CONDITIONED
        self.w[failed] = np.nan
        if self.options.vectors:
            self.rows[failed] = np.nan


def _runs(members: NDArray, sizes: NDArray) -> Iterator[tuple[NDArray, int]]:
    """Cut matrices of descending sizes into runs of one size, short enough for one task."""
    edges = [0, *np.flatnonzero(sizes[1:] != sizes[:-1]) + 1, len(sizes)]
    for start, stop in itertools.pairwise(edges if len(sizes) else ()):
        n = int(sizes[start])
        length = routes.run_length(n)
        for first in range(start, stop, length):
            yield members[first : min(first + length, stop)], n


def refine(host: Host, a: Array, b: Array, mask: Array, *results: Array) -> Arrays:
    """Refine only the matrices that need it, in the memory of `results` if that is writable."""
    chosen = host.to_numpy(results[-1]) == Status.ILL_CONDITIONED
    if chosen.all():
        return extend.refine(host, a, b, mask, *results)
    if not chosen.any():
        return results
    where = np.nonzero(chosen)

    def pick(x: Array) -> Array:
        if x is None:
            return None
        shape = *chosen.shape, *x.shape[chosen.ndim :]
        return host.from_numpy(np.broadcast_to(host.to_numpy(x), shape)[where])

    merged, refined = [], extend.refine(host, *map(pick, (a, b, mask, *results)))
    for old, new in zip(results, refined, strict=True):
        if old is not None:
            old = np.require(host.to_numpy(old), requirements="W")
            old[where] = host.to_numpy(new)
        merged.append(None if old is None else host.from_numpy(old))
    return tuple(merged)


def coupled_rows(host: Host, x: Array) -> Array:
    if routes.route(x.shape)[0] != "kernel":
        return extend.coupled_rows(host, x)
    stack = as_input(host.to_numpy(x).reshape(-1, *x.shape[-2:]))
    coupled, seconds = np.zeros(stack.shape[:2], bool), stack.size * _SECONDS_PER_ENTRY
    mark = kernels("groups").mark_coupled_rows
    threads.run_range(mark, (stack, coupled), len(stack), seconds, host.team())
    return host.from_numpy(coupled.reshape(x.shape[:-1]))
