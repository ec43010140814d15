"""Check the matrix of one round, in any of its three forms."""

import math

from anyeig._base.backend import Array, products
from anyeig._base.errors import LinAlgError
from anyeig._base.inputs import as_operands
from anyeig._krylov.operators import Coordinates
from anyeig._krylov.vetting import is_asymmetric
from anyeig.online._running_sum import RunningSum
from anyeig.online._space import Space


def as_term(space: Space, a: Array, n: int, scale: float) -> RunningSum:
    """Return the Hermitian part of a/scale, in memory of its own."""
    sparse = products().recognise(a)
    is_sparse = isinstance(sparse, Coordinates)
    entries = sparse.values if is_sparse else a
    x = space.backend.detach(space.accept("a_t", entries))
    _check_shape(sparse if is_sparse else x, [(n, n)] if is_sparse else [(n, n), (n,)])
    is_vector = x.ndim == 1 and not is_sparse
    x = x / (math.sqrt(scale) if is_vector else scale)
    space.checked_squared_norm("a_t", x)
    if is_vector:
        return RunningSum.of(space, n, vectors=x[:, None])
    parts = {"sparse": sparse._replace(values=x)} if is_sparse else {"dense": x}
    stored = RunningSum.of(space, n, **parts).stored
    if is_asymmetric(stored, as_operands(a_t=entries).input_eps):
        raise LinAlgError(
            "a_t is not symmetric (not Hermitian). Fill both triangles, or pass (A + Aᴴ)/2.",
            cause="not Hermitian",
        )
    return RunningSum(stored.symmetrized(), None)


def _check_shape(a: Array, allowed: list[tuple[int, ...]]) -> None:
    if tuple(a.shape) not in allowed:
        shapes = " or ".join(map(str, allowed))
        raise ValueError(f"a_t must have shape {shapes}; got {tuple(a.shape)}")
