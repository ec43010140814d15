"""A fast route hands doubtful matrices to a slower one, which could hide its own faults."""

import numpy as np
import pytest

import anyeig
from anyeig import extend
from anyeig_backends import cpu
from anyeig_backends.cpu import direct
from anyeig_conformance import checks, families, routes

pytest.importorskip("numba")


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "complex64"])
@pytest.mark.parametrize(("n", "route"), [(3, "kernel"), (20, "kernel"), (193, "lapack")])
def test_lapack_families_need_no_fallback(monkeypatch, dtype, n, route):
    fallback = direct if route == "kernel" else extend
    monkeypatch.setattr(fallback, "solve", lambda *_, **__: pytest.fail("fell back"))
    # Some of the families are graded, and the stable method may take any route.
    monkeypatch.setitem(cpu.KERNELS, extend.refine, lambda *x: (*x[-3:-1], 0 * x[-1]))
    count = routes.kernel_count(n) if route == "kernel" else families.STANDARD_TYPES
    standard = [families.lapack_standard(n, dtype, count)]
    for a, *b in standard, families.lapack_generalised(n, dtype, count):
        assert anyeig.explain(a, *b).route == route
        checks.check_eigenpairs(a, *anyeig.eigh(a, *b), *b)


def test_a_matrix_of_low_rank_is_not_taken_for_graded(monkeypatch):
    x = np.random.default_rng(0).uniform(1, 2, (100, 30, 2)).astype(np.float32)
    x[:, 0] /= 20
    monkeypatch.setitem(cpu.KERNELS, extend.refine, lambda *_: pytest.fail("solved again"))
    a = x @ x.swapaxes(1, 2)
    checks.check_eigenpairs(a, *anyeig.eigh(a))
