"""The eigendecomposition and its derivatives. With X = Vᴴ Ȧ V, Y = Vᴴ Ḃ V and G = Vᴴ V̄:

    ẇ = diag(X − Y Λ)                 V̇ = V (F ∘ (X − Y Λ) − T ∘ Y/2)
    Ā = V herm(diag(w̄) + F ∘ G) Vᴴ    B̄ = −V herm((diag(w̄) + F ∘ G) Λ + T ∘ G/2) Vᴴ

F holds the inverse gaps, and Tᵢⱼ = 1 − Fᵢⱼ (λⱼ − λᵢ) tells how tied a pair is. The terms in T keep
the normalisation inside a tied group, where F is zero. There `ties` stands in for F ∘ G, or, if a
factor is given, `broadening` for F.
"""

import math
from typing import Any, NamedTuple

from anyeig._base.backend import Array, Arrays, Backend, device
from anyeig._base.errors import Status, blank, flag
from anyeig._base.inputs import batch_shape
from anyeig._base.matrix import (
    adjoint,
    assemble,
    diagonal,
    epsilon,
    from_basis,
    hermitian_part,
    identity,
    pairs,
    select,
    to_basis,
    total,
)
from anyeig._base.matrix import real as real_part
from anyeig._base.options import Broadening, Scheme
from anyeig._dense import ties
from anyeig._dense.broadening import error_scale, inverse_gaps, is_inexact, split_ties, warn_of_ties
from anyeig._dense.grading import is_lost
from anyeig._dense.padding import real_pairs, zero_ghosts, zero_padding
from anyeig._dense.phase import pull_phase, push_phase
from anyeig._dense.refine import refine
from anyeig._dense.solve import SCHEMES, solve
from anyeig._dense.symmetry import STATUSES, clean


class EighInputs(NamedTuple):
    """The inputs of `EighRule`, or their cotangents."""

    a: Array = None
    b: Array | None = None
    basis: Array | None = None  # a constant inverse factor of b
    mask: Array | None = None
    factor: Array | None = None
    floor: Array | None = None  # with `inverts`: values below it need not be resolved


