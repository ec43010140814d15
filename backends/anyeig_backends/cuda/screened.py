"""The dense solve in few launches, around the library's own routines.

The portable solve cannot see which of its precautions a batch needs, so on a GPU it takes them all.
This one takes none. It screens each matrix by tests that are stricter than the core's, and hands
those that fail to the portable solve.
"""

import math
from typing import TYPE_CHECKING, Any

from anyeig import extend
from anyeig.extend import Array, Arrays, Limits, phase
from anyeig_backends.cuda import audit
from anyeig_backends.cuda.screen import Screen

if TYPE_CHECKING:
    from anyeig_backends.cuda.gpu import Gpu


def solve(gpu: "Gpu", a: Array, b: Array, basis: Array, mask: Array, **options: Any) -> Arrays:
    """Do what its namesake does, but return None for the status if every matrix passes."""
    xp, batch, n = gpu.backend.xp, a.shape[:-2], a.shape[-1]
    screen = Screen(xp, batch, 2 * n + 6, a)
    w, rows = _solve_plainly(gpu, screen, a, b, basis, mask, **options)
    v = None if rows is None else xp.matrix_transpose(rows)
    if screen.all_pass():
        return w, v, None
    again = xp.nonzero(screen.doubtful()[None])  # the new axis gives a lone matrix an index too
    status = xp.zeros(batch, dtype=xp.int8, device=a.device)
    shapes = a.shape, a.shape, a.shape, w.shape
    operands = (
        None if x is None else xp.broadcast_to(x, (1, *shape))[again]
        for x, shape in zip((a, b, basis, mask), shapes, strict=True)
    )
    found = extend.solve(gpu.backend, *operands, **options)
    for whole, part in zip((w, v, status), found, strict=True):
        if whole is not None:
            whole[None][again] = part
    return w, v, status


def _solve_plainly(
    gpu: "Gpu",
    screen: Screen,
    a: Array,
    b: Array | None,
    basis: Array | None,
    mask: Array | None,
    *,
    vectors: bool,
    tolerance: float | None,
    triangular: bool = False,
) -> tuple[Array, Array | None]:
    """Return the values, and the vectors as rows."""
    backend, xp, n = gpu.backend, gpu.backend.xp, a.shape[-1]
    limits = Limits.of(float(xp.finfo(a.dtype).eps), n)
    if mask is not None:
        joined = mask[..., None] & mask[..., None, :]
        eye = xp.eye(n, dtype=a.dtype, device=a.device)
        a, b, basis = (None if x is None else xp.where(joined, x, 0) for x in (a, b, basis))

    def check_symmetry(skew: Array, size: Array) -> None:
        if tolerance is not None:
            screen.below(xp.linalg.matrix_norm(skew / size[..., None])[..., None], limits.noise)

    a = _hermitian_part(xp, a) if tolerance is None else a
    moduli = xp.abs(a)
    if b is None:
        size = _check_grading(xp, screen, moduli, mask, limits)
    else:
        size = xp.max(moduli, axis=(-2, -1))[..., None]
    check_symmetry(adjoint(xp, a) - a, size)
    if b is not None:
        b_size = xp.max(_diagonal(xp, b), axis=-1, keepdims=True)
        b = b if mask is None else xp.where(joined, b, eye)
        if basis is None:
            check_symmetry(skew := adjoint(xp, b) - b, b_size)
            lower, triangular = backend.cholesky(b + skew / 2), True
            basis = backend.invert_upper(adjoint(xp, lower))
        roots = xp.sqrt(_diagonal(xp, b))
        _check_grading(xp, screen, moduli / roots[..., None] / roots[..., None, :], mask, limits)
        weights = roots if triangular else xp.sqrt(b_size)
        growth = min(limits.growth, limits.singular)
        screen.below(xp.linalg.vector_norm(basis, axis=-1) * weights, growth**0.5)
        a = adjoint(xp, basis) @ a @ basis

    a = _hermitian_part(xp, a)
    norm = xp.linalg.matrix_norm(a)[..., None]
    if b is not None:
        screen.below(norm * b_size, limits.growth * size)
    safe = limits.safe_scale ** (1 if xp.finfo(a.dtype).bits == 32 else 8)  # as the exponents go
    screen.above(norm, 1 / safe)
    is_finite = screen.below(norm, safe)[..., None]
    if mask is not None:  # ghosts are lifted above the spectrum
        a = xp.where(joined, a, eye * (2 * norm[..., None]))
        norm = xp.linalg.matrix_norm(a)[..., None]
    w, v = gpu.by_library(xp.where(is_finite, a, 0), vectors=vectors)
    screen.holds(audit.keeps_norm(xp, norm[..., 0], w)[..., None])

    rows = None if v is None else xp.matrix_transpose(v)
    if rows is not None and basis is not None:
        rows = rows @ xp.matrix_transpose(basis)
    if mask is not None:
        w, rows = _place_ghosts(xp, w, rows, mask)
    return w, None if rows is None else _fix_phase(xp, gpu.contiguous(rows))


def adjoint(xp: Any, x: Array) -> Array:
    x = xp.matrix_transpose(x)
    return xp.conj(x) if xp.isdtype(x.dtype, "complex floating") else x


def _hermitian_part(xp: Any, x: Array) -> Array:
    return (x + adjoint(xp, x)) / 2


def _diagonal(xp: Any, x: Array) -> Array:
    return xp.real(xp.linalg.diagonal(x))


def _check_grading(
    xp: Any, screen: Screen, moduli: Array, mask: Array | None, limits: Limits
) -> Array:
    """Demand that no row is small by the core's `row_scales`. Return the largest modulus."""
    rows, root = xp.max(moduli, axis=-1), limits.grading**0.5
    size = xp.max(rows, axis=-1, keepdims=True)
    scales = xp.maximum(_diagonal(xp, moduli) * root, rows)
    screen.above(scales if mask is None else xp.where(mask, scales, xp.inf), size / root)
    return size


def _place_ghosts(xp: Any, w: Array, rows: Array | None, mask: Array) -> Arrays:
    index = xp.arange(w.shape[-1], device=w.device)
    is_real = index < xp.count_nonzero(mask, axis=-1, keepdims=True)
    if rows is not None:
        own_row = xp.argsort(xp.astype(~mask, xp.int8), axis=-1, stable=True)
        ghosts = xp.astype(own_row[..., None] == index, rows.dtype)
        rows = xp.where(is_real[..., None], xp.where(mask[..., None, :], rows, 0), ghosts)
    return xp.where(is_real, w, 0), rows


def _fix_phase(xp: Any, rows: Array) -> Array:
    """Apply the core's rule to contiguous rows. Flat indices cost CuPy the fewest launches."""
    moduli = xp.abs(rows)
    tied = xp.minimum(moduli, phase.TIE_RATIO * xp.max(moduli, axis=-1, keepdims=True))
    starts = xp.arange(0, math.prod(rows.shape), rows.shape[-1], device=rows.device)
    places = starts + xp.reshape(xp.argmax(tied, axis=-1), (-1,))
    signs = xp.reshape(xp.sign(xp.reshape(rows, (-1,))[places]), (*rows.shape[:-1], 1))
    rows = rows / signs
    if xp.isdtype(rows.dtype, "complex floating"):
        entries = xp.reshape(rows, (-1,))
        xp.imag(entries)[places] = 0
    return rows
