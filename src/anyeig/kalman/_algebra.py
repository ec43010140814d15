"""Linear algebra on stacks of small matrices: blocks, solves, and sums of powers."""

from typing import Any

from anyeig._base.backend import Array, Backend, device
from anyeig._base.inputs import batch_shape
from anyeig._base.matrix import diagonal, epsilon, hermitian_part, identity, recompose, select


def eye(xp: Any, like: Array, rows: int, columns: int | None = None, k: int = 0) -> Array:
    """Return ones on the `k`-th diagonal. As a factor, it picks out a block or pads one."""
    return xp.eye(rows, columns or rows, k=k, dtype=like.dtype, device=device(like))


def zeros(xp: Any, like: Array, *shape: int) -> Array:
    return xp.zeros(shape, dtype=like.dtype, device=device(like))


def pad(xp: Any, x: Array, before: int, after: int) -> Array:
    """Surround square matrices with rows and columns of zeros."""
    n = x.shape[-1]
    frame = eye(xp, x, n, before + n + after, k=before)
    return frame.mT @ (x @ frame)


def block_diagonal(xp: Any, first: Array, second: Array) -> Array:
    return pad(xp, first, 0, second.shape[-1]) + pad(xp, second, first.shape[-1], 0)


def concat(xp: Any, matrices: list[Array], axis: int) -> Array:
    """Join matrices along one of their last two axes, broadcasting their batch axes."""
    batches = {tuple(x.shape[:-2]) for x in matrices}
    if len(batches) > 1:
        batch = batch_shape(**{str(shape): shape for shape in batches})
        matrices = [
            x if x.shape[:-2] == batch else xp.broadcast_to(x, (*batch, *x.shape[-2:]))
            for x in matrices
        ]
    return xp.concat(matrices, axis=axis)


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


def transposed(xp: Any, matrices: Array) -> Array:
    """Return the transposes as a copy: BLAS is much slower with a view as its small factor."""
    return xp.reshape(flatten(xp, matrices.mT), matrices.mT.shape)


def left_divide(
    backend: Backend, x: Array, right: Array, sign: int = 1
) -> tuple[Array, Array, Array]:
    """Return X⁻¹ `right`, X⁻¹ and ln|det X|. The last is NaN where det X lacks that sign.

    The first is not a product with the second, which would lose twice as many digits.
    """
    xp = backend.xp
    actual, log_det = xp.linalg.slogdet(x)
    valid, unit = actual == sign, identity(xp, x)
    if not (backend.is_on_host(valid) and xp.all(valid)):
        x = xp.where(valid[..., None, None], x, unit)
        log_det = select(xp, valid, log_det, xp.nan)
    both = xp.linalg.solve(x, concat(xp, [xp.broadcast_to(unit, x.shape), right], axis=-1))
    return both[..., x.shape[-1] :], both[..., : x.shape[-1]], log_det


def matvec(matrix: Array, vector: Array) -> Array:
    return (matrix @ vector[..., None])[..., 0]


def solve_definite(xp: Any, matrix: Array, vector: Array) -> Array:
    """Solve a positive definite system whose diagonal may span many orders of magnitude."""
    unit = diagonal(xp, matrix) ** -0.5
    scaled = matrix * outer(unit)
    return unit * xp.linalg.solve(scaled, (unit * vector)[..., None])[..., 0]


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
            result = q + a @ result @ a.mT
        n_terms //= 2
        if n_terms:
            q, a = q + a @ q @ a.mT, a @ a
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
