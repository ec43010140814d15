"""Seeded property tests over shapes, dtypes, strides, masks and scales."""

from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import anyeig
from anyeig_conformance import checks, effort, families

seeded = settings(
    max_examples=effort.examples(),
    derandomize=True,
    database=None,
    deadline=None,
    # The fixtures hold no state.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

SPECTRA = {
    "spread": lambda rng, shape: np.arange(shape[-1]) + rng.uniform(0.8, 1.2, shape),
    "random": lambda rng, shape: rng.standard_normal(shape),
    "ties": lambda rng, shape: rng.integers(-1, 2, shape),
    "near ties": lambda rng, shape: 1 + 10 ** rng.uniform(-17, -3, shape),
    "graded": lambda rng, shape: rng.choice([-1, 1], shape) * 10 ** rng.uniform(-20, 0, shape),
}


class Case(NamedTuple):
    """A description of a problem, short enough to read in a report of failure."""

    seed: int
    batch: tuple[int, ...]
    n: int
    dtype: str
    spectrum: str
    sparse: bool
    magnitude: float  # from −1 to 1, across most of the range of the dtype
    metric: str | None
    padding: str | None
    transposed: bool

    def build(self):
        """Return a, b and the mask."""
        rng, shape = np.random.default_rng(self.seed), (*self.batch, self.n)
        a = families.with_spectrum(rng, SPECTRA[self.spectrum](rng, shape), self.dtype)
        if self.sparse:
            a = a * (families.hermitian(rng, shape) > 0.7)
        a = a * float(np.finfo(self.dtype).max) ** (0.7 * self.magnitude)
        b = None
        if self.metric is not None:
            b = families.metric(rng, shape if self.metric == "each" else shape[-1:], self.dtype)
        mask = None
        if self.padding is not None:
            mask = np.arange(self.n) < rng.integers(0, self.n + 1, (*self.batch, 1))
            mask = rng.permuted(mask, axis=-1) if self.padding == "anywhere" else mask
        return a, b, mask

    def send(self, target, x):
        if x is None or not self.transposed:
            return target.array(x)
        return target.xp.matrix_transpose(target.array(np.swapaxes(x, -1, -2)))


def cases(**fixed):
    fields = {
        "seed": st.integers(0, 2**32),
        "batch": st.sampled_from([(67,), (), (3,), (5, 41), (2, 1, 3), (260,)]),
        "n": st.integers(1, 40 if effort.is_long() else 12),
        "dtype": st.sampled_from(["float64", "float32", "complex128", "complex64"]),
        "spectrum": st.sampled_from(list(SPECTRA)),
        "sparse": st.booleans(),
        "magnitude": st.floats(-1, 1),
        "metric": st.sampled_from([None, "each", "shared"]),
        "padding": st.sampled_from([None, "trailing", "anywhere"]),
        "transposed": st.booleans(),
    }
    return st.builds(Case, **fields | {name: st.just(value) for name, value in fixed.items()})


@seeded
@given(case=cases())
def test_every_solve_is_accurate(target, scheme, case):
    a, b, mask = case.build()
    operands = case.send(target, a), case.send(target, b)
    w, v = target.call(anyeig.eigh, *operands, mask=mask, scheme=scheme)
    checks.check_padded(a, True if mask is None else mask, w, v, b, label="random")
    checks.check_phase(v)


@seeded
@given(case=cases(spectrum="spread", sparse=False, metric=None))
def test_vectors_agree_with_numpy_and_do_not_depend_on_the_scale(target, case):
    a, _, mask = case.build()
    w, v = target.call(anyeig.eigh, case.send(target, a), mask=mask)
    unit = 2.0 ** int(np.log2(np.abs(a).max()))
    expected = anyeig.eigh(a / unit, mask=mask)
    checks.close(w / unit, expected.eigenvalues, axis=-1)
    # Padding can leave close eigenvalues, and an entry can lie on the threshold of the phase rule.
    gaps = np.abs(expected.eigenvalues[..., None, :] - expected.eigenvalues[..., None])
    gap = np.where(np.eye(case.n, dtype=bool), np.inf, gaps).min(axis=-1)[..., None, :]
    limit = checks.RATIO_LIMIT * case.n * checks.epsilon(w) / np.clip(gap, 1e-30, 1)
    moduli = np.abs(v) / np.abs(v).max(axis=-2, keepdims=True)
    is_clear = np.abs(moduli - checks.TIE_RATIO).min(axis=-2, keepdims=True) > 10 * limit
    checks.within("vector error", np.abs(v - expected.eigenvectors) * is_clear / limit, 1)


@seeded
@given(case=cases(metric=None))
def test_the_identity_function_has_the_identity_derivative(target, case):
    a, _, mask = case.build()
    real = np.ones(a.shape[:-1], bool) if mask is None else mask
    c = families.hermitian(np.random.default_rng(case.seed), a.shape[:-1], a.dtype)
    options = {"f": lambda w: w, "df": target.xp.ones_like, "mask": mask}
    found = target.call(anyeig.matrix_function_jvp, case.send(target, a), c, **options)
    for x, expected in zip(found, (a, c), strict=True):
        checks.close(x, families.pad(expected, real), axis=(-2, -1))


@seeded
@given(
    case=cases(magnitude=0.0),
    kt=st.sampled_from([0.0, 1e-3, 0.1]),
    filling=st.floats(0, 1, width=16),
)
def test_electrons_are_conserved(target, case, kt, filling):
    a, b, mask = case.build()
    electrons = np.array(2 * filling * (case.n if mask is None else mask.sum(axis=-1)))
    found = target.call(anyeig.density_matrix, a, b, n_electrons=electrons, kt=kt, mask=mask)
    overlap = np.eye(case.n) if b is None else b
    limit = checks.RATIO_LIMIT * case.n * checks.epsilon(a)
    for count in found.occupations.sum(axis=-1), np.sum(found.density * overlap.conj(), (-2, -1)):
        checks.close(count.real, np.broadcast_to(electrons, case.batch), limit, scale=2 * case.n)
    checks.within("occupation outside 0 to 2", np.abs(found.occupations - 1) - 1, limit)
