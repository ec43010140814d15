"""The interface of TBMaLT and tad-mctc, which finds the padding itself."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, families, references


@pytest.mark.parametrize(
    ("a", "b", "mask", "values"),
    [
        (np.diag([-1, 2, 0]), None, [1, 1, 0], [-1, 2, 0]),
        (np.diag([0, 1, 2]), None, [1, 1, 1], [0, 1, 2]),
        (np.diag([-1, 0, 2, 0]), None, [1, 1, 1, 0], [-1, 0, 2, 0]),
        (np.zeros((2, 2)), None, [0, 0], [0, 0]),
        ([[2, 0, 1], [0, 0, 0], [1, 0, 2]], np.diag([1, 0, 1]), [1, 0, 1], [1, 3, 0]),
        (np.diag([-1, 2, 0]), np.eye(3), [1, 1, 0], [-1, 2, 0]),
        (np.diag([-1, 2, 0]), np.diag([1, 1, 2]), [1, 1, 1], [-1, 0, 2]),
        (np.diag([-1, 0, 2]), np.eye(3), [1, 1, 1], [-1, 0, 2]),
        (np.diag([-1, 2, 0, 0]), np.diag([1, 1, 1, 0]), [1, 1, 0, 0], [-1, 2, 0, 0]),
    ],
)
@pytest.mark.sample
def test_which_rows_are_padding(run, double, a, b, mask, values):
    a, b = np.array(a, double), None if b is None else np.array(b, double)
    w, v = run(anyeig.eighb, a, b)
    checks.close(w, values)
    checks.check_padded(a, np.array(mask, bool), w, v, b)


@pytest.mark.parametrize("aux", [True, False])
def test_no_real_vector_has_weight_on_padding(run, dtype, aux):
    a = np.pad(families.ring_laplacian(14), (0, 2)).astype(dtype)
    checks.check_padded(a, np.arange(16) < 14, *run(anyeig.eighb, a, aux=aux))


def test_is_posdef(run, scheme):
    a, b = np.diag([1.0, 0]), np.array([[1, 0.5], [0.5, 1]])
    checks.close(run(anyeig.eighb, a, b, scheme, is_posdef=True)[0], [0, 4 / 3])
    run.fails("not positive definite", "^b", anyeig.eighb, a, a, scheme, is_posdef=True)


def ragged(rng, dtype, count):
    """Return indefinite problems on two batch axes, zero-padded, and their mask."""
    a, b = families.pencil(rng, np.tile([-3, -2, -1, 1, 2], (2, count, 1)), dtype)
    mask = np.arange(5) < np.resize([3, 5, 1, 4], (2, count, 1))
    return families.pad(a, mask), families.pad(b, mask), mask


@pytest.mark.parametrize("count", [2, 70])
@pytest.mark.parametrize("aux", [True, False])
def test_real_pairs_do_not_depend_on_the_options(target, double, scheme, rng, count, aux):
    a, b, mask = ragged(rng, double, count)
    w, v = target.call(anyeig.eighb, a, b, scheme, aux=aux)
    checks.check_padded(a, mask, w, v, b)
    all_w, all_v = target.call(anyeig.eighb, a, b, scheme, sort_out=False, aux=aux)
    assert np.all(np.diff(all_w) >= 0)
    is_ghost = np.any(all_v * ~mask[..., None], axis=-2)
    np.testing.assert_array_equal(all_w[~is_ghost], w[mask])
    np.testing.assert_array_equal(
        np.swapaxes(all_v, -1, -2)[~is_ghost], np.swapaxes(v, -1, -2)[mask]
    )
    if aux:
        top = np.where(mask, w, -np.inf).max(axis=-1, keepdims=True)
        assert np.all((all_w > top) == ~mask)
    else:
        assert not all_w[is_ghost].any()


@pytest.mark.parametrize("count", [2, 70])
@pytest.mark.parametrize("fill", [0, 1], ids=["zeros", "identity"])
def test_other_ways_to_give_b(target, double, scheme, rng, count, fill):
    a, b, mask = ragged(rng, double, count)
    ghosts = np.eye(5) * ~mask[..., None]
    if scheme == "chol":
        l_inv = np.tril(np.linalg.inv(np.linalg.cholesky(b + ghosts)))
    else:
        l_inv = references.function(b + ghosts, lambda w: w**-0.5)
    l_inv, b = families.pad(l_inv, mask) + fill * ghosts, b + fill * ghosts
    metric = anyeig.factorize(target.array(b), mask=None if fill else target.array(mask))
    for options in {"l_inv": l_inv}, {"b": b, "direct_inv": True}, {"b": metric}:
        checks.check_padded(a, mask, *target.call(anyeig.eighb, a, scheme=scheme, **options), b)


@pytest.mark.parametrize("method", ["cond", "lorn", "none", None])
def test_broadening_leaves_the_values_alone(target, method):
    for factor in None, 1e-2, np.array(1e-2):
        result = target.call(anyeig.eighb, families.C, None, "chol", method, factor)
        checks.check_eigenpairs(families.C, *result)


@pytest.mark.parametrize(
    "options", [{"scheme": "qr"}, {"broadening_method": "x"}, {"b": np.eye(3), "l_inv": np.eye(3)}]
)
def test_bad_options(target, options):
    with pytest.raises(ValueError, match=r"must be one of|not both"):
        target.call(anyeig.eighb, families.C, **options)
