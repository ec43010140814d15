"""Jobs for each CPU route, and a way to run a test's body in an interpreter of its own."""

import gc
import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import anyeig
from anyeig_conformance import checks, families

# All are real, generalised and of order above 16, so that one compiled kernel serves them.
SHAPES = {"kernel": (200, 20), "single": (8, 150), "small": (3, 20)}
HANG = 600  # seconds after which a child is taken to be stuck


def problem(job, seed=0):
    """Return (a, b), after checking that they take the route that names them."""
    a, b = pencil(SHAPES[job], seed)
    assert anyeig.explain(a, b).route == ("kernel" if job == "kernel" else "single")
    return a, b


def pencil(shape, seed=0, dtype=np.float64):
    """Return a random pair, made without BLAS, whose settings these tests change."""
    n, (a, b) = shape[-1], families.hermitian(np.random.default_rng(seed), (2, *shape), dtype)
    return a, np.eye(n, dtype=dtype) + b / (4 * n**0.5)


def solve_and_check(a, b):
    w, v = anyeig.eigh(a, b)
    checks.check_eigenpairs(a, w, v, b)
    return w, v


def bits(arrays):
    return [np.asarray(x).tobytes() for x in arrays]


def in_new_process(function, *arguments, prefix=(), **environment):
    """Call a function of a test module with literal arguments, and return what it prints."""
    module = Path(inspect.getfile(function))
    call = f"import {module.stem}; {module.stem}.{function.__name__}(*{arguments!r})"
    return run_python(call, prefix=prefix, **environment)


def run_python(code, prefix=(), **environment):
    """Run code after the command `prefix`. A variable that is given as None is unset."""
    code = f"import gc; gc.set_threshold{gc.get_threshold()}\n{code}"
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{code}"
    variables = {key: str(x) for key, x in (os.environ | environment).items() if x is not None}
    with subprocess.Popen(
        [*prefix, sys.executable, "-c", code],
        env=variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as child:
        try:
            output, errors = child.communicate(timeout=HANG)
        except BaseException:
            os.killpg(child.pid, signal.SIGKILL)  # its forks would hold the pipes open
            raise
    assert child.returncode == 0, f"exit status {child.returncode}\n{errors}"
    return output
