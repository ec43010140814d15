"""Hold BLAS to one thread while anyeig's own threads use the cores.

Some libraries keep that setting for each thread, and others for the whole process.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

from anyeig_backends.cpu.threads import pool

_lock = threading.Lock()
_users = 0
_restore = contextlib.ExitStack()


@functools.cache
def _controller() -> Any:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def _limit() -> Any:
    return _controller().limit(limits=1, user_api="blas")


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """The first caller to come sets the limit, and the last to leave restores it."""
    keeper = pool("anyeig-blas")  # threadpoolctl 3.8 lets only the thread that set a limit lift it
    entered = keeper.submit(_count, 1)
    try:
        entered.result()
        with _limit():
            yield
    finally:
        keeper.submit(_count, -1).result()


def _count(change: int) -> None:
    global _users
    with _lock:
        _users += change
        if _users == 0:
            _restore.close()
        elif _users == change:
            _restore.enter_context(_limit())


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
