"""Derivatives of matrix functions, at ties and at every gap near them."""

import functools

import mpmath
import numpy as np
import pytest

import anyeig
from anyeig_conformance import autodiff, checks, families, references
from anyeig_conformance.families import C

PRECISE = {
    "logm": mpmath.log,
    "invsqrtm": lambda x: 1 / mpmath.sqrt(x),
    "sqrtm": mpmath.sqrt,
    "expm": mpmath.exp,
}
# A pair, a chain, and a pair among eigenvalues of very different size.
SPECTRA = {
    "pair": lambda gap: [1, 1 + gap, 3],
    "chain": lambda gap: [2, 2 + gap, 2 + 3 * gap],
    "low pair": lambda gap: [1e-3, 1e-3 * (1 + gap), 1],
}
SWEEPS = [(name, spectrum, "float64") for name in ("logm", "invsqrtm") for spectrum in SPECTRA]
SWEEPS += [
    ("logm", "pair", "complex128"),
    ("sqrtm", "chain", "float64"),
    ("expm", "pair", "float64"),
]
every_sweep = pytest.mark.parametrize(("name", "spectrum", "kind"), SWEEPS)


@functools.cache
def sweep(name, spectrum, kind):
    rng = np.random.default_rng(0)
    a = families.with_spectrum(rng, [SPECTRA[spectrum](gap) for gap in families.GAPS], kind)
    a[0] = np.diag(SPECTRA[spectrum](0))  # a tie that rounding cannot open
    direction = families.hermitian(rng, a.shape[:-1], kind)
    return a, direction, references.function_derivatives(a, direction, PRECISE[name])


def along(target, function, a, direction):
    return lambda t: function(*autodiff.moved(target, t, [a], [direction]))


@every_sweep
@pytest.mark.parametrize("copies", [1, 12])
def test_the_rule_by_hand_at_every_gap(target, name, spectrum, kind, copies):
    a, direction, (first, _) = sweep(name, spectrum, kind)
    a, direction, first = (np.tile(x, (copies, 1, 1)) for x in (a, direction, first))
    function = getattr(anyeig, name)
    pushed = target.call(anyeig.matrix_function_jvp, a, direction, function)[1]
    pulled = target.call(anyeig.matrix_function_vjp(target.array(a), function)[1], direction)
    for found in pushed, pulled:  # the map is its own adjoint
        checks.close(found, first, 1e-9, axis=(-2, -1), name=f"{name} gap sweep derivative 1")


@every_sweep
def test_autodiff_at_every_gap(target, name, spectrum, kind):
    autodiff.transforms(target)
    a, direction, exact = sweep(name, spectrum, kind)
    curve = along(target, getattr(anyeig, name), a, direction)
    autodiff.check_curve(target, curve, exact, (1e-9, 1e-6), name=f"{name} gap sweep")


@pytest.mark.parametrize("name", ["logm", "invsqrtm"])
def test_float32_at_every_gap(target, name):
    a, direction, (first, _) = sweep(name, "pair", "float64")
    a, direction = a.astype("f4"), direction.astype("f4")
    found = target.call(anyeig.matrix_function_jvp, a, direction, getattr(anyeig, name))[1]
    checks.close(found, first, 1e-3, axis=(-2, -1), name="float32 gap sweep derivative 1")


def test_a_users_function_at_every_gap(target):
    a, direction, exact = sweep("logm", "pair", "float64")
    options = {"f": target.xp.log, "df": lambda w: 1 / w}
    found = target.call(anyeig.matrix_function_jvp, a, direction, **options)[1]
    checks.close(found, exact[0], 1e-9, axis=(-2, -1), name="df gap sweep derivative 1")


@pytest.mark.parametrize("df", [None, lambda w: 1 / w], ids=["autodiff", "df"])
def test_a_users_function_under_autodiff(target, df):
    a, direction, exact = sweep("logm", "pair", "float64")
    function = functools.partial(anyeig.matrix_function, f=target.xp.log, df=df)
    autodiff.check_curve(target, along(target, function, a, direction), exact, (1e-9, 1e-6))


@pytest.mark.sample
@pytest.mark.parametrize("scale", [1e-14, 1, 1e14])
def test_the_square_root_of_a_multiple_of_the_identity(target, dtype, scale):
    _, pullback = anyeig.matrix_function_vjp(
        target.array(4 * scale * np.eye(3), dtype), anyeig.sqrtm
    )
    checks.close(target.call(pullback, C.astype(dtype)), C / 4 / np.sqrt(scale))


def test_the_second_derivative_of_a_square_at_the_identity(target):
    def trace(a):
        square = anyeig.powm(a, 2)
        return square[:, 0, 0] + square[:, 1, 1]

    curve = along(target, trace, np.eye(2)[None], [[[0.0, 1], [1, 0]]])
    autodiff.check_curve(target, curve, np.array([[0.0], [4]]), (1e-14, 1e-14), floor=1)


CASES = {
    "closure": (
        lambda xp, a, t: anyeig.matrix_function(a, lambda w: xp.sin((1 + t) * w)),
        lambda w, t: np.sin((1 + t) * w),
    ),
    "exponent": (lambda xp, a, t: anyeig.powm(a @ a, 1 + t[0]), lambda w, t: (w * w) ** (1 + t)),
    "nearest_psd": (lambda xp, a, t: anyeig.nearest_psd(a), lambda w, t: np.maximum(w, 0)),
    "complex": (
        lambda xp, a, t: anyeig.matrix_function(a, lambda w: xp.exp(1j * (1 + t) * w)),
        lambda w, t: np.exp(1j * (1 + t) * w),
    ),
}


@pytest.mark.parametrize(("function", "f"), CASES.values(), ids=CASES)
def test_the_matrix_and_a_parameter_together(target, double, rng, function, f):
    a = families.with_spectrum(rng, [[-1, -1, 0.5, 2, 2, 2]], double)
    direction = families.hermitian(rng, (1, 6), double)
    exact = references.differences(
        lambda t: references.function(a + t * direction, lambda w: f(w, t)), 3e-3
    )
    moved = along(target, lambda a: a, a, direction)
    autodiff.check_curve(target, lambda t: function(target.xp, moved(t), t), exact, (1e-9, 1e-6))


def test_padding_gets_no_gradient(target, rng):
    mask = np.array([True, False, True, True])
    a, c = families.pad(4 * np.eye(4), mask, np.nan), families.hermitian(rng, (4,))
    _, pullback = anyeig.matrix_function_vjp(target.array(a), anyeig.logm, mask=target.array(mask))
    checks.close(target.call(pullback, c), families.pad(c, mask) / 4)


def test_the_square_root_of_a_singular_matrix_within_its_range(target, rng):
    x, x_dot = rng.standard_normal((2, 5, 2))

    def root(t):
        u, s, _ = np.linalg.svd(x + t * x_dot, full_matrices=False)
        return references.recompose(u, s)

    found = target.call(
        anyeig.matrix_function_jvp, x @ x.T, x @ x_dot.T + x_dot @ x.T, anyeig.sqrtm
    )
    # The root of an eigenvalue that is rounding noise has half the digits.
    checks.close(found[1], references.differences(root, 1e-3)[0], 1e-6)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
def test_empty_shapes(target, shape):
    a = np.zeros(shape)
    assert target.call(anyeig.matrix_function_jvp, a, a, anyeig.logm)[1].shape == shape
    assert autodiff.gradients(target, lambda a: target.xp.sum(anyeig.logm(a)), a)[0].shape == shape
