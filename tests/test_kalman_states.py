"""States, varying models and the options of the fit, where one backend is enough."""

import runpy
import tracemalloc
from pathlib import Path

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize

import anyeig
from anyeig import kalman
from anyeig.kalman import PerStep, _filtering, _smoothing, _states
from anyeig_backends.cpu import filtering
from anyeig_conformance.state_space import (
    dense_states,
    draw,
    dynamics,
    real_series,
    simulate,
    tracking,
)

TREND, LEVEL, ONE = np.array([[1.0, 1.0], [0.0, 1.0]]), np.eye(1, 2), np.eye(1)


@pytest.fixture
def rng():
    return np.random.default_rng(16)


@pytest.fixture(params=["kernel", "portable"])
def route(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(filtering, "has_fast_extra", lambda: False)


@pytest.fixture
def peer():
    pytest.importorskip("statsmodels")
    from anyeig_conformance.state_space_peer import NoiseModel

    return NoiseModel


@pytest.mark.parametrize("kind", ["missing", "slow", "walk", "varying"])
def test_states_agree_with_statsmodels(rng, route, peer, kind):
    if kind == "varying":
        (y, a, c, g), q, r = tracking(rng, 3000, axes=2), 0.04 * np.eye(2), 0.09 * np.eye(2)
        model = {"a": PerStep(a), "g": PerStep(g)}
    else:
        (y, a, c, q, r, _), g = draw(3, kind, 2, 2, "full", 3000), None
        model = {"a": a}
    y[500:520] = y[1000:2000:3, 0] = np.nan
    other = peer(y, a, c, g=g)
    other.ssm.tolerance = 0
    expected = other.smoothed(q, r)
    for name, function in ("filtered", kalman.filter_states), ("smoothed", kalman.smooth_states):
        mean, covariance, value = function(y, c=c, q=q, r=r, **model)
        # The peer errs on diffuse steps, so the conformance suite has a dense solve for those.
        later = slice(expected.nobs_diffuse, None)
        for ours, field in (mean, f"{name}_state"), (covariance, f"{name}_state_cov"):
            assert_allclose(ours[later], getattr(expected, field).T[later], rtol=1e-10, atol=1e-8)
        assert_allclose(value, expected.llf, rtol=1e-10)


def test_covariances_at_the_end_of_a_long_gap(rng, route):
    """The filter's variance there is 10⁹ times the smoother's."""
    q, y = np.diag([1.0, 0.01]), rng.standard_normal((8000, 1))
    y[10:-10] = np.nan
    covariance = kalman.smooth_states(y, TREND, LEVEL, q, 1.0).covariance
    # Backwards, a level is its successor less a slope that lags by a step.
    mirrored = kalman.smooth_states(y[::-1], TREND, LEVEL, q, 1.0).covariance
    assert_allclose(covariance[::-1, 0, 0], mirrored[:, 0, 0], rtol=1e-6)


def test_a_line_without_process_noise_is_least_squares(rng, route):
    t, y = np.arange(20_000), rng.standard_normal(20_000)
    (slope, level), doubt = np.polyfit(t, y, 1, cov="unscaled")
    mean, covariance, _ = kalman.smooth_states(y, TREND, LEVEL, [0.0, 0.0], 1.0)
    assert_allclose(mean, np.c_[level + slope * t, slope + 0 * t], rtol=1e-7, atol=1e-10)
    assert_allclose(covariance[0], doubt[::-1, ::-1], rtol=1e-7)


@pytest.mark.parametrize("correlation", [0.0, 0.5])
def test_a_very_wide_prior_is_as_exact_as_a_diffuse_one(rng, correlation):
    model = rng.standard_normal((10, 1)), TREND, LEVEL, np.eye(2), ONE
    wide = [0, 0], 1e14 * np.array([[1, correlation], [correlation, 1]])
    found = kalman.smooth_states(*model, initial=wide)
    assert_allclose(found.covariance, dense_states(*model)[1], rtol=1e-9)


def test_precise_sensors_get_an_accurate_likelihood():
    y, a, c, q, r, _ = draw(1, "ordinary", 2, 3, "full", 8)
    r = 1e-8 * r
    y = simulate(np.random.default_rng(0), a, c, q, r, 8)
    with mpmath.workdps(40):
        a_, c_, q_, r_ = (mpmath.matrix(x.tolist()) for x in (a, c, q, r))
        mean, covariance, total = mpmath.zeros(2, 1), q_, 0
        for row in y:
            error, spread = mpmath.matrix(row) - c_ * mean, c_ * covariance * c_.T + r_
            total -= (
                mpmath.log(mpmath.det(2 * mpmath.pi * spread)) + (error.T * spread**-1 * error)[0]
            ) / 2
            gain = covariance * c_.T * spread**-1
            mean = a_ * (mean + gain * error)
            covariance = a_ * (covariance - gain * c_ * covariance) * a_.T + q_
    assert_allclose(kalman.log_likelihood(y, a, c, q, r, burn_in=1), float(total), atol=1e-5)


@pytest.mark.parametrize("a", [TREND, 0.9 * TREND, np.eye(2)])
def test_stretches_do_not_change_the_results(rng, monkeypatch, a):
    y = simulate(rng, a, LEVEL, np.eye(2), ONE, 300) + 3
    y[:20] = y[rng.random(y.shape) < 0.1] = np.nan

    def results():
        fit = kalman.fit_noise(y, a, LEVEL, structure="scalar", intercept=True, multistart=False)
        model = y, a, LEVEL, np.eye(2), 1.0
        return *kalman.filter_states(*model), *kalman.smooth_states(*model), *fit[:5], fit.intercept

    whole = results()
    for module, name in (_filtering, "MOST_NUMBERS"), (_smoothing, "MOST_KEPT"):
        monkeypatch.setattr(module, name, 0)
    for found, expected in zip(results(), whole, strict=True):
        assert_allclose(found, expected, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("function", [kalman.filter_states, kalman.smooth_states])
def test_a_batch_in_groups_equals_its_members(rng, monkeypatch, function):
    monkeypatch.setattr(_states, "MOST_KEPT", 0)
    y, a, c, g = (np.stack(x) for x in zip(*(tracking(rng, 30) for _ in range(5)), strict=True))
    y[rng.random(y.shape) < 0.2] = np.nan
    q = rng.uniform(1, 2, (5, 1, 1))
    found = function(y, PerStep(a), c[:1], q, 1.0, g=PerStep(g[0]))
    for i in range(5):
        alone = function(y[i], PerStep(a[i]), c[0], q[i], 1.0, g=PerStep(g[0]))
        for x, expected in zip(found, alone, strict=True):
            assert_allclose(x[i], expected, rtol=1e-9, atol=1e-12)


def test_memory_hardly_grows_with_the_series():
    y, *model, _ = draw(1, "missing", 30, 3, "diagonal", 20_000)
    kalman.log_likelihood(y[:9], *model)
    peaks = []
    for n_steps in 2000, 20_000:
        tracemalloc.start()
        kalman.log_likelihood(y[:n_steps], *model)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < min(1.2 * peaks[0], 30e6)


def test_an_irregular_fit_reaches_the_likelihood_of_statsmodels(rng, peer):
    y, a, c, g = tracking(rng, 1500)
    fit, other = kalman.fit_noise(y, PerStep(a), c, g=PerStep(g)), peer(y, a, c, g=g)
    assert fit.log_likelihood > other.exact_log_likelihood(other.search()) - 1e-4
    assert abs(fit.q - 0.04) < 3 * fit.q_error
    assert abs(fit.r - 0.09) < 3 * fit.r_error
    assert np.isnan(fit.gain).all()


def scaled(x, structure):
    return np.diag(np.diag(x)) if structure == "diagonal" else x[0, 0] * np.eye(len(x))


@pytest.mark.parametrize(
    "options",
    [
        {"structure": "scalar"},
        {"structure": ("diagonal", "full")},
        {"structure": ("full", "scalar")},
        {"q": [[1.0, 0.2], [0.2, 0.7]]},
        {"r": [0.5, 2.0], "structure": "diagonal"},
        {"r": PerStep(np.linspace([0.5, 1], [2, 1], 1200)), "structure": "scalar"},
        {"initial": ([1.0, -1.0], [2.0, 1e9])},
        {"intercept": True},
        {"pool": True, "structure": "diagonal"},
    ],
    ids=lambda options: "-".join(f"{k}={v}"[:22] for k, v in options.items()),
)
def test_each_option_ends_at_a_maximum(rng, options):
    y, a, c, *_ = draw(4, "missing", 2, 2, "full", 1200)
    y = y * [1, 30] + (np.array([5.0, -40.0]) if "intercept" in options else 0)
    c, y = c * [[1], [30]], y.reshape(4, -1, 2) if "pool" in options else y
    fit, start = kalman.fit_noise(y, a, c, **options), {"initial": options.get("initial")}
    structure = options.get("structure", "full")
    structures = dict(
        zip("qr", structure if isinstance(structure, tuple) else [structure] * 2, strict=True)
    )

    def value(size):
        noises = {name: options.get(name) for name in "qr"}
        for name in {"q", "r"} - options.keys():
            move = np.eye(2) + size * rng.standard_normal((2, 2))
            x = move @ getattr(fit, name) @ move.T
            noises[name] = x if structures[name] == "full" else scaled(x, structures[name])
        offset = fit.intercept + size * rng.standard_normal(2) * ("intercept" in options)
        return kalman.log_likelihood(y - offset[..., None, :], a, c, **noises, **start).sum()

    assert_allclose(fit.log_likelihood, value(0.0), rtol=1e-10)
    assert max(value(3e-3) for _ in range(8)) < fit.log_likelihood + 5e-5
    for name in options.keys() & {"q", "r"}:
        assert not getattr(fit, f"{name}_error").any()
    if "q" in options:
        assert_array_equal(fit.q, options["q"])


@pytest.mark.parametrize("known", [1e-3, 15098.5, 1e8])
def test_a_known_variance_far_from_the_data(known):
    y = real_series("nile")
    fit = kalman.fit_noise(y, 1, 1, r=known)
    search = optimize.minimize_scalar(
        lambda x: -kalman.log_likelihood(y, 1, 1, x**2, known), bounds=(0, 1e3)
    )
    assert fit.log_likelihood > -search.fun - 1e-5


@pytest.mark.parametrize("n_steps", [60, 3000])
@pytest.mark.parametrize("mean", [20.0, 1e10])
def test_a_mean_under_a_stable_a_needs_an_intercept(n_steps, mean):
    y, a, c, *_ = draw(2, "ordinary", 1, 1, "full", n_steps)
    with pytest.raises(ValueError, match=r"mean of y is plainly not zero.* intercept=True"):
        kalman.fit_noise(y + mean, a, c)
    plain, moved = (kalman.fit_noise(x, a, c, intercept=True) for x in (y, y + mean))
    assert_allclose(moved.log_likelihood, plain.log_likelihood, atol=1e-3)
    assert_allclose(moved[:2], plain[:2], rtol=1e-3, atol=1e-5)
    assert_allclose(moved.intercept - mean, plain.intercept, atol=1e-4)


@pytest.mark.parametrize(
    ("a", "c", "means", "n_steps"),
    [
        (np.diag([0.8, 0.5]), np.array([[1.0, 0], [0, 1], [1, 1]]), [100, 200, 500], 30),
        (np.diag([1.0, 0.5]), np.eye(2), [1000, 1000], 300),
        (ONE, np.ones((2, 1)), [0, 100], 300),
    ],
    ids=["a full r could swallow it", "one stable state", "a biased sensor"],
)
def test_any_mean_that_no_state_can_hold_is_refused(rng, a, c, means, n_steps):
    y = simulate(rng, a, c, np.eye(len(a)), np.eye(len(c)), n_steps) + means
    with pytest.raises(ValueError, match="plainly not zero"):
        kalman.fit_noise(y, a, c)


def test_short_pooled_trials_with_offsets_give_unbiased_estimates(rng):
    y = simulate(rng, 0.9 * ONE, ONE, ONE, ONE / 2, 5000).reshape(500, 10, 1)
    kalman.fit_noise(y, 0.85, 1.0, pool=True)  # a rough A is no mean
    for offsets in 3.0, rng.normal(0, 50, (500, 1, 1)):
        with pytest.raises(ValueError, match="plainly not zero"):
            kalman.fit_noise(y + offsets, 0.9, 1.0, pool=True)
    fit = kalman.fit_noise(y + offsets, 0.9, 1.0, pool=True, intercept=True)
    assert abs(fit.q - 1) < 3 * fit.q_error < 0.2
    value = kalman.log_likelihood(y + offsets - fit.intercept[:, None], 0.9, 1.0, fit.q, fit.r)
    assert_allclose(fit.log_likelihood, value.sum(), rtol=1e-10)


def test_an_intercept_beside_a_wide_prior(rng):
    y = rng.standard_normal((100, 1)).cumsum(0) + rng.normal(0, 0.02, (100, 2))
    options = {"structure": "scalar", "intercept": True, "initial": (0, 1e6)}
    plain, moved = (
        kalman.fit_noise(x, 1, [[1], [1]], **options) for x in (y, y + np.array([1e3, -300]))
    )
    assert_allclose(moved.log_likelihood, plain.log_likelihood, atol=1e-4)


def test_the_free_variance_can_vanish_beside_a_known_one():
    assert kalman.fit_noise(np.tile([1.0, -1.0], 40), 1, 1, r=1.0).q == 0
    assert kalman.fit_noise(np.arange(80.0), 1, 1, q=1.0).r == 0


def test_one_very_long_interval_leaves_the_steps_before_it_alone(rng):
    dt, y = np.where(np.arange(90) == 70, 3600.0, 1.0), rng.standard_normal(90)
    a = (
        np.eye(3)
        + np.multiply.outer(dt, np.eye(3, k=1))
        + np.multiply.outer(dt**2 / 2, np.eye(3, k=2))
    )
    q = np.c_[dt**5 / 20, dt**3 / 3, dt] / 100
    whole, first = (
        kalman.smooth_states(y[:n], PerStep(a[:n]), [1, 0, 0], PerStep(q[:n]), 1.0)
        for n in (90, 71)
    )
    assert_allclose(whole.covariance[:10], first.covariance[:10], rtol=1e-9, atol=1e-10)


def test_precise_sensors_of_a_state_with_one_source_of_noise():
    """With R = 0 the states are known exactly, so their variances are proportional to R."""
    rng = np.random.default_rng(1)
    a, c, g = dynamics(rng, 4, 0.999), rng.standard_normal((3, 4)), rng.standard_normal((4, 1))
    rough, fine = (
        kalman.smooth_states(np.zeros((50, 3)), a, c, 1.0, [r] * 3, g=g).covariance / r
        for r in (1e-6, 1e-8)
    )
    assert_allclose(fine, rough, atol=1e-3 * rough.max())


@pytest.mark.parametrize("function", [kalman.filter_states, kalman.smooth_states])
def test_a_gap_after_which_rounding_would_decide_is_an_error(function):
    def states(gap):
        dt = np.where(np.arange(40) == 20, gap, 1.0)
        a = np.array([linalg.expm(x * np.eye(3, k=1)) for x in dt])
        return function(np.zeros(40), PerStep(a), [1, 0, 0], PerStep(np.c_[dt**5, dt**3, dt]), 1.0)

    assert 0 < states(100.0).covariance[22, 0, 0] < 1
    with pytest.raises(anyeig.LinAlgError, match="must be split"):
        states(86400.0)


@pytest.mark.parametrize(("n", "p", "m"), [(5, 3, 2), (11, 9, 10), (19, 2, 21)])
def test_models_wider_than_a_register(rng, n, p, m):
    y, a, c, _, r, _ = draw(0, "missing", n, p, "full", 12)
    g, initial = rng.standard_normal((12, n, m)), (np.ones(n), np.eye(n))
    found = kalman.smooth_states(y, a, c, np.eye(m), r, g=PerStep(g), initial=initial)
    for x, expected in zip(
        found, dense_states(y, a, c, g @ g.swapaxes(1, 2), r, initial), strict=True
    ):
        assert_allclose(x, expected, rtol=1e-9, atol=1e-9)


def test_a_moving_average_that_is_not_invertible():
    a, g = np.array([[0.5, 1, 0], [0.25, 0, 1], [0, 0, 0]]), np.array([[1], [2.5], [1]])
    model = np.zeros((40, 1)), a, np.eye(1, 3), g @ g.T, 0 * ONE
    expected = dense_states(*model, (np.zeros(3), linalg.solve_discrete_lyapunov(a, g @ g.T)))
    assert_allclose(kalman.smooth_states(*model).covariance, expected[1], atol=1e-9)


def test_series_of_mean_zero_are_not_refused(rng):
    y = np.stack([simulate(rng, 0.98 * ONE, ONE, ONE, ONE, 100) for _ in range(200)])
    assert not kalman.fit_noise(y, 0.98, 1.0, multistart=False).intercept.any()


def test_an_intercept_that_a_diffuse_state_can_take_is_zero():
    plain, freed = (kalman.fit_noise(real_series("nile"), 1, 1, intercept=x) for x in (False, True))
    assert_allclose(freed.log_likelihood, plain.log_likelihood, rtol=1e-10)
    assert abs(freed.intercept) < 1e-6


def test_a_pool_of_copies_has_the_estimates_of_one():
    y = real_series("nile")
    alone, pooled = kalman.fit_noise(y, 1, 1), kalman.fit_noise([[y] * 2] * 2, 1, 1, pool=True)
    assert_allclose(
        [pooled.q, 2 * pooled.q_error, pooled.gain], [alone.q, alone.q_error, alone.gain], 1e-3
    )
    assert_allclose(pooled.log_likelihood, 4 * alone.log_likelihood, rtol=1e-8)


Y = np.sin(np.arange(20.0) ** 2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": PerStep(np.ones(19))}, ValueError, "one matrix for each of the 20 steps"),
        ({"a": PerStep(1.0)}, ValueError, "one entry for each step"),
        ({"y": PerStep(Y)}, TypeError, "y cannot be PerStep"),
        ({"q": PerStep(Y)}, anyeig.LinAlgError, r"q\[2\] is not positive semidefinite"),
        ({"initial": 1.0}, TypeError, "initial must be a pair"),
        ({"initial": ([0, 0], 1)}, ValueError, r"initial\[0\] must have shape"),
        ({"initial": (0, -1)}, anyeig.LinAlgError, r"initial\[1\] is not positive"),
        ({"initial": (0, 1), "burn_in": 2}, ValueError, "only one"),
        ({"q": PerStep(np.arange(20.0)), "r": 0.0}, anyeig.LinAlgError, "singular"),
        ({"r": Y**2}, ValueError, r"varies in time, pass kalman.PerStep\(r\)"),
        ({"q": 0.0, "r": 0.0}, anyeig.LinAlgError, "singular"),
    ],
)
def test_bad_input_to_the_smoother(changes, error, message):
    with pytest.raises(error, match=message):
        kalman.smooth_states(**{"y": Y, "a": 1, "c": 1, "q": 1, "r": 1} | changes)


def test_the_tracker_stays_within_its_uncertainty(tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "tracking.py")
    assert 0.9 < example["main"](tmp_path / "plot.png") < 0.99
    assert (tmp_path / "plot.png").exists()
