"""What the benchmarks of the dense solver share: a clock, test matrices and Markdown tables."""

import time

import numpy as np

BATCH_BYTES = 6e6
_SETTLE = 0.12  # seconds for the last library's worker threads to stop spinning


def seconds(call, budget=0.25, least=3):
    """Return the shortest of several calls, after one that is not counted unless it is long."""
    time.sleep(_SETTLE)
    start = time.perf_counter()
    call()
    times, deadline = [], time.perf_counter() + budget
    least = 1 if time.perf_counter() - start > 1 else least
    while len(times) < least or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def batch_size(n, dtype=np.float64):
    """Return an odd count, so that the last group of lanes is part full."""
    return max(int(BATCH_BYTES / (n * n * np.dtype(dtype).itemsize)), 60) | 1


def normal(shape, dtype=np.float64, seed=0):
    rng = np.random.default_rng([seed, *shape])
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def hermitian(shape, dtype=np.float64):
    x = normal(shape, dtype)
    return x + x.swapaxes(-1, -2).conj()


def positive(shape, dtype=np.float64):
    """Return matrices with eigenvalues between about 1 and 5."""
    x = normal(shape, dtype, seed=1)
    x = x @ x.swapaxes(-1, -2).conj() / (2 * shape[-1])
    return x + x.swapaxes(-1, -2).conj() + np.eye(shape[-1], dtype=dtype)


def duration(t):
    unit, name = next((u, s) for u, s in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "")) if t >= u)
    return f"{t / unit:.3g} {name}" if unit else f"{t * 1e9:.3g} ns"


def ratio(x):
    return f"{x:.2f}×" if x < 2 else f"{x:.1f}×"


def table(header, rows):
    """Return a Markdown table, and print each row as it is measured."""
    lines = []
    for row in (header, ["---"] * len(header)), rows:
        for cells in row:
            lines.append("| " + " | ".join(map(str, cells)) + " |")
            print(lines[-1], flush=True)
    return "\n".join(lines)
