"""The forward solve against NumPy, torch and jitted JAX, on batches. Run it through `dense.py`."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import batch_size, duration, hermitian, normal, positive, ratio, seconds, table

import anyeig

jax.config.update("jax_enable_x64", True)

ORDERS = (1, 2, 3, 5, 8, 11, 16, 23, 32, 45, 64, 91, 128, 181, 256)
PLOT = Path(__file__).parents[1] / "docs" / "speedup.png"


def _on_jax(function, a):
    function, a = jax.jit(function), jnp.asarray(a)
    return lambda: jax.block_until_ready(function(a))


def peer(a, name="eigh"):
    """Return the time and the name of the fastest peer."""
    tensor = torch.asarray(a.copy())
    calls = {
        "NumPy": lambda: getattr(np.linalg, name)(a),
        "torch": lambda: getattr(torch.linalg, name)(tensor),
        "JAX": _on_jax(getattr(jnp.linalg, name), a),
    }
    return min((seconds(call, 0.1), library) for library, call in calls.items())


def ours(a, name="eigh"):
    """Return anyeig's times on NumPy and on torch input."""
    function, tensor = getattr(anyeig, name), torch.from_numpy(a)
    return seconds(lambda: function(a)), seconds(lambda: function(tensor))


def speedup(a, name="eigh"):
    """Return the lesser of the speed-ups on NumPy and on torch input."""
    return ratio(peer(a, name)[0] / max(ours(a, name)))


def _stack(n, dtype=np.float64):
    return hermitian((batch_size(n, dtype), n, n), dtype)


def batches():
    curves = {"float64": [], "float32": []}

    def cells(n, dtype):
        a = _stack(n, dtype)
        (theirs, library), mine = peer(a), ours(a)
        curves[dtype].append(theirs / max(mine))
        times = (*mine, seconds(_on_jax(anyeig.eigh, a)))
        return duration(mine[0] / len(a)), library, " / ".join(ratio(theirs / t) for t in times)

    header = [f"{d}{x}" for d in curves for x in (", a matrix", " peer", " speed-up")]
    text = table(["n", *header], ([n, *cells(n, "float64"), *cells(n, "float32")] for n in ORDERS))
    _plot(curves)
    return text


def _plot(curves):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for dtype, ratios in curves.items():
        axes.loglog(ORDERS, ratios, "o-", label=dtype)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(xlabel="order n", ylabel="speed-up over the fastest of NumPy, torch and JAX")
    axes.set_title("anyeig.eigh on batches")
    for axis, ticks in (axes.xaxis, 2 ** np.arange(9)), (axes.yaxis, [1, 2, 5, 10, 20, 50]):
        axis.set_ticks(ticks, map(str, ticks))
        axis.set_ticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(PLOT, dpi=110)


def variants():
    orders = 3, 7, 14, 29, 59, 119
    cases = [("eigvalsh", "float64"), ("eigvalsh", "float32")]
    cases += [("eigh", "complex128"), ("eigh", "complex64")]
    rows = ([f"`{f}`, {d}", *(speedup(_stack(n, d), f) for n in orders)] for f, d in cases)
    return table(["n", *orders], rows)


def _with_spectrum(n, values):
    q = np.linalg.qr(normal((batch_size(n), n, n))).Q
    half = (q * values / 2) @ q.swapaxes(-1, -2)
    return half + half.swapaxes(-1, -2)


def inputs():
    orders = 4, 13, 30, 61
    cases = {
        "ten times the batch": lambda n: hermitian((10 * batch_size(n), n, n)),
        "three clusters": lambda n: _with_spectrum(n, np.arange(n) % 3 + 1e-12 * np.arange(n)),
        "graded, 1 to 1e-15": lambda n: _with_spectrum(n, np.logspace(0, -15, n)),
        "rank 2": lambda n: _with_spectrum(n, np.maximum(2 - np.arange(n), 0)),
        "strided": lambda n: hermitian((batch_size(n), 2 * n, 2 * n))[:, ::2, ::2],
    }
    rows = ([name, *(speedup(make(n)) for n in orders)] for name, make in cases.items())

    def all_rows():
        yield from rows
        yield ["one thread", *_on_one_core(orders)]

    return table(["n", *orders], all_rows())


def _on_one_core(orders):
    program = (
        "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); import solvers as s;"
        f"print(*(s.speedup(s._stack(n)) for n in {orders}))"
    )
    options = {"env": os.environ | {"OMP_NUM_THREADS": "1"}, "cwd": Path(__file__).parent}
    return subprocess.check_output([sys.executable, "-c", program], text=True, **options).split()


def metric():
    def row(count, n):
        a, b = hermitian((count, n, n)), positive((count, n, n))
        factors = anyeig.factorize(b)
        times = [seconds(lambda x=x: anyeig.eigh(a, x)) for x in (b, factors, None)]
        return [f"{count} of order {n}", *map(duration, times)]

    sizes = (batch_size(9), 9), (batch_size(33), 33), (1, 300), (1, 1200)
    return table(["Pairs", "`b`", "`Metric`", "No `b`"], (row(*size) for size in sizes))


def limits():
    """Compare with a copy of the same bytes, and with the QL method's flops at BLAS's best rate."""
    x = normal((1500, 1500))
    rate = 2 * len(x) ** 3 / seconds(lambda: x @ x, 1)

    def row(n):
        a = _stack(n)
        tensor = torch.from_numpy(a)
        mine, copy = ours(a)[0], seconds(tensor.clone)
        arithmetic = 9 * n**3 * len(a) / rate
        times = (duration(t / len(a)) for t in (mine, copy, arithmetic))
        return [n, *times, ratio(mine / max(copy, arithmetic))]

    header = ["n", "anyeig", "A copy", f"9n³ flops at {rate / 1e9:.0f} GFLOP/s", "Above the limit"]
    return table(header, map(row, (3, 8, 16, 32, 64, 128)))
