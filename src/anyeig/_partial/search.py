"""Choose among the block methods, and run one until it meets its goal, runs out or stalls."""

import math
from collections.abc import Callable, Iterator

from anyeig._base.backend import Array
from anyeig._krylov.columns import inner, squared_norm
from anyeig._krylov.goal import Goal, Patience, Ritz
from anyeig._krylov.pencil import Pencil
from anyeig._krylov.subspace import full_basis
from anyeig._krylov.terms import Terms
from anyeig._partial.chebyshev import chebyshev_steps
from anyeig._partial.davidson import davidson_steps
from anyeig._partial.lanczos import basis_sizes, lanczos_steps, may_lack_copies

# Steps of a whole block before a flat residual counts as a stall. Those of a sparse filter are
# cheap, and on the mass matrix bcsstm08, 2000 gave up for two seeds of four, and 10,000 for none.
_GRACE_STEPS, _SPARSE_GRACE_STEPS = 2000, 10_000
# Products a pair, counting at least ten pairs, after which "auto" may filter an operator instead.
# On four grid Laplacians of 10⁴ rows, 40 took at most 1.4 times the CPU time of the best of 20, 80
# and never, and never took up to 6 times as long.
_KRYLOV_PRODUCTS = 40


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
        return run(pencil, goal, _steps(pencil, goal, method, None), report), goal

    # A warm start may be the wrong eigenvectors, with tiny residuals. The random columns beside
    # it find what it lacks, so they are watched too.
    goal = goal._replace(sentinels=max(goal.sentinels, 1))
    if v0.shape[1] > k:
        v0 = next(davidson_steps(pencil, goal, full_basis(pencil, v0, k))).vectors[:, :k]
    while True:
        start = full_basis(pencil, v0, 1)
        ritz = run(pencil, goal, _steps(pencil, goal, method, start), report)
        v0 = ritz.vectors[:, :k]
        retained = squared_norm(xp, inner(xp, v0, pencil.times_b(start)))
        # Once displaced columns of the start are the sentinels, these prove nothing.
        is_whole = ritz.values.shape[0] == pencil.n
        if start.shape[1] - retained < 0.5 or is_whole or goal.error(pencil, ritz) > 1:
            return ritz, goal


def _steps(pencil: Pencil, goal: Goal, method: str, warm: Array | None) -> Iterator[Ritz]:
    terms, m = pencil.terms, block_size(pencil.terms, goal.k)
    may_filter = method == "auto" and pencil.is_plain and not goal.by_magnitude
    if method != "chebyshev" and not (may_filter and terms.is_sparse):
        budget = pencil.n_matvecs + _KRYLOV_PRODUCTS * max(goal.k, 10) * terms.block_size
        is_narrow = pencil.is_plain and warm is None
        for ritz in _narrow_steps(pencil, goal) if is_narrow else _wide_steps(pencil, goal, warm):
            yield ritz
            is_hard = pencil.n_matvecs > budget and goal.error(pencil, ritz) > goal.tol**-0.5
            if may_filter and terms.operators and is_hard:
                break
        else:
            return
    yield from chebyshev_steps(pencil, goal, m, warm)


def _narrow_steps(pencil: Pencil, goal: Goal) -> Iterator[Ritz]:
    """Run Lanczos. Davidson then checks its predicted residuals, or finds the copies it lacks."""
    width, found = max(pencil.terms.block_size, min(goal.k, 2)), None
    if basis_sizes(goal, width)[1] + width <= pencil.n:
        for ritz in lanczos_steps(pencil, goal, full_basis(pencil, pencil.draw(width), width)):
            if goal.error(pencil, ritz) > 1:
                yield ritz
        found = None if may_lack_copies(pencil, goal, ritz, width) else ritz.vectors
    if found is None:
        yield from _wide_steps(pencil, goal, None)
    else:
        yield from davidson_steps(pencil, goal, full_basis(pencil, found, goal.watched))


def _wide_steps(pencil: Pencil, goal: Goal, warm: Array | None) -> Iterator[Ritz]:
    m = block_size(pencil.terms, goal.k)
    start = full_basis(pencil, pencil.draw(m) if warm is None else warm, m)
    return davidson_steps(pencil, goal, start)


def run(pencil: Pencil, goal: Goal, steps: Iterator[Ritz], report: Callable[[float], None]) -> Ritz:
    """Take steps until the goal is met, the products run out or the residuals stall."""
    ritz = next(steps)
    first_error = goal.error(pencil, ritz)
    grace = _SPARSE_GRACE_STEPS if pencil.terms.is_sparse and pencil.is_plain else _GRACE_STEPS
    patience = Patience(grace * block_size(pencil.terms, goal.k))
    while (error := goal.error(pencil, ritz)) > 1:
        report(1 - math.log(error) / math.log(first_error))
        has_stalled = patience.is_spent(goal.largest_open_residual(pencil, ritz), pencil.n_matvecs)
        if has_stalled or pencil.matvecs_left < 2 * ritz.values.shape[0]:
            break
        if (following := next(steps, None)) is None:
            break
        ritz = following
    return ritz
