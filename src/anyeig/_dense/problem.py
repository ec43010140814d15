"""A checked dense problem: the common way in for every function that decomposes a matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anyeig._base import errors
from anyeig._base.backend import Array, Arrays, Backend
from anyeig._base.errors import Status
from anyeig._base.inputs import (
    as_mask,
    as_operands,
    as_parameter,
    batch_shape,
    check_square,
    with_rank,
)
from anyeig._base.matrix import adjoint, epsilon, hermitian_part, may_hold, noise_of, real, select
from anyeig._base.options import Broadening, OnError, Scheme, check_choice
from anyeig._base.product import product
from anyeig._dense.condense import condense
from anyeig._dense.metric import Metric, refactorize
from anyeig._dense.padding import place_ghosts, real_pairs, zero_padding
from anyeig._dense.phase import fix_phase
from anyeig._dense.rule import EighRule
from anyeig._dense.subspace import Subspace
from anyeig._dense.symmetry import asymmetry_tolerance, clean


class Problem(NamedTuple):
    """Operands of one dtype, with the same number of batch axes."""

    backend: Backend
    a: Array
    b: Array | None
    basis: Array | None  # an inverse factor of b, if one is known
    mask: Array | None
    frame: Array | None  # with rcond: the basis in which a, b and mask are written
    status: Array | None  # failures that are known before the solve
    scheme: str
    tolerance: float | None
    input_eps: float  # of the coarsest operand as it was given
    on_error: str
    names: tuple[str, str]
    batches: tuple[tuple[int, ...], tuple[int, ...]]  # of a and b as they were given
    given: Arrays | None = None  # with a frame: a, b and mask in the caller's basis
    inverts: bool = False  # as in `EighRule`

    @property
    def noise(self) -> float:
        """The eps of the rounding in the operands."""
        return noise_of(self.backend.xp, self.a, self.input_eps)

    def rule(self, broadening: str | None = "cond", moves: bool = False) -> EighRule:
        check_choice("broadening", broadening, Broadening)
        b_varies = self.backend.is_tracked(self.b)
        may_wait = self.on_error == "raise"
        options = b_varies, may_wait, moves, self.inverts
        return EighRule(self.scheme, broadening, self.tolerance, True, *options)

    def inputs(self, factor: Any = None) -> Arrays:
        """Return the inputs of the rule, with the broadening factor checked."""
        if factor is not None:
            backend, xp = self.backend, self.backend.xp
            given = factor
            factor = backend.detach(as_parameter(backend, "factor", given, real(xp, self.a)))
            is_known = isinstance(given, (int, float)) or backend.is_on_host(factor)
            if factor.ndim != 0 or (is_known and not 0 <= given < float("inf")):
                raise ValueError(f"factor must be one finite number, 0 or more; got {given!r}")
            factor = with_rank(xp, factor, self.a.ndim - 2)
        return self.a, self.b, self.basis, self.mask, factor

    def solve(self, rule: EighRule, inputs: Arrays) -> Arrays:
        """Return the outputs of the rule, whose vectors are in the frame, or raise."""
        _, _, status, _ = outputs = self.backend.apply(rule, *inputs)
        if self.on_error == "raise":
            if self.status is not None:
                status = self.backend.xp.where(self.status != Status.OK, self.status, status)
            errors.raise_failure(self.backend, status, self.names, self.batches)
        return outputs

    def leave_frame(self, v: Array) -> Array:
        """Write the vectors of `solve` in the caller's basis."""
        if self.frame is None:
            return v
        backend, xp = self.backend, self.backend.xp
        with backend.exact_arithmetic():
            ghosts = backend.detach(self.frame @ place_ghosts(xp, 0 * v, self.mask))
            lengths = xp.linalg.vector_norm(ghosts, axis=-2, keepdims=True)
            ghosts = ghosts / select(xp, lengths > 0, lengths, 1.0)
            is_real = real_pairs(xp, self.mask)[..., None, :] | xp.isnan(v)
            v = xp.where(is_real, product(backend, self.frame, v), ghosts)
            return fix_phase(xp, v)

    def reject(self, x: Array, failed: Array, cause: str, message: Callable[[Any], str]) -> Array:
        """Raise for the first matrix that failed, with `message(index)`, or give it NaN in `x`."""
        if self.on_error == "raise":
            index = errors.first_failure(self.backend, failed)
            if index is not None:
                text = f"{errors.label(self.names[0], index)} {message(index)}"
                raise errors.LinAlgError(text, index, cause)
        if not may_hold(self.backend, failed):
            return x
        # A product, so that the derivatives are NaN too.
        xp = self.backend.xp
        poison = errors.blank(xp, failed, xp.ones_like(failed, dtype=x.dtype))
        return x * xp.reshape(poison, (*failed.shape, *[1] * (x.ndim - failed.ndim)))


