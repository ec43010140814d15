"""Spread a range of work over threads."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import NamedTuple

from anyeig_backends.cpu.pool import pool

# A piece of work takes about this long, in seconds. The lower bound pays for taking the GIL
# between pieces; the upper one lets Ctrl-C in and keeps the threads level.
_SHORTEST_PIECE, _LONGEST_PIECE = 1e-4, 2e-2
_PIECES_PER_THREAD = 8

Work = Callable[[Iterator[tuple[int, int]]], None]


def default_thread_count() -> int:
    """Return OMP_NUM_THREADS, or else the number of cores that this process may use."""
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if setting.isdigit() and int(setting) > 0:
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_on_pool(task: Callable[[], None], count: int) -> None:
    """Call `task` on this thread and on up to count − 1 others, and wait for them."""
    workers = pool("anyeig", count - 1)
    helpers = [workers.submit(task) for _ in range(count - 1)]
    try:
        task()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()


class Team(NamedTuple):
    """How many threads a job may use, and what starts them."""

    size: int = 1
    run: Callable[[Callable[[], None], int], None] = run_on_pool


def share(work: Work, count: int, grain: int, seconds: float, team: Team) -> None:
    """Call `work(pieces)` on several threads, which draw (start, stop) from one iterator.

    The pieces cover range(count) in multiples of `grain`. `seconds` estimates the whole job.
    """
    piece = min(max(seconds / (team.size * _PIECES_PER_THREAD), _SHORTEST_PIECE), _LONGEST_PIECE)
    length = grain * max(1, round(count * piece / (seconds * grain)))
    spans = [(start, min(start + length, count)) for start in range(0, count, length)]
    pieces, size = iter(spans), min(team.size, len(spans))

    def task() -> None:
        try:
            work(pieces)
        finally:
            spans.clear()  # after an interrupt, the others stop with their current piece

    if size > 1:
        team.run(task, size)
    else:
        task()
