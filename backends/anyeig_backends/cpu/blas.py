"""Hold BLAS to one thread while anyeig's own threads use the cores."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_users = 0
_restore = contextlib.ExitStack()


@functools.cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """The setting is the whole process's, so the last caller to leave restores it."""
    global _users
    with _lock:
        if not _users:
            _restore.enter_context(_controller().limit(limits=1, user_api="blas"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()


def _forget_users() -> None:
    """A forked child has none of the threads that held the limit, so none would restore it."""
    global _users
    _users = 0
    _restore.close()
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_forget_users
    )
