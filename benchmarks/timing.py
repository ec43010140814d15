"""What the benchmarks share: a clock, test matrices and Markdown tables."""

import math
import time

import numpy as np

BATCH_BYTES = 6e6
_SETTLE = 0.12  # seconds for the last library's worker threads to stop spinning


def repeat(call, budget=0.0, least=1, most=math.inf):
    """Return the time of each call, and the last result.

    After `least` calls it stops at `most`, or once `budget` seconds have passed.
    """
    times, deadline = [], time.perf_counter() + budget
    while len(times) < least or (len(times) < most and time.perf_counter() < deadline):
        start = time.perf_counter()
        result = None  # frees the last one, so that this call can reuse its memory
        result = call()
        times.append(time.perf_counter() - start)
    return times, result


def best(call, **limits):
    """Return the shortest time of `repeat`, and the result. A slow call may run only once."""
    times, result = repeat(call, **limits)
    return min(times), result


def seconds(call, budget=0.25, least=3):
    """Return the shortest of several calls, after one that is not counted."""
    time.sleep(_SETTLE)
    is_long = best(call)[0] > 1
    return best(call, budget=budget, least=1 if is_long else least)[0]


def race(calls, rounds, settles):
    """Return the best time of each named call. They take turns, so that all meet the same noise."""
    times = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_SETTLE * settles)
            first = best(call)[0]
            later = first if first > 2 else best(call, budget=0.04 if settles else 0.004)[0]
            times[name] = min(times[name], first, later)
    return times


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
    lines = ["| " + " | ".join(map(str, header)) + " |\n" + "|---" * len(header) + "|"]
    print(lines[0])
    for cells in rows:
        lines.append("| " + " | ".join(map(str, cells)) + " |")
        print(lines[-1], flush=True)
    return "\n".join(lines)
