"""What `anyeig.kalman` promises, where one backend is enough to show it."""

import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

import anyeig
from anyeig import kalman
from anyeig.kalman import _multistart
from anyeig_conformance.state_space import draw, random_system, real_series, simulate

TREND = np.array([[1.0, 1.0], [0.0, 1.0]])


@pytest.fixture
def rng():
    return np.random.default_rng(5)


@pytest.mark.parametrize("seed", range(10))
def test_never_below_statsmodels(seed):
    """benchmarks/kalman.py runs many more of these."""
    pytest.importorskip("statsmodels")
    from anyeig_conformance.state_space_peer import NoiseModel

    y, a, c, _, _, structure = random_system(seed)
    result, peer = (
        kalman.fit_noise(y[:300], a, c, structure=structure),
        NoiseModel(y[:300], a, c, structure),
    )
    assert result.log_likelihood > peer.exact_log_likelihood(peer.search()) - 1e-3
    peer["state_cov"], peer["obs_cov"] = result.q, result.r
    assert_allclose(result.log_likelihood, peer.ssm.loglike(), rtol=1e-9)


@pytest.mark.parametrize("kind", ["ordinary", "slow", "singular", "missing", "walk"])
def test_no_nearby_covariances_are_more_likely(rng, kind):
    y, a, c, *_ = draw(7, kind, 2, 2, "full", 5000)
    result = kalman.fit_noise(y, a, c)
    moves = np.eye(2) + 1e-3 * rng.standard_normal((2, 8, 2, 2))
    q, r = (m @ x @ m.swapaxes(-1, -2) for m, x in zip(moves, result[:2], strict=True))
    assert np.all(kalman.log_likelihood(y, a, c, q, r) < result.log_likelihood + 5e-5)
    assert result.n_evaluations <= 10


@pytest.mark.parametrize("unit", [[1e-100, 1e-100], [1e100, 1e100], [1e-9, 1e12]])
def test_units_of_the_outputs_do_not_matter(unit):
    y, unit = real_series("infl_tbill"), np.array(unit)
    plain, scaled = (kalman.fit_noise(x, np.eye(2), np.eye(2)) for x in (y, y * unit))
    for name in ("q", "r", "q_error", "r_error"):
        assert_allclose(getattr(scaled, name) / np.outer(unit, unit), getattr(plain, name), 1e-6)


def test_a_diffuse_start_ignores_a_large_offset():
    y = real_series("nile")
    plain, moved = (kalman.fit_noise(x, 1, 1) for x in (y, y + 1e11))
    assert_allclose(moved[:2], plain[:2], rtol=1e-6)
    assert_allclose(moved.log_likelihood, plain.log_likelihood, atol=1e-6, rtol=0)


def test_a_variance_reaches_exactly_zero():
    y = np.tile([1.0, -1.0], 40)
    result = kalman.fit_noise(y, 1, 1)
    assert result.q == 0
    assert_allclose(result.r, np.var(y, ddof=1))
    assert abs(result.gain) < 1e-8


def test_standard_errors_match_the_scatter_of_estimates(rng):
    y = rng.standard_normal((200, 1500, 1)).cumsum(1) + 2 * rng.standard_normal((200, 1500, 1))
    result = kalman.fit_noise(y, 1, 1)
    # The standard deviation of 200 estimates is itself uncertain by 5%.
    assert_allclose(result.q_error.mean(), result.q.std(), rtol=0.15)
    assert_allclose(result.r_error.mean(), result.r.std(), rtol=0.15)


def test_standard_errors_of_white_noise_are_wishart(rng):
    y = rng.standard_normal((20_000, 2)) @ [[1.0, 0.5], [0.0, 2.0]]
    result = kalman.fit_noise(y, 0.5, np.zeros((2, 1)))
    r = y.T @ y / len(y)
    assert_allclose(result.r, r, rtol=1e-5)
    assert_allclose(result.r_error**2, (r**2 + np.outer(np.diag(r), np.diag(r))) / len(y), 1e-4)


@pytest.mark.parametrize("kind", ["ordinary", "slow", "singular", "walk"])
def test_gain_solves_the_riccati_equation(kind):
    y, a, c, *_ = draw(4, kind, 2, 2, "full", 2000)
    result = kalman.fit_noise(y, a, c)
    cov = linalg.solve_discrete_are(a.T, c.T, result.q, result.r)
    assert_allclose(result.gain, cov @ c.T @ np.linalg.inv(c @ cov @ c.T + result.r), atol=1e-8)


@pytest.mark.parametrize("n_steps", [300, 3000])
@pytest.mark.parametrize(
    ("n", "p", "structure", "expected"),
    [(2, 1, "full", False), (2, 1, "diagonal", True), (3, 2, "full", False), (2, 2, "full", True)],
)
def test_says_whether_the_parameters_are_identifiable(n_steps, n, p, structure, expected):
    y, a, c, *_ = draw(1, "ordinary", n, p, structure, n_steps)
    result = kalman.fit_noise(y, a, c, structure=structure)
    assert result.identifiable == expected
    assert np.isfinite(result.q_error).all() == expected


