"""The derivative rule of `eigh`, called by hand: for libraries with no autodiff."""

from collections.abc import Callable
from typing import Any

from anyeig._base.backend import Array, Arrays, ArrayT, Nested
from anyeig._base.declaration import declare
from anyeig._base.inputs import as_direction, sum_to_batch
from anyeig._dense.eigh import EighResult
from anyeig._dense.metric import Metric
from anyeig._dense.problem import Problem, pose
from anyeig._dense.rule import EighInputs, EighRule


@declare("a", "b", numbers=("factor",), cotangents=("w_bar", "v_bar"), stacks=(1, 0))
def eigh_vjp(
    a: ArrayT | Nested, b: Array | Metric | None = None, **options: Any
) -> tuple[EighResult[ArrayT], Callable[..., tuple[ArrayT, ArrayT | None]]]:
    """Solve as `eigh` does, with the same options, and return the reverse-mode derivative too.

    Returns
    -------
    result : EighResult
    pullback : callable
        `pullback(w_bar, v_bar)` returns `(a_bar, b_bar)`, shaped like `a` and `b`. Either
        argument may be None for zero. As in torch, a loss changes by Re sum(conj(a_bar) * a_dot).
    """
    problem, rule, inputs, outputs = _solve(a, b, **options)
    backend, xp, result = problem.backend, problem.backend.xp, EighResult(*outputs[:2])

    def pullback(w_bar: Array | None = None, v_bar: Array | None = None) -> Any:
        w_bar = as_direction(backend, "w_bar", w_bar, result.eigenvalues)
        v_bar = as_direction(backend, "v_bar", v_bar, result.eigenvectors)
        if w_bar is None and v_bar is None:
            w_bar = xp.zeros_like(result.eigenvalues)
        with backend.exact_arithmetic():
            a_bar, b_bar, *_ = rule.vjp(backend, inputs, outputs, (w_bar, v_bar))
        a_batch, b_batch = problem.plan.batches
        return sum_to_batch(xp, a_bar, a_batch), sum_to_batch(xp, b_bar, b_batch)

    return result, pullback


@declare("a", "b", directions=("a_dot", "b_dot"), numbers=("factor",))
def eigh_jvp(
    a: ArrayT | Nested,
    a_dot: Array | None,
    b: Array | Metric | None = None,
    b_dot: Array | None = None,
    **options: Any,
) -> tuple[EighResult[ArrayT], tuple[ArrayT, ArrayT]]:
    """Solve as `eigh` does, with the same options, and differentiate along `a_dot` and `b_dot`.

    Returns
    -------
    result : EighResult
    (w_dot, v_dot) : arrays
        The derivatives along the Hermitian parts of the directions; None stands for zero.
    """
    if b is None and b_dot is not None:
        raise ValueError("b_dot is given without b")
    problem, rule, inputs, outputs = _solve(a, b, **options)
    backend, (w, v) = problem.backend, outputs[:2]
    a_dot = as_direction(backend, "a_dot", a_dot, v)
    b_dot = as_direction(backend, "b_dot", b_dot, v)
    if a_dot is None and b_dot is None:
        a_dot = backend.xp.zeros_like(v)
    with backend.exact_arithmetic():
        w_dot, v_dot, *_ = rule.jvp(backend, inputs, outputs, (a_dot, b_dot))
    return EighResult(w, v), (w_dot, v_dot)


def _solve(
    a: Array, b: Any, *, factor: Any = None, **options: Any
) -> tuple[Problem, EighRule, Arrays, Arrays]:
    problem = pose(a, b, **options)
    if problem.frame is not None:
        raise ValueError(
            "a Metric made with rcond is differentiated by autodiff only: call eigh on torch "
            "tensors, or project a and b on the subspace that you keep"
        )
    rule, factor = problem.plan.rule._replace(b_varies=True, moves=True), problem.as_factor(factor)
    inputs = EighInputs(problem.a, problem.b, problem.basis, problem.mask, factor)
    return problem, rule, inputs, problem.solve(rule, factor)
