"""Choose among the block methods, and run one until it meets its goal, runs out or stalls."""

import math
from collections.abc import Callable, Iterator

from anyeig._backend import Array
from anyeig._partial.chebyshev import chebyshev_steps
from anyeig._partial.columns import inner, squared_norm
from anyeig._partial.davidson import davidson_steps
from anyeig._partial.goal import Goal, Patience, Ritz
from anyeig._partial.lanczos import basis_sizes, lanczos_steps, may_lack_copies
from anyeig._partial.pencil import Pencil
from anyeig._partial.subspace import full_basis
from anyeig._partial.terms import Terms

# Steps of a whole block before a flat residual counts as a stall.
_GRACE_STEPS = 2000
# Krylov steps after which "auto" turns to the filter, whose steps are cheaper, and whose block
# can widen to take in a cluster.
_LANCZOS_STEPS, _DAVIDSON_STEPS = 400, 30


def block_size(terms: Terms, k: int) -> int:
    """Return k plus guard columns, which widen the gap that sets the rate of convergence.

    A random block of k or more meets every copy of a repeated value that is wanted.
    """
    m, width = k + max(4, k // 4), terms.block_size if terms.operators else 16
    return min(terms.n, width * math.ceil(m / width))


def search(
    pencil: Pencil, goal: Goal, method: str, v0: Array | None, report: Callable[[float], None]
) -> tuple[Ritz, Goal]:
    """Return the best pairs found, and the goal to judge them by."""
    xp, k = pencil.xp, goal.k
    if v0 is None:
        return _run(pencil, goal, _steps(pencil, goal, method, None), report), goal

    # A warm start may be the wrong eigenvectors, with tiny residuals. The random columns beside
    # it find what it lacks, so they are watched too.
    goal = goal._replace(sentinels=max(goal.sentinels, 1))
    if v0.shape[1] > k:
        v0 = next(davidson_steps(pencil, goal, full_basis(pencil, v0, k))).vectors[:, :k]
    while True:
        start = full_basis(pencil, v0, 1)
        ritz = _run(pencil, goal, _steps(pencil, goal, method, start), report)
        v0 = ritz.vectors[:, :k]
        retained = squared_norm(xp, inner(xp, v0, pencil.times_b(start)))
        # Once displaced columns of the start are the sentinels, these prove nothing.
        is_whole = ritz.values.shape[0] == pencil.n
        if start.shape[1] - retained < 0.5 or is_whole or goal.error(pencil, ritz) > 1:
            return ritz, goal


def _steps(pencil: Pencil, goal: Goal, method: str, warm: Array | None) -> Iterator[Ritz]:
    terms = pencil.terms
    is_plain = pencil.b is None and pencil.preconditioner is None
    may_filter = method == "auto" and is_plain and not goal.by_magnitude
    m = block_size(terms, goal.k)
    if method == "chebyshev" or (may_filter and terms.is_sparse):
        return chebyshev_steps(pencil, goal, m, warm)
    if is_plain and warm is None:
        width = max(terms.block_size, min(goal.k, 2))
        return _narrow_steps(pencil, goal, width, may_filter)
    return _wide_steps(pencil, goal, warm, may_filter)


def _narrow_steps(pencil: Pencil, goal: Goal, width: int, may_filter: bool) -> Iterator[Ritz]:
    """Run Lanczos, and check its answer with products of its own."""
    if basis_sizes(goal, width)[1] + width > pencil.n:
        yield from _wide_steps(pencil, goal, None, may_filter)
        return
    spent = pencil.n_matvecs
    for ritz in lanczos_steps(pencil, goal, full_basis(pencil, pencil.draw(width), width)):
        if goal.error(pencil, ritz) <= 1:
            break
        yield ritz
        if may_filter and pencil.n_matvecs - spent > _LANCZOS_STEPS * width:
            yield from chebyshev_steps(pencil, goal, block_size(pencil.terms, goal.k), None)
            return
    if may_lack_copies(pencil, goal, ritz, width):
        yield from _wide_steps(pencil, goal, None, may_filter)
    else:
        yield from davidson_steps(pencil, goal, full_basis(pencil, ritz.vectors, goal.watched))


def _wide_steps(pencil: Pencil, goal: Goal, warm: Array | None, may_filter: bool) -> Iterator[Ritz]:
    m = block_size(pencil.terms, goal.k)
    start = full_basis(pencil, pencil.draw(m) if warm is None else warm, m)
    for step, ritz in enumerate(davidson_steps(pencil, goal, start)):
        yield ritz
        if may_filter and step == _DAVIDSON_STEPS:
            yield from chebyshev_steps(pencil, goal, m, ritz.vectors)
            return


def _run(
    pencil: Pencil, goal: Goal, steps: Iterator[Ritz], report: Callable[[float], None]
) -> Ritz:
    ritz = next(steps)
    first_error = goal.error(pencil, ritz)
    patience = Patience(_GRACE_STEPS * block_size(pencil.terms, goal.k))
    while (error := goal.error(pencil, ritz)) > 1:
        report(1 - math.log(error) / math.log(first_error))
        has_stalled = patience.is_spent(goal.largest_open_residual(pencil, ritz), pencil.n_matvecs)
        if has_stalled or pencil.matvecs_left < 2 * ritz.values.shape[0]:
            break
        if (following := next(steps, None)) is None:
            break
        ritz = following
    return ritz
