"""One matrix, or a few, against NumPy, SciPy, torch and JAX. Run it through `dense.py`."""

import functools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import torch
from timing import duration, hermitian, positive, race, ratio, repeat, table

import anyeig

jax.config.update("jax_enable_x64", True)


def compare(shape, dtype=np.float64, name="eigh", with_b=False):
    """Return the time of one call by anyeig, by anyeig on tensors, and by each peer.

    Small problems take turns, so that no branch predictor learns one of them.
    """
    n = shape[-1]
    stack = (max(1, 400 // int(np.prod(shape[:-1]))), *shape)
    arrays = [hermitian(stack, dtype), *[positive(stack, dtype)] * with_b]

    def each(function, convert=np.asarray):
        problems = [tuple(map(convert, problem)) for problem in zip(*arrays, strict=True)]
        return lambda: [function(*problem) for problem in problems]

    calls = {
        "ours": each(getattr(anyeig, name)),
        "tensors": each(getattr(anyeig, name), torch.tensor),
    }
    options = {"driver": "gvd" if with_b else "evd", "eigvals_only": name == "eigvalsh"}
    if len(shape) == 2:
        calls["SciPy"] = each(functools.partial(scipy.linalg.eigh, check_finite=False, **options))
    if not with_b:
        jitted = jax.jit(getattr(jnp.linalg, name))
        calls["NumPy"] = each(getattr(np.linalg, name))
        calls["torch"] = each(getattr(torch.linalg, name), torch.tensor)
        calls["JAX"] = each(lambda a: jax.block_until_ready(jitted(a)), jnp.asarray)
    times = race(calls, rounds=10 if n <= 32 else 3 if n < 1500 else 1, settles=n > 32)
    return {key: t / stack[0] for key, t in times.items()}


def lead(times):
    return ratio(
        min(t for key, t in times.items() if key not in ("ours", "tensors")) / times["ours"]
    )


def single():
    def row(n):
        times, shape = compare((n, n)), (n, n)
        others = [{"with_b": True}, {"name": "eigvalsh"}, {"dtype": np.float32}, {"dtype": complex}]
        leads = [lead(compare(shape, **x)) for x in (others if n < 3000 else others[:2])]
        tensors = ratio(times["torch"] / times["tensors"])
        return [n, duration(times["ours"]), lead(times), tensors, *leads, *"––"][:8]

    header = "n", "Time", "`eigh`", "Tensors", "With `b`", "`eigvalsh`", "float32", "complex128"
    orders = 3, 6, 11, 19, 29, 44, 77, 135, 231, 390, 570, 1150, 2048, 4096
    return table(header, map(row, orders))


def few():
    orders = 3, 7, 14, 29, 59, 119
    rows = ([count, *(lead(compare((count, n, n))) for n in orders)] for count in (2, 9, 32, 100))
    return table(["Matrices, of order n", *orders], rows)


def contention():
    def mean(call):
        return np.mean(repeat(call, budget=0.8, least=3)[0])

    def row(n):
        a = hermitian((n, n))
        solve = functools.partial(anyeig.eigh, a)
        time.sleep(0.2)
        idle = mean(solve)
        with ThreadPoolExecutor(2) as pool:
            shared = max(pool.map(mean, [solve] * 2))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
            busy = mean(solve)
            other.kill()
        ours, numpys = (mean(lambda f=f: f(a)[1] @ a) for f in (anyeig.eigh, np.linalg.eigh))
        return [n, ratio(shared / idle), ratio(busy / idle), ratio(numpys / ours)]

    header = "n", "Two callers", "A busy core", "Speed-up of a loop with one product"
    return table(header, map(row, (60, 135, 231, 570, 1150)))
