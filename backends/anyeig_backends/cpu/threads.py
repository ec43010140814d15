"""Spread a range of work over threads that survive a fork, and let Ctrl-C in."""

import collections
import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

# A piece of work takes about this long, in seconds. The lower bound pays for taking the GIL
# between pieces; the upper one lets Ctrl-C in and keeps the threads level.
_SHORTEST_PIECE, _LONGEST_PIECE = 1e-4, 2e-2
_PIECES_PER_THREAD = 8

_current_core: Any = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None

Work = Callable[[Iterator[tuple[int, int]]], None]


def default_thread_count() -> int:
    """Return OMP_NUM_THREADS, or else the number of cores that this process may use."""
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if setting.isdigit() and int(setting) > 0:
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Daemon threads that take calls in order. Unlike `ThreadPoolExecutor`'s, they still work
    after the main thread has returned."""

    def __init__(self) -> None:
        self.threads: list[Any] = []  # their numbers in the system
        self.lock, self.avoided = threading.Lock(), -1
        self.calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve(self) -> None:
        while True:
            self.calls.get()()

    def avoid_this_core(self) -> None:
        """In a virtual machine, Linux wakes a thread on its waker's core, and for milliseconds
        leaves it there."""
        if _current_core and (core := _current_core()) != self.avoided:
            self.avoided, allowed = core, os.sched_getaffinity(0)
            for thread in self.threads:
                os.sched_setaffinity(thread, allowed - {core} or allowed)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self.calls.put(functools.partial(_settle, future, function, *arguments))
        return future


def _settle(future: Future[Any], function: Callable[..., Any], *arguments: Any) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:
        future.set_exception(error)


_pools: dict[tuple[str, int], Pool] = {}


def pool(name: str, size: int = 1) -> Pool:
    """Return this process's pool of that name, with at least so many threads."""
    key = name, os.getpid()
    found = _pools.get(key) or _pools.setdefault(key, Pool())
    with found.lock:
        while len(found.threads) < size:
            thread = threading.Thread(target=found.serve, name=name, daemon=True)
            thread.start()
            found.threads.append(thread.native_id)
            found.avoided = -1
    return found


def offer(task: Callable[[], None], count: int) -> None:
    """Have `count` other threads call `task`, when they are free. It must not raise."""
    if count:
        helpers = pool("anyeig", count)
        helpers.avoid_this_core()
        for _ in range(count):
            helpers.calls.put(task)


def run_on_pool(task: Callable[[], None], count: int) -> None:
    """Call `task` on this thread and on up to count − 1 others, and wait for those that began."""
    seats = [threading.Lock() for _ in range(count - 1)]
    errors: list[BaseException] = []
    tasks, vacant = [task], seats[:]

    def assist(seat: Any) -> None:
        with seat:
            try:
                for own in tasks[:]:
                    own()
            except BaseException as error:
                errors.append(error)

    offer(lambda: assist(vacant.pop()), count - 1)
    try:
        task()
    finally:
        tasks.clear()  # a helper that comes late finds nothing to do, and keeps no array alive
        for seat in seats:
            with seat:
                pass
    if errors:
        raise errors[0]


class Team(NamedTuple):
    """How many threads a job may use, and what starts them."""

    size: int = 1
    run: Callable[[Callable[[], None], int], None] = run_on_pool


def share(work: Work, count: int, grain: int, seconds: float, team: Team) -> None:
    """Call `work(pieces)` on several threads, which draw (start, stop) from one queue.

    The pieces cover range(count) in multiples of `grain`. `seconds` estimates the whole job.
    """
    piece = min(max(seconds / (team.size * _PIECES_PER_THREAD), _SHORTEST_PIECE), _LONGEST_PIECE)
    length = grain * max(1, round(count * piece / (seconds * grain)))
    starts = range(0, count, length)
    size = min(team.size, len(starts))
    ends = [None] * max(size, 1)  # one for each thread
    spans = collections.deque([*zip(starts, [*starts[1:], count], strict=False), *ends])

    def task() -> None:
        try:
            # Without the GIL a shared iterator can give an item twice, but a deque's pop is atomic.
            work(iter(spans.popleft, None))
        finally:
            spans.extendleft(ends)  # after an interrupt, the others stop with their current piece

    if size > 1:
        team.run(task, size)
    else:
        task()


def run_range(
    kernel: Callable[..., None], arguments: tuple[Any, ...], count: int, seconds: float, team: Team
) -> None:
    """Call `kernel(*arguments, start, stop)` on pieces of range(count)."""

    def work(pieces: Iterator[tuple[int, int]]) -> None:
        for piece in pieces:
            kernel(*arguments, *piece)

    share(work, count, 1, seconds, team)


def run_aside(task: Callable[[], None]) -> None:
    """Call a long `task` on another thread, so that this one is free to take Ctrl-C."""
    future: Future[None] = Future()
    worker = threading.Thread(target=_settle, args=(future, task), name="anyeig", daemon=True)
    worker.start()
    worker.join()
    future.result()


def off_this_core(task: Callable[[], None]) -> Callable[[], None]:
    """Return the task for another library's threads, which `Pool.avoid_this_core` must not pin."""
    if not _current_core:
        return task
    caller, core = threading.get_ident(), _current_core()

    def moved() -> None:
        if threading.get_ident() != caller and _current_core() == core:
            allowed = os.sched_getaffinity(0)
            os.sched_setaffinity(0, allowed - {core} or allowed)
            os.sched_setaffinity(0, allowed)
        task()

    return moved