def test_outputs_never_seen_together_leave_their_covariance_open():
    y, a, c, *_ = draw(1, "walk", 2, 2, "full", 2000)
    y[::2, 0] = y[1::2, 1] = np.nan
    result = kalman.fit_noise(y, a, c)
    assert not result.identifiable
    assert_array_equal(np.isfinite(result.r_error), np.eye(2, dtype=bool))


@pytest.mark.parametrize("n_steps", [300, 3000])
@pytest.mark.parametrize("structure", ["full", "diagonal"])
def test_noise_that_no_output_sees_stays_bounded(rng, n_steps, structure):
    a = linalg.block_diag(TREND, 1.0, 0.5)
    c = np.array([[1.0, 0.3, -2.0, 0.0]])
    y = simulate(rng, a, c, np.diag([0.0, 1.0, 0.0, 1.0]), np.eye(1), n_steps)
    result = kalman.fit_noise(y, a, c, structure=structure)
    assert not result.identifiable
    assert np.abs(result.q).max() < 1e4
    at_estimate = kalman.log_likelihood(y, a, c, result.q, result.r)
    assert_allclose(result.log_likelihood, at_estimate, atol=1e-6, rtol=0)


def test_two_outputs_that_nearly_repeat_each_other(rng):
    y = rng.standard_normal(3000).cumsum() + rng.standard_normal(3000)
    result = kalman.fit_noise(np.c_[y, y + 1e-3 * rng.standard_normal(3000)], EYE, EYE)
    assert_allclose(np.array([1, -1]) @ result.r @ [1, -1], 1e-6, rtol=0.1)


def test_a_trend_across_a_very_long_gap(rng):
    c, q = np.array([[1.0, 0.0]]), np.diag([1.0, 0.01])
    y = simulate(rng, TREND, c, q, np.eye(1), 50_000)
    y[5000:45_000] = np.nan
    result = kalman.fit_noise(y, TREND, c, structure="diagonal")
    assert np.all(np.abs(result.q - q) <= 4 * result.q_error)


