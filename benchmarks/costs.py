"""Start-up time and peak memory, each in a new process. Run it through `dense.py`."""

import os
import subprocess
import sys
import tempfile

from timing import duration, table

_IMPORT = "import numpy, time; t = time.perf_counter(); import anyeig"
_FIRST_CALL = (
    "import anyeig, numpy, time; a = numpy.ones({}); t = time.perf_counter();anyeig.eigh(a)"
)
_PEAK = """
import anyeig, numpy as np, tracemalloc
a = np.random.default_rng(0).normal(size=({count}, {n}, {n}))
a += a.swapaxes(1, 2).copy()
b = {b}
def peak(call):
    call()
    tracemalloc.start()
    result = call()
    kept, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (most - kept) / a.nbytes
(w, v), pullback = anyeig.eigh_vjp(a, b)
print(peak(lambda: anyeig.eigh(a, b)), peak(lambda: pullback(w, a)))
"""


def _run(program, **environment):
    command = [sys.executable, "-c", program]
    return list(map(float, subprocess.check_output(command, env=os.environ | environment).split()))


def _elapsed(program, **environment):
    return _run(f"{program}; print(time.perf_counter() - t)", **environment)[0]


def startup():
    def rows():
        with tempfile.TemporaryDirectory() as cache:
            # With bytecode, as pip leaves it.
            python = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
            _elapsed(_FIRST_CALL.format((8, 8)), **python)
            elapsed = min(_elapsed(_IMPORT, **python) for _ in range(3))
            yield ["`import anyeig`, after NumPy", duration(elapsed)]
            for job, shape in ("One matrix", (8, 8)), ("A batch", (5000, 8, 8)):
                for state in "cold", "warm":
                    code = _FIRST_CALL.format(shape)
                    elapsed = _elapsed(code, NUMBA_CACHE_DIR=f"{cache}/numba", **python)
                    yield [f"{job}: the first call, with a {state} cache", duration(elapsed)]

    return table(["Step", "Time"], rows())


def memory():
    def row(count, n):
        metrics = "None", f"np.eye({n}) + a / {10 * n}"
        peaks = (_run(_PEAK.format(count=count, n=n, b=b)) for b in metrics)
        return [f"{count} of order {n}", *(f"{x:.2f}" for pair in peaks for x in pair)]

    header = ["Batch", "Forward", "Backward", "Forward with `b`", "Backward with `b`"]
    return table(header, (row(*size) for size in ((500_000, 3), (8000, 30), (100, 300))))
