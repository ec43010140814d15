"""A large batch, which kernels serve, against its matrices alone, forward and backward."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import autodiff, checks, effort, families, routes

COUNT = 301
# Each dtype meets small and large orders, and each order meets padding and its absence.
DTYPES = ["float64", "float32", "complex128", "complex64"]
if effort.is_long():
    CASES = [(n, kind, masked) for n in range(2, 41) for kind in DTYPES for masked in (False, True)]
else:
    CASES = [
        (n, DTYPES[i % 4], i % 8 in (1, 3, 4, 6))
        for i, n in enumerate([3, 2, 5, 9, 40, 31, 13, 16])
    ]
every_case = pytest.mark.parametrize(("n", "dtype", "masked"), CASES)
# The first lanes, the ends of groups, and the last group, which is part full.
ALONE = range(COUNT) if effort.is_long() else [0, 1, 2, 3, 15, 16, 101, COUNT - 1]


@pytest.fixture(autouse=True)
def _needs_kernel(target):
    if target.name.startswith("strict"):
        pytest.skip("no kernel")


def problems(rng, n, dtype, masked, ties):
    """Return (a, b, c, mask). With `ties`, three matrices in four have some, exact or near."""
    values = np.tile(np.linspace(1, 3, n), (COUNT, 1))
    if ties:
        values[1::4, -1] = values[1::4, -2]
        values[2::4, 1:] = 3
        values[3::4, -1] = values[3::4, -2] + np.geomspace(1e-15, 1e-2, len(values[3::4]))
    mask = np.ones((COUNT, n), bool)
    if masked:
        mask = np.arange(n) < rng.integers(2, n + 1, (COUNT, 1))
        mask[::2] = rng.permuted(mask[::2], axis=-1)
    a, b = np.zeros((2, COUNT, n, n), dtype)
    for size in np.unique(mask.sum(axis=-1)):
        chosen = mask.sum(axis=-1) == size
        real = chosen[:, None, None] & mask[:, :, None] & mask[:, None, :]
        spectra = np.concatenate([values[chosen, :1] / 2, values[chosen, n - size + 1 :]], axis=-1)
        a[real], b[real] = (x.ravel() for x in families.pencil(rng, spectra, dtype))
    return a, b, families.normal(rng, a.shape, dtype), mask if masked else None


def compare(target, function, arrays, name, least=0.0):
    """Check that `function(*arrays)` gives each matrix what it gives it alone."""
    routes.check_route(target, arrays[0], kernel=True)
    together = function(*arrays)
    alone = [function(*(None if x is None else x[i] for x in arrays)) for i in ALONE]
    for found, expected in zip(together, zip(*alone, strict=True), strict=True):
        assert np.isfinite(found).all()
        assert found.dtype == expected[0].dtype
        found, expected = (x.reshape(len(ALONE), -1) for x in (found[ALONE], np.stack(expected)))
        # Two roundings differ by eps over the gap, and the gaps here are about 1/n.
        limit = checks.RATIO_LIMIT * max(arrays[0].shape[-1], 5) ** 2 * checks.epsilon(found)
        scale = np.maximum(np.abs(expected).max(axis=-1, keepdims=True), 1)
        checks.close(found, expected, max(limit, least), scale=scale, name=name)


@every_case
def test_eigh_by_hand(target, rng, n, dtype, masked):
    # The explicit factors are wide enough to change the result.
    broadening, factor = [
        ("cond", None),
        ("lorn", None),
        (None, None),
        ("cond", 0.7),
        ("lorn", 0.1),
    ][n % 5]

    def everything(a, b, c, mask):
        a, b, c, mask = map(target.array, (a, b, c, mask))
        options = {"mask": mask, "broadening": broadening, "factor": factor}
        result, pullback = anyeig.eigh_vjp(a, b, **options)
        w_bar = target.xp.real(c[..., 0])
        found = *result, *pullback(w_bar, c), *pullback(w_bar, None), *pullback(None, c)
        return [target.numpy(x) for x in (*found, *anyeig.eigh_jvp(a, c, b, c, **options)[1])]

    compare(target, everything, problems(rng, n, dtype, masked, ties=False), "eigh rule")


@every_case
def test_matrix_functions_by_hand(target, rng, n, dtype, masked):
    def everything(a, b, c, mask):
        result, pullback = anyeig.matrix_function_vjp(
            target.array(a), anyeig.logm, mask=target.array(mask)
        )
        density = target.call(anyeig.density_matrix, a, b, n_electrons=2.5, kt=0.2, mask=mask)
        return [target.numpy(result), target.call(pullback, c), *density]

    arrays = problems(rng, n, dtype, masked, ties=True)
    compare(target, everything, arrays, "matrix functions")


def upper_projector(xp, a, b, mask):
    v = anyeig.eigh(a, b, mask=mask).eigenvectors[..., 1:]
    return v @ xp.matrix_transpose(xp.conj(v))


def densities(xp, a, b, mask):
    result = anyeig.density_matrix(a, b, n_electrons=2.5, kt=0.2, mask=mask)
    scalars = result.band_energy + result.entropy + result.fermi_level
    return result.density + result.energy_weighted_density + scalars[..., None, None]


LOSSES = {
    "eigh": upper_projector,
    "standard": lambda xp, a, b, mask: (
        upper_projector(xp, b, None, mask) + anyeig.eigvalsh(a, mask=mask)[..., :1, None]
    ),
    "functions": lambda xp, a, b, mask: anyeig.logm(a, mask=mask) + anyeig.sqrtm(b, mask=mask),
    "projector": lambda xp, a, b, mask: anyeig.projector(a, 1, b=b, mask=mask),
    "density": densities,
}


@every_case
@pytest.mark.parametrize("name", LOSSES)
def test_backward(target, rng, n, dtype, masked, name):
    autodiff.transforms(target)

    def everything(a, b, c, mask):
        def loss(a, b):
            return autodiff.inner(target, c, LOSSES[name](target.xp, a, b, target.array(mask)))

        return autodiff.gradients(target, loss, a, b)

    a, b, c, mask = problems(rng, n, dtype, masked, ties=name != "eigh" or n < 6)
    if name == "standard":  # the lowest vector of b is too close to the next
        b = families.with_spectrum(rng, np.tile(np.minimum(np.arange(n), 1), (COUNT, 1)), dtype)
    # `eigh` sets ties apart, in an order that rounding decides. This is its promise there.
    least = 1e-8 if name in ("eigh", "standard") else 0.0
    compare(target, everything, (a, b, c, mask), "gradient", least)


def test_a_shared_b_gets_the_sum_of_its_gradients(target, dtype, rng):
    a, b, c, _ = problems(rng, 4, dtype, masked=False, ties=False)
    for function in upper_projector, densities:

        def loss(a, b, function=function):
            return autodiff.inner(target, c, function(target.xp, a, b, None))

        shared = autodiff.gradients(target, loss, a, b[0])
        a_bar, b_bar = autodiff.gradients(target, loss, a, np.broadcast_to(b[0], b.shape))
        checks.close(shared[0], a_bar, 1000 * checks.epsilon(a))
        checks.close(shared[1], b_bar.sum(axis=0), 1000 * checks.epsilon(a))


def test_large_matrices_a_few_at_a_time(target, rng):
    """Past the kernel's orders, products with the vectors go through the batch in chunks."""
    a, c = families.separated(rng, (2, 5, 170)), families.normal(rng, (170, 170))
    b, mask = families.metric(rng, (170,)), np.arange(170) < 170 - np.arange(5)[:, None]

    def everything(a, mask, b, c):
        (w, v), pullback = anyeig.eigh_vjp(a, b, mask=mask, factor=1e-9)
        function, pull_function = anyeig.matrix_function_vjp(a / 170, anyeig.expm, mask=mask)
        return pullback(w, v @ c)[0], function, pull_function(c)

    together = target.call(everything, a, mask, b, c)
    for i, j in (0, 0), (1, 4):
        alone = target.call(everything, a[i, j], mask[j], b, c)
        for found, expected in zip(together, alone, strict=True):
            checks.close(found[i, j], expected, checks.RATIO_LIMIT * 170**2 * checks.epsilon(a))
