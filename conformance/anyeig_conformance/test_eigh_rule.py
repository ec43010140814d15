"""`eigh_vjp` and `eigh_jvp`: the derivative rule of `eigh`, with no need of autodiff."""

import warnings

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, datasets, families, references, solver
from anyeig_conformance.families import C

either_broadening = pytest.mark.parametrize("broadening", ["cond", "lorn"])


def pull(target, a, b, cotangents, **options):
    """Return (a_bar, b_bar), where `cotangents(w, v)` gives (w_bar, v_bar) in NumPy."""
    result, pullback = anyeig.eigh_vjp(target.array(a), target.array(b), **options)
    return target.call(pullback, *cotangents(*map(target.numpy, result)))


def on_columns(c, columns):
    """Return the cotangents of Σ vᴴ C v over some columns."""
    return lambda w, v: (None, (2 * c @ v * columns).astype(v.dtype))


def recomposed(c, f, df):
    """Return the cotangents of ⟨C, V f(w) Vᴴ⟩."""
    return lambda w, v: (
        (df(w) * np.sum(v.conj() * (c @ v), axis=-2).real).astype(w.dtype),
        (2 * c @ v * f(w)[..., None, :]).astype(v.dtype),
    )


@pytest.mark.parametrize("broadening", ["cond", "lorn", "split", None])
@pytest.mark.parametrize("generalised", [True, False])
@pytest.mark.parametrize("masked", [False, True])
def test_both_modes_agree_with_the_forward_pass(
    target, double, rng, broadening, generalised, masked
):
    a, b = families.smooth_pencil(rng, (2, 4), double)
    a_dot, b_dot, v_bar = families.normal(rng, (3, 2, 4, 4), double)  # none is Hermitian
    b, b_dot = (b, b_dot / 10) if generalised else (None, None)
    mask = target.array([[True, False, True, True], [True] * 4]) if masked else None
    options = {"mask": mask, "broadening": broadening}

    def curve(t):
        moved = a + t * a_dot, b + t * b_dot if generalised else None
        w, v = target.call(anyeig.eigh, *moved, mask=mask, symmetrize=True)
        return np.concatenate([w[:, None, :], v], axis=-2)

    exact = references.differences(curve, 1e-3)[0]
    _, (w_dot, v_dot) = target.call(anyeig.eigh_jvp, a, a_dot, b, b_dot, **options)
    checks.close(w_dot, exact[:, 0], 1e-9)
    checks.close(v_dot, exact[:, 1:], 1e-9)

    w_bar = rng.standard_normal((2, 4))
    a_bar, b_bar = pull(target, a, b, lambda w, v: (w_bar, v_bar), **options)
    pulled = np.vdot(a_bar, a_dot) + (np.vdot(b_bar, b_dot) if generalised else 0)
    checks.close(pulled.real, np.vdot(w_bar, w_dot) + np.vdot(v_bar, v_dot).real, 1e-12, scale=1)
    assert (b_bar is not None) == generalised
    checks.close(a_bar, families.adjoint(a_bar))


def test_the_gradient_check_of_the_kit(target, dtype):
    def pullback(a, w_bar, v_bar):
        return anyeig.eigh_vjp(a)[1](w_bar, v_bar)[0]

    solver.check_gradient(anyeig.eigh, target, dtype, pullback=pullback)


@pytest.mark.parametrize(
    "options", [{}, {"factor": 1e-12}, {"broadening": "lorn", "factor": 1e-12}]
)
def test_an_unrelated_tie_does_no_harm(target, dtype, options):
    a, expected = np.diag([2, 2, 5]).astype(dtype), np.zeros((3, 3))
    expected[:2, 2] = expected[2, :2] = C[:2, 2] / 3
    # The default rule sets the tie a step apart.
    step = 0 if options else np.finfo(dtype).eps ** 0.75
    found = pull(target, a, None, on_columns(C, [0, 0, 1]), **options)[0]
    checks.close(found, expected, max(1e-6 if dtype.char in "fF" else 1e-11, step))


