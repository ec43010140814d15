"""Masks and `pack`: real pairs equal the unpadded solve, and ghosts come last."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, families, routes, solver


@pytest.mark.parametrize("n", [5, 1, 2, 20])
def test_lapack_families_with_padding(target, dtype, n):
    solver.check_padding(anyeig.eigh, target, dtype, [n])


@pytest.mark.parametrize("mask", ["111100", "001111", "101010", "000100", "000000", "111111"])
def test_padding_anywhere_is_never_read(run, dtype, scheme, rng, mask):
    mask = np.array([digit == "1" for digit in mask])
    real, size = np.ix_(mask, mask), mask.sum()
    a, b = np.full((2, 6, 6), np.nan, dtype)
    a[real], b[real] = families.pencil(rng, np.arange(size) - 1.0, dtype)
    w, v = run(anyeig.eigh, a, b, mask=mask, scheme=scheme)
    checks.check_padded(a, mask, w, v, b)
    plain = run.target.call(anyeig.eigh, a[real], b[real], scheme=scheme)
    checks.close(w[:size], plain.eigenvalues)
    checks.close(v[mask, :size], plain.eigenvectors)
    checks.close(run(anyeig.eigvalsh, a, b, mask=mask, scheme=scheme), w)


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("generalised", [False, True])
def test_a_large_ragged_batch(target, dtype, rng, scattered, generalised):
    a, b = families.lapack_generalised(13, dtype, 250)
    mask = np.arange(13) < rng.integers(0, 14, (250, 1))
    mask = rng.permuted(mask, axis=-1) if scattered else mask
    a, b = families.pad(a, mask, 7.0), families.pad(b, mask) if generalised else None
    routes.check_route(target, a, b, kernel=True)
    w, v = target.call(anyeig.eigh, a, b, mask=mask)
    checks.check_padded(a, mask, w, v, b, label="ragged")
    checks.check_phase(v)


def test_without_a_mask_a_zero_row_is_real(run):
    checks.close(run(anyeig.eigvalsh, np.diag([-1.0, 2, 0])), [-1, 0, 2])


def test_pack(target, dtype, rng):
    matrices = [families.hermitian(rng, (2, n), dtype) for n in (2, 4, 0, 1)]
    stack, mask = target.call(anyeig.pack, map(target.array, matrices))
    assert (stack.dtype, mask.dtype) == (dtype, bool)
    for x, padded, rows in zip(matrices, stack, mask, strict=True):
        room = (0, 4 - x.shape[-1])
        np.testing.assert_array_equal(padded, np.pad(x, [(0, 0), room, room]))
        np.testing.assert_array_equal(rows, np.pad(np.ones(x.shape[:-1], bool), [(0, 0), room]))


@pytest.mark.parametrize(
    ("shapes", "match"),
    [([], "at least one"), ([(2, 2), (2, 3)], r"matrices\[1\]"), ([(2, 2), (3, 2, 2)], "leading")],
)
def test_pack_rejects(target, shapes, match):
    with pytest.raises(ValueError, match=match):
        anyeig.pack([target.array(np.ones(shape)) for shape in shapes])
