"""Refuse a dense request that cannot fit in memory, before any of its work."""

import math
from typing import Any

from anyeig._base.backend import Array, Backend
from anyeig._base.errors import check_room
from anyeig._base.inputs import batch_shape

FEW_ENTRIES = 2**21  # a request with no more is not worth measuring

_BATCHED = ("p", "k", "n_electrons", "fermi_level", "kt")  # these multiply results, not solves
# Stacks of matrices that a function holds at once: for each solve, and for each result.
_STACKS = {
    "eigvalsh": (0, 0),
    **dict.fromkeys(("eigh", "eighb", "eigh_vjp", "factorize"), (1, 0)),
    "density_matrix": (1, 2),
}


def check_dense_room(
    backend: Backend, function: str, matrices: list[Array], given: dict[str, Any]
) -> None:
    """Count the least that any route needs, so that no request that fits is refused."""
    xp, like = backend.xp, matrices[0]
    if like.ndim < 2 or like.shape[-1] != like.shape[-2]:
        return  # the call itself says what is wrong
    batches = {f"matrix {i}": x.shape[:-2] for i, x in enumerate(matrices)}
    try:
        solved = batch_shape(**batches, mask=getattr(given.get("mask"), "shape", ())[:-1])
        batch = batch_shape(a=solved, **{x: getattr(given.get(x), "shape", ()) for x in _BATCHED})
    except ValueError:
        return
    n, solves, count = like.shape[-1], math.prod(solved), math.prod(batch)
    is_complex = xp.isdtype(like.dtype, "complex floating")
    is_floating = is_complex or xp.isdtype(like.dtype, "real floating")
    bits = xp.finfo(like.dtype).bits if is_floating else 0
    is_copied = bits < 32 or math.prod(like.shape[:-2]) < solves  # converted, or broadcast
    per_solve, per_result = _STACKS.get(function, (1, 1))
    scratch = min(solves, 1) * (1 + per_solve)
    squares = max(per_solve, is_copied) * solves + per_result * count + scratch
    check_room(
        backend,
        like,
        max(bits // 8, 4) * (solves * n + (1 + is_complex) * squares * n * n),
        f"{function} for {count:,} {'matrix' if count == 1 else 'matrices'} of order {n:,}",
        "For a few pairs, use partial_eigh." if count == 1 else "Solve the batch in parts.",
    )
