"""Matrices that other solvers get wrong, and the sign and phase rule."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, families


def solve_and_check(run, a, expected=None):
    w, v = run(anyeig.eigh, a)
    checks.check_eigenpairs(a, w, v)
    checks.check_phase(v)
    for values in w, run(anyeig.eigvalsh, a):
        checks.close(values, np.linalg.eigvalsh(checks.widen(a)) if expected is None else expected)
    return w, v


@pytest.mark.sample
@pytest.mark.parametrize("values", [(1, 1 + 1e-9, 4), (1, 1, 1), (0, 0, 0), (-2, 3, 3)])
def test_close_and_equal_eigenvalues(run, dtype, rng, values):
    solve_and_check(run, families.with_spectrum(rng, values, dtype), values)
    solve_and_check(run, np.diag(values).astype(dtype), values)


def test_rank_one_with_zero_rows(run, dtype):
    u = np.arange(20) % 2 == 0
    solve_and_check(run, np.outer(u, u).astype(dtype), [0] * 19 + [10])


@pytest.mark.parametrize("seed", range(2))
def test_sparse_gram_matrix_of_low_rank(run, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((128, 4)) * (rng.random((128, 4)) < 0.1)
    solve_and_check(run, (x @ x.T).astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f4", 1e38), ("f4", 1e-36), ("c8", 1e38), ("c8", 1e-36), ("f8", 5e307), ("c16", 1e-306)],
)
def test_extreme_scales(run, dtype, scale):
    a = (scale * np.array([[2, 1], [1, 2]])).astype(dtype)
    solve_and_check(run, a, [scale, 3 * scale])


@pytest.mark.parametrize(("a_scale", "b_scale"), [(1e30, 1e30), (1e-30, 1e-30), (1e-15, 1e15)])
def test_extreme_scales_of_both_matrices(run, scheme, rng, a_scale, b_scale):
    a, b = families.pencil(rng, [-1, 2, 3])
    a, b = (a_scale * a).astype("f4"), (b_scale * b).astype("f4")
    w, v = run(anyeig.eigh, a, b, scheme=scheme)
    checks.check_eigenpairs(a, w, v, b)


def test_graded_matrices(run, dtype, rng):
    grades = np.geomspace(1, 1e-15 if dtype.char in "fF" else 1e-140, 7)
    for scales in grades, grades[::-1]:
        a = families.hermitian(rng, (7,), dtype) * np.outer(scales, scales)
        solve_and_check(run, a.astype(dtype))


def test_closed_form_with_entries_that_tie_in_modulus(run, dtype):
    n = 8
    k = np.arange(1, n + 1) * np.pi / (n + 1)
    exact = np.sin(np.outer(np.arange(1, n + 1), k)) * np.sqrt(2 / (n + 1))
    exact *= np.sign(exact[np.round(np.abs(exact), 9).argmax(axis=0), np.arange(n)])
    _, v = solve_and_check(run, families.second_difference(n).astype(dtype), 2 - 2 * np.cos(k))
    checks.close(v, exact)


@pytest.mark.parametrize("dtype", ["complex128", "complex64"])
def test_the_first_of_two_tied_entries_is_positive(run, dtype):
    _, v = solve_and_check(run, np.array([[0, -1j], [1j, 0]], dtype), [-1, 1])
    checks.close(v, np.array([[1, 1], [-1j, 1j]]) / np.sqrt(2))


def test_a_nearly_real_matrix_has_nearly_real_vectors(run, rng):
    skew = np.triu(rng.uniform(-0.5, 0.5, (3, 3)), 1)
    _, v = solve_and_check(run, families.C + 1e-15j * (skew - skew.T))
    checks.within("imaginary part", np.abs(v.imag), 1e-15)


@pytest.mark.parametrize("shape", [(0, 3, 3), (0, 0), (2, 0, 0), (1, 1), (2, 0, 1, 1)])
def test_empty_and_tiny_shapes(target, dtype, shape):
    a, mask = np.full(shape, 4, dtype), np.ones(shape[:-1], bool)
    for options in {}, {"b": a}, {"b": a, "scheme": "lowd"}, {"mask": mask}:
        value, entry = (1, 0.5) if "b" in options else (4, 1)
        w, v = target.call(anyeig.eigh, a, **options)
        assert (w.dtype, v.dtype) == (a.real.dtype, dtype)
        checks.close(w, np.full(shape[:-1], value))
        checks.close(v, np.full(shape, entry))
        checks.close(target.call(anyeig.eigvalsh, a, **options), w)
    assert target.call(anyeig.eighb, a, a)[1].shape == shape