class EighRule(NamedTuple):
    """`EighInputs` → (w, v, status, links).

    `may_wait` allows a look at values that are on another device, and an error in place of NaN.
    `moves` lets tied values be set apart for the sake of a derivative; `links` then tells which
    were tied, and is otherwise None. `inverts` says that the result hangs on the smallest values,
    which single precision may not resolve.
    """

    scheme: Scheme = "chol"
    broadening: Broadening = "cond"
    tolerance: float | None = None
    vectors: bool = True
    b_varies: bool = True
    may_wait: bool = True
    moves: bool = False
    inverts: bool = False

    def unrecorded(self) -> "EighRule":
        return self._replace(moves=False)

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        w, v, status = self._solve(backend, *inputs)
        if not self.moves:
            return w, v, status, None
        xp, given = backend.xp, EighInputs(*inputs)
        if self._settles(w, given.factor):
            w, v, links = self._part(backend, given, w, v, moves=True)
            return w, v, status, links
        if self.broadening == "split" and given.factor is not None and 0 not in w.shape:
            scale = _scale_of(backend, given, w, v)
            w = split_ties(xp, w, scale, real_pairs(xp, given.mask), given.factor)
        return w, v, status, None

    def _settles(self, w: Array, factor: Array | None) -> bool:
        """Tell whether ties are possible, and left to the default rule."""
        has_pairs = w.shape[-1] > 1 and 0 not in w.shape
        return has_pairs and factor is None and self.broadening is not None

    def _part(self, backend: Backend, given: EighInputs, w: Array, v: Array, moves: bool) -> Arrays:
        arrays = map(backend.detach, (given.a, given.b, given.mask, w, v))
        return backend.accelerate(ties.part_ties, *arrays, moves=moves, may_wait=self.may_wait)

    def _links(self, backend: Backend, given: EighInputs, outputs: Arrays) -> Array | None:
        w, v, _, links = outputs
        if links is None and self._settles(w, given.factor):
            *_, links = self._part(backend, given, w, v, moves=False)
        return links

    def _solve(self, backend: Backend, *inputs: Array) -> Arrays:
        a, b, basis, mask, factor, floor = inputs
        xp, n, batch, b_status = backend.xp, a.shape[-1], a.shape[:-2], None
        if b is not None or mask is not None or factor is not None or floor is not None:
            b_batch = () if b is None else b.shape[:-2]
            masks = () if mask is None else mask.shape[:-1]
            bases = () if basis is None else basis.shape[:-2]
            factors = () if factor is None else factor.shape
            floors = () if floor is None else floor.shape[:-1]
            others = {"basis": bases, "mask": masks, "factor": factors, "floor": floors}
            batch = batch_shape(a=batch, b=b_batch, **others)
        if n == 0 or 0 in batch:
            w = xp.zeros((*batch, n), dtype=real_part(xp, a).dtype, device=device(a))
            v = xp.zeros((*batch, n, n), dtype=a.dtype, device=device(a))
            return w, v, xp.zeros(batch, dtype=xp.int8, device=device(a))
        if a.shape[:-2] != batch:
            a = xp.broadcast_to(a, (*batch, n, n))
        if b is not None and basis is None:
            metrics = batch if b_batch == batch else batch_shape(b=b_batch, mask=masks)
            # A solve factorises a lone b once by itself, and any other for each matrix.
            is_shared = metrics != batch and math.prod(metrics) > 1
            if is_shared or self.scheme == "lowd":
                basis, b_status = SCHEMES[self.scheme](backend, b, mask, self.tolerance)
        options: dict[str, Any] = {"vectors": self.vectors, "tolerance": self.tolerance}
        can_look = backend.is_on_host(a)
        if not can_look and backend.is_readable(a):
            # A library's own routine waits for its device anyway.
            can_look = self.may_wait or backend.route(a.shape, a)[0] == "linalg"
            blind = "refine" if self.scheme == "stable" else "nothing"
            options["after"] = "look" if can_look else blind
        w, v, status = backend.accelerate(
            solve, a, b, basis, mask, triangular=self.scheme != "lowd", **options
        )
        is_final = status is None or options.get("after") == "nothing"
        if status is None:
            status = xp.zeros(batch, dtype=xp.int8, device=device(a))
        status = status if b_status is None else xp.maximum(status, b_status)
        if is_final and not (self.inverts and epsilon(xp, w) > 1e-10):
            return w, v, status
        return self._remedy(backend, (a, *inputs[1:]), w, v, status, can_look)

    def _remedy(
        self, backend: Backend, inputs: Arrays, w: Array, v: Array, status: Array, can_look: bool
    ) -> Arrays:
        """Solve ill-conditioned problems again, or give them NaN if they cannot be seen."""
        xp, (a, b, _, mask, _, floor) = backend.xp, inputs
        is_blind = not can_look and self.scheme != "stable"
        if is_blind:
            inexact = status == Status.ILL_CONDITIONED
            w, v = blank(xp, inexact, w), v if v is None else blank(xp, inexact, v)
        if self.inverts and epsilon(xp, w) > 1e-10:
            status = xp.maximum(
                status, flag(xp, is_lost(xp, w, mask, floor), Status.ILL_CONDITIONED)
            )
        if is_blind or (can_look and not (xp.max(status) if status.ndim else status)):
            return w, v, status
        for i, (name, (not_finite, not_hermitian)) in enumerate(STATUSES.items()):
            if can_look and inputs[i] is not None and xp.any(refused := status == not_hermitian):
                # Kernels are stricter than `clean`, and do not see the whole stack.
                sound, verdict = clean(backend, inputs[i], mask, self.tolerance, name)
                failed = verdict != Status.OK
                if xp.any(refused & ~failed):
                    again = *inputs[:i], blank(xp, failed, sound), *inputs[i + 1 :]
                    w, v, status = self._solve(backend, *again)
                    return w, v, xp.where(failed & (status == not_finite), verdict, status)
        return backend.accelerate(refine, a, b, mask, w, v, status)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        xp, given = backend.xp, EighInputs(*inputs)
        (w, v, *_), (a_dot, b_dot, *_), mask, factor = outputs, tangents, given.mask, given.factor
        if a_dot is None and b_dot is None:
            return None, None, None, None
        if 0 in w.shape:
            return xp.zeros_like(w), xp.zeros_like(v), None, None
        real, links = real_pairs(xp, mask), self._links(backend, given, outputs)
        v = zero_ghosts(xp, v, real)
        x, y = (
            None if t is None else hermitian_part(xp, to_basis(xp, v, zero_padding(xp, t, mask)))
            for t in (a_dot, b_dot)
        )
        change = total(x, None if y is None else -y * w[..., None, :])
        if links is None:
            broadening = None if factor is None else self.broadening
            scale = _scale_of(backend, given, w, v)
            inverse, tied = inverse_gaps(xp, w, scale, real, broadening, factor)
        else:
            inverse, tied = inverted(xp, *ties.true_gaps(xp, w, links, real))
        v_dot = v @ (inverse * change if y is None else inverse * change - tied * y / 2)
        v_dot = push_phase(xp, v, v_dot)
        if links is not None and backend.is_tracked(v_dot):
            # Which vectors the loss uses is not known here, so those of ties get NaN.
            lacks = ties.lacks_second_tangent(xp, backend.detach(w), links, real)
            refused = xp.astype(lacks[..., None, :], xp.int8)
            (v_dot,) = backend.apply(ties.LastDerivative(False), v_dot, refused)
        return xp.astype(diagonal(xp, change), w.dtype, copy=True), v_dot, None, None

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        xp, given = backend.xp, EighInputs(*inputs)
        (a, b, _, mask, factor, _), (w, v, *_), (w_bar, v_bar, *_) = given, outputs, cotangents
        b_varies = self.b_varies and b is not None
        if w_bar is None and v_bar is None:
            return EighInputs()
        if 0 in w.shape:
            return EighInputs(xp.zeros_like(v), xp.zeros_like(v) if b_varies else None)
        if v_bar is None:
            w_bar = zero_ghosts(xp, w_bar, real_pairs(xp, mask))
            b_bar = backend.accelerate(assemble, v, -w * w_bar) if b_varies else None
            return EighInputs(backend.accelerate(assemble, v, w_bar), b_bar)
        links = self._links(backend, given, outputs)
        a = None if b is None or factor is None else a
        a_bar, b_bar, inexact = backend.accelerate(
            pull_back,
            *(a, w, v, mask, factor, links, w_bar, v_bar),
            broadening=None if factor is None else self.broadening,
            b_varies=b_varies,
            may_wait=self.may_wait,
        )
        if inexact:
            warn_of_ties()
        return EighInputs(a_bar, b_bar)


