"""Linear algebra on stacks of small matrices: blocks, solves, and sums of powers."""

from typing import Any

from anyeig._base.backend import Array, Backend, device
from anyeig._base.inputs import batch_shape
from anyeig._base.matrix import (
    diagonal,
    epsilon,
    from_basis,
    hermitian_part,
    identity,
    recompose,
    select,
)


def eye(xp: Any, like: Array, rows: int, columns: int | None = None, k: int = 0) -> Array:
    """Return ones on the `k`-th diagonal. As a factor, it picks out a block or pads one."""
    return xp.eye(rows, columns or rows, k=k, dtype=like.dtype, device=device(like))


def zeros(xp: Any, like: Array, *shape: int) -> Array:
    return xp.zeros(shape, dtype=like.dtype, device=device(like))


def transposed(xp: Any, x: Array) -> Array:
    return xp.matrix_transpose(x)


def sandwich(xp: Any, outside: Array | None, inside: Array) -> Array:
    """Return `outside` `inside` `outside`ᵀ. None stands for the identity."""
    return inside if outside is None else from_basis(xp, outside, inside)


def gram(xp: Any, x: Array, y: Array | None = None) -> Array:
    """Return Xᵀ Y, or Xᵀ X."""
    return transposed(xp, x) @ (x if y is None else y)


def pad(xp: Any, x: Array, before: int, after: int) -> Array:
    """Surround square matrices with rows and columns of zeros."""
    n = x.shape[-1]
    return sandwich(xp, eye(xp, x, before + n + after, n, k=-before), x)


def block_diagonal(xp: Any, first: Array, second: Array) -> Array:
    return pad(xp, first, 0, second.shape[-1]) + pad(xp, second, first.shape[-1], 0)


def concat(xp: Any, arrays: list[Array], axis: int) -> Array:
    """Join arrays along an axis counted from the end, broadcasting those before their matrices."""
    if len(arrays) == 1:
        return arrays[0]
    core = min(axis, -2)
    batches = {tuple(x.shape[:core]) for x in arrays}
    if len(batches) > 1:
        batch = batch_shape(**{str(shape): shape for shape in batches})
        arrays = [xp.broadcast_to(x, (*batch, *x.shape[core:])) for x in arrays]
    return xp.concat(arrays, axis=axis)


def during(x: Array | None, span: slice) -> Array:
    """Return some steps of matrices whose third axis from the end is time, or of length 1."""
    return x if x is None or x.shape[-3] == 1 else x[..., span, :, :]


def in_parts(x: Array, each: int, most: int) -> list[Array]:
    """Split the first axis, whose entries cost `each`, into parts that cost at most `most`."""
    count, together = x.shape[0], max(1, most // max(1, each))
    return [x[i : min(i + together, count), ...] for i in range(0, count, together)]


def flatten(xp: Any, x: Array) -> Array:
    """Merge the last two axes."""
    return xp.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def inner(xp: Any, x: Array, y: Array) -> Array:
    """Return the Frobenius inner product."""
    return xp.sum(x * y, axis=(-2, -1))


def left_divide(backend: Backend, x: Array, right: Array) -> Array:
    """Return X⁻¹ `right`, or NaN where det X is not positive. A library would raise."""
    xp = backend.xp
    valid = (xp.linalg.slogdet(backend.detach(x))[0] == 1)[..., None, None]
    if backend.is_on_host(valid) and xp.all(valid):
        return xp.linalg.solve(*_as_stacks(xp, x, right))
    x = xp.where(valid, x, identity(xp, x))
    return select(xp, valid, xp.linalg.solve(*_as_stacks(xp, x, right)), xp.nan)


def _as_stacks(xp: Any, *matrices: Array) -> list[Array]:
    """Give matrices one batch shape, lest `solve` take the second for a stack of vectors."""
    batch = batch_shape(**{str(i): tuple(x.shape[:-2]) for i, x in enumerate(matrices)})
    return [xp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in matrices]


def matvec(matrix: Array, vector: Array) -> Array:
    return (matrix @ vector[..., None])[..., 0]


def solve_definite(xp: Any, matrix: Array, vector: Array) -> Array:
    """Solve a positive definite system whose diagonal may span many orders of magnitude."""
    unit = diagonal(xp, matrix) ** -0.5
    scaled = matrix * outer(unit)
    return unit * xp.linalg.solve(scaled, (unit * vector)[..., None])[..., 0]


def reciprocal(xp: Any, x: Array) -> Array:
    """Return 1 / x, or 1 where x is not positive."""
    return 1 / select(xp, x > 0, x, 1.0)


def outer(x: Array) -> Array:
    return x[..., None] * x[..., None, :]


def has_spread(backend: Backend, covariance: Array, share: Array, floor: Array) -> Array:
    """Tell where every combination of the variables keeps a `share` of their variance + `floor`."""
    xp, covariance = backend.xp, backend.detach(covariance)
    least = identity(xp, covariance) * (share * diagonal(xp, covariance) + floor)[..., None, :]
    return xp.all(xp.isfinite(backend.cholesky(covariance - least)), axis=(-2, -1))


def null_projector(backend: Backend, gram: Array, floor: float) -> Array:
    """Return the projector on the eigenvectors whose eigenvalues are below `floor`."""
    xp = backend.xp
    values, vectors = backend.eigh(hermitian_part(xp, gram), vectors=True)
    return recompose(xp, vectors, xp.astype(values < floor, gram.dtype))


def gramian(xp: Any, a: Array, q: Array, n_terms: int) -> Array:
    """Return the sum of Aʲ Q Aʲᵀ over j < `n_terms`, in O(log n_terms) products."""
    result = xp.zeros_like(q)
    while n_terms:
        if n_terms % 2:
            result = q + sandwich(xp, a, result)
        n_terms //= 2
        if n_terms:
            q, a = q + sandwich(xp, a, q), a @ a
    return result


def stability(backend: Backend, a: Array, eps: float) -> tuple[Array, int]:
    """Tell which A are stable, and how many terms of `gramian` make a stationary covariance.

    Rounding moves a pole on the unit circle by a multiple of `eps`, the precision that A was
    given in. A is stable if its powers decay much faster than that would explain: its poles
    must be about 3e-11 inside the circle, or 3e-5 in single precision.
    """
    xp = backend.xp
    power, n_terms = backend.detach(a), 1
    while True:
        power, n_terms = xp.linalg.matrix_power(power, 16), 16 * n_terms
        stable = inner(xp, power, power) < epsilon(xp, a) ** 2
        if n_terms > eps**-0.75 / 4 or (backend.is_readable(stable) and xp.all(stable)):
            return stable, n_terms
