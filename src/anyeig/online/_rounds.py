"""Check the matrix of one round, in any of its three forms."""

import math

from anyeig._backend import Array
from anyeig._checks import asymmetry_tolerance, clean, rounding_noise
from anyeig._errors import OK, LinAlgError
from anyeig._inputs import as_operands
from anyeig.online import _sparse as sparse
from anyeig.online._running_sum import RunningSum
from anyeig.online._space import Space


def as_term(space: Space, a: Array, n: int, scale: float) -> RunningSum:
    """Return the Hermitian part of a/scale, in memory of its own."""
    if sparse.is_sparse(a):
        _check_shape(a, [(n, n)])
        return RunningSum(sparse=_sparse_term(space, a, scale))
    x = space.backend.detach(space.accept("a_t", a))
    _check_shape(x, [(n, n), (n,)])
    x = x / (scale if x.ndim == 2 else math.sqrt(scale))
    space.checked_squared_norm("a_t", x)
    if x.ndim == 1:
        return RunningSum(vectors=x[:, None])
    hermitian, status = clean(space.backend, x, None, _tolerance(a))
    if int(status) != OK:
        raise _not_hermitian()
    return RunningSum(dense=hermitian)


def _sparse_term(space: Space, a: Array, scale: float) -> Array:
    xp = space.xp
    a, entries = sparse.with_entries(a)
    scaled = space.backend.detach(space.accept("a_t", entries)) / scale
    size = space.checked_squared_norm("a_t", scaled)
    a = sparse.astype(space.backend.detach(a), space.dtype) * (1 / scale)
    skew = a.T.conj() - a
    # Each row is judged by its own size, so that grading hides nothing.
    ones = xp.abs(space.zeros(a.shape[0], 1)) + 1
    noise = rounding_noise(float(space.limits.eps)) * math.sqrt(size)
    if xp.any(abs(skew) @ ones > _tolerance(entries) * (abs(a) @ ones) + noise):
        raise _not_hermitian()
    return a + skew * 0.5


def _tolerance(given: Array) -> float:
    return asymmetry_tolerance(as_operands(a_t=given).input_eps, symmetrize=False) or 0.0


def _check_shape(a: Array, allowed: list[tuple[int, ...]]) -> None:
    if tuple(a.shape) not in allowed:
        shapes = " or ".join(map(str, allowed))
        raise ValueError(f"a_t must have shape {shapes}; got {tuple(a.shape)}")


def _not_hermitian() -> LinAlgError:
    return LinAlgError(
        "a_t is not symmetric (not Hermitian). Fill both triangles, or pass its Hermitian part.",
        cause="not Hermitian",
    )