def pull_back(
    backend: Backend,
    a: Array | None,
    w: Array,
    v: Array,
    mask: Array | None,
    factor: Array | None,
    links: Array | None,
    w_bar: Array | None,
    v_bar: Array,
    *,
    broadening: str | None,
    b_varies: bool,
    may_wait: bool,
) -> tuple[Array, Array | None, bool]:
    """Return Ā, B̄ if b varies, and whether to warn of ties.

    `links` asks for the default rule. `a` sets the scale of ties under a factor, if there is a b.
    """
    xp, real, inexact = backend.xp, real_pairs(backend.xp, mask), False
    v, v_bar, w_bar = (zero_ghosts(xp, x, real) for x in (v, v_bar, w_bar))
    v_bar = pull_phase(xp, v, v_bar)
    g = adjoint(xp, v) @ v_bar
    if links is None:
        scale = _scale(backend, a, mask, w, v)
        inverse, tied = inverse_gaps(xp, w, scale, real, broadening, factor)
        change = total(inverse * g, None if w_bar is None else _diagonal_matrix(xp, w_bar, g))
        if broadening in ("cond", "lorn"):
            inexact = is_inexact(backend, w, v, scale, real, w_bar, v_bar, g)
    else:
        change, tied = settled_change(backend, w, v, links, real, w_bar, v_bar, g, may_wait)
    a_bar, b_bar = from_basis(xp, v, hermitian_part(xp, change)), None
    if b_varies:
        b_bar = from_basis(xp, v, -hermitian_part(xp, change * w[..., None, :] + tied * g / 2))
    return a_bar, b_bar, inexact


def settled_change(
    backend: Backend,
    w: Array,
    v: Array,
    links: Array,
    real: Array | None,
    w_bar: Array | None,
    v_bar: Array,
    g: Array,
    may_wait: bool,
) -> tuple[Array, Array]:
    """Return diag(w̄) + F ∘ G by the default rule, and T."""
    xp, w_bar = backend.xp, backend.xp.zeros_like(w) if w_bar is None else w_bar
    pull = xp.sum(xp.abs(v) * xp.abs(v_bar), axis=-2)
    turn, replaced, refused = backend.apply(ties.Settle(may_wait), w, links, real, w_bar, g, pull)
    w_i, w_j = pairs(w)
    divides = (w_i != w_j) & (replaced == 0)
    divides = divides if real is None else divides & xp.logical_and(*pairs(real))
    inverse, tied = inverted(xp, w_j - w_i, divides)
    change = xp.where(replaced != 0, turn, inverse * g) + _diagonal_matrix(xp, w_bar, g)
    refused = refused[..., None, None]
    change = ties.refuse(backend, change, refused == ties.FIRST, "first", may_wait)
    if backend.is_tracked(change):
        (change,) = backend.apply(ties.LastDerivative(may_wait), change, refused)
    return change, tied


def inverted(xp: Any, gaps: Array, divides: Array) -> tuple[Array, Array]:
    """Return F and T for true gaps."""
    inverse = 1 / select(xp, divides, gaps, 1.0)  # keeps higher derivatives free of 0/0
    return select(xp, divides, inverse), xp.astype(~divides, gaps.dtype)


def _diagonal_matrix(xp: Any, values: Array, like: Array) -> Array:
    return identity(xp, like) * values[..., None, :]


def _scale_of(backend: Backend, given: EighInputs, w: Array, v: Array) -> Array:
    """Return the error scale, as a constant, of the solution of an `EighRule`."""
    return _scale(backend, None if given.b is None else given.a, given.mask, w, v)


def _scale(backend: Backend, a: Array | None, mask: Array | None, w: Array, v: Array) -> Array:
    a = None if a is None else zero_padding(backend.xp, backend.detach(a), mask)
    return error_scale(backend.xp, a, backend.detach(w), backend.detach(v))