@either_broadening
def test_the_width_follows_the_scale(target, dtype, rng, broadening):
    a = families.with_spectrum(rng, np.logspace(-14, 14, 15)[:, None] * [1, 2, 4], dtype)
    a_bar, _ = pull(
        target, a, None, recomposed(C, lambda w: w, np.ones_like), broadening=broadening
    )
    checks.close(a_bar, np.broadcast_to(C, a.shape), 1e-5 if dtype.char in "fF" else 1e-10)


@pytest.mark.parametrize(
    ("broadening", "factor", "inverse_gap"),
    [("cond", 0.5, 2), ("cond", 0.01, 10), ("lorn", 0.04, 2), ("lorn", 0, 10), (None, 0.5, 10)],
)
def test_an_explicit_factor_is_absolute(target, broadening, factor, inverse_gap):
    swap = np.array([[0.0, 1], [1, 0]])
    options = {"broadening": broadening, "factor": np.array(float(factor))}
    _, (_, v_dot) = target.call(anyeig.eigh_jvp, np.diag([1, 1.1]), swap, **options)
    checks.close(v_dot, inverse_gap * np.array([[0, 1], [-1, 0]]))
    checks.close(
        pull(target, np.diag([1, 1.1]), None, on_columns(swap, [0, 1]), **options)[0],
        inverse_gap * swap,
    )


def test_the_sum_of_values_where_b_has_ties(target, scheme):
    a_bar, b_bar = pull(target, C, np.eye(3), lambda w, v: (np.ones(3), None), scheme=scheme)
    checks.close(a_bar, np.eye(3))
    checks.close(b_bar, -C)


@either_broadening
def test_the_lowest_vector_with_hilbert(target, scheme, rng, broadening):
    a, b = families.second_difference(10), families.hilbert(10)
    c, a_dot, b_dot = families.hermitian(rng, (3, 10))

    def loss(t, a, b, c, a_dot, b_dot):
        v = references.precise_eigh(a + t * a_dot, b + t * b_dot)[1][:, 0]
        return v.T * c * v

    exact = references.precise_derivatives(loss, a, b, c, a_dot, b_dot)[0][0, 0]
    bars = pull(
        target, a, b, on_columns(c, np.arange(10) == 0), scheme=scheme, broadening=broadening
    )
    found = np.vdot(bars[0], a_dot) + np.vdot(bars[1], b_dot)
    checks.close(found, exact, 1e-8, name="Hilbert(10) gradient")


@pytest.mark.parametrize(("dtype", "limit"), [("float64", 1e-9), ("float32", 2e-3)])
@pytest.mark.parametrize("name", ["CH4", "benzene", "SF6"])
def test_the_occupied_projector(target, scheme, rng, name, dtype, limit):
    molecule = datasets.entries("chemistry/xtb.npz")[name]
    h, s, k = molecule["h"], molecule["s"], int(molecule["n_electrons"]) // 2
    c = families.hermitian(rng, h.shape[:1])
    cotangents = on_columns(c, np.arange(len(h)) < k)
    found = pull(target, h.astype(dtype), s.astype(dtype), cotangents, scheme=scheme)
    for x, exact in zip(found, references.projector_gradients(h, s, k, c), strict=True):
        checks.close(x, exact, limit, name=f"projector gradient, {dtype}")


def test_ghosts_carry_no_gradient(target, double, rng):
    mask = np.array([True, False, True, True, False])
    real = np.ix_(mask, mask)
    a, b = (families.pad(x, mask, np.nan) for x in families.pencil(rng, np.arange(5), double))
    w_bar, v_bar = rng.standard_normal(5), families.normal(rng, (5, 5), double)
    padded = pull(target, a, b, lambda w, v: (w_bar, v_bar), mask=target.array(mask))
    plain = pull(target, a[real], b[real], lambda w, v: (w_bar[:3], v_bar[mask, :3]))
    for found, expected in zip(padded, plain, strict=True):
        checks.close(found[real], expected)
        np.testing.assert_array_equal(found, families.pad(found, mask))


