"""`output_covariance` and `log_likelihood`, against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

import anyeig
from anyeig import kalman
from anyeig_conformance.state_space import (
    draw,
    dynamics,
    real_series,
    simulate,
    textbook_log_likelihood,
)

METHODS = ("filter", "cholesky", "eigh", "fpl")


def evaluate(target, *arrays, **options):
    options = {k: target.array(x) if isinstance(x, np.ndarray) else x for k, x in options.items()}
    return target.numpy(kalman.log_likelihood(*map(target.array, arrays), **options))


def stationary(a, q):
    return linalg.solve_discrete_lyapunov(a, q)


def after_burn_in(a, q, burn_in):
    powers = [np.linalg.matrix_power(a, j) for j in range(burn_in)]
    return sum((power @ q @ power.T for power in powers), np.zeros_like(q))


@pytest.mark.parametrize("burn_in", [0, 1, 5])
def test_covariance_is_the_formula(target, burn_in):
    _, a, c, q, r, _ = draw(0, "ordinary", 3, 2, "full", 1)
    a, n_steps = 1.3 * a, 6
    blocks = np.zeros((n_steps, 2, burn_in + n_steps, 3))
    for t in range(n_steps):
        for i in range(burn_in + t):
            blocks[t, :, i] = c @ np.linalg.matrix_power(a, burn_in + t - 1 - i)
    o = blocks.reshape(2 * n_steps, -1)
    expected = o @ np.kron(np.eye(burn_in + n_steps), q) @ o.T + np.kron(np.eye(n_steps), r)
    result = kalman.output_covariance(*map(target.array, (a, c, q, r)), n_steps, burn_in=burn_in)
    assert_allclose(target.numpy(result), expected, rtol=1e-12, atol=1e-12)


def test_stationary_covariance_of_a_slow_pole(target):
    poles = np.array([0.5, -0.999])[:, None, None]
    lags = np.abs(np.subtract.outer(np.arange(4), np.arange(4)))
    result = kalman.output_covariance(target.array(poles), 1.0, 2.0, 0.3, 4)
    assert_allclose(target.numpy(result), 2 * poles**lags / (1 - poles**2) + 0.3 * np.eye(4), 1e-11)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("kind", "burn_in"), [("slow", None), ("missing", 3), ("singular", 2)])
def test_routes_agree_with_a_textbook_filter(target, method, kind, burn_in):
    y, a, c, q, r, _ = draw(2, kind, 3, 2, "full", 5 if method == "fpl" else 37)
    start = stationary(a, q) if burn_in is None else after_burn_in(a, q, burn_in)
    result = evaluate(target, y, a, c, q, r, burn_in=burn_in, method=method)
    assert_allclose(result, textbook_log_likelihood(y, a, c, q, r, start), rtol=1e-10)


@pytest.mark.parametrize("gaps", ["none", "one", "scattered", "periodic", "block"])
@pytest.mark.parametrize(("n", "p"), [(1, 1), (3, 2)])
def test_long_series_with_any_pattern_of_gaps(target, rng, gaps, n, p):
    y, a, c, q, r, _ = draw(1, "ordinary", n, p, "full", 703)
    where = {
        "none": np.s_[:0],
        "one": np.s_[-1, 0],
        "scattered": rng.random(y.shape) < 0.1,
        "periodic": np.s_[::3, -1],
        "block": np.s_[:301],
    }
    y[where[gaps]] = np.nan
    expected = textbook_log_likelihood(y, a, c, q, r, stationary(a, q))
    assert_allclose(evaluate(target, y, a, c, q, r), expected, rtol=1e-11)


@pytest.mark.parametrize("method", METHODS[:3])
def test_inputs_and_noise_shaping(target, rng, method):
    y, a, c, _, r, _ = draw(3, "missing", 3, 2, "full", 21)
    g, u, b, d = (rng.standard_normal(shape) for shape in [(3, 1), (21, 2), (3, 2), (2, 2)])
    q = 0.7 * g @ g.T
    expected = textbook_log_likelihood(y - u @ d.T, a, c, q, r, stationary(a, q), u @ b.T)
    result = evaluate(target, y, a, c, [[0.7]], r, g=g, inputs=u, b=b, d=d, method=method)
    assert_allclose(result, expected, rtol=1e-11)


def test_diffuse_start_on_the_nile(target):
    result = evaluate(target, real_series("nile"), 1.0, 1.0, 1469.2, 15098.5)
    assert_allclose(result, -633.46456, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("a", "c", "n_seen"),
    [
        ([[1.0, 1.0], [0.0, 1.0]], [[1.0, 0.0]], 2),
        ([[1.05, 0.3], [0.0, 0.5]], [[2.0, -1.0]], 2),
        ([[1.0, 0.0], [0.0, 1.0]], [[2.0, 1.0]], 1),
    ],
)
def test_diffuse_start_is_the_limit_of_a_wide_prior(target, rng, a, c, n_seen):
    a, c, q, r = np.array(a), np.array(c), np.array([[1.0, 0.2], [0.2, 0.5]]), np.eye(1)
    y, width = rng.standard_normal((30, 1)), 1e8
    y[[0, 7]] = np.nan
    wide = textbook_log_likelihood(y, a, c, q, r, width * np.eye(2))
    expected = wide + n_seen / 2 * np.log(width)
    assert_allclose(evaluate(target, y, a, c, q, r), expected, atol=1e-5, rtol=0)


def test_batch_axes_broadcast_over_stable_and_unstable_dynamics(target, rng):
    y, poles = rng.standard_normal((3, 1, 150, 1)), np.array([0.5, 1.0])[:, None, None]
    y[1, 0, 5] = y[2, 0, 90:] = np.nan
    expected = [[kalman.log_likelihood(one[0], a, 1.0, 0.5, 2.0) for a in poles] for one in y]
    assert_allclose(evaluate(target, y, poles, 1.0, 0.5, 2.0), expected, rtol=1e-12)


@pytest.mark.parametrize("method", METHODS[:3])
def test_units_of_the_outputs_only_shift_it(target, method):
    y, a, c, q, r, _ = draw(4, "ordinary", 2, 2, "full", 20)
    unit = np.array([1e-40, 1e25])
    scaled = evaluate(
        target, y * unit, a, c * unit[:, None], q, r * np.outer(unit, unit), method=method
    )
    expected = textbook_log_likelihood(y, a, c, q, r, stationary(a, q))
    assert_allclose(scaled + 20 * np.log(unit).sum(), expected, rtol=1e-11)


def test_precise_sensors_of_a_state_with_one_source_of_noise(target):
    rng = np.random.default_rng(1)
    for _ in range(4):
        a, c, g = dynamics(rng, 3, 0.9), rng.standard_normal((2, 3)), rng.standard_normal((3, 1))
        q, r = g @ g.T, 1e-6 * np.eye(2)
        y = simulate(rng, a, c, q, r, 400)
        expected = textbook_log_likelihood(y, a, c, q, r, stationary(a, q))
        assert_allclose(evaluate(target, y, a, c, q, r), expected, rtol=1e-8)


def test_sensors_so_precise_that_rounding_would_decide_are_an_error(target):
    rng = np.random.default_rng(1)
    a, c, g = dynamics(rng, 4, 0.999), rng.standard_normal((3, 4)), rng.standard_normal((4, 1))
    q, r = g @ g.T, 1e-13 * np.eye(3)
    with pytest.raises(anyeig.LinAlgError, match="singular to working precision"):
        evaluate(target, simulate(rng, a, c, q, r, 1000), a, c, q, r)


def test_patterns_of_gaps_that_differ_in_one_of_many_outputs(target):
    y, a, c, q, r, _ = draw(1, "ordinary", 1, 52, "diagonal", 40)
    y[::2, 0] = y[::4, -1] = np.nan
    expected = textbook_log_likelihood(y, a, c, q, r, stationary(a, q))
    assert_allclose(evaluate(target, y, a, c, q, r), expected, rtol=1e-11)


@pytest.mark.parametrize("name", "acgbd")
def test_a_stack_as_long_as_the_series_is_ambiguous(target, rng, name):
    y, inputs = rng.standard_normal((2, 6, 1))
    model = dict.fromkeys("acgbd", 0.5) | {"inputs": target.array(inputs)}
    alone = evaluate(target, y, q=1.0, r=1.0, **model)
    model[name] = target.array(np.full((6, 1, 1), 0.5))
    readings = rf"{name} of .* each of the 6 steps, or a batch .*PerStep\({name}\).* pass "
    with pytest.raises(ValueError, match=readings + r"y\[None\]"):
        evaluate(target, y, q=1.0, r=1.0, **model)
    with pytest.raises(ValueError, match=readings + r"y\[None, :, None\]"):
        kalman.fit_noise(target.array(y[:, 0]), **model)
    assert_allclose(evaluate(target, y[None], q=1.0, r=1.0, **model), [alone] * 6, rtol=1e-12)
    if name in "acg":
        model = {key: model[key] for key in "acg"} | {"q": 1.0, "r": 1.0, "n_steps": 6}
        with pytest.raises(ValueError, match=readings + rf"{name}\[:, None\]"):
            kalman.output_covariance(**model)
        model[name] = model[name][:, None, ...]
        assert kalman.output_covariance(**model).shape == (6, 1, 6, 6)


def test_a_covariance_beyond_any_memory_is_refused(target):
    with pytest.raises(MemoryError, match=r"P of shape \(100000000, 100000000\) needs .* GB"):
        kalman.output_covariance(target.array(np.eye(1) / 2), 1.0, 1.0, 1.0, 10**8)


def test_noise_far_larger_than_the_steps_of_the_series(target, rng):
    y, one = 1e6 + rng.standard_normal((500, 1)), np.eye(1)
    expected = textbook_log_likelihood(y, one / 2, one, 3e11 * one, 17 * one, 4e11 * one)
    assert_allclose(evaluate(target, y, 0.5, 1.0, 3e11, 17.0), expected, rtol=1e-12)


def test_explosive_state_that_no_output_sees(target, rng):
    y = rng.standard_normal(2000).cumsum()
    result = evaluate(target, y, [[1.0, 0.0], [0.3, 1.2]], [1.0, 0.0], np.eye(2), 1.0)
    assert_allclose(result, kalman.log_likelihood(y, 1, 1, 1, 1), rtol=1e-12)


def test_explosive_state_without_noise(target, rng):
    # A regression on 1.5ᵗ, here counted from the last step so that it does not overflow.
    y, x = rng.standard_normal(3000), 1.5 ** np.arange(-2999.0, 1)
    log_det = np.log(x @ x) + 2 * 2999 * np.log(1.5)
    expected = -(3000 * np.log(2 * np.pi) + log_det + y @ y - (x @ y) ** 2 / (x @ x)) / 2
    assert_allclose(evaluate(target, y, 1.5, 1.0, 0.0, 1.0), expected, rtol=1e-10)


def test_single_precision_in_and_out(target):
    arrays = [x.astype(np.float32) for x in draw(5, "slow", 2, 1, "full", 3000)[:5]]
    result = evaluate(target, *arrays)
    assert result.dtype == np.float32
    assert_allclose(result, kalman.log_likelihood(*(x.astype(float) for x in arrays)), rtol=2e-7)


@pytest.mark.parametrize("method", METHODS)
def test_singular_covariance_is_an_error(target, method):
    with pytest.raises(anyeig.LinAlgError, match="singular"):
        evaluate(target, np.eye(2), 0.5, [[1.0], [1.0]], 1.0, np.zeros((2, 2)), method=method)


def test_only_the_filter_has_a_diffuse_start(target):
    with pytest.raises(anyeig.LinAlgError, match="Pass burn_in"):
        evaluate(target, np.ones(4), 1.0, 1.0, 1.0, 1.0, method="cholesky")
