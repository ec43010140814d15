"""The importable checks pass a sound solver from elsewhere, and fail solvers broken on purpose."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, families, solver, targets


def textbook_pullback(sign):
    def pullback(a, w_bar, v_bar):
        w, v = np.linalg.eigh(a)
        eye = np.eye(a.shape[-1])
        inverse_gaps = (1 - eye) / (sign * (w[..., None, :] - w[..., None]) + eye)
        inner = inverse_gaps * (families.adjoint(v) @ v_bar) + eye * w_bar[..., None]
        return families.hermitian_part(v @ inner @ families.adjoint(v))

    return pullback


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_numpys_solver_passes(dtype):
    target = targets.load("numpy")
    with checks.recording() as figures:
        solver.check_standard(np.linalg.eigh, target, dtype)
        solver.check_gradient(np.linalg.eigh, target, dtype, pullback=textbook_pullback(1))
    assert 0 < max(figure.ratio for figure in figures) < 1


def test_the_wrong_order_fails():
    def solve(a):
        w, v = np.linalg.eigh(a)
        return w[..., ::-1], v[..., ::-1]

    with pytest.raises(AssertionError, match="ascending"):
        solver.check_standard(solve, targets.load("numpy"))


def test_a_flipped_gap_sign_fails():
    with pytest.raises(AssertionError, match="gradient"):
        solver.check_gradient(np.linalg.eigh, targets.load("numpy"), pullback=textbook_pullback(-1))


def test_a_lost_ghost_fails():
    def solve(a, mask):
        w, v = anyeig.eigh(a, mask=mask)
        return w, v * mask[..., None]

    with pytest.raises(AssertionError, match="ghost is lost"):
        solver.check_padding(solve, targets.load("numpy"))


def test_a_result_on_another_device_fails():
    target = targets.load("strict-device1")

    def solve(a):
        w, v = anyeig.eigh(a)
        return w.to_device(target.host), v

    with pytest.raises(AssertionError, match="another device"):
        solver.check_standard(solve, target)


@pytest.mark.parametrize(
    ("spoil", "match"),
    [
        (lambda w, v: (w * (1 + 1e-12), v), "residual"),
        (lambda w, v: (w * np.nan, v), "residual"),
        (lambda w, v: (w, v * (1 + 1e-12)), "orthogonality"),
        (lambda w, v: (w.astype("f4"), v), "dtypes"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_lost_digits_fail(spoil, match):
    with pytest.raises(AssertionError, match=match):
        solver.check_generalised(lambda *pair: spoil(*anyeig.eigh(*pair)), targets.load("numpy"))


def test_a_flipped_vector_breaks_the_phase_rule():
    v = anyeig.eigh(families.second_difference(4)).eigenvectors
    checks.check_phase(v)
    with pytest.raises(AssertionError, match="phase"):
        checks.check_phase(v * [1, -1, 1, 1])  # its two largest entries tie, with opposite signs


@pytest.mark.parametrize("width", [1, 3])
def test_band_reduction_keeps_the_spectrum(width):
    a = families.hermitian(np.random.default_rng(0), (2, 7), complex)
    band = families.banded(a, width)
    assert not np.triu(band, width + 1).any()
    checks.close(np.linalg.eigvalsh(band), np.linalg.eigvalsh(a))
