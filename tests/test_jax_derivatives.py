"""Every nesting of JAX's transformations, at ties, against closed forms and torch."""

import functools
import itertools

import numpy as np
import pytest
from jax_precision import enable_x64

import anyeig
from anyeig_conformance import effort

jax = pytest.importorskip("jax")
jnp = jax.numpy

C = np.array([[1.0, 2, 3], [2, -1, 1], [3, 1, 2]])
MODES = {"rev": jax.jacrev, "fwd": jax.jacfwd}
NESTINGS = ["-".join(pair) for pair in itertools.product(MODES, repeat=2)]


@pytest.fixture(autouse=True)
def x64():
    with enable_x64(True):
        yield


def nest(names, f):
    for name in reversed(names.split("-")):
        f = MODES[name](f)
    return f


def hermitian(seed, n=4):
    x = np.random.default_rng(seed).normal(size=(n, n, 2)) @ [1, 1j]
    return x + x.conj().T


def filled(convert, t):
    """A loss on all outputs, at a complex pencil with a double level at the Fermi energy."""
    s = np.eye(4) + 0.05 * hermitian(0)
    lower = np.linalg.cholesky(s)
    h = lower @ np.diag([-1.0, 0.2, 0.2, 1.5]) @ lower.conj().T
    h, s, h_dot, s_dot, c = map(convert, (h, s, *map(hermitian, (1, 2, 3))))
    result = anyeig.density_matrix(
        h + t[0] * h_dot, s + t[1] * s_dot, n_electrons=3.5 + t[2], kt=0.3 + t[3]
    )
    return (c * result.density).real.sum() + result.entropy + result.fermi_level


@functools.cache
def hessian_by_torch():
    torch = pytest.importorskip("torch")
    loss = functools.partial(filled, torch.from_numpy)
    return torch.autograd.functional.hessian(loss, torch.zeros(4, dtype=torch.float64)).numpy()


@pytest.mark.parametrize("nesting", NESTINGS)
def test_hessian_of_a_density_matrix_at_a_tie(nesting):
    if nesting != "fwd-rev" and not effort.is_long():
        pytest.skip("slow to compile: runs with ANYEIG_LONG=1")
    found = jax.jit(nest(nesting, functools.partial(filled, jnp.asarray)))(jnp.zeros(4))
    np.testing.assert_allclose(found, hessian_by_torch(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("nesting", NESTINGS)
def test_hessian_through_a_closure_at_a_tie(nesting):
    def loss(t):  # the trace of C·exp(t₁·(I + t₀·C))
        return jnp.sum(
            C * anyeig.matrix_function(np.eye(3) + t[0] * C, lambda w: jnp.exp(t[1] * w))
        )

    first, second, third = (np.e * np.trace(np.linalg.matrix_power(C, k)) for k in (1, 2, 3))
    found = jax.jit(nest(nesting, loss))(jnp.array([0.0, 1.0]))
    np.testing.assert_allclose(found, [[third, 2 * second], [2 * second, first]], rtol=1e-11)


def test_reverse_over_reverse_inside_a_scan():
    def loss(t):  # a is the same at each step, which is what JAX hoists out of a loop
        a = np.eye(3) + t * C
        product, _ = jax.lax.scan(lambda x, _: (x @ anyeig.sqrtm(a), None), jnp.eye(3), length=4)
        return jnp.trace(product)

    assert float(jax.jit(nest("rev-rev", loss))(0.0)) == pytest.approx(2 * np.sum(C * C), 1e-11)


def test_a_third_derivative_of_a_matrix_function_is_refused():
    with pytest.raises(NotImplementedError, match="second order"):
        jax.jit(nest("rev-rev-rev", lambda t: anyeig.expm(t * jnp.asarray(C)).sum()))(0.0)


@pytest.mark.parametrize("nesting", ["rev-rev-rev", "fwd-fwd-rev"])
def test_third_derivative_of_an_eigenvalue(nesting):
    def top(t):  # √(1 + t²)
        return anyeig.eigvalsh(jnp.array([[1, t], [t, -1]]))[1]

    assert float(jax.jit(nest(nesting, top))(0.5)) == pytest.approx(-1.5 / 1.25**2.5, 1e-11)


def test_eager_gradient_is_exact_beside_a_tie_and_nan_only_for_a_failure():
    def loss(a):
        top = anyeig.eigh(a).eigenvectors[..., -1]
        return jnp.einsum("bi,ij,bj->", top, C, top)

    found = jax.grad(loss)(jnp.asarray(np.stack([np.diag([2.0, 2, 5]), np.triu(C)])))
    np.testing.assert_allclose(found[0], [[0, 0, 1], [0, 0, 1 / 3], [1, 1 / 3, 0]], atol=1e-14)
    assert np.isnan(found[1]).all()


def test_gradients_of_a_vmap_with_a_shared_complex_metric():
    a, b = np.stack([hermitian(1), hermitian(2)]), np.eye(4) + 0.05 * hermitian(0)
    mask, c = np.array([[True] * 4, [True, False, True, True]]), hermitian(3)

    def loss(a, b):
        metric = anyeig.factorize(b)
        w, v = jax.vmap(lambda a, mask: anyeig.eigh(a, metric, mask=mask))(a, mask)
        return w.sum() + (c.conj() * v).real.sum()

    expected = anyeig.eigh_vjp(a, b, mask=mask)[1](1.0, c)
    for found, right in zip(jax.jit(jax.grad(loss, (0, 1)))(a, b), expected, strict=True):
        np.testing.assert_allclose(found.conj(), right, atol=1e-11)


def test_a_solve_that_dropped_its_vectors_can_still_be_differentiated():
    # A checkpoint prunes the forward pass, in which only the values are used.
    def loss(t):
        squares = jax.checkpoint(lambda t: jnp.sum(anyeig.eigvalsh(t * C) ** 2))
        return jax.value_and_grad(squares)(t)[0]

    assert float(jax.jit(jax.grad(loss))(1.0)) == pytest.approx(2 * np.sum(C * C), 1e-12)


def by_hand(a):
    w, v = anyeig.eigh(a)
    return (v * jnp.log(w)) @ v.conj().T


def test_the_pullback_of_eigh_can_be_transposed():
    """Iterative solvers do that to the map that implicit differentiation gives them."""
    a, direction = np.eye(4) + 0.1 * hermitian(0), hermitian(1)
    pullback = jax.vjp(by_hand, a)[1]
    (found,) = jax.linear_transpose(lambda c: pullback(c)[0], a)(direction)
    np.testing.assert_allclose(found, jax.jvp(anyeig.logm, [a], [direction])[1], atol=1e-10)


def test_tied_values_move_only_under_a_derivative():
    def gaps(a):
        return jnp.diff(anyeig.eigh(a).eigenvalues)

    a = 4 * jnp.eye(3)
    assert not jax.jit(gaps)(a).any()
    assert not jax.vmap(gaps)(a[None]).any()
    assert jax.vjp(jax.jit(gaps), a)[0].all()
    found = jax.grad(lambda a: jnp.sum(C * jax.jit(by_hand)(a)))(a)
    np.testing.assert_allclose(found, C / 4, rtol=1e-8)
