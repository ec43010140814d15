"""All eigenpairs of dense matrices, and their derivatives for libraries with no autodiff."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

from anyeig._base.backend import Array, Arrays, ArrayT, Nested
from anyeig._base.declaration import declare
from anyeig._base.inputs import as_direction, batch_shape, sum_to_batch
from anyeig._base.options import Broadening, OnError, Scheme
from anyeig._dense.metric import Metric
from anyeig._dense.problem import Problem, pose
from anyeig._dense.rule import EighInputs, EighRule


class EighResult(NamedTuple, Generic[ArrayT]):
    """Eigenvalues in ascending order, and the eigenvectors as columns."""

    eigenvalues: ArrayT
    eigenvectors: ArrayT


class Route(NamedTuple):
    """How a problem would be solved, and why."""

    backend: str
    route: str
    reason: str

    def __str__(self) -> str:
        return f"{self.backend}, {self.route}: {self.reason}"


@declare("a", "b", numbers=("factor",), stacks=(1, 0))
def eigh(
    a: ArrayT | Nested,
    b: Array | Metric | None = None,
    *,
    mask: Array | None = None,
    scheme: Scheme = "chol",
    broadening: Broadening = "cond",
    factor: Array | float | None = None,
    on_error: OnError = "raise",
    symmetrize: bool = False,
) -> EighResult[ArrayT]:
    """Solve A z = λ z, or A z = λ B z, for stacks of Hermitian matrices.

    Parameters
    ----------
    a : array, shape (..., n, n)
        Real symmetric or complex Hermitian, with both triangles filled.
    b : array or Metric, shape (..., n, n), optional
        Positive definite. The batch axes of `a`, `b` and `mask` broadcast.
    mask : bool array, shape (..., n), optional
        True for real rows; the other rows and columns are padding, and are never read.
    scheme : {"chol", "lowd", "stable"}
        Reduce by Cholesky's factor of `b`, or by Löwdin's b^(1/2). A `Metric` brings its own.
        Either turns to a slower, stable method for a matrix that is graded, or whose `b` is
        ill-conditioned. Where that cannot be seen (the CUDA kernel with `on_error="nan"`) the
        matrix gets NaN, unless the scheme is "stable", which always runs that method too.
    broadening : {"cond", "lorn", "split", None}
        With a `factor`, the formula that stands in for 1/gap in derivatives. Without one, the
        first three share one rule, which is right at ties or refuses. None divides by every gap.
    factor : float or 0-d array, optional
        The absolute ε of the broadening.
    on_error : {"raise", "nan"}
        With "nan", and always under a trace, a matrix that fails gets NaN and the others
        are untouched.
    symmetrize : bool
        Accept any square matrix, and solve its Hermitian part.

    Returns
    -------
    eigenvalues : array, shape (..., n)
        Ascending, followed by a 0 for each row of padding.
    eigenvectors : array, shape (..., n, n)
        Columns, with Vᴴ B V = I. The first of the largest entries of each is real and positive.

    Raises
    ------
    LinAlgError
        If a matrix is not finite or not Hermitian, `b` is not positive definite, or the solve
        does not converge.

    Examples
    --------
    >>> import anyeig
    >>> anyeig.eigh([[2, 1], [1, 2]]).eigenvalues
    array([1., 3.])
    """
    problem = pose(a, b, mask, scheme, on_error, symmetrize, broadening)
    return EighResult(*decompose(problem, factor))


def decompose(problem: Problem, factor: Any = None) -> tuple[Array, Array]:
    """Return the values and the vectors of a checked problem."""
    is_tracked = problem.backend.is_tracked(problem.a, problem.b)
    rule = problem.recorded_rule(moves=True) if is_tracked else problem.plan.rule
    w, v, _, _ = problem.solve(rule, None if factor is None else problem.as_factor(factor))
    is_framed = problem.frame is not None and problem.plan.rule.vectors
    return w, problem.leave_frame(v) if is_framed else v


@declare("a", "b", stacks=(0, 0))
def eigvalsh(
    a: ArrayT | Nested,
    b: Array | Metric | None = None,
    *,
    mask: Array | None = None,
    scheme: Scheme = "chol",
    on_error: OnError = "raise",
    symmetrize: bool = False,
) -> ArrayT:
    """Return the eigenvalues of `eigh`, which describes the parameters, without the vectors."""
    problem = pose(a, b, mask, scheme, on_error, symmetrize, vectors=False)
    return decompose(problem)[0]


def explain(a: Array, b: Array | Metric | None = None) -> Route:
    """Tell which route `eigh(a, b)` would take, and why, without solving anything.

    Returns
    -------
    Route
        `.route` is "kernel" or "single" (the CPU kernels for batches and for one matrix), "lapack"
        (without numba), "cuda" (the opt-in GPU kernel) or "linalg" (the library's own routine). It
        depends on shape and device, never on values.
    """
    problem = pose(a, b)
    batch = batch_shape(a=problem.plan.batches[0], b=problem.plan.batches[1])
    route, reason = problem.backend.route((*batch, *problem.a.shape[-2:]), problem.a)
    return Route(problem.backend.name, route, reason)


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
    problem = pose(a, b, vectors=True, inverts=False, names=("a", "b"), **options)
    if problem.frame is not None:
        raise ValueError(
            "a Metric made with rcond is differentiated by autodiff only: call eigh on torch "
            "tensors, or project a and b on the subspace that you keep"
        )
    rule, factor = problem.plan.rule._replace(b_varies=True, moves=True), problem.as_factor(factor)
    inputs = EighInputs(problem.a, problem.b, problem.basis, problem.mask, factor)
    return problem, rule, inputs, problem.solve(rule, factor)
