"""Graded matrices keep each eigenvalue to its own size, in any order of rows and on every route."""

import functools

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, effort, families, references


def solve_and_check(run, a, expected, b=None):
    matrices = (a,) if b is None else (a, b)
    w, v = run(anyeig.eigh, *matrices)
    checks.check_small_pairs(a, expected, w, v, b)
    checks.check_phase(v)
    # Around the CUDA kernel, only a call that may raise looks at the status.
    on_error = "raise" if anyeig.explain(run.target.array(a)).route == "cuda" else "nan"
    checks.check_small_pairs(a, expected, run(anyeig.eigvalsh, *matrices, on_error=on_error))


@functools.cache
def small_problems(dtype, has_b):
    rng = np.random.default_rng(0)
    stack = families.graded(rng, 5, dtype, definite=False)
    b = families.metric(rng, (5,), dtype) if has_b else None
    return [(a, references.precise_values(a, b), b) for a in (stack[2::2] if has_b else stack)]


@pytest.mark.sample
@pytest.mark.parametrize("has_b", [False, True])
def test_small_matrices(run, dtype, has_b):
    for problem in small_problems(dtype, has_b):
        solve_and_check(run, *problem)


@pytest.mark.parametrize("n", [20, 200])
def test_larger_matrices(run, dtype, rng, n):
    if n == 200 and (run.in_batch or dtype.kind == "c") and not effort.is_long():
        pytest.skip("left to the long run")
    stack = families.graded(rng, n, dtype)
    for a in stack if effort.is_long() else stack[[6] if n == 200 else [3, 6]]:
        solve_and_check(run, a, references.definite_values(a))


@pytest.mark.parametrize("has_b", [False, True])
def test_padding(run, dtype, has_b):
    a, expected, b = small_problems(dtype, has_b)[-2]
    mask = np.arange(7) % 4 != 1
    padded = np.full((1 + has_b, 7, 7), np.nan, dtype)
    padded[:, np.outer(mask, mask)] = np.reshape([a, b][: 1 + has_b], (-1, 25))
    w, v = run(anyeig.eigh, *padded, mask=mask)
    checks.check_small_pairs(a, expected, w[:5], v[mask, :5], b)
    assert not w[5:].any()
    assert np.array_equal(v[:, 5:], np.eye(7)[:, ~mask])


def test_a_batch_of_many_graded_matrices_of_several_sizes(target, dtype, rng):
    kinds = [*families.graded(rng, 5, dtype), families.metric(rng, (5,), dtype)]
    problems = [(a, size) for a in kinds for size in (2, 4, 5)]
    expected = [np.pad(references.definite_values(a[:n, :n]), (0, 5 - n)) for a, n in problems]
    chosen = rng.integers(len(problems), size=1000 if target.has_kernel else 30)
    a, sizes, expected = (np.array(x)[chosen] for x in (*zip(*problems, strict=True), expected))
    w = target.call(anyeig.eigvalsh, a, mask=np.arange(5) < sizes[:, None])
    checks.check_small_pairs(a, expected, w)


def test_the_grading_may_be_in_b(run, double, rng):
    a, b = families.metric(rng, (5,), double), families.graded(rng, 5, double)[2]
    expected = references.precise_values(a, b)
    checks.check_small_pairs(a, expected, run(anyeig.eigvalsh, a, b))


@pytest.mark.parametrize("name", ["breast_cancer", "wine"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_covariances_in_mixed_units(run, name, dtype):
    data = getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")().data
    a = np.cov(data.T).astype(dtype)
    expected = references.definite_values(a)
    for ordered in a, a[::-1, ::-1]:
        solve_and_check(run, ordered, expected)
    checks.close(np.trace(run(anyeig.logm, a)), np.log(expected).sum(), 1e-3, scale=1)


@pytest.mark.parametrize("has_b", [False, True])
@pytest.mark.parametrize("n", [12, 20])
def test_graded_and_singular_at_once(target, dtype, rng, n, has_b):
    """Laplacians of scattered points, and covariances of low rank, have values of pure noise."""
    count = 60 if target.has_kernel else 6
    x = 30 * rng.standard_normal((count, n, 1, 3))
    weights = np.exp(-np.sum((x - x.swapaxes(1, 2)) ** 2, axis=-1) / 1000) ** 30 * (1 - np.eye(n))
    laplacians = weights.sum(axis=-1)[..., None] * np.eye(n) - weights
    y = families.normal(rng, (count, n, n // 3), dtype) * 10 ** rng.uniform(-8, 0, (count, n, 1))
    a = families.hermitian_part(np.concatenate([laplacians, y @ families.adjoint(y)]))
    a = (a / np.abs(a).max(axis=(-2, -1), keepdims=True)).astype(dtype)
    b = families.metric(rng, (n,), dtype) if has_b else None
    checks.check_eigenpairs(a, *target.call(anyeig.eigh, a, b), b)
