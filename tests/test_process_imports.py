"""What anyeig imports, and when; and what it exports."""

import inspect
import json
import sys

import pytest
from processes import run_python

import anyeig

OWN = {"anyeig", "anyeig_backends"}

SMALL_JOBS = """
import anyeig, numpy as np
a, b = np.diag([1.0, 2, 3]) + 0.5, np.eye(3) + 0.1
stack, mask = anyeig.pack([a, a[:2, :2]])
anyeig.eigh(stack, anyeig.factorize(b), mask=mask)
anyeig.eighb(stack)
(w, v), pullback = anyeig.eigh_vjp(a, b)
pullback(w, v)
anyeig.matrix_function_vjp(b, anyeig.logm)[1](a)
anyeig.density_matrix(a, b, n_electrons=2, kt=0.1)
assert anyeig.explain(np.zeros((10**4, 3, 3))).route
"""

WITHOUT_FAST = """
sys.modules.update(dict.fromkeys(["numba", "llvmlite", "scipy", "threadpoolctl"]))
import anyeig, numpy as np
from anyeig_conformance import checks, families
from processes import SHAPES, pencil, solve_and_check

assert "'fast'" in anyeig.explain(pencil(SHAPES["kernel"])[0]).reason
for count, n in SHAPES.values():
    a, b = pencil((count, n))
    w, v = solve_and_check(a, b)
    mask = np.arange(n) < n - np.arange(count)[:, None] % 5
    checks.check_padded(a, mask, *anyeig.eighb(families.pad(a, mask), families.pad(b, mask)), b)
    # The loss is the trace of V W Vᵀ = A.
    (w, v), pullback = anyeig.eigh_vjp(a)
    checks.close(pullback(np.ones_like(w), 0 * v)[0], np.broadcast_to(np.eye(n), a.shape))
    root, pullback = anyeig.matrix_function_vjp(b, anyeig.sqrtm)
    checks.close(root @ root, b)
    checks.close(pullback(2 * root), np.broadcast_to(np.eye(n), a.shape))
    density = anyeig.density_matrix(a, b, n_electrons=4, kt=0.1).density
    checks.close(np.sum(density * b, axis=(1, 2)), np.full(count, 4.0), 1e-12)
"""


def packages_loaded_by(code):
    """Name the packages from outside the standard library that this code loads."""
    listing = "print(json.dumps([name for name, m in sys.modules.items() if name not in before"
    listing += " and getattr(m, '__file__', None)]))"
    names = json.loads(run_python(f"import json; before = set(sys.modules)\n{code}\n{listing}"))
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_importing_anyeig_loads_only_numpy():
    assert packages_loaded_by("import anyeig") - OWN <= packages_loaded_by("import numpy")


def test_small_jobs_load_no_optional_package_but_numba():
    required = packages_loaded_by("import array_api_compat.numpy, numba; numba.njit(lambda: 1)()")
    assert packages_loaded_by(SMALL_JOBS) - OWN <= required


def test_everything_works_without_the_fast_extra():
    run_python(WITHOUT_FAST, OMP_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1)


def test_all_lists_each_public_name_once():
    public = {name for name in dir(anyeig) if not name.startswith("_")}
    assert sorted(anyeig.__all__) == sorted(public)


@pytest.mark.parametrize("name", anyeig.__all__)
def test_a_public_name_is_documented(name):
    assert inspect.cleandoc(getattr(anyeig, name).__doc__ or "")
