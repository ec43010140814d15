"""Every backend against NumPy, on fixed cases: values, vectors, gradients, dtypes and errors."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, families, targets


def gradient(a, b, **options):
    (w, v), pullback = anyeig.eigh_vjp(a, b, **options)
    return pullback(w, a @ v)


CALLS = {
    "generalised": lambda a, b, mask: anyeig.eigh(a, b, mask=mask),
    "standard": lambda a, b, mask: anyeig.eigh(a),
    "eighb": lambda a, b, mask: anyeig.eighb(a, b, "lowd"),
    "vjp": lambda a, b, mask: gradient(a, b, mask=mask),
    "jvp": lambda a, b, mask: anyeig.eigh_jvp(a, b, b, a, mask=mask)[1],
    "functions": lambda a, b, mask: (anyeig.expm(a), anyeig.invsqrtm(b, mask=mask)),
    "density": lambda a, b, mask: anyeig.density_matrix(a, b, n_electrons=3, kt=0.1, mask=mask),
}


@pytest.fixture
def peer(target):
    """NumPy, which is itself compared with the portable code on array_api_strict."""
    return targets.load("strict" if target.name == "numpy" else "numpy")


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("count", [3, 70])
def test_results(target, peer, dtype, rng, call, count):
    n = 6
    a, b = families.separated(rng, (count, n), dtype), families.metric(rng, (count, n), dtype)
    # Mirror symmetry makes entries tie in modulus, so that rounding could choose the sign.
    a[0], b[0] = families.second_difference(n), np.eye(n) + families.second_difference(n) / 9
    mask = np.tile(np.arange(n) != 2, (count, 1))
    mask[0] = True
    for found, expected in zip(
        target.call(call, a, b, mask), peer.call(call, a, b, mask), strict=True
    ):
        assert found.dtype == expected.dtype
        checks.close(found, expected, checks.RATIO_LIMIT * n**2 * checks.epsilon(found))


@pytest.mark.parametrize(
    "b", [-np.eye(2), np.tril(np.ones((2, 2))), np.full((2, 2), np.nan), np.eye(3)]
)
def test_errors(target, peer, b):
    seen = []
    for backend in target, peer:
        with pytest.raises(ValueError, match=r"^b") as caught:
            backend.call(anyeig.eigh, np.eye(2), np.stack([np.eye(len(b)), b]))
        seen.append((caught.type, str(caught.value)))
    assert seen[0] == seen[1]
