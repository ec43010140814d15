"""The values of `matrix_function` and its relatives, and their domains."""

import numpy as np
import pytest
import scipy.linalg

import anyeig
from anyeig_conformance import checks, families, references

FUNCTIONS = {
    "logm": (anyeig.logm, np.log),
    "sqrtm": (anyeig.sqrtm, np.sqrt),
    "invsqrtm": (anyeig.invsqrtm, lambda w: w**-0.5),
    "expm": (anyeig.expm, np.exp),
    "powm": (lambda a, **options: anyeig.powm(a, -1.5, **options), lambda w: w**-1.5),
    "nearest_psd": (anyeig.nearest_psd, abs),
    "any": (
        lambda a, **options: anyeig.matrix_function(a, lambda w: 1 / w, **options),
        lambda w: 1 / w,
    ),
}
every_function = pytest.mark.parametrize(("function", "f"), FUNCTIONS.values(), ids=FUNCTIONS)


@pytest.mark.sample
@every_function
def test_values(run, dtype, rng, function, f):
    a = families.with_spectrum(rng, [0.5, 1, 1, 1 + 1e-7, 3], dtype)
    found = run(function, a)
    assert found.dtype == dtype
    checks.close(found, references.function(a, f))
    np.testing.assert_array_equal(found, families.adjoint(found))


@every_function
def test_the_result_is_zero_on_padding(run, rng, function, f):
    for mask in np.array([[1, 0, 1, 1, 0], [0] * 5], bool):
        a, expected = families.pad(families.separated(rng, (5,)), mask, np.nan), np.zeros((5, 5))
        expected[np.ix_(mask, mask)] = references.function(a[np.ix_(mask, mask)], f)
        found = run(function, a, mask=mask)
        checks.close(found, expected)
        np.testing.assert_array_equal(found, families.pad(found, mask))


@every_function
def test_empty_and_tiny_shapes(target, function, f):
    for shape in (0, 3, 3), (0, 0), (2, 0, 0), (1, 1):
        checks.close(target.call(function, np.full(shape, 2.0)), np.full(shape, f(2.0)))


def test_an_indefinite_matrix(run, dtype, rng):
    a = families.with_spectrum(rng, [-2, -1, -1, 1.5], dtype)
    checks.close(run(anyeig.expm, a), scipy.linalg.expm(checks.widen(a)))
    checks.close(run(anyeig.nearest_psd, a), references.function(a, lambda w: np.maximum(w, 0)))
    for p in -1, 0, 1, 2, 3.0:
        checks.close(run(anyeig.powm, a, p), np.linalg.matrix_power(checks.widen(a), int(p)))


def test_a_complex_function(target, dtype, rng):
    a, xp = families.hermitian(rng, (4,), dtype), target.xp
    wide = xp.complex64 if dtype.char in "fF" else xp.complex128
    found = target.call(anyeig.matrix_function, a, lambda w: xp.exp(1j * xp.astype(w, wide)))
    assert found.dtype == np.promote_types(dtype, "c8")
    checks.close(found, scipy.linalg.expm(1j * checks.widen(a)))


def test_a_power_for_each_matrix(target, rng):
    a, p = families.separated(rng, (3, 4)), np.array([[0.5, -1, 2], [0, 1, -0.3]])
    checks.close(
        target.call(anyeig.powm, a, p), references.function(a, lambda w: w ** p[..., None])
    )


def test_eigenvalues_that_are_negative_by_rounding(run, dtype, rng):
    for _ in range(4):
        x = families.normal(rng, (8, 2), dtype)
        a = x @ families.adjoint(x)
        root = run(anyeig.sqrtm, a)
        checks.close(root @ root, a)


@pytest.mark.parametrize("name", ["sqrtm", "invsqrtm", "logm", "powm"])
def test_a_truly_negative_eigenvalue(run, dtype, rng, name):
    a = families.with_spectrum(rng, [-1e-4, 1, 2], dtype)
    run.fails("not positive semidefinite", "nearest_psd", FUNCTIONS[name][0], a)


@pytest.mark.parametrize("name", ["invsqrtm", "logm", "powm"])
def test_a_singular_matrix(run, dtype, rng, name):
    for a in np.diag([0, 1, 2]).astype(dtype), families.with_spectrum(rng, [0, 1, 2], dtype):
        run.fails("singular", "singular", FUNCTIONS[name][0], a)


def test_a_tiny_eigenvalue_that_is_exact(run):
    values = np.array([1e-30, 1, 2])
    checks.close(run(anyeig.logm, np.diag(values)), np.diag(np.log(values)))


def test_a_function_that_is_not_finite(run):
    run.fails("not finite", "eigenvalue 1e\\+03", anyeig.expm, np.diag([1.0, 1000]))
    run.fails("not finite", "eigenvalue 0", FUNCTIONS["any"][0], np.diag([1.0, 0]))


def test_a_function_that_is_not_elementwise(target):
    with pytest.raises(ValueError, match="elementwise"):
        target.call(anyeig.matrix_function, families.C, lambda w: w[:2])
