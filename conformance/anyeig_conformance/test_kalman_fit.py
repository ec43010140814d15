"""`fit_noise` on every backend. tests/test_kalman.py has the cases that need only one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anyeig
from anyeig import kalman
from anyeig_conformance.state_space import draw, real_series


def fit(target, *arrays, **options):
    result = kalman.fit_noise(*map(target.array, arrays), **options)
    return kalman.NoiseFit(*(x if isinstance(x, int) else target.numpy(x) for x in result))


def test_nile(target):
    result = fit(target, real_series("nile"), 1.0, 1.0)
    assert_allclose(result.log_likelihood, -633.46456, atol=1e-5, rtol=0)
    assert_allclose([result.q, result.r], [[[1469.2]], [[15098.5]]], atol=0.05, rtol=0)
    assert result.identifiable


@pytest.mark.parametrize(
    ("name", "expected", "ranks"),
    [("infl_tbill", -695.80293, (2, 1)), ("growth", -1679.11328, (2, 3))],
)
def test_real_series_with_a_singular_optimum(target, name, expected, ranks):
    y = real_series(name)
    result = fit(target, y, np.eye(y.shape[1]), np.eye(y.shape[1]))
    assert_allclose(result.log_likelihood, expected, atol=1e-5, rtol=0)
    for estimate, rank in zip((result.q, result.r), ranks, strict=True):
        values = np.linalg.eigvalsh(estimate)
        assert values[0] > -1e-15 * values[-1]
        assert np.sum(values > 1e-14 * values[-1]) == rank


@pytest.mark.parametrize("kind", ["slow", "missing"])
def test_long_series_recover_the_truth(target, kind):
    y, a, c, q, r, _ = draw(4, kind, 2, 2, "diagonal", 4000)
    result = fit(target, y, a, c, structure="diagonal")
    assert np.all(np.abs(result.q - q) <= 4 * result.q_error)
    assert np.all(np.abs(result.r - r) <= 4 * result.r_error)
    assert result.q[0, 1] == result.q_error[0, 1] == 0
    at_estimate = kalman.log_likelihood(y, a, c, result.q, result.r)
    assert_allclose(result.log_likelihood, at_estimate, rtol=1e-11)
    assert at_estimate > kalman.log_likelihood(y, a, c, q, r)


@pytest.mark.parametrize("n_steps", [80, 1200])
def test_each_series_of_a_batch_gets_its_own_fit(target, rng, n_steps):
    y = rng.standard_normal((2, n_steps, 1)).cumsum(1) + rng.standard_normal((2, n_steps, 1))
    y[1] *= 1e6
    y[1, 10:20] = np.nan
    poles = np.array([0.999, 1.0])[:, None, None]
    result = fit(target, y, poles, 1.0)
    for i in range(2):
        alone = kalman.fit_noise(y[i], poles[i], 1.0)
        assert_allclose(result.log_likelihood[i], alone.log_likelihood, atol=1e-5, rtol=0)
        for name in ("q", "r", "q_error", "gain"):
            assert_allclose(getattr(result, name)[i], getattr(alone, name), rtol=1e-3)


def test_a_long_series_with_a_season_that_the_model_lacks(target):
    """A single start ends at a lower maximum, −2346.777."""
    y = np.sin(2 * np.pi * np.arange(1500) / 52) + np.random.default_rng(8).normal(size=1500)
    result = fit(target, y, [[1.0, 1.0], [0.0, 1.0]], [1.0, 0.0], structure="diagonal")
    assert_allclose(result.log_likelihood, -2316.760, atol=1e-3, rtol=0)


def test_no_gain_for_an_explosive_state_that_no_output_sees(target, rng):
    y = rng.standard_normal(1100).cumsum() + rng.standard_normal(1100)
    result = fit(target, y, [[1.0, 0.0], [0.3, 1.2]], [1.0, 0.0], structure="diagonal")
    assert_allclose(result.gain[:, 0], [kalman.fit_noise(y, 1, 1).gain[0, 0], np.nan], rtol=1e-3)


def test_single_precision_in_and_out(target):
    result = fit(target, real_series("nile").astype(np.float32), *np.ones(2, np.float32))
    assert {x.dtype for x in result[:6]} == {np.dtype(np.float32)}
    assert_allclose(result.r, 15098.5, atol=0.05)


def test_no_convergence_is_an_error_that_holds_the_result(target):
    with pytest.raises(anyeig.LinAlgError, match="did not converge") as caught:
        fit(target, real_series("nile"), 1.0, 1.0, max_iterations=1)
    assert target.numpy(caught.value.result.log_likelihood) < -633.46456
