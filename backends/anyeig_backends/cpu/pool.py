"""Threads that, unlike `ThreadPoolExecutor`'s, still work after the main thread has returned."""

import functools
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Pool:
    """Daemon threads that take calls in order. Every caller waits for its own."""

    def __init__(self, name: str) -> None:
        self._name, self._size, self._lock = name, 0, threading.Lock()
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()

    def at_least(self, size: int) -> "Pool":
        with self._lock:
            while self._size < size:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._size += 1
        return self

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, functools.partial(function, *arguments)))
        return future

    def _serve(self) -> None:
        while True:
            _run(*self._calls.get())


def _run(future: Future[Any], call: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


_pools: dict[tuple[str, int], Pool] = {}


def pool(name: str, size: int = 1) -> Pool:
    """Return this process's pool of that name: threads do not survive a fork."""
    return _pools.setdefault((name, os.getpid()), Pool(name)).at_least(size)
