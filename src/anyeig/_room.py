"""Refuse a dense request that cannot fit in memory, before any of its work."""

import math

from anyeig._backend import Array, Backend, backend_of
from anyeig._errors import check_room
from anyeig._inputs import batch_shape

FEW_ENTRIES = 2**21  # a request with no more is not worth measuring


def check_dense_room(backend: Backend, matrices: list[Array], mask: Array, vectors: bool) -> None:
    """Count the results, and one matrix to work in: the least that any route needs."""
    xp, like = backend.xp, matrices[0]
    if any(backend_of(x) is not backend or x.ndim < 2 for x in matrices):
        return  # the call itself says what is wrong
    if like.shape[-1] != like.shape[-2] or not backend.is_readable(like):
        return
    batches = {f"matrix {i + 1}": tuple(x.shape[:-2]) for i, x in enumerate(matrices)}
    try:
        count = math.prod(batch_shape(**batches, mask=getattr(mask, "shape", ())[:-1]))
    except ValueError:
        return
    n, is_complex = like.shape[-1], xp.isdtype(like.dtype, "complex floating")
    is_floating = is_complex or xp.isdtype(like.dtype, "real floating")
    width = max(xp.finfo(like.dtype).bits // 8, 4) if is_floating else 8
    # Input that is not in a working precision is copied whole.
    is_copied = not is_floating or xp.finfo(like.dtype).bits < 32
    squares = (count if vectors or is_copied else 0) + min(count, 1)
    check_room(
        backend,
        like,
        width * (count * n + (1 + is_complex) * squares * n * n),
        f"solving {count:,} {'matrix' if count == 1 else 'matrices'} of order {n:,}",
        "For a few pairs, use partial_eigh." if count == 1 else "Solve the batch in parts.",
    )
