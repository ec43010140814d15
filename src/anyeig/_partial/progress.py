"""A progress bar on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_CELLS = 30


@contextlib.contextmanager
def progress_bar(is_shown: bool, total: int) -> Iterator[Callable[[int, float], None]]:
    """Yield a function that takes the number of problems done, and the fraction of the next."""
    start, shown = time.monotonic(), -1

    def show(done: int, fraction: float = 0.0) -> None:
        nonlocal shown
        percent = int(100 * (done + fraction) / total) if total else 100
        if is_shown and percent > shown:
            shown, bar = percent, "#" * (percent * _CELLS // 100)
            line = f"partial_eigh {percent:3d}% |{bar:{_CELLS}}| {time.monotonic() - start:.0f} s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    show(0)
    try:
        yield show
        show(total)
    finally:
        if is_shown:
            print(file=sys.stderr)
