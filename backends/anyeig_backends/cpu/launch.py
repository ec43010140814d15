"""Run a kernel over a flat stack, on several threads."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from anyeig_backends.cpu import threads
from anyeig_backends.cpu.host import Host, NDArray


class Plan(NamedTuple):
    """Which matrices to take: those in `schedule`, of descending `sizes`, or else all."""

    total: int
    n: int  # the largest size
    schedule: NDArray = np.empty(0, np.int64)
    sizes: NDArray = np.empty(0, np.int64)

    @classmethod
    def by_size(cls, sizes: NDArray) -> "Plan":
        schedule = np.argsort(-sizes, kind="stable").astype(np.int64)
        return cls.of(schedule, sizes[schedule].astype(np.int64))

    @classmethod
    def of(cls, schedule: NDArray, sizes: NDArray) -> "Plan":
        return cls(len(sizes), max(int(sizes[0]), 1), schedule, sizes)


def launch(
    host: Host,
    kernel: Callable[..., None],
    plan: Plan,
    arguments: tuple[Any, ...],
    *,
    rows: int,
    seconds: float,
    wide: bool = False,
) -> None:
    """Call a kernel that needs `rows` of scratch memory, and about `seconds` for each matrix.

    The first argument gives the dtype. `wide` lets tiny matrices have lanes of double width.
    """
    from anyeig_backends.cpu.kernels import groups

    dtype = arguments[0].dtype
    lanes = groups.lanes_for(dtype, plan.n) if wide else groups.lanes_for(dtype)

    def work(pieces: Iterator[tuple[int, int]]) -> None:
        memory = groups.workspace(dtype, plan.n, rows, lanes)
        for piece in pieces:
            kernel(*piece, *memory, plan.schedule, plan.sizes, *arguments)

    threads.share(work, plan.total, lanes, plan.total * seconds, host.team())
