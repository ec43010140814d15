"""The eigendecomposition and its derivatives. With X = Vᴴ Ȧ V, Y = Vᴴ Ḃ V and G = Vᴴ V̄:

    ẇ = diag(X − Y Λ)                 V̇ = V (F ∘ (X − Y Λ) − T ∘ Y/2)
    Ā = V herm(diag(w̄) + F ∘ G) Vᴴ    B̄ = −V herm((diag(w̄) + F ∘ G) Λ + T ∘ G/2) Vᴴ

F holds the broadened inverse gaps, and Tᵢⱼ = 1 − Fᵢⱼ (λⱼ − λᵢ) tells how tied a pair is. The terms
in T keep the normalisation inside a tied group, where F is zero.
"""

import math
from typing import NamedTuple

from anyeig import _tie_warning
from anyeig._backend import Array, Arrays, Backend, device
from anyeig._broadening import error_scale, inverse_gaps, split_ties
from anyeig._errors import ILL_CONDITIONED, blank
from anyeig._inputs import batch_shape
from anyeig._matrix import (
    adjoint,
    assemble,
    diagonal,
    from_basis,
    hermitian_part,
    identity,
    to_basis,
    total,
)
from anyeig._matrix import real as real_part
from anyeig._padding import real_pairs, zero_ghosts, zero_padding
from anyeig._phase import pull_phase, push_phase
from anyeig._refine import refine
from anyeig._solve import SCHEMES, solve


class EighRule(NamedTuple):
    """(a, b, basis, mask, factor) → (w, v, status).

    `basis`, if given, is a constant inverse factor of b. `may_wait` allows a look at values that
    are on another device.
    """

    scheme: str = "chol"
    broadening: str | None = "cond"
    tolerance: float | None = None
    vectors: bool = True
    b_varies: bool = True
    may_wait: bool = True
    warns: bool = True

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        a, b, basis, mask, factor = inputs
        xp, n = backend.xp, a.shape[-1]
        batch = batch_shape(
            a=a.shape[:-2],
            b=() if b is None else b.shape[:-2],
            basis=() if basis is None else basis.shape[:-2],
            mask=() if mask is None else mask.shape[:-1],
            factor=() if factor is None else factor.shape,
        )
        if n == 0 or 0 in batch:
            w = xp.zeros((*batch, n), dtype=real_part(xp, a).dtype, device=device(a))
            v = xp.zeros((*batch, n, n), dtype=a.dtype, device=device(a))
            return w, v, xp.zeros(batch, dtype=xp.int8, device=device(a))
        if a.shape[:-2] != batch:
            a = xp.broadcast_to(a, (*batch, n, n))

        b_status = None
        if b is not None and basis is None:
            metrics = batch_shape(b=b.shape[:-2], mask=() if mask is None else mask.shape[:-1])
            if self.scheme == "lowd" or math.prod(metrics) < math.prod(batch):
                basis, b_status = SCHEMES[self.scheme](backend, b, mask, self.tolerance)
        w, v, status = backend.accelerate(
            solve,
            *(a, b, basis, mask),
            vectors=self.vectors,
            tolerance=self.tolerance,
            triangular=self.scheme != "lowd",
        )
        status = status if b_status is None else xp.maximum(status, b_status)
        w, v, status = self._remedy(backend, a, b, mask, w, v, status)
        if self.broadening == "split":
            w = split_ties(xp, w, scale_of(backend, inputs, w, v), real_pairs(xp, mask), factor)
        return w, v, status

    def _remedy(
        self, backend: Backend, a: Array, b: Array, mask: Array, w: Array, v: Array, status: Array
    ) -> Arrays:
        """Solve ill-conditioned problems again, or give them NaN if they cannot be seen."""
        xp = backend.xp
        if self.scheme != "stable":
            if not (backend.is_readable(w) if self.may_wait else backend.is_on_host(w)):
                inexact = status == ILL_CONDITIONED
                return blank(xp, inexact, w), v if v is None else blank(xp, inexact, v), status
            if not (xp.max(status) if status.ndim else status):
                return w, v, status
        return backend.accelerate(refine, a, b, mask, w, v, status)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        xp, mask, factor = backend.xp, inputs[3], inputs[4]
        w, v, _ = outputs
        if tangents[0] is None and tangents[1] is None:
            return None, None, None
        if 0 in w.shape:
            return xp.zeros_like(w), xp.zeros_like(v), None
        real = real_pairs(xp, mask)
        v = zero_ghosts(xp, v, real)
        x, y = (
            None if t is None else hermitian_part(xp, to_basis(xp, v, zero_padding(xp, t, mask)))
            for t in tangents[:2]
        )
        change = total(x, None if y is None else -y * w[..., None, :])
        scale = scale_of(backend, inputs, w, v)
        inverse, tied = inverse_gaps(xp, w, scale, real, self.broadening, factor)
        v_dot = v @ (inverse * change if y is None else inverse * change - tied * y / 2)
        return xp.astype(diagonal(xp, change), w.dtype, copy=True), push_phase(xp, v, v_dot), None

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        xp, b, mask, factor = backend.xp, inputs[1], inputs[3], inputs[4]
        w, v, _ = outputs
        w_bar, v_bar, _ = cotangents
        b_varies = self.b_varies and b is not None
        if w_bar is None and v_bar is None:
            return None, None, None, None, None
        if 0 in w.shape:
            return xp.zeros_like(v), xp.zeros_like(v) if b_varies else None, None, None, None
        if v_bar is None:
            w_bar = zero_ghosts(xp, w_bar, real_pairs(xp, mask))
            b_bar = backend.accelerate(assemble, v, -w * w_bar) if b_varies else None
            return backend.accelerate(assemble, v, w_bar), b_bar, None, None, None
        a_bar, b_bar, inexact = backend.accelerate(
            pull_back,
            *(None if b is None else inputs[0], w, v, mask, factor, w_bar, v_bar),
            broadening=self.broadening,
            b_varies=b_varies,
        )
        if inexact and self.warns:
            _tie_warning.warn()
        return a_bar, b_bar, None, None, None