def pose(
    a: Any,
    b: Any = None,
    *,
    mask: Any = None,
    scheme: str = "chol",
    on_error: str = "raise",
    symmetrize: bool = False,
    names: tuple[str, str] = ("a", "b"),
) -> Problem:
    """Check the operands and options that all dense functions share."""
    check_choice("scheme", scheme, Scheme)
    check_choice("on_error", on_error, OnError)
    if a is None:
        raise TypeError(f"{names[0]} must be an array; got None")
    metric = b if isinstance(b, Metric) else None
    b = b if metric is None else metric.b
    backend, (a, b), input_eps = as_operands(**{names[0]: a, names[1]: b})
    xp = backend.xp
    check_square(names[0], a)
    if b is not None:
        check_square(names[1], b, a.shape[-1])
    is_new_mask = metric is not None and mask is not None and mask is not metric.mask
    mask = as_mask(backend, mask, a)
    batches = tuple(a.shape[:-2]), () if b is None else tuple(b.shape[:-2])
    tolerance = asymmetry_tolerance(input_eps, symmetrize)

    basis = status = None
    if metric is not None:
        if is_new_mask or epsilon(xp, b) != epsilon(xp, metric.b):
            metric = refactorize(backend, metric, b, mask)
        scheme, mask, status = metric.scheme, metric.mask, metric._status
        basis = xp.astype(metric._basis, a.dtype, copy=False)
    masks = () if mask is None else mask.shape[:-1]
    rank = len(batch_shape(**{names[0]: batches[0], names[1]: batches[1]}, mask=masks))
    a, b, basis = (with_rank(xp, x, rank + 2) for x in (a, b, basis))
    problem = Problem(
        *(backend, a, b, basis, with_rank(xp, mask, rank + 1), None, status),
        *(scheme, tolerance, input_eps, on_error, names, batches),
    )
    if metric is None or metric._subspace is None:
        return problem
    with backend.exact_arithmetic():
        return _restrict(problem, metric._subspace)


def _restrict(problem: Problem, subspace: Subspace) -> Problem:
    """Write a problem in the space that `rcond` keeps."""
    backend, xp, (a_name, b_name) = problem.backend, problem.backend.xp, problem.names
    _, status = clean(backend, backend.detach(problem.a), problem.mask, problem.tolerance)
    status = xp.maximum(problem.status, status)
    a = hermitian_part(xp, zero_padding(xp, problem.a, problem.mask))
    frame, is_singular = condense(backend, a, subspace, problem.noise)
    b = xp.astype(subspace.b, a.dtype, copy=False)
    if is_singular is not None and backend.is_tracked(problem.b):
        # Mass that is added at a condensed node moves the eigenvalues too.
        whole = zero_padding(xp, problem.b, problem.mask)
        whole = product(backend, adjoint(xp, frame), whole, frame)
        b = backend.detach(b) + (whole - backend.detach(whole))
    a = errors.blank(xp, status != Status.OK, product(backend, adjoint(xp, frame), a, frame))
    if is_singular is not None:
        a = problem.reject(
            a,
            is_singular & (status == Status.OK),
            "singular pencil",
            lambda _: (
                f"is singular in the null space of {b_name}, and yet couples that space to the "
                f"rest, as a Lagrange multiplier does. Eliminate such constraints from {a_name} "
                f"and {b_name} first, or mark their rows as padding with mask."
            ),
        )
    return problem._replace(
        a=a,
        b=with_rank(xp, b, a.ndim),
        mask=with_rank(xp, subspace.kept, a.ndim - 1),
        frame=frame,
        status=status,
        scheme="chol" if problem.scheme == "lowd" else problem.scheme,
        tolerance=None,
        given=(problem.a, problem.b, problem.mask),
    )
