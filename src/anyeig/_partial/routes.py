"""The two searches of a vetted pencil: by its norm, or by the size of each row."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from anyeig._base.backend import Array
from anyeig._base.errors import LinAlgError
from anyeig._base.matrix import real
from anyeig._krylov.columns import safe_norms
from anyeig._krylov.goal import Goal, Ritz
from anyeig._krylov.pencil import Pencil
from anyeig._krylov.terms import Terms
from anyeig._partial.graded import Grading
from anyeig._partial.perturbed_leader import follow_leaders
from anyeig._partial.rows import balanced_sizes
from anyeig._partial.search import run, search
from anyeig._partial.spectrum import survey
from anyeig._partial.stiff import stiff_steps


class Found(NamedTuple):
    """The k pairs that a search reached, the most wanted first."""

    values: Array
    x: Array
    residual_norms: Array
    is_met: bool


def search_plainly(
    pencil: Pencil,
    b: Terms | None,
    goal: Goal,
    method: str,
    v0: Array | None,
    report: Callable[[float], None],
) -> Found:
    """Search by the method asked for, and again if rounding has blurred a value.

    The second search is in a wider precision, or else must find each value's leading digit.
    """
    given = pencil.preconditioner
    _set_metric(pencil, b)
    if not pencil.is_plain:  # the Ritz values of these searches do not reveal ‖A‖
        pencil.raise_norm(survey(pencil, pencil.a, steps=8).norm)
    ritz, goal = _search_by(method, pencil, goal, v0, report)
    is_met, k = goal.error(pencil, ritz) <= 1, goal.k
    found = Found(ritz.values[:k], ritz.vectors[:, :k], ritz.residual_norms[:k], is_met)
    if not is_met or not goal.is_blurred(pencil, ritz):
        return found
    wide, b = _widened(replace(pencil, preconditioner=given), b)
    if wide.eps < pencil.eps:
        goal = goal._replace(noise=pencil.eps)
    else:
        goal, bx = goal._replace(is_strict=True), pencil.b and pencil.b(ritz.vectors)
        if goal.error(pencil, goal.measure(pencil, *ritz[:3], bx)) <= 1:
            return found
    _set_metric(wide, b)
    ritz, goal = _search_by(method, wide, goal, None, lambda _: None)
    return _rounded(pencil, wide, goal, ritz)


def _search_by(
    method: str, pencil: Pencil, goal: Goal, v0: Array | None, report: Callable[[float], None]
) -> tuple[Ritz, Goal]:
    if method == "fpl":
        return follow_leaders(pencil, goal, v0, report), goal
    return search(pencil, goal, method, v0, report)


def search_graded(
    pencil: Pencil,
    b: Terms | None,
    goal: Goal,
    m: int,
    v0: Array | None,
    report: Callable[[float], None],
) -> Found:
    """Search on a block of m columns, in the widest precision. With m = n, solve densely."""
    xp, like = pencil.xp, pencil.terms.like
    if not hasattr(xp, "linalg"):
        message = "a has rows that differ too widely in size to solve without the linalg extension."
        raise LinAlgError(message, cause="ill-conditioned")
    pencil.b = b.product if b else None
    wide, b = _widened(pencil, b)
    wide.row_sizes = rows = balanced_sizes(wide, wide.a)
    grading = Grading(wide, rows, balanced_sizes(wide, b.product) if b else xp.ones_like(rows))
    v0 = None if v0 is None else xp.astype(v0, wide.terms.like.dtype)
    goal = goal._replace(noise=pencil.eps)
    ritz = run(wide, goal, stiff_steps(grading, b, goal, m, v0), report)
    found = _rounded(pencil, wide, goal, ritz)
    if grading.is_drowned(ritz.values[: goal.k], ritz.vectors[:, : goal.k]):
        raise LinAlgError(
            "a has large entries that cancel, and their rounding error exceeds the wanted "
            "eigenvalues. If a penalty ties unknowns together, lower it or eliminate them.",
            cause="ill-conditioned",
        )
    # The derivative solves systems in this pencil.
    pencil.row_sizes = xp.astype(rows, real(xp, like).dtype)
    weights = xp.astype(grading.weights(ritz.values[: goal.k]), real(xp, like).dtype)
    pencil.preconditioner = pencil.preconditioner or (lambda x: x / weights)
    return found


def _set_metric(pencil: Pencil, b: Terms | None) -> None:
    """Give a pencil its b, and precondition by the diagonal if nothing better was given."""
    if b is not None:
        pencil.b, pencil.norm_b = b.product, survey(pencil, b.product).norm
        if pencil.preconditioner is None and (diagonal := b.diagonal()) is not None:
            pencil.preconditioner = lambda x: x / diagonal


def _widened(pencil: Pencil, b: Terms | None) -> tuple[Pencil, Terms | None]:
    """Return a copy of the pencil, and its b, in the widest precision that both can take."""
    xp, given, dtype = pencil.xp, pencil.preconditioner, pencil.terms.like.dtype
    if pencil.terms.operators or (b and b.operators):
        return replace(pencil), b
    b = b and b.widened()
    wide = replace(pencil, terms=pencil.terms.widened(), b=b.product if b else None)
    if given is not None:
        wide.preconditioner = lambda x: xp.astype(given(xp.astype(x, dtype)), x.dtype)
    return wide, b


def _rounded(pencil: Pencil, wide: Pencil, goal: Goal, ritz: Ritz) -> Found:
    """Return the pairs of a wide pencil in the precision of the one given."""
    xp, like = pencil.xp, pencil.terms.like
    pencil.n_matvecs = wide.n_matvecs
    values = xp.astype(ritz.values[: goal.k], real(xp, like).dtype)
    x = xp.astype(ritz.vectors[:, : goal.k], like.dtype)
    is_met = goal.error(wide, ritz) <= 1
    return Found(values, x, safe_norms(xp, pencil.residuals(values, x)), is_met)
