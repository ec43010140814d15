"""The Daleckii–Krein rule, to second order.

F = V f(w) Vᴴ is the contour integral of f(z)(zB − A)⁻¹. With X = Vᴴ Ȧ V and Y = Vᴴ Ḃ V,

    Ḟ = V (f[wᵢ, wⱼ] ∘ X − (w·f)[wᵢ, wⱼ] ∘ Y + diag(ḟ)) Vᴴ

where ḟ is the change of f itself, through its parameters. Every rule here takes (a, b, w, v) first:
w and v are constants, and a and b serve only to receive derivatives.
"""

from typing import Any, NamedTuple

from anyeig._base.backend import Array, Arrays, Backend
from anyeig._base.matrix import (
    assemble,
    conj,
    diagonal,
    from_basis,
    hermitian_part,
    pairs,
    real,
    to_basis,
    total,
)
from anyeig._dense.divided import (
    differences_times_w,
    first_differences,
    make_jet,
    second_order,
    times_w,
    transposed_differences,
)


def gradients(
    backend: Backend, w: Array, v: Array, jet: Array, c: Array, *, b_varies: bool
) -> tuple[Array, Array | None, Array]:
    """Return the gradients of ⟨C, F⟩ with respect to A, to B if it varies, and to f(w)."""
    xp = backend.xp
    g = _in_eigenbasis(xp, v, c)
    if w.shape[-1] == 0:
        return g, g if b_varies else None, diagonal(xp, g)
    return *_leave_eigenbasis(xp, w, v, jet, g, b_varies), diagonal(xp, g)


def _in_eigenbasis(xp: Any, v: Array, x: Array | None) -> Array:
    return None if x is None else hermitian_part(xp, to_basis(xp, v, x))


def _leave_eigenbasis(
    xp: Any, w: Array, v: Array, jet: Array, g: Array, b_varies: bool, like: Array = None
) -> tuple[Array, Array | None]:
    d = first_differences(xp, w, jet, like)
    a_bar = from_basis(xp, v, d * g)
    if not b_varies:
        return a_bar, None
    return a_bar, from_basis(
        xp, v, -differences_times_w(xp, *pairs(w), *pairs(jet[..., 0, :]), d) * g
    )


class FunctionRule(NamedTuple):
    """(a, b, w, v, jet) → (F,)."""

    b_varies: bool

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        *_, v, jet = inputs
        return (backend.accelerate(assemble, v, jet[..., 0, :]),)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        # The map from Ȧ to Ḟ is its own adjoint, and so is that from Ḃ.
        (a_dot, b_dot, _, _, jet_dot), (*spectrum, _) = tangents, inputs
        terms = (
            None if a_dot is None else backend.apply(GradientRule(False), *inputs, a_dot)[0],
            None if b_dot is None else backend.apply(GradientRule(True), *inputs, b_dot)[1],
            None if jet_dot is None else backend.apply(self, *spectrum, jet_dot)[0],
        )
        return (total(*terms),)

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        if cotangents[0] is None:
            return (None,) * 5
        a_bar, b_bar, jet_bar = backend.apply(GradientRule(self.b_varies), *inputs, cotangents[0])
        return a_bar, b_bar, None, None, jet_bar


class GradientRule(NamedTuple):
    """(a, b, w, v, jet, c) → the gradients of ⟨C, F⟩ with respect to a, b and the jet.

    Its derivative in those three is a Hessian, which is symmetric: one formula serves both modes.
    """

    b_varies: bool

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        _, _, w, v, jet, c = inputs
        a_bar, b_bar, value_bar = backend.accelerate(
            gradients, w, v, jet, c, b_varies=self.b_varies
        )
        return a_bar, b_bar, make_jet(backend.xp, value_bar)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        (a_dot, b_dot, _, _, jet_dot, c_dot), (*point, _) = tangents, inputs
        terms = [_hessian(backend, inputs, a_dot, b_dot, jet_dot, self.b_varies)]
        if c_dot is not None:
            terms.append(backend.apply(self, *point, c_dot))
        return tuple(total(*term) for term in zip(*terms, strict=True))

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        (a_dot, b_dot, jet_dot), (a, b, w, v, jet, _) = cotangents, inputs
        b_varies = self.b_varies or backend.is_tracked(b)
        a_bar, b_bar, jet_bar = _hessian(backend, inputs, a_dot, b_dot, jet_dot, b_varies)
        tangents = a_dot, b_dot, None, None, jet_dot
        (c_bar,) = FunctionRule(b_varies).jvp(backend, (a, b, w, v, jet), (), tangents)
        return a_bar, b_bar, None, None, jet_bar, c_bar


def _hessian(
    backend: Backend, inputs: Arrays, a_dot: Array, b_dot: Array, jet_dot: Array, b_varies: bool
) -> Arrays:
    xp = backend.xp
    a, b, w, v, jet, c = inputs
    if w.shape[-1] == 0:
        return None, None, None
    (v,) = backend.apply(LastOrderRule(), v, a, b, jet)
    jet = backend.detach(jet)
    g = _in_eigenbasis(xp, v, c)
    # Each derivative with respect to B turns f into −w·f.
    jets = [jet, -times_w(xp, w, jet), times_w(xp, w, times_w(xp, w, jet))]
    a_terms, b_terms, jet_terms = [], [], []
    for power, tangent in enumerate((a_dot, b_dot)):
        if tangent is None:
            continue
        x = _in_eigenbasis(xp, v, tangent)
        a_terms.append(from_basis(xp, v, second_order(xp, w, jets[power], x, g)))
        if b_varies:
            b_terms.append(from_basis(xp, v, second_order(xp, w, jets[power + 1], x, g)))
        weights = real(xp, x * conj(xp, g))
        if power == 1:  # the transpose of `differences_times_w`
            jet_terms.append(make_jet(xp, -xp.sum(weights, axis=-1)))
            weights = -weights * xp.add(*pairs(w / 2))
        jet_terms.append(transposed_differences(xp, w, jet, weights))
    if jet_dot is not None:
        a_term, b_term = _leave_eigenbasis(xp, w, v, jet_dot, g, b_varies, like=jet)
        a_terms.append(a_term)
        b_terms.append(b_term)
    return total(*a_terms), total(*b_terms), total(*jet_terms)


class LastOrderRule(NamedTuple):
    """(x, …) → (x,), and an error in place of a derivative that would be wrong."""

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        return (inputs[0] * 1,)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        raise NotImplementedError(
            "matrix functions have derivatives up to second order. For higher orders at distinct "
            "eigenvalues, build the function from anyeig.eigh."
        )

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        return self.jvp(backend, inputs, outputs, cotangents)
