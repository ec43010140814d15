"""Test matrices, as NumPy arrays: LAPACK's families, and a few with known answers."""

import functools
import math

import numpy as np

C = np.array([[1.0, 2, 3], [2, -1, 1], [3, 1, 2]])
GAPS = (0, *np.logspace(-15, 0, 16))


def adjoint(x):
    return np.conj(np.swapaxes(x, -1, -2))


def hermitian_part(x):
    return x / 2 + adjoint(x) / 2


def normal(rng, shape, dtype=np.float64):
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def hermitian(rng, shape, dtype=np.float64):
    """Return random Hermitian matrices. `shape` is that of their eigenvalues."""
    return hermitian_part(normal(rng, (*shape, shape[-1]), dtype))


def with_spectrum(rng, values, dtype=np.float64):
    """Return Hermitian matrices with these eigenvalues, of shape (..., n), and random vectors."""
    values = np.asarray(values, float)
    shape = (*values.shape, values.shape[-1])
    q = np.linalg.qr(normal(rng, shape, np.promote_types(dtype, float)))[0]
    return hermitian_part((q * values[..., None, :]) @ adjoint(q)).astype(dtype)


def separated(rng, shape, dtype=np.float64):
    """Return positive definite matrices whose eigenvalues are near 1, 2, … n."""
    return with_spectrum(rng, np.arange(1, shape[-1] + 1) + rng.uniform(-0.2, 0.2, shape), dtype)


def metric(rng, shape, dtype=np.float64):
    """Return positive definite matrices of norm 1 and condition 10."""
    return with_spectrum(rng, np.broadcast_to(np.geomspace(1, 0.1, shape[-1]), shape), dtype)


def pencil(rng, values, dtype=np.float64):
    """Return (a, b) with these generalised eigenvalues."""
    wide = np.promote_types(dtype, float)
    b = metric(rng, np.shape(values), wide)
    lower = np.linalg.cholesky(b)
    a = hermitian_part(lower @ with_spectrum(rng, values, wide) @ adjoint(lower))
    return a.astype(dtype), b.astype(dtype)


def smooth_pencil(rng, shape, dtype=np.float64):
    """Return (a, b) so near diagonal that a small step never changes the sign of a vector."""
    n = shape[-1]
    a, b = hermitian(rng, (2, *shape), dtype) / (4 * n)
    return (np.diag(np.arange(n) - 1.5) + 2 * a).astype(dtype), (np.eye(n) + b).astype(dtype)


def graded(rng, n, dtype=np.float64, definite=True):
    """Return matrices D H D, whose diagonals span 24 decades, or 11 in single precision.

    H is dense or banded. D falls, rises, is shuffled, or has two units, shuffled too.
    """
    i, decades = np.arange(n), 11 if np.finfo(dtype).bits == 32 else 24
    signs = np.where(i % 2 | definite, 1, -1)
    cores = 0.5 ** abs(i - i[:, None]), tridiagonal(signs, np.full(n - 1, 0.4))
    steps = i / (n - 1)
    exponents = np.array([steps, steps[::-1], rng.permutation(steps), rng.permutation(i) % 2])
    d = 10 ** (-decades / 2 * exponents) * (np.exp(1j * i) if np.dtype(dtype).kind == "c" else 1)
    stack = np.concatenate([h * d[:, :, None] * d[:, None, :].conj() for h in cores])
    return hermitian_part(stack).astype(dtype)


def tridiagonal(diagonal, off_diagonal):
    return np.diag(diagonal) + np.diag(off_diagonal, 1) + np.diag(off_diagonal, -1)


def second_difference(n):
    """Return tridiag(−1, 2, −1), whose eigenvalues are 2 − 2 cos(kπ/(n + 1))."""
    return tridiagonal(np.full(n, 2.0), np.full(n - 1, -1.0))


def ring_laplacian(n):
    return 2 * np.eye(n) - np.roll(np.eye(n), 1, 0) - np.roll(np.eye(n), -1, 0)


def hilbert(n):
    return 1 / (np.arange(n)[:, None] + np.arange(n) + 1)


