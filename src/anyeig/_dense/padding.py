"""Matrices of different sizes in one stack: real pairs come first and ghosts last."""

from collections.abc import Iterable
from typing import Any

from anyeig._base.backend import Array, ArrayT, Backend, Nested, device
from anyeig._base.inputs import as_operands, check_square
from anyeig._base.matrix import identity, indices, pairs, select


def pack(matrices: Iterable[ArrayT | Nested]) -> tuple[ArrayT, ArrayT]:
    """Stack square matrices of different sizes, padded with zeros at the end.

    Parameters
    ----------
    matrices : iterable of arrays
        Each has shape (..., nᵢ, nᵢ), with the same leading axes.

    Returns
    -------
    stack : array, shape (len(matrices), ..., n, n)
        n is the largest nᵢ. Derivatives pass through it.
    mask : bool array, shape (len(matrices), ..., n)
        True for real rows. Pass it to the solvers as `mask`.
    """
    named = {f"matrices[{i}]": matrix for i, matrix in enumerate(matrices)}
    if not named:
        raise ValueError("pack needs at least one matrix")
    backend, arrays, _ = as_operands(**named)
    xp, first = backend.xp, arrays[0]
    for name, x in zip(named, arrays, strict=True):
        check_square(name, x)
        if x.shape[:-2] != first.shape[:-2]:
            raise ValueError(
                f"{name} has leading axes {tuple(x.shape[:-2])}, "
                f"but matrices[0] has {tuple(first.shape[:-2])}"
            )
    batch, n = first.shape[:-2], max(x.shape[-1] for x in arrays)
    zeros = xp.zeros((*batch, n, n), dtype=first.dtype, device=device(first))

    def padded(x: Array) -> Array:
        size = x.shape[-1]
        if size == n:
            return x
        rows = xp.concat([x, zeros[..., :size, size:]], axis=-1)
        return xp.concat([rows, zeros[..., size:, :]], axis=-2)

    stack = xp.stack([padded(x) for x in arrays])
    sizes = xp.asarray([x.shape[-1] for x in arrays], device=device(first))
    mask = indices(xp, stack) < xp.reshape(sizes, (-1, *[1] * (stack.ndim - 2)))
    return stack, xp.asarray(xp.broadcast_to(mask, stack.shape[:-1]), copy=True)


def coupled_rows(backend: Backend, x: Array) -> Array:
    """Mark the rows that have, or whose column has, a nonzero entry off the diagonal."""
    xp = backend.xp
    coupling = (x != 0) & xp.not_equal(*pairs(indices(xp, x)))
    return xp.any(coupling, axis=-1) | xp.any(coupling, axis=-2)


def real_pairs(xp: Any, mask: Array | None) -> Array:
    """Mark the eigenpairs that are not ghosts; None without a mask."""
    if mask is None:
        return None
    return indices(xp, mask) < xp.count_nonzero(mask, axis=-1, keepdims=True)


def zero_padding(xp: Any, x: Array, mask: Array | None) -> Array:
    """Zero the padded rows and columns, whatever they held."""
    return x if mask is None else select(xp, xp.logical_and(*pairs(mask)), x)


def fill_padding(xp: Any, x: Array, mask: Array | None, value: Array | float) -> Array:
    """Put `value` on the diagonal of padding that is zero."""
    return x if mask is None else x + select(xp, ~mask[..., None], identity(xp, x)) * value


def zero_ghosts(xp: Any, x: Array | None, real: Array | None) -> Array:
    """Zero the ghosts among values, of shape (..., n), or vectors, of shape (..., n, n)."""
    if x is None or real is None:
        return x
    return select(xp, real if x.ndim == real.ndim else real[..., None, :], x)


def place_ghosts(xp: Any, v: Array, mask: Array) -> Array:
    """Keep the real vectors off the padding, and give each ghost the unit vector of its row."""
    count = xp.count_nonzero(mask, axis=-1, keepdims=True)
    column = count + xp.cumulative_sum(xp.astype(~mask, count.dtype), axis=-1) - 1
    unit = ~mask[..., None] & (column[..., None] == indices(xp, mask))
    kept = mask[..., None] & real_pairs(xp, mask)[..., None, :]
    return xp.where(kept, v, xp.astype(unit, v.dtype))