@pytest.mark.parametrize(
    ("gaps", "structure"), [("none", "full"), ("scattered", "diagonal"), ("hole", "diagonal")]
)
def test_the_default_reaches_the_maximum_of_multistart(gaps, structure):
    rng, t = np.random.default_rng(8), np.arange(1500)[:, None]
    y = np.sin(2 * np.pi * t / np.reshape([52, 30, 100], (3, 1, 1))) + rng.normal(size=t.shape)
    missing = {"none": False, "scattered": rng.random(t.shape) < 0.1, "hole": t // 90 == 7}
    y = np.where(missing[gaps], np.nan, y)
    default, thorough = (
        kalman.fit_noise(y, TREND, [1, 0], structure=structure, multistart=multistart)
        for multistart in (None, True)
    )
    assert np.all(default.log_likelihood > thorough.log_likelihood - 1e-3)


def test_many_outputs_do_not_each_get_a_start():
    y, a, c, *_ = draw(1, "ordinary", 1, 32, "diagonal", 60)
    with mock.patch.object(_multistart, "climb_all", wraps=_multistart.climb_all) as climb_all:
        kalman.fit_noise(y, a, c, structure="diagonal")
    assert len(climb_all.call_args.args[1]) < 10


UNDER_A_CAP = """
import resource
import numpy as np
from anyeig import kalman

y, many = np.ones(20_000), np.ones((90_000, 1, 1))
resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9, 8 * 10**9))
for request in (
    lambda: kalman.output_covariance(0.5, 1, 1, 1, 10**6),
    lambda: kalman.output_covariance(0.5, 1, 1, 1, len(y)),  # P alone would fit
    lambda: kalman.log_likelihood(y, 0.5, 1, 1, 1, method="cholesky"),
    lambda: kalman.smooth_states(y, 0.5, 1, many, 1),
    lambda: kalman.filter_states(y, many, 1, 1, 1),
    lambda: kalman.fit_noise(y, np.eye(200) / 2, np.ones(200)),
):
    try:
        request()
    except MemoryError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore RLIMIT_AS")
def test_requests_beyond_a_cap_on_memory_are_refused_with_their_size():
    command = [sys.executable, "-c", UNDER_A_CAP]
    output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert output.stdout.count("GB, which does not fit in memory") == 6


@pytest.mark.parametrize("n_steps", [50, 1500])
def test_an_empty_batch(n_steps):
    assert kalman.fit_noise(np.zeros((0, n_steps, 1)), 1, 1).q.shape == (0, 1, 1)


def test_known_inputs_and_noise_shaping(rng):
    a, c, g = np.array([[0.9, 0.2], [0.0, 0.7]]), np.array([[1.0, 0.0]]), np.array([[0.5], [1.0]])
    b, d, u = np.array([[0.0], [3.0]]), np.array([[2.0]]), rng.standard_normal((1500, 1))
    free = simulate(rng, a, c, 2 * g @ g.T, np.eye(1), len(u))
    state, forced = np.zeros(2), u @ d.T
    for t in range(len(u)):
        forced[t] += c @ state
        state = a @ state + b @ u[t]
    result = kalman.fit_noise(free + forced, a, c, g=g, inputs=u, b=b, d=d)
    assert_allclose(result[:2], kalman.fit_noise(free, a, c, g=g)[:2], rtol=1e-4)
    assert abs(result.q - 2) < 4 * result.q_error


def test_input_as_users_have_it():
    y = real_series("nile")
    expected = kalman.fit_noise(y, np.eye(1), np.eye(1))
    for given in (y[:, 0].tolist(), y.astype(np.int16), np.repeat(y, 2, axis=1)[:, 0]):
        assert_array_equal(kalman.fit_noise(given, 1, [1])[:2], expected[:2])
    as_vectors = kalman.log_likelihood(y, TREND, [1, 0], [2, 3], 4)
    assert as_vectors == kalman.log_likelihood(y, TREND, [[1, 0]], np.diag([2, 3]), [[4]])


def test_a_list_is_not_rounded_to_the_precision_of_y(rng):
    y = rng.standard_normal(50).astype(np.float32)
    rotation = [[0.28, -0.96], [0.96, 0.28]]  # stable once rounded
    single, double = (
        kalman.log_likelihood(x, rotation, [1, 0], [1, 1], 1) for x in (y, y.tolist())
    )
    assert_allclose(single, double, rtol=2e-7)


Y = np.sin(np.arange(40.0) ** 2).reshape(20, 2)
EYE = np.eye(2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"y": Y.T}, ValueError, r"y must have shape \(..., N, 2\)"),
        ({"a": np.ones((2, 3))}, ValueError, "a must be square"),
        ({"c": np.ones((2, 3))}, ValueError, "c must have shape"),
        ({"g": np.ones((3, 1))}, ValueError, "g must have shape"),
        ({"inputs": np.ones(20)}, ValueError, "b or d"),
        ({"inputs": np.ones(19), "b": [1, 1]}, ValueError, "inputs must have shape"),
        ({"y": np.stack([Y] * 3), "a": np.stack([EYE] * 2)}, ValueError, "do not broadcast"),
        ({"y": Y[:0]}, ValueError, "y is empty"),
        ({"y": Y[:4]}, ValueError, "too few samples"),
        ({"y": Y * [1, np.nan]}, ValueError, "output 1 of y is NaN throughout"),
        ({"y": Y + np.inf}, anyeig.LinAlgError, "y is not finite"),
        ({"a": EYE * np.nan}, anyeig.LinAlgError, "a is not finite"),
        ({"y": Y + 0j}, TypeError, "must be real"),
        ({"c": None}, TypeError, "got None"),
        ({"structure": "diag"}, ValueError, "structure must be one of"),
        ({"structure": ("full",)}, ValueError, "or a pair"),
        ({"q": EYE, "r": EYE}, ValueError, "both given"),
        ({"pool": "yes"}, ValueError, "pool must be one of"),
        ({"multistart": "yes"}, ValueError, "multistart must be one of"),
        ({"tol": 0}, ValueError, "tol must be positive"),
        ({"max_iterations": 2.5}, TypeError, "must be a whole number"),
        ({"y": np.ones((20, 2))}, anyeig.LinAlgError, "no maximum"),
        ({"y": np.zeros((2000, 2))}, anyeig.LinAlgError, "no maximum"),
        ({"y": Y[:, [0, 0]]}, anyeig.LinAlgError, "no maximum"),
        ({"y": np.tile(Y[:, [0, 0]], (100, 1))}, anyeig.LinAlgError, "no maximum"),
    ],
)
def test_bad_input_to_the_fit(changes, error, message):
    with pytest.raises(error, match=message):
        kalman.fit_noise(**{"y": Y, "a": EYE, "c": EYE} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.eye(3)}, ValueError, "q must have shape"),
        ({"q": [[1, 2], [2, 1]]}, anyeig.LinAlgError, "q is not positive semidefinite"),
        ({"r": [[1, 0], [0.5, 1]]}, anyeig.LinAlgError, "r is not symmetric"),
        ({"burn_in": -1}, ValueError, "burn_in must be at least 0"),
        ({"method": "lu"}, ValueError, "method must be one of"),
    ],
)
def test_bad_input_to_the_likelihood(changes, error, message):
    with pytest.raises(error, match=message):
        kalman.log_likelihood(**{"y": Y, "a": EYE, "c": EYE, "q": EYE, "r": EYE} | changes)


def test_the_example_recovers_its_noises(tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    example = runpy.run_path(Path(__file__).parents[1] / "examples" / "drifting_sensor.py")
    result = example["main"](tmp_path / "plot.png")
    assert np.all(np.abs(result.q - example["TRUE_Q"]) <= 3 * result.q_error)
    assert np.all(np.abs(result.r - example["TRUE_R"]) <= 3 * result.r_error)
    assert (tmp_path / "plot.png").exists()