def pad(x, mask, fill=0.0):
    """Put `fill` in the rows and columns that are padding."""
    return np.where(mask[..., :, None] & mask[..., None, :], x, fill).astype(x.dtype)


def banded(a, width):
    """Reduce Hermitian matrices to a bandwidth of 1 or more, by reflections."""
    a, n = a.copy(), a.shape[-1]
    for j in range(n - width - 1):
        u = a[..., j : j + 1].copy()
        u[..., : j + width, :] = 0
        head = u[..., j + width, :]
        head += head / abs(head) * np.linalg.norm(u, axis=-2)
        u /= np.linalg.norm(u, axis=-2, keepdims=True)
        a -= 2 * u * (adjoint(u) @ a)
        a -= 2 * (a @ u) * adjoint(u)
    return hermitian_part(np.triu(np.tril(a, width), -width))


def _shared_types(rng, count, n, dtype):
    """Return LAPACK's types 1 to 15, and what the other types are built from."""
    info, wide = np.finfo(dtype), np.promote_types(dtype, float)
    ulp = float(info.eps)
    large = math.sqrt(info.max) * ulp / n
    small = math.sqrt(info.smallest_normal) * n / ulp
    spectra = [np.linspace(1, ulp, n), np.geomspace(1, ulp, n), np.where(np.arange(n), ulp, 1)]
    signed = [rng.choice([-1.0, 1.0], (count, n)) * values for values in spectra]
    diagonal = [values[..., None] * np.eye(n, dtype=wide) for values in signed]
    dense = [with_spectrum(rng, values, wide) for values in signed]
    entries = rng.uniform(-1, 1, (2, count, n, n))
    upper = np.triu(entries[0] + 1j * entries[1] if wide.kind == "c" else entries[0])
    uniform = hermitian_part(upper + adjoint(np.triu(upper, 1)))

    def scaled(x):
        return [large * x, small * x]

    types = [0 * uniform, 0 * uniform + np.eye(n), *diagonal, *scaled(diagonal[1])]
    types += [*dense, *scaled(dense[0]), uniform, *scaled(uniform)]
    return types, spectra, scaled


def _interleave(types, count, dtype):
    stack = np.stack(types, axis=1).astype(dtype)
    stack = stack.reshape(-1, *stack.shape[2:])[:count]
    stack.flags.writeable = False
    return stack


STANDARD_TYPES, GENERALISED_TYPES = 24, 21


@functools.lru_cache(maxsize=64)
def lapack_standard(n, dtype, count=STANDARD_TYPES, seed=0):
    """Return `count` matrices that cycle through xCHKST's 21 types and xDRVST's 3 banded ones.

    Neighbours in the stack are of different types, so easy and hard ones share a SIMD group.
    """
    rng, each = np.random.default_rng(seed), -(-count // STANDARD_TYPES)
    types, spectra, scaled = _shared_types(rng, each, n, dtype)
    positive = [with_spectrum(rng, np.tile(w, (each, 1)), types[0].dtype) for w in spectra]
    room = np.minimum(spectra[1][1:], spectra[1][:-1]) / 2
    dominant = [tridiagonal(spectra[1], room * rng.uniform(-1, 1, n - 1)) for _ in range(each)]
    band = banded(types[7], int(rng.integers(1, max(n, 2))))
    types += [*positive, *scaled(positive[0]), np.stack(dominant), band, *scaled(band)]
    return _interleave(types, count, dtype)


@functools.lru_cache(maxsize=64)
def lapack_generalised(n, dtype, count=GENERALISED_TYPES, seed=0):
    """Return `count` pairs, as stacks (a, b), that cycle through xDRVSG's 21 types."""
    rng, each = np.random.default_rng(seed), -(-count // GENERALISED_TYPES)
    a, _, _ = _shared_types(rng, each, n, dtype)
    b = list(metric(rng, (GENERALISED_TYPES, each, n), a[0].dtype))
    for a_width, b_width in (1, 1), (2, 1), (2, 2), (3, 1), (3, 2), (3, 3):
        b[len(a)] = banded(b[len(a)], b_width)
        a.append(banded(a[7], a_width))
    return _interleave(a, count, dtype), _interleave(b, count, dtype)
