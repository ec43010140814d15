"""LAPACK's test families and the public tridiagonal matrices, on every route."""

import functools

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, datasets, effort, families, routes, solver

# LAPACK's own orders, and odd ones on both sides of a vector's width.
ORDERS = [5, 1, 2, 3, 4, 7, 10, 16, 20, 33]
KERNEL_ORDERS = [*range(1, 66), 97, 128, 160, 224] if effort.is_long() else [*ORDERS, 65]


def a_few_at_a_time(target, **options):
    def solve(*stacks):
        parts = [[x[i : i + 3, ...] for x in stacks] for i in range(0, stacks[0].shape[0], 3)]
        assert not target.has_kernel or anyeig.explain(*parts[0]).route != "kernel"
        results = [anyeig.eigh(*part, **options) for part in parts]
        return tuple(target.xp.concat(x) for x in zip(*results, strict=True))

    return solve if target.has_kernel else functools.partial(anyeig.eigh, **options)


def needs_kernel(target):
    if target.name.startswith("strict"):
        pytest.skip("no kernel")


@pytest.mark.parametrize("n", ORDERS)
def test_standard_on_the_library(target, dtype, n):
    solver.check_standard(a_few_at_a_time(target), target, dtype, [n])


@pytest.mark.parametrize("n", [5, 1, 2, 3, 10, 16])
def test_generalised_on_the_library(target, dtype, scheme, n):
    solver.check_generalised(a_few_at_a_time(target, scheme=scheme), target, dtype, [n])


@pytest.mark.parametrize("n", KERNEL_ORDERS)
def test_standard_on_the_kernel(target, dtype, n):
    needs_kernel(target)
    a = families.lapack_standard(n, dtype, max(routes.kernel_count(n), families.STANDARD_TYPES))
    routes.check_route(target, a, kernel=True)
    w, v = target.call(anyeig.eigh, a)
    checks.check_eigenpairs(a, w, v, label="kernel standard")
    checks.check_phase(v)
    checks.close(target.call(anyeig.eigvalsh, a), w, axis=-1)


@pytest.mark.parametrize("n", KERNEL_ORDERS)
def test_generalised_on_the_kernel(target, dtype, scheme, n):
    needs_kernel(target)
    count = max(routes.kernel_count(n), families.GENERALISED_TYPES)
    a, b = families.lapack_generalised(n, dtype, count)
    routes.check_route(target, a, b, kernel=True)
    w, v = target.call(anyeig.eigh, a, b, scheme=scheme)
    checks.check_eigenpairs(a, w, v, b, label="kernel generalised")
    checks.check_phase(v)
    checks.close(target.call(anyeig.eigvalsh, a, b, scheme=scheme), w, axis=-1)


def test_values_without_vectors(target, dtype):
    a = families.lapack_standard(20, dtype)
    w = target.call(anyeig.eigh, a).eigenvalues
    # LAPACK's ratio for this has no factor of n, and its threshold is 50.
    checks.close(target.call(anyeig.eigvalsh, a), w, 50 * checks.epsilon(w), axis=-1)


def test_one_large_matrix(target, dtype, rng):
    a, b = families.hermitian(rng, (170,), dtype), families.metric(rng, (170,), dtype)
    checks.check_eigenpairs(a, *target.call(anyeig.eigh, a), label="standard")
    checks.check_eigenpairs(a, *target.call(anyeig.eigh, a, b), b, label="generalised")


@pytest.mark.parametrize("n", [192, 257, 521] if effort.is_long() else [193])
def test_families_of_large_matrices(target, dtype, n):
    """These orders are solved by divide and conquer: in a batch, and one on all the cores."""
    needs_kernel(target)
    for matrices in [families.lapack_standard(n, dtype)], families.lapack_generalised(n, dtype):
        for index in slice(None), -1:
            a, *b = (x[index] for x in matrices)
            routes.check_route(target, a, kernel=False)
            w, v = target.call(anyeig.eigh, a, *b)
            checks.check_eigenpairs(a, w, v, *b, label="large")
            checks.check_phase(v)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("glue", [0, 1e-14, 1e-7, 1e-3, 1])
def test_glued_wilkinson_matrices(target, dtype, glue):
    diagonal, off_diagonal = np.abs(np.arange(-10.0, 11)), [1] * 20 + [glue]
    a = families.tridiagonal(np.tile(diagonal, 11), np.tile(off_diagonal, 11)[:-1]).astype(dtype)
    checks.check_eigenpairs(a, *target.call(anyeig.eigh, a), label="tridiagonal")


@pytest.mark.parametrize(("dtype", "large"), [("float64", 1e16), ("float32", 1e7)])
@pytest.mark.parametrize("place", [0, 77, 200])
def test_a_large_decoupled_entry_costs_the_others_no_digits(target, dtype, large, place):
    needs_kernel(target)
    a = families.second_difference(201)
    a[place, :] = a[:, place] = 0
    a[place, place] = large
    w = target.call(anyeig.eigh, a.astype(dtype)).eigenvalues
    rest = np.delete(np.delete(a, place, 0), place, 1)
    checks.close(w[:-1], np.linalg.eigvalsh(rest))


def test_scalars_that_share_a_metric(target, dtype, scheme, rng):
    a = families.hermitian(rng, (routes.kernel_count(1), 1), dtype)
    w = target.call(anyeig.eigvalsh, a, np.full((1, 1), 4, dtype), scheme=scheme)
    checks.close(w, a[:, 0].real / 4, axis=-1)


def tridiagonals(dtype, largest):
    for entry in datasets.entries("matrices/tridiagonal.npz").values():
        if len(entry["d"]) <= largest:
            a = families.tridiagonal(entry["d"], entry["e"])
            # Some lie outside the range of float32.
            yield a if dtype == "float64" else (a / np.abs(a).max()).astype(dtype)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_tridiagonal_collection_on_the_library(target, dtype):
    for a in tridiagonals(dtype, np.inf if effort.is_long() else 340):
        checks.check_eigenpairs(a, *target.call(anyeig.eigh, a), label="tridiagonal")


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_tridiagonal_collection_on_the_kernel(target, dtype, rng):
    needs_kernel(target)
    for a in tridiagonals(dtype, 160):
        lanes = [a, np.eye(len(a)), a[::-1, ::-1], families.hermitian(rng, a.shape[:1]), -a]
        stack = np.resize(np.array(lanes, dtype), (routes.kernel_count(len(a)), *a.shape))
        routes.check_route(target, stack, kernel=True)
        w, v = target.call(anyeig.eigh, stack)
        checks.check_eigenpairs(stack[:5], w[:5], v[:5], label="kernel tridiagonal")
