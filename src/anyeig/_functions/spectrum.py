"""A solved problem, on which functions of the matrix are built."""

from typing import Any, NamedTuple

from anyeig._base.backend import Array, Arrays
from anyeig._base.inputs import as_parameter, batch_shape, with_rank
from anyeig._base.matrix import adjoint, indices, real, select
from anyeig._base.product import product
from anyeig._dense.daleckii_krein import FunctionRule, TraceRule
from anyeig._dense.padding import real_pairs, zero_ghosts
from anyeig._dense.problem import Problem


class Spectrum(NamedTuple):
    """Constant eigenpairs. Ghosts have zero vectors and the lowest real value, to suit any f."""

    problem: Problem
    w: Array
    v: Array
    drift: Array  # zero, with the derivative of w
    real: Array | None

    @property
    def inputs(self) -> Arrays:
        """The first four inputs of every rule."""
        return self.problem.a, self.problem.b, self.w, self.v

    @property
    def b_varies(self) -> bool:
        return self.problem.backend.is_tracked(self.problem.b)

    def function(self, jet: Array) -> Array:
        """Return V f(w) Vᴴ."""
        backend, frame = self.problem.backend, self.problem.frame
        if self.real is not None:  # f must have one value where the ghosts and the lowest pair lie
            jet = backend.xp.where(self.real[..., None, :], jet, jet[..., :1])
        (result,) = backend.apply(FunctionRule(self.b_varies), *self.inputs, jet)
        if frame is None:
            return result
        return product(backend, frame, result, adjoint(backend.xp, frame))

    def trace(self, jet: Array) -> Array:
        """Return Σ f(w), over real pairs."""
        backend = self.problem.backend
        jet = zero_ghosts(backend.xp, jet, self.real)
        return backend.apply(TraceRule(self.b_varies), *self.inputs, self.drift, jet)[0]

    def real_count(self) -> Array:
        """Return the number of real pairs, with an axis to broadcast over w."""
        xp = self.problem.backend.xp
        if self.real is None:
            return xp.full_like(self.w[..., :1], self.w.shape[-1])
        return xp.sum(xp.astype(self.real, self.w.dtype), axis=-1, keepdims=True)

    def level(self, place: Array, of: Array = None) -> Array:
        """Return the real eigenvalue nearest to a place in the order, or its entry in `of`."""
        xp = self.problem.backend.xp
        place = xp.minimum(place, self.real_count() - 1)
        index = xp.astype(select(xp, place > 0, place), indices(xp, place).dtype)
        index, values = xp.broadcast_arrays(index, self.w if of is None else of)
        return xp.take_along_axis(values, index[..., :1], axis=-1)


def solve_spectrum(problem: Problem, **parameters: Any) -> tuple[Spectrum, list[Array]]:
    """Solve a problem, and check parameters that hold one number for each matrix.

    The parameters come back with an axis to broadcast over w, and None stays None.
    """
    backend, xp = problem.backend, problem.backend.xp
    given = {
        name: as_parameter(backend, name, x, real(xp, problem.a))
        for name, x in parameters.items()
        if x is not None
    }
    batches = {name: tuple(x.shape) for name, x in given.items()}
    rank = len(batch_shape(**{problem.names[0]: problem.a.shape[:-2]}, **batches))
    problem = problem._replace(
        a=with_rank(xp, problem.a, rank + 2),
        b=with_rank(xp, problem.b, rank + 2),
        basis=with_rank(xp, problem.basis, rank + 2),
        mask=with_rank(xp, problem.mask, rank + 1),
    )
    live, v, *_ = problem.solve(problem.rule(), problem.inputs())
    batch = batch_shape(**{problem.names[0]: live.shape[:-1]}, **batches)
    w, v, is_real = backend.detach(live), backend.detach(v), real_pairs(xp, problem.mask)
    drift = live - w
    if is_real is not None:
        w = xp.where(is_real, w, select(xp, is_real[..., :1], w[..., :1], 1.0))
        v = zero_ghosts(xp, v, is_real)
    if w.shape[:-1] != batch:
        w = xp.broadcast_to(w, (*batch, w.shape[-1]))
    columns = [
        with_rank(xp, given[name][..., None], rank + 1) if name in given else None
        for name in parameters
    ]
    return Spectrum(problem, w, v, drift, is_real), columns
