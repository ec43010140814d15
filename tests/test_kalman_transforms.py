"""Derivatives and other transformations of `anyeig.kalman`, on torch and JAX."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from anyeig import kalman
from anyeig_conformance.state_space import draw, real_series, tracking


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def leaves(torch, arrays):
    return [torch.tensor(x, requires_grad=True) for x in arrays]


@pytest.mark.parametrize(
    ("kind", "n_steps", "burn_in"),
    [("ordinary", 11, None), ("slow", 11, 2), ("missing", 400, None)],
)
def test_gradient_matches_finite_differences(torch, kind, n_steps, burn_in):
    y, *model = draw(2, kind, 2, 2, "full", n_steps)[:5]
    assert torch.autograd.gradcheck(
        lambda *arrays: kalman.log_likelihood(*arrays, burn_in=burn_in),
        leaves(torch, [y, *model]),
        fast_mode=True,
        check_forward_ad=True,
    )


def test_two_derivatives_with_a_diffuse_start(torch):
    y, _, c, q, r, _ = draw(2, "ordinary", 2, 1, "full", 12)
    arrays = leaves(torch, [y, [[1.1, 0.4], [0.0, 0.6]] * np.ones(1), c, q, r])
    assert torch.autograd.gradcheck(kalman.log_likelihood, arrays, fast_mode=True)
    assert torch.autograd.gradgradcheck(kalman.log_likelihood, arrays, fast_mode=True)


@pytest.mark.parametrize("method", ["cholesky", "eigh", "fpl"])
@pytest.mark.parametrize("case", ["singular r", "singular q", "tied"])
def test_routes_have_the_same_gradient(torch, method, case):
    y, *model = draw(3 if case == "singular q" else 2, "singular", 2, 2, "full", 4)[:5]
    arrays = leaves(torch, [y, *([0.5 * np.eye(2)] * 4 if case == "tied" else model)])
    expected = torch.autograd.grad(kalman.log_likelihood(*arrays), arrays)
    result = torch.autograd.grad(kalman.log_likelihood(*arrays, method=method), arrays)
    torch.testing.assert_close(result, expected, rtol=1e-9, atol=1e-10)


def irregular(function, y, a, c, q, r, g, *initial):
    """Return the states of a varying model, from the step on at which all are determined."""
    options = {"g": kalman.PerStep(g), "initial": initial or None}
    mean, covariance, value = function(y, kalman.PerStep(a), c, q, r, **options)
    return mean, covariance[2:], value


def irregular_arrays():
    y, a, c, g = tracking(np.random.default_rng(0), 4)
    y[2] = np.nan
    return [y, a, c, np.eye(1) / 2, np.eye(1), g]


@pytest.mark.parametrize("function", [kalman.filter_states, kalman.smooth_states])
@pytest.mark.parametrize("start", ["diffuse", "given", "stationary"])
def test_states_have_gradients(torch, function, start):
    arrays = irregular_arrays() + [np.ones(2), np.diag([1.0, 1e4])] * (start == "given")
    call = functools.partial(irregular, function)
    if start == "stationary":  # long enough for the filter to become steady
        call, arrays = function, draw(2, "ordinary", 2, 2, "full", 80)[:5]
    assert torch.autograd.gradcheck(call, leaves(torch, arrays), fast_mode=True)


def test_jax_compiles_the_gradients_that_torch_gives(torch):
    jax = pytest.importorskip("jax")

    def loss(*arrays):
        return sum((x**2).sum() for x in irregular(kalman.smooth_states, *arrays))

    arrays = leaves(torch, irregular_arrays())
    with jax.enable_x64(True):
        found = jax.jit(jax.grad(loss, range(6)))(*irregular_arrays())
    for x, expected in zip(found, torch.autograd.grad(loss(*arrays), arrays), strict=True):
        assert_allclose(x, expected, rtol=1e-8, atol=1e-10)


def test_vmap_equals_a_batch(torch):
    y = torch.tensor(np.stack([draw(seed, "missing", 1, 1, "full", 30).y for seed in range(3)]))
    mapped = torch.vmap(lambda one: kalman.log_likelihood(one, 1.0, 1.0, 0.5, 2.0))(y)
    torch.testing.assert_close(mapped, kalman.log_likelihood(y, 1.0, 1.0, 0.5, 2.0))
    with pytest.raises(TypeError, match="Pass y as a batch"):
        torch.vmap(lambda one: kalman.fit_noise(one, 1.0, 1.0).q)(y)


def test_the_fit_is_a_stationary_point_and_carries_no_graph(torch):
    y = torch.tensor(real_series("nile"), requires_grad=True)
    result = kalman.fit_noise(y, 1.0, 1.0)
    assert not result.q.requires_grad
    q, r = (x.clone().requires_grad_() for x in result[:2])
    kalman.log_likelihood(y, 1.0, 1.0, q, r).backward()
    assert abs(q.grad * result.q_error) + abs(r.grad * result.r_error) < 1e-4


@pytest.mark.parametrize("x64", [False, True])
def test_jax_arrays(x64):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(x64):
        y = jax.numpy.asarray(real_series("nile"))
        result = kalman.fit_noise(y, 1.0, 1.0)
        again = kalman.log_likelihood(y, 1.0, 1.0, result.q, result.r)
    for value in (result.log_likelihood, again):
        assert isinstance(value, jax.Array)
        assert value.dtype == y.dtype
        assert_allclose(value, -633.46456, rtol=1e-7)


def test_a_jax_trace_without_double_precision_is_an_error():
    jax = pytest.importorskip("jax")
    with jax.enable_x64(False), pytest.raises(TypeError, match="jax_enable_x64"):
        jax.jit(kalman.log_likelihood)(jax.numpy.ones(5), 0.5, 1.0, 1.0, 1.0)