def test_gradients_of_a_shared_b_are_summed(target, rng):
    # The values stay near 1, because the sine would magnify the rounding of larger ones.
    a, b = families.separated(rng, (2, 3, 3)) / 16, families.metric(rng, (3, 3))
    cotangents = recomposed(C, np.sin, np.cos)
    a_bar, b_bar = pull(target, a, np.stack([b, b]), cotangents)
    result, pullback = anyeig.eigh_vjp(target.array(a), anyeig.factorize(target.array(b)))
    by_metric = target.call(pullback, *cotangents(*map(target.numpy, result)))
    for found in by_metric, pull(target, a, b, cotangents):
        checks.close(found[0], a_bar)
        checks.close(found[1], b_bar.sum(axis=0))


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
def test_empty_shapes(target, shape):
    a = np.zeros(shape)
    assert [x.shape for x in pull(target, a, a, lambda w, v: (w, v))] == [shape, shape]
    assert [x.shape for x in target.call(anyeig.eigh_jvp, a, a)[1]] == [shape[:-1], shape]


def test_bad_directions(target):
    with pytest.raises(ValueError, match="b_dot"):
        target.call(anyeig.eigh_jvp, C, C, None, C)
    with pytest.raises(ValueError, match="a_dot must have shape"):
        target.call(anyeig.eigh_jvp, C, np.eye(2))
    with pytest.raises(TypeError, match="v_bar is complex"):
        pull(target, C, None, lambda w, v: (None, 1j * v))


def test_split_at_a_tie(target, double, rng):
    a = np.stack([4 * np.eye(3), families.with_spectrum(rng, [4, 4, 4], double)]).astype(double)
    cotangents = recomposed(C, np.sqrt, lambda w: 0.5 / np.sqrt(w))
    a_bar, _ = pull(target, a, None, cotangents, broadening="split")
    checks.close(a_bar, np.stack([C, C]) / 4, 1e-3, name="split gradient")


def test_split_moves_only_ties_and_keeps_their_mean(target):
    a, mask = np.diag([0.0, 0, 1, 2, 2, 2, 9]), np.arange(7) < 6
    (w, _), _ = target.call(anyeig.eigh_jvp, a, a, mask=mask, broadening="split", factor=0.02)
    checks.close(w, [-0.01, 0.01, 1, 1.98, 2, 2.02, 0])
    unrecorded = target.call(anyeig.eigh, a, broadening="split", factor=0.02)
    np.testing.assert_array_equal(unrecorded.eigenvalues, np.diag(a))


@pytest.mark.parametrize("count", [1, 200])
def test_a_factor_warns_at_a_tie(target, dtype, rng, count):
    if target.name not in ("numpy", "torch"):
        pytest.skip("warns only where values are free to read")
    a = families.with_spectrum(rng, np.tile([2, 2, 5], (count, 1)), dtype)
    for cotangents in on_columns(C, [1, 0, 0]), recomposed(C, np.sin, np.cos):
        with pytest.warns(anyeig.TiedEigenvaluesWarning, match="factor.*matrix_function") as caught:
            pull(target, a, None, cotangents, factor=1e-6)
        assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        pull(target, a, None, on_columns(C, [1, 1, 0]), factor=1e-6)
        pull(target, a, None, on_columns(C, [0, 0, 1]), factor=1e-6)
        pull(target, a, None, lambda w, v: (np.cos(w), None), factor=1e-6)
        # A closed shell with smearing: the tails of the occupations have slopes, but tiny ones.
        filled = recomposed(
            C, lambda w: 1 - np.tanh(9 * (w - 3.5)), lambda w: -9 / np.cosh(9 * (w - 3.5)) ** 2
        )
        pull(target, a, None, filled, factor=1e-6)
        pull(target, a, None, recomposed(C, np.sin, np.cos))
        pull(target, a, None, on_columns(C, [1, 0, 0]))