def pull_back(
    backend: Backend,
    a: Array | None,
    w: Array,
    v: Array,
    mask: Array | None,
    factor: Array | None,
    w_bar: Array | None,
    v_bar: Array,
    *,
    broadening: str | None,
    b_varies: bool,
) -> tuple[Array, Array | None, bool]:
    """Return Ā, B̄ if b varies, and whether to warn of ties. `a` is None if there is no b."""
    xp = backend.xp
    real, scale = real_pairs(xp, mask), _scale(backend, a, mask, w, v)
    v, v_bar, w_bar = (zero_ghosts(xp, x, real) for x in (v, v_bar, w_bar))
    g = adjoint(xp, v) @ pull_phase(xp, v, v_bar)
    inverse, tied = inverse_gaps(xp, w, scale, real, broadening, factor)
    change = inverse * g
    if w_bar is not None:
        change = change + identity(xp, v) * w_bar[..., None, :]
    a_bar, b_bar = from_basis(xp, v, hermitian_part(xp, change)), None
    if b_varies:
        b_bar = from_basis(xp, v, -hermitian_part(xp, change * w[..., None, :] + tied * g / 2))
    inexact = broadening in ("cond", "lorn") and _tie_warning.is_inexact(
        backend, w, v, scale, real, w_bar, v_bar, g
    )
    return a_bar, b_bar, inexact


def scale_of(backend: Backend, inputs: Arrays, w: Array, v: Array) -> Array:
    """Return the error scale, as a constant, of the solution of an `EighRule`."""
    a, b, _, mask = inputs[:4]
    return _scale(backend, None if b is None else a, mask, w, v)


def _scale(backend: Backend, a: Array | None, mask: Array | None, w: Array, v: Array) -> Array:
    a = None if a is None else zero_padding(backend.xp, backend.detach(a), mask)
    return error_scale(backend.xp, a, backend.detach(w), backend.detach(v))
