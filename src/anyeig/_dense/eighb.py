"""The interface of TBMaLT and tad-mctc, as a front on `eigh`."""

import functools
from collections.abc import Callable
from typing import Literal

from anyeig._base.backend import Array, ArrayT, Backend, Nested
from anyeig._base.declaration import declare
from anyeig._base.inputs import as_operands, batch_shape, check_square
from anyeig._base.matrix import adjoint, may_hold, product, select, with_rank
from anyeig._base.options import Broadening, OnError, Scheme
from anyeig._dense.eigh import EighResult, decompose
from anyeig._dense.metric import Metric
from anyeig._dense.padding import coupled_rows, fill_padding, real_pairs, zero_padding
from anyeig._dense.problem import Problem, pose


@declare("a", "b", "l_inv", numbers=("factor",), stacks=(1, 0))
def eighb(
    a: ArrayT | Nested,
    b: Array | Metric | None = None,
    scheme: Scheme = "chol",
    broadening_method: Broadening | Literal["none"] = "cond",
    factor: Array | float | None = None,
    sort_out: bool = True,
    aux: bool = True,
    is_posdef: bool = False,
    *,
    direct_inv: bool = False,
    l_inv: Array | None = None,
    on_error: OnError = "raise",
    symmetrize: bool = False,
) -> EighResult[ArrayT]:
    """Solve A z = λ B z for zero-padded stacks, finding the padding itself.

    Padding is the trailing run of rows that are zero in `a` (and rows of the identity in `b`),
    and any row that is zero in both `a` and `b`. Any other zero row is real.

    Parameters
    ----------
    a, b, scheme, factor, on_error, symmetrize
        As in `eigh`.
    broadening_method : {"cond", "lorn", "split", "none", None}
        `broadening` of `eigh`.
    sort_out : bool
        Move the ghosts to the end, with eigenvalue 0. If False, all eigenvalues ascend.
    aux : bool
        With `sort_out=False`: put the ghosts above the real spectrum, and not at 0.
    is_posdef : bool
        `b` has no zero rows; one that does is then an error, and not padding.
    direct_inv : bool
        Accepted for either value: the inverse factor of `b` is always formed.
    l_inv : array, optional
        L⁻¹ with B = L Lᴴ, or B^(-1/2), in place of `b`.

    Returns
    -------
    EighResult
        Real pairs never depend on `sort_out` or `aux`.
    """
    if b is not None and l_inv is not None:
        raise ValueError("pass b or l_inv, not both")
    broadening = None if broadening_method == "none" else broadening_method
    posed = functools.partial(
        pose, scheme=scheme, on_error=on_error, symmetrize=symmetrize, broadening=broadening
    )
    if isinstance(b, Metric):
        problem = _with_metric(a, b, posed)
    elif l_inv is not None:
        problem = _with_inverse_factor(a, l_inv, posed)
    else:
        problem = posed(a, b)
        problem = problem._replace(
            mask=_find_mask(problem.backend, problem.a, problem.b, is_posdef)
        )
    result = EighResult(*decompose(problem, factor))
    if sort_out or problem.mask is None:
        return result
    return _sort_ghosts_in(problem.backend, result, problem.mask, aux)


def _find_mask(backend: Backend, a: Array, b: Array | None, is_posdef: bool) -> Array | None:
    xp = backend.xp
    if 0 in a.shape or not may_hold(backend, xp.linalg.diagonal(a) == 0):
        return None
    a, b = backend.detach(a), None if b is None else backend.detach(b)
    # Columns count too: a single filled triangle must reach the symmetry check.
    empty = (xp.linalg.diagonal(a) == 0) & ~backend.accelerate(coupled_rows, a)
    padding = None
    if b is not None:
        b_diagonal = xp.linalg.diagonal(b)
        alone = empty & ~backend.accelerate(coupled_rows, b)
        empty = alone & (b_diagonal == 1)
        if not is_posdef:
            padding = alone & (b_diagonal == 0)
            empty = empty | padding
    later_rows = xp.cumulative_sum(xp.astype(xp.flip(~empty, axis=-1), xp.int32), axis=-1)
    mask = xp.flip(later_rows, axis=-1) > 0
    mask = mask if padding is None else mask & ~padding
    return mask if may_hold(backend, ~mask) else None


def _with_metric(a: Array, metric: Metric, posed: Callable[..., Problem]) -> Problem:
    plain = posed(a, metric.b)
    mask = _find_mask(plain.backend, plain.a, plain.b, is_posdef=False)
    if mask is None:
        return posed(a, metric)
    if metric.rcond is not None:
        return posed(a, metric, mask=mask)
    # Padding is decoupled from the real rows, so the factorisation holds with it masked.
    problem = posed(a, metric)
    return problem._replace(mask=mask if problem.mask is None else mask & problem.mask)


def _with_inverse_factor(a: Array, l_inv: Array, posed: Callable[..., Problem]) -> Problem:
    backend, (a, l_inv), _ = as_operands(a=a, l_inv=l_inv)
    xp = backend.xp
    check_square("a", a)
    check_square("l_inv", l_inv, a.shape[-1])
    rank = len(batch_shape(a=a.shape[:-2], l_inv=l_inv.shape[:-2]))
    problem = posed(a)
    a, l_inv = with_rank(a, rank + 2), with_rank(l_inv, rank + 2)
    mask = _find_mask(backend, a, l_inv, is_posdef=False)
    with backend.exact_arithmetic():  # b carries the derivative, and shows ill-conditioning
        lower = xp.linalg.inv(fill_padding(xp, zero_padding(xp, l_inv, mask), mask, 1.0))
        b = product(backend, lower, adjoint(xp, lower))
    basis = adjoint(xp, backend.detach(l_inv))
    # "lowd" promises kernels no triangular shape.
    return problem._replace(a=a, b=b, basis=basis, mask=mask).with_rule(scheme="lowd")


def _sort_ghosts_in(backend: Backend, result: EighResult, mask: Array, aux: bool) -> EighResult:
    xp, (w, v) = backend.xp, result
    if aux:
        radius = xp.max(xp.abs(backend.detach(w)), axis=-1, keepdims=True)
        above = select(xp, radius != 0, 2 * radius, 1.0)
        return EighResult(xp.where(real_pairs(xp, mask), w, above), v)
    order = xp.argsort(backend.detach(w), axis=-1, stable=True)
    columns = xp.broadcast_to(order[..., None, :], v.shape)
    return EighResult(
        xp.take_along_axis(w, order, axis=-1), xp.take_along_axis(v, columns, axis=-1)
    )
