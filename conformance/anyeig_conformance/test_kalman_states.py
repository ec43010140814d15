"""`filter_states`, `smooth_states` and `PerStep`, against one dense solve."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

from anyeig import kalman
from anyeig_conformance.state_space import covariance, dense_states, draw, dynamics, tracking

TREND = np.array([[1.0, 1.0], [0.0, 1.0]])


def on(target, x):
    if isinstance(x, tuple):
        parts = [on(target, part) for part in x]
        return kalman.PerStep(*parts) if isinstance(x, kalman.PerStep) else tuple(parts)
    return target.array(x) if isinstance(x, np.ndarray) else x


def states(target, function, *arrays, **options):
    options = {name: on(target, x) for name, x in options.items()}
    return kalman.States(*map(target.numpy, function(*on(target, arrays), **options)))


def assert_same(found, expected, tolerance=1e-9):
    for x, y in zip(found, expected, strict=True):
        assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def varying(rng, n_steps, n=3, p=2):
    y = rng.standard_normal((n_steps, p))
    y[rng.random(y.shape) < 0.2] = np.nan
    a, q, r = (
        np.stack([make(rng, size) for _ in y])
        for make, size in ((lambda *x: dynamics(*x, 1.0), n), (covariance, n), (covariance, p))
    )
    return y, a, rng.standard_normal((n_steps, p, n)), q, r


@pytest.mark.parametrize("start", ["stationary", "given", "wide", "diffuse"])
@pytest.mark.parametrize("kind", ["ordinary", "singular", "missing"])
def test_constant_models(target, rng, kind, start):
    y, a, c, q, r, _ = draw(2, kind, 3, 2, "full", 70)
    a, initial = a / 0.85 if start == "diffuse" else a, None
    if start in ("given", "wide"):
        initial = (
            rng.standard_normal(3),
            covariance(rng, 3) if start == "given" else 1e3 * np.eye(3),
        )
    prior = (
        (np.zeros(3), linalg.solve_discrete_lyapunov(a, q)) if start == "stationary" else initial
    )
    if (kind, start) == ("singular", "diffuse"):
        y[0] = np.nan  # the dense solve needs noise in each output
    smoothed = states(target, kalman.smooth_states, y, a, c, q, r, initial=initial)
    assert_same(smoothed, dense_states(y, a, c, q, r, prior), 1e-8 if start == "wide" else 1e-9)
    filtered = states(target, kalman.filter_states, y, a, c, q, r, initial=initial)
    for t in (3, 4, 69):
        mean, covariances, value = dense_states(y[: t + 1], a, c, q, r, prior)
        assert_same([filtered.mean[t], filtered.covariance[t]], [mean[t], covariances[t]])
    assert_allclose(filtered.log_likelihood, value, rtol=1e-10)


@pytest.mark.parametrize("start", ["diffuse", "given"])
def test_every_matrix_varies(target, rng, start):
    y, a, c, q, r = varying(rng, 21)
    g, b, d, u = (rng.standard_normal((21, *x)) for x in [(3, 3), (3, 2), (2, 2), (2,)])
    initial = (rng.standard_normal(3), covariance(rng, 3)) if start == "given" else None
    direct, drive = (np.einsum("tij,tj->ti", x, u) for x in (d, b))
    expected = dense_states(y - direct, a, c, g @ q @ g.swapaxes(1, 2), r, initial, drive)
    model = {x: kalman.PerStep(z) for x, z in zip("acqrgbd", (a, c, q, r, g, b, d), strict=True)}
    model |= {"inputs": u, "initial": initial}
    assert_same(states(target, kalman.smooth_states, y, **model), expected)
    mean, covariances, value = states(target, kalman.filter_states, y, **model)
    assert_same([mean[-1], covariances[-1], value], [expected[0][-1], expected[1][-1], expected[2]])
    model = {name: on(target, x) for name, x in model.items()}
    for method in ("filter", "cholesky") if initial else ("filter",):
        value = kalman.log_likelihood(target.array(y), **model, method=method)
        assert_allclose(target.numpy(value), expected[2], rtol=1e-10)


def test_a_state_is_infinitely_uncertain_until_it_is_determined(target):
    y = np.array([np.nan, 2.0, 5.0])
    mean, covariances, _ = states(target, kalman.filter_states, y, TREND, [1, 0], [1, 1], 0.5)
    assert np.isinf(covariances[0].diagonal()).all()
    assert_array_equal(np.isinf(covariances[1]), [[False, False], [False, True]])
    assert_allclose([mean[1, 0], covariances[1, 0, 0]], [2.0, 0.5])
    assert_allclose(mean[2], [5.0, 3.0])
    assert_allclose(covariances[2], [[0.5, 0.5], [0.5, 3.0]])


def test_a_state_that_no_output_sees_leaves_the_others_alone(target, rng):
    y = rng.standard_normal((40, 1))
    for pole in (1.0, 1.2):
        found = states(target, kalman.smooth_states, y, np.diag([1, pole]), [1, 0], [1, 1], 2.0)
        expected = dense_states(y, *np.reshape([1.0, 1.0, 1.0, 2.0], (4, 1, 1)))
        assert_same([found.mean[:, :1], found.covariance[:, :1, :1], found[2]], expected)
        assert np.isposinf(found.covariance[:, 1, 1]).all()


def test_rows_of_nan_are_a_forecast(target):
    y, a, c, q, r, _ = draw(0, "ordinary", 2, 1, "full", 30)
    y[-2:] = np.nan
    mean, covariances, _ = states(target, kalman.filter_states, y, a, c, q, r)
    assert_allclose(mean[-1], a @ a @ mean[-3])
    assert_allclose(covariances[-1], a @ covariances[-2] @ a.T + q)


@pytest.mark.parametrize("function", [kalman.filter_states, kalman.smooth_states])
@pytest.mark.parametrize("gaps", ["none", "shared", "own"])
def test_a_batch_equals_its_members(target, rng, function, gaps):
    y, poles = rng.standard_normal((3, 1, 90, 1)), np.array([0.5, 1.0])[:, None, None]
    y[{"none": np.s_[:0], "shared": np.s_[..., 5:9, :], "own": np.s_[1, 0, :4]}[gaps]] = np.nan
    found = states(target, function, y, poles * TREND, [1, 0], [0.5, 0.1], 2.0)
    for i, j in np.ndindex(3, 2):
        alone = function(y[i, 0], poles[j] * TREND, [1, 0], [0.5, 0.1], 2.0)
        assert_same([x[i, j] for x in found], alone)


def test_a_stack_of_covariances_as_long_as_the_series_is_ambiguous(target):
    with pytest.raises(ValueError, match=r"q of .* ambiguous.* pass kalman.PerStep\(q\)"):
        states(target, kalman.smooth_states, np.ones(6), 1.0, 1.0, np.ones((6, 1, 1)), 1.0)


def test_single_precision_in_and_out(target, rng):
    y, a, c, g = (x.astype(np.float32) for x in tracking(rng, 50))
    found, expected = (
        states(
            target, kalman.smooth_states, x, kalman.PerStep(a), c, 0.04, 0.09, g=kalman.PerStep(g)
        )
        for x in (y, y.astype(float))
    )
    assert {x.dtype for x in found} == {np.dtype(np.float32)}
    assert_same(found, expected, 2e-7)


def test_a_pooled_fit_to_irregular_trials(target, rng):
    y, a, c, g = (np.stack(x) for x in zip(*(tracking(rng, 80) for _ in range(6)), strict=True))
    y[0, 50:] = np.nan
    model = {"a": kalman.PerStep(a), "c": c[0], "g": kalman.PerStep(g)}
    fit = kalman.fit_noise(
        target.array(y), **{k: on(target, x) for k, x in model.items()}, pool=True
    )
    q, r, value, q_error, r_error = map(target.numpy, fit[:5])
    assert q.shape == r.shape == (1, 1)
    assert abs(q - 0.04) < 3 * q_error
    assert abs(r - 0.09) < 3 * r_error
    assert_allclose(value, kalman.log_likelihood(y, q=q, r=r, **model).sum(), rtol=1e-10)
