"""Bad input gets an error that names the matrix, the cause and the remedy, or else NaN."""

import pickle

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, families

GRADED = np.array([[1e4, 30, 2], [30, 1, 0.1], [2, 0.1, 1]])
ASYMMETRIC = [
    np.array([[2.0, 0], [1, 2]]),
    np.tril(GRADED),
    np.triu(GRADED),
    1e-20 * np.tril(GRADED),
]
FUNCTIONS = {
    "eigh": anyeig.eigh,
    "eigvalsh": anyeig.eigvalsh,
    "eighb": anyeig.eighb,
    "sqrtm": anyeig.sqrtm,
    "invsqrtm": anyeig.invsqrtm,
    "logm": anyeig.logm,
    "expm": anyeig.expm,
    "nearest_psd": anyeig.nearest_psd,
    "powm": lambda a, **options: anyeig.powm(a, 0, **options),
    "matrix_function": lambda a, **options: anyeig.matrix_function(a, abs, **options),
    "projector": lambda a, **options: anyeig.projector(a, 1, **options),
    "density_matrix": lambda a, **options: anyeig.density_matrix(a, n_electrons=2, **options),
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@pytest.fixture(params=["float64", "complex64"])
def dtype(request):
    """Two dtypes cover both precisions and both fields."""
    return np.dtype(request.param)


@every_function
def test_every_function_checks_its_input(run, function):
    run.fails("not finite", "not finite", function, np.array([[np.nan, 3], [3, 7]]))
    run.fails("not Hermitian", "symmetrize=True", function, ASYMMETRIC[0])
    found = run(function, ASYMMETRIC[0], symmetrize=True)
    expected = run(function, families.hermitian_part(ASYMMETRIC[0]))
    for x, y in zip(found, expected, strict=True):
        checks.close(x, y)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_entry_that_is_not_finite(run, dtype, scheme, bad):
    good = np.eye(3, dtype=dtype)
    for place in (0, 0), (0, 2), (2, 1):
        x = good.copy()
        x[place] = bad
        run.fails("not finite", r"^a\b.* is not finite", anyeig.eigh, x, good, scheme=scheme)
        run.fails("not finite", r"^b\b.* is not finite", anyeig.eigh, good, x, scheme=scheme)


@pytest.mark.parametrize("case", range(len(ASYMMETRIC)))
def test_one_filled_triangle(run, dtype, case):
    x = ASYMMETRIC[case].astype(dtype)
    run.fails("not Hermitian", r"^a\b.* is not symmetric", anyeig.eigh, x)
    run.fails("not Hermitian", r"^b\b.* is not symmetric", anyeig.eigh, x + x.T, x)


@pytest.mark.parametrize("a", [[[1, 1j], [1j, 1]], [[1 + 1j, 0], [0, 1]]], ids=["off", "on"])
def test_complex_symmetric_is_not_hermitian(run, a):
    run.fails("not Hermitian", "not Hermitian", anyeig.eigh, np.array(a))


def test_noise_and_small_steps_are_no_error_and_the_hermitian_part_is_solved(run, dtype, rng):
    a = families.separated(rng, (6,), dtype)
    a = a + 10 * checks.epsilon(a) * families.normal(rng, a.shape, dtype)
    a[0, 3] += 1e-6
    checks.check_eigenpairs(families.hermitian_part(a), *run(anyeig.eigh, a))


@pytest.mark.parametrize(
    "b", [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[1, 0], [0, 0]], [[-1, 0], [0, -1]]]
)
def test_b_that_is_not_positive_definite(run, dtype, scheme, b):
    a, b = np.eye(2, dtype=dtype), np.array(b, dtype)
    run.fails("not positive definite", r"^b\b.*rcond", anyeig.eigh, a, b, scheme=scheme)


def test_eigenvalues_beyond_the_dtype(run):
    run.fails("overflow", "too large", anyeig.eigh, np.full((2, 2), 3e38, np.float32))


@pytest.mark.parametrize("count", [2, 100])
@pytest.mark.parametrize("masked", [False, True])
def test_only_the_matrices_at_fault_get_nan(target, dtype, scheme, rng, count, masked):
    a, b = families.pencil(rng, rng.standard_normal((3, count, 4)), dtype)
    options = {"scheme": scheme, "mask": np.arange(4) != 2 if masked else None}
    clean = target.call(anyeig.eigh, a, b, **options)
    a[1, 1, 0, 0], a[2, 0, 0, 1], b[2, 1] = np.nan, 50, -b[2, 1]
    failed = np.zeros((3, count), bool)
    failed[1, 1] = failed[2, :2] = True
    with pytest.raises(anyeig.LinAlgError, match=r"^a\[1, 1\] is not finite"):
        target.call(anyeig.eigh, a, b, **options)
    spoilt = target.call(anyeig.eigh, a, b, on_error="nan", **options)
    assert all(np.isnan(x[failed]).all() for x in spoilt)
    checks.close(spoilt.eigenvalues[~failed], clean.eigenvalues[~failed])
    mask = np.arange(4) != (2 if masked else -1)
    checks.check_padded(a[~failed], mask, *(x[~failed] for x in spoilt), b[~failed])


def test_the_error_indexes_a_broadcast_b_by_its_own_axes(target):
    a, b = np.tile(np.eye(2), (4, 1, 1, 1)), np.stack([np.eye(2), np.eye(2), -np.eye(2)])
    with pytest.raises(np.linalg.LinAlgError, match=r"^b\[2\] is not positive") as caught:
        target.call(anyeig.eigh, a, b)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.index, copy.cause, str(copy)) == ((2,), "not positive definite", str(caught.value))


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"a": np.ones((2, 3))}, ValueError, r"square.*\(2, 3\)"),
        ({"a": np.ones(3)}, ValueError, "square"),
        ({"b": np.eye(2)}, ValueError, r"b must .*\(2, 2\)"),
        ({"a": np.ones((2, 3, 3)), "b": np.ones((4, 3, 3))}, ValueError, "broadcast"),
        ({"b": [[1, 0, 0], [1]]}, ValueError, "pack"),
        ({"mask": np.ones(3)}, TypeError, "mask must be boolean"),
        ({"mask": np.ones(2, bool)}, ValueError, "mask must have shape"),
        ({"scheme": "qr"}, ValueError, "scheme.*'qr'"),
        ({"broadening": "gauss"}, ValueError, "broadening.*'gauss'"),
        ({"on_error": "ignore"}, ValueError, "on_error.*'ignore'"),
        ({"factor": -1.0}, ValueError, "factor"),
        ({"factor": np.ones(2)}, ValueError, "factor"),
    ],
)
def test_bad_arguments(target, options, error, match):
    with pytest.raises(error, match=match):
        target.call(anyeig.eigh, **{"a": families.C, **options})
