"""A fast route hands doubtful matrices to a slower one, which could hide its own faults."""

import numpy as np
import pytest

import anyeig
from anyeig import extend
from anyeig_backends import cpu
from anyeig_backends.cpu import lapack, solve
from anyeig_backends.cpu import routes as cpu_routes
from anyeig_conformance import checks, effort, families, routes

pytest.importorskip("numba")


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "complex64"])
@pytest.mark.parametrize(
    ("n", "route"), [(3, "kernel"), (20, "kernel"), (193, "single"), (21, "lapack")]
)
def test_lapack_families_need_no_fallback(monkeypatch, dtype, n, route):
    if n == 193 and dtype in ("float64", "complex64") and not effort.is_long():
        pytest.skip("slow: runs with ANYEIG_LONG=1")
    monkeypatch.setattr(lapack, "solve_portably", lambda *_: pytest.fail("fell back"))
    if route == "lapack":
        monkeypatch.setattr(cpu_routes, "route", lambda *_: (route, ""))
        monkeypatch.setattr(cpu, "route", cpu_routes.route)
        monkeypatch.setattr(solve, "has_fast_extra", lambda: False)
    # Some of the families are graded, and the stable method may take any route.
    monkeypatch.setitem(cpu.KERNELS, extend.refine, lambda *x: (*x[-3:-1], 0 * x[-1]))
    count = routes.kernel_count(n) if route == "kernel" else families.STANDARD_TYPES
    standard = [families.lapack_standard(n, dtype, count)]
    for a, *b in standard, families.lapack_generalised(n, dtype, count):
        assert anyeig.explain(a, *b).route == route
        checks.check_eigenpairs(a, *anyeig.eigh(a, *b, on_error="raise"), *b)


@pytest.mark.parametrize("dtype", ["complex128", "complex64"])
def test_rotations_stay_unitary_where_a_square_underflows(dtype):
    a = np.zeros((400, 3, 3), dtype)
    a[:, 2, 0], a[:, 2, 1] = np.geomspace(1e-3, 1e-200, 400) * (4.5 + 2.7j), -0.9 + 0.43j
    a += a.conj().swapaxes(1, 2)
    checks.check_eigenpairs(a, *anyeig.eigh(a))


def test_a_matrix_of_low_rank_is_not_taken_for_graded(monkeypatch):
    x = np.random.default_rng(0).uniform(1, 2, (100, 30, 2)).astype(np.float32)
    x[:, 0] /= 20
    monkeypatch.setitem(cpu.KERNELS, extend.refine, lambda *_: pytest.fail("solved again"))
    a = x @ x.swapaxes(1, 2)
    checks.check_eigenpairs(a, *anyeig.eigh(a))


def spectra(rng, count, n):
    """Return ascending values: generic ones, and levels that are exact, blurred or far apart."""
    levels = rng.integers(-2, 3, (count, n)) + 0.25
    blur = rng.choice([0, 1e-12, 1e-3, 1, 1e3], (count, 1))
    return np.sort(levels + blur * rng.standard_normal((count, n)))


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("target", ["n_electrons", "fermi_level"])
def test_the_kernel_fills_levels_as_the_portable_code_does(monkeypatch, dtype, padded, target):
    rng, count, n = np.random.default_rng(3), 600, 7
    h = (spectra(rng, count, n)[..., None] * np.eye(n)).astype(dtype)
    sizes = rng.integers(1, n + 1, count) if padded else np.full(count, n)
    electrons = np.minimum(rng.integers(0, 15, count) + rng.choice([0, 0, 0.3], count), 2 * sizes)
    options = {
        target: electrons if target == "n_electrons" else rng.choice([0.25, 0.5, -9], count),
        "kt": rng.choice([0, 0, 1e-30, 1e-3, 0.1, 50], count),
        "mask": np.arange(n) < sizes[:, None] if padded else None,
    }
    found = anyeig.density_matrix(h, **options)
    for primitive in extend.fill_levels, extend.fermi.fermi_shift:
        monkeypatch.setitem(cpu.KERNELS, primitive, primitive)
    for x, y in zip(found, anyeig.density_matrix(h, **options), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        size = 1 + np.abs(y).reshape(count, -1).max(axis=-1)
        assert (
            np.abs(x - y).reshape(count, -1).max(axis=-1) <= 100 * np.finfo(dtype).eps * size
        ).all()
