"""First derivatives of a few eigenpairs, from the solution alone.

A change of the matrices reaches the pairs only through Ȧ V and Ḃ V, so the rule takes A V and B V
as its inputs and the library differentiates those two products. Within the span of V the formulas
are those of `eigh`. Outside it, column j of V̇ is −(A − λⱼ B)⁺ (Ȧ − λⱼ Ḃ) vⱼ, which conjugate
gradients find.
"""

from collections.abc import Callable
from dataclasses import dataclass

from anyeig._base.backend import Array, Arrays, Backend
from anyeig._base.errors import LinAlgError
from anyeig._base.matrix import adjoint, diagonal, hermitian_part, pairs, select
from anyeig._dense import ties as _ties
from anyeig._dense.phase import pull_phase, push_phase
from anyeig._dense.rule import inverted, settled_change
from anyeig._krylov.columns import dots, nonzero, norms, project_out, safe_norms
from anyeig._krylov.goal import Patience
from anyeig._krylov.pencil import Pencil

_GRACE_STEPS = 2000


@dataclass(frozen=True, eq=False)
class ImplicitRule:
    """(A V, B V, w, V) → (w, V), for the solved pairs of a pencil."""

    pencil: Pencil
    tol: float

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        return tuple(backend.xp.asarray(x, copy=True) for x in inputs[2:])

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        return backend.apply(_Final(self._push), *inputs, *tangents[:2])

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        if all(x is None for x in cotangents):
            return None, None, None, None
        bars = backend.apply(_Final(self._pull), *inputs, *cotangents)
        return *(x if x is None else bar for x, bar in zip(inputs, bars, strict=False)), None, None

    def _push(self, w: Array, v: Array, av_dot: Array | None, bv_dot: Array | None) -> Arrays:
        xp = self.pencil.xp
        av_dot, bv_dot = (xp.zeros_like(v) if t is None else t for t in (av_dot, bv_dot))
        x, y = (hermitian_part(xp, adjoint(xp, v) @ t) for t in (av_dot, bv_dot))
        change = x - xp.add(*pairs(w / 2)) * y
        inverse, _ = inverted(xp, *_ties.true_gaps(xp, w, self._links(w, v), None))
        inside = v @ (inverse * change - y / 2)
        outside = self._solve_outside(w, v, bv_dot * w - av_dot)
        return xp.asarray(diagonal(xp, change), copy=True), push_phase(xp, v, inside + outside)

    def _pull(self, w: Array, v: Array, w_bar: Array | None, v_bar: Array | None) -> Arrays:
        backend, xp = self.pencil.backend, self.pencil.xp
        if v_bar is None:
            av_bar = v * w_bar
            return av_bar, -av_bar * w
        v_bar = pull_phase(xp, v, v_bar)
        g = adjoint(xp, v) @ v_bar
        change, _ = settled_change(backend, w, v, self._links(w, v), None, w_bar, v_bar, g, True)
        change = hermitian_part(xp, change)
        outside = self._solve_outside(w, v, v_bar)
        inside_b = xp.add(*pairs(w / 2)) * change + hermitian_part(xp, g) / 2
        return v @ change - outside, outside * w - v @ inside_b

    def _links(self, w: Array, v: Array) -> Array:
        xp = self.pencil.xp
        return _ties.link(xp, w, 8 * self.pencil.eps * self.pencil.seen(v))

    def _solve_outside(self, w: Array, v: Array, rhs: Array) -> Array:
        """Solve (A − λⱼ B) yⱼ = rhsⱼ in the complement of V, where each system is definite."""
        pencil, xp = self.pencil, self.pencil.xp
        bv, scale = pencil.times_b(v), nonzero(xp, safe_norms(xp, rhs))
        residual = project_out(xp, rhs / scale, bv, v)
        y = heading = xp.zeros_like(rhs)
        energy, patience, step = xp.ones_like(w), Patience(_GRACE_STEPS), 0
        while (error := float(xp.max(sizes := norms(xp, residual)))) > self.tol:
            z = residual if pencil.preconditioner is None else pencil.preconditioner(residual)
            z = project_out(xp, z, v, bv)
            last_energy, energy = energy, dots(xp, residual, z)
            heading = z + heading * (energy / nonzero(xp, last_energy))
            image = pencil.terms.product(heading) - pencil.times_b(heading) * w
            curvature = dots(xp, heading, image)
            is_open = sizes > self.tol
            is_flat = xp.abs(curvature) <= 8 * pencil.eps * pencil.seen(heading)
            if xp.any(is_open & is_flat) or patience.is_spent(error, step := step + 1):
                raise LinAlgError(
                    "the eigenvectors have no derivative that can be resolved: a wanted eigenvalue "
                    "is tied, or nearly, with one left out. Choose k so that a gap follows it.",
                    cause="no convergence",
                )
            length = select(xp, is_open, energy / curvature)
            y, heading = y + heading * length, select(xp, is_open, heading)
            residual = project_out(xp, residual - image * length, bv, v)
        return y * scale


@dataclass(frozen=True, eq=False)
class _Final:
    """Computes a derivative without recording it, and refuses to be differentiated in turn."""

    compute: Callable[..., Arrays]

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        xp, present = backend.xp, [x for x in inputs if x is not None]
        if inputs[3].ndim == 2:
            return self.compute(*inputs[2:])
        # An adapter has vectorised the rule.
        results = [
            self.forward(backend, *(x if x is None else x[i % x.shape[0], ...] for x in inputs))
            for i in range(max(x.shape[0] for x in present))
        ]
        return tuple(xp.stack(parts) for parts in zip(*results, strict=True))

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, _: Arrays) -> Arrays:
        raise NotImplementedError(
            "the iterative methods of partial_eigh have first derivatives only. For higher ones "
            'pass method="dense".'
        )

    vjp = jvp
