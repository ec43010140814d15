"""The default derivative of `eigh` at ties and small gaps, for losses that are written by hand."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import autodiff, checks, datasets, families, references, routes
from anyeig_conformance.families import C, adjoint

pytestmark = pytest.mark.filterwarnings("error::anyeig.TiedEigenvaluesWarning")

FUNCTIONS = {
    "log": (np.log, lambda w: 1 / w),
    "invsqrt": (lambda w: w**-0.5, lambda w: -0.5 * w**-1.5),
    "exp": (np.exp, np.exp),
    "fermi": (lambda w: np.tanh(4 * (1.1 - w)), lambda w: -4 / np.cosh(4 * (1.1 - w)) ** 2),
}
SWAP = np.array([[0.0, 1], [1, 0]])


def limit_of(dtype):
    return 2e-3 if np.dtype(dtype).char in "fF" else 1e-8


def pulled(target, c, a, f, df, b=None, mask=None):
    """Return the gradients of ⟨C, V f(w) Vᴴ⟩ through `eigh_vjp`, in the precision of `a`."""
    result, pullback = anyeig.eigh_vjp(target.array(a), target.array(b), mask=target.array(mask))
    w, v = map(target.numpy, result)
    real = True if mask is None else np.arange(w.shape[-1]) < mask.sum()
    w, cv = np.where(real, w, 1), c.astype(v.dtype) @ v
    w_bar = df(w) * np.sum(v.conj() * cv, axis=-2).real
    return target.call(pullback, w_bar, 2 * cv * f(w)[..., None, :])


def by_hand(target, c, name, a, b=None, mask=None):
    return pulled(target, c, a, *FUNCTIONS[name], b, mask)


def exactly(c, name, a, b=None):
    """Return the same through `matrix_function` in double precision. With b, it is Ā alone."""
    f, df = FUNCTIONS[name]
    a = checks.widen(a)
    t = np.eye(a.shape[-1]) if b is None else np.linalg.inv(np.linalg.cholesky(checks.widen(b)))
    _, pullback = anyeig.matrix_function_vjp(t @ a @ adjoint(t), f, df=df, symmetrize=True)
    return adjoint(t) @ pullback(np.broadcast_to(t @ c @ adjoint(t), a.shape)) @ t


def check(found, expected, dtype, name="gradient at a tie"):
    miss = np.linalg.norm(found - expected, axis=(-2, -1))
    size = np.linalg.norm(expected, axis=(-2, -1))
    checks.within(f"{name}, {np.dtype(dtype)}", miss / size, limit_of(dtype))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("copies", [1, 8])
def test_every_gap(target, dtype, rng, name, copies):
    spectra = [[0.5, 1, 1 + gap, 1 + 2 * gap, 3] for gap in families.GAPS] * copies
    a, c = families.with_spectrum(rng, spectra, dtype), families.hermitian(rng, (5,), dtype)
    if copies > 1:
        routes.check_route(target, a, kernel=True)
    check(by_hand(target, c, name, a)[0], exactly(c, name, a), dtype)


@pytest.mark.parametrize("width", [2, 7, 50])
def test_groups_of_any_width(target, dtype, rng, width):
    a = families.with_spectrum(rng, [0.5, *[1] * width, 1 + 1e-6, 2, 2], dtype)
    c = families.hermitian(rng, a.shape[:1], dtype)
    check(by_hand(target, c, "log", a)[0], exactly(c, "log", a), dtype)


@pytest.mark.parametrize("count", [1, 100])
def test_a_generalised_and_padded_problem(target, dtype, rng, count):
    spectra = np.tile([0.5, 1, 1, 1, 3, 3], (count, 1))
    (a, b), c = families.pencil(rng, spectra, dtype), families.hermitian(rng, (8,), dtype)
    padded = (np.pad(x, [(0, 0), (0, 2), (0, 2)]) for x in (a, b))
    a_bar, b_bar = by_hand(target, c, "invsqrt", *padded, np.arange(8) < 6)
    check(a_bar[:, :6, :6], exactly(c[:6, :6], "invsqrt", a, b), dtype)
    assert not a_bar[:, 6:].any()

    b_dot = families.hermitian(rng, (6,), dtype).astype(complex) / 10

    def loss(t):
        w, v = zip(
            *(references.eigh(x, y + t * b_dot) for x, y in zip(a, b, strict=True)), strict=True
        )
        f = references.recompose(np.array(v), np.array(w) ** -0.5)
        return np.sum(c[:6, :6].conj() * f, axis=(-2, -1)).real

    slope = np.sum(b_bar[:, :6, :6].conj() * b_dot, axis=(-2, -1)).real
    size = np.linalg.norm(b_bar, axis=(-2, -1)) * np.linalg.norm(b_dot)
    checks.close(slope, references.differences(loss, 1e-2)[0], limit_of(dtype), scale=size)


@pytest.mark.parametrize("tie", [0, 1e-4])
def test_a_tie_far_below_the_largest_value(target, dtype, rng, tie):
    a = families.with_spectrum(rng, [[tie, tie, tie, 1, 2, 3], [-2, -1, tie, tie, tie, 1]], dtype)
    c = families.hermitian(rng, (6,), dtype)
    check(by_hand(target, c, "exp", a)[0], exactly(c, "exp", a), dtype)


@pytest.mark.parametrize("name", ["log", "exp"])
def test_multiples_of_the_identity(target, dtype, name):
    """Symmetry empties the diagonal of the gradient here, and log vanishes at 1."""
    a = np.multiply.outer([1, 4] if name == "log" else [0, 1, -3], np.eye(3)).astype(dtype)
    for c in C, np.ones((3, 3)), np.pad(SWAP, (0, 1)):
        check(by_hand(target, c, name, a)[0], exactly(c, name, a), dtype)


def test_whitening_of_features_in_mixed_units(target, rng):
    x = rng.standard_normal((200, 8)) @ (np.eye(8) + rng.standard_normal((8, 8)) / 4)
    a = np.cov(x * [1, 0.1, 300, 3, 0.2, 14, 0.5, 0.1], rowvar=False).astype(np.float32)
    c = families.hermitian(rng, (8,))
    check(by_hand(target, c, "invsqrt", a)[0], exactly(c, "invsqrt", a), np.float32)


@pytest.mark.parametrize("name", ["log", "invsqrt", "exp"])
def test_covariances_of_low_rank(target, dtype, rng, name):
    x = families.normal(rng, (20, 12, 3), dtype) / 4
    a = (x @ adjoint(x) + 0.01 * np.eye(12)).astype(dtype)
    c = families.hermitian(rng, (12,), dtype)
    check(by_hand(target, c, name, a)[0], exactly(c, name, a), dtype)


def test_a_batch_of_zero_matrices(target, dtype):
    a = np.zeros((301, 3, 3), dtype)
    check(by_hand(target, C, "exp", a)[0], np.broadcast_to(C, a.shape), dtype)


@pytest.mark.parametrize("slope", [0, -1])
def test_a_kink_in_the_null_space_of_a_covariance(target, dtype, rng, slope):
    """max(w, 0) and |w| have no derivative there, but the loss has one by the samples."""
    x = families.normal(rng, (50, 6, 2), dtype)
    x[::2, :2] = 0
    a, c = x @ adjoint(x), families.hermitian(rng, (6,), dtype)
    found, _ = pulled(
        *(target, c, a),
        lambda w: (np.where(w < 0, slope * w, w) + 0.1) ** -0.5,
        lambda w: np.where(w < 0, slope, 1).astype(w.dtype) * -0.5 * (np.abs(w) + 0.1) ** -1.5,
    )
    check(found @ x, exactly(c, "invsqrt", a + 0.1 * np.eye(6)) @ x, dtype)


def test_a_function_that_cancels(target, dtype, rng):
    a, c = (1e-3 * np.eye(6)).astype(dtype), families.hermitian(rng, (6,), dtype)
    found, _ = pulled(target, c, a, lambda w: np.log(1 + w), lambda w: 1 / (1 + w))
    check(found, c / 1.001, dtype)


def test_a_function_that_rounds_the_steps_of_a_zero_matrix_away(target, dtype):
    zero = np.zeros((3, 3), dtype)
    assert np.abs(pulled(target, C, zero, np.square, lambda w: 2 * w)[0]).max() < 1e-15
    check(pulled(target, C, zero, np.log1p, lambda w: 1 / (1 + w))[0], C, dtype)
    refused_or_nan(
        lambda: pulled(target, C, zero, lambda w: np.log(1 + w), lambda w: 1 / (1 + w))[0]
    )


def test_a_loss_on_the_basis_of_a_tie_stays_finite(target, dtype, rng):
    a = families.with_spectrum(rng, np.tile([1, 1, 1, 2, 4], (50, 1)), dtype)
    _, pullback = anyeig.eigh_vjp(target.array(a))
    a_bar, _ = target.call(pullback, None, families.normal(rng, a.shape, dtype))
    assert np.abs(a_bar).max() < 10


@pytest.mark.parametrize("seed", range(20240, 20248))
def test_what_cannot_be_right_is_refused(target, seed):
    """Two functions of a null space: no step fits, and no one ratio of slope to value."""
    rng = np.random.default_rng(seed)
    a = families.with_spectrum(rng, [0, 0, 0, 1, 2])
    c, d = families.hermitian(rng, (2, 5))

    def pull(**options):
        result, pullback = anyeig.eigh_vjp(target.array(a), **options)
        w, v = map(target.numpy, result)
        w_bar = np.exp(w) * np.diag(v.T @ c @ v) - 3 * np.exp(-3 * w) * np.diag(v.T @ d @ v)
        return target.call(pullback, w_bar, 2 * (c @ v * np.exp(w) + d @ v * np.exp(-3 * w)))[0]

    if target.name != "dask":
        with pytest.raises(NotImplementedError, match=r"matrix_function or density_matrix.*factor"):
            pull()
    assert np.isnan(pull(on_error="nan")).all()


def test_values_move_little_and_only_for_a_derivative(target, dtype):
    a = np.diag([*[-2] * 3, *[1] * 60, 5]).astype(dtype)
    np.testing.assert_array_equal(target.call(anyeig.eigh, a).eigenvalues, np.diag(a))
    w, v = map(target.numpy, anyeig.eigh_vjp(target.array(a))[0])
    checks.within("move", np.abs(w / np.diag(a) - 1), 2e-4 if dtype.char in "fF" else 1e-10)
    checks.within("orthogonality ratio", checks.orthogonality_ratio(v), checks.RATIO_LIMIT)
    checks.check_phase(v)


# Under the library's own autodiff


def recompose(v, values):
    return (v * values[..., None, :]) @ v.conj().mT


def refused_or_nan(derivative):
    """Check that a derivative raises, or is NaN as under a trace."""
    try:
        found = derivative()
    except NotImplementedError as error:
        found = np.nan if "matrix_function" in str(error) else 0.0
    assert np.isnan(found).all()


@pytest.mark.sample
def test_the_square_root_at_four_times_the_identity(target, dtype):
    def loss(a):
        w, v = anyeig.eigh(a)
        return target.xp.sum(target.xp.real(recompose(v, target.xp.sqrt(w))))

    (found,) = autodiff.gradients(target, loss, 4 * np.eye(3, dtype=dtype))
    checks.close(found, np.full((3, 3), 0.25), limit_of(dtype))


@pytest.mark.parametrize("solve", [anyeig.eigvalsh, lambda a: anyeig.eigh(a)[0]])
def test_the_second_derivative_of_values_at_a_tie(target, solve):
    def curve(t):
        (a,) = autodiff.moved(target, t, [np.eye(2)], [SWAP])
        return target.xp.sum(solve(a) ** 2, axis=-1)

    def slope(t):
        return target.xp.sum(autodiff.transforms(target).grad(lambda t: curve(t)[0])(t))

    checks.close(autodiff.gradients(target, slope, np.zeros(1))[0], np.array([4.0]), 1e-3)


@pytest.mark.parametrize("name", ["CH4", "benzene", "SF6"])
def test_two_derivatives_of_a_closed_shell(target, scheme, rng, name):
    molecule = datasets.entries("chemistry/xtb.npz")[name]
    h, s, electrons = molecule["h"], molecule["s"], int(molecule["n_electrons"])
    c, h_dot, s_dot = families.hermitian(rng, (3, len(h))) / len(h)

    def loss(t):
        moved = autodiff.moved(target, t, (h, s), (h_dot, s_dot))
        occupied = anyeig.eighb(*moved, scheme).eigenvectors[..., : electrons // 2]
        return autodiff.inner(target, c, 2 * occupied @ occupied.mT)

    def reference(t):
        v = references.eigh(h + t * h_dot, s + t * s_dot)[1][:, : electrons // 2]
        return np.sum(c * (2 * v @ v.T))[None]

    def slope(t):
        return target.xp.sum(autodiff.transforms(target).grad(loss)(t))

    exact = references.differences(reference, 1e-2)
    for order, (f, limit) in enumerate([(loss, 1e-8), (slope, 2e-3)]):
        (found,) = autodiff.gradients(target, f, np.zeros(1))
        checks.close(found, exact[order], limit, name=f"closed shell, derivative {order + 1}")


@pytest.mark.parametrize("broadening", ["cond", "split"])
def test_a_second_derivative_through_a_smeared_tie_is_refused(target, rng, broadening):
    a, (c, direction) = families.with_spectrum(rng, [0, 1, 1, 2]), families.hermitian(rng, (2, 4))

    def loss(t):
        w, v = anyeig.eigh(*autodiff.moved(target, t, [a], [direction]), broadening=broadening)
        return autodiff.inner(target, c, recompose(v, target.xp.tanh(1.1 - w)))

    def slope(t):
        return target.xp.sum(autodiff.transforms(target).grad(loss)(t))

    refused_or_nan(lambda: autodiff.gradients(target, slope, np.zeros(1))[0])


def test_forward_mode_twice_is_refused_near_a_tie(target, rng):
    a = families.with_spectrum(rng, [1, 1 + 1e-9, 3])
    c, direction = families.hermitian(rng, (2, 3))

    def loss(t):
        v = anyeig.eigh(*autodiff.moved(target, t, [a], [direction])).eigenvectors[..., :2]
        return autodiff.inner(target, c, v @ v.mT)

    jacfwd = autodiff.transforms(target).jacfwd
    refused_or_nan(lambda: target.numpy(jacfwd(jacfwd(loss))(target.array(np.zeros(1)))))


def test_a_small_true_gap_keeps_two_derivatives(target):
    a, direction = np.diag([1, 1.005, 5]), np.pad(SWAP, (0, 1))

    def curve(t):
        lowest = anyeig.eigh(*autodiff.moved(target, t, [a], [direction], np.float32))[1][..., :1]
        return lowest @ lowest.mT

    exact = -200 * direction[None], np.diag([-8e4, 8e4, 0])[None]
    autodiff.check_curve(target, curve, exact, (1e-4, 1e-3), dtype=np.float32)


def test_vmap_over_ties(target, double, rng):
    a = families.with_spectrum(rng, [[1, 1, 3], [1, 2, 3], [2, 2, 2]], double)

    def loss(a):
        w, v = anyeig.eigh(a)
        return autodiff.inner(target, C, recompose(v, target.xp.log(w)))

    module, expected = autodiff.transforms(target), exactly(C, "log", a)
    found = target.numpy(module.vmap(module.grad(loss))(target.array(a)))
    check(found.conj() if target.name == "jax" else found, expected, double)
    (found,) = autodiff.gradients(target, lambda a: target.xp.sum(module.vmap(loss)(a)), a)
    check(found, expected, double)


def test_a_tie_among_a_few_pairs(target, double, rng):
    if target.name == "jax":
        pytest.skip("the iterative methods run eagerly only")
    a = families.with_spectrum(rng, [*np.linspace(0, 1, 56), 3, 3, 3, 5], double)
    c = families.hermitian(rng, (60,), double)

    def loss(a):
        w, v, *_ = anyeig.partial_eigh(a, 4, method="krylov")
        return autodiff.inner(target, c, recompose(v, w * w))

    _, pullback = anyeig.matrix_function_vjp(
        a, lambda w: (w > 2) * w * w, df=lambda w: (w > 2) * 2 * w
    )
    check(autodiff.gradients(target, loss, a)[0], pullback(c), double)
