"""Run a kernel over a flat stack, on several threads."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from anyeig_backends.cpu import threads
from anyeig_backends.cpu.host import Host, NDArray, kernels


class Schedule(NamedTuple):
    """Which matrices to take: the `members`, of descending `sizes`, or else all."""

    total: int
    n: int  # the largest size
    members: NDArray = np.empty(0, np.int64)
    sizes: NDArray = np.empty(0, np.int64)

    @classmethod
    def by_size(cls, sizes: NDArray) -> "Schedule":
        members = np.argsort(-sizes, kind="stable").astype(np.int64)
        return cls.of(members, sizes[members].astype(np.int64))

    @classmethod
    def of(cls, members: NDArray, sizes: NDArray) -> "Schedule":
        return cls(len(sizes), max(int(sizes[0]), 1), members, sizes)


def launch(
    host: Host,
    kernel: Callable[..., None],
    schedule: Schedule,
    arguments: tuple[Any, ...],
    *,
    rows: int,
    lanes: int,
    seconds: float,
) -> None:
    """Call a kernel that needs `rows` of scratch memory, and about `seconds` for each matrix.

    The first argument gives the dtype.
    """

    def work(pieces: Iterator[tuple[int, int]]) -> None:
        memory = kernels("groups").workspace(arguments[0].dtype, schedule.n, rows, lanes)
        for piece in pieces:
            kernel(*piece, *memory, schedule.members, schedule.sizes, *arguments)

    threads.share(work, schedule.total, lanes, schedule.total * seconds, host.team())
