"""Σ f(w), whose gradient is f′(A). The rules take (a, b, w, v) first, as `FunctionRule` does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from anyeig._base.backend import Array, Arrays, Backend
from anyeig._base.matrix import conj, real, total
from anyeig._dense.daleckii_krein import FunctionRule
from anyeig._dense.divided import make_jet, rows_of, times_w


class TraceRule(NamedTuple):
    """(a, b, w, v, drift, jet) → (Σ f(w),).

    `drift` is zero, and carries the derivative of w. It lets the gradient with respect to the
    parameters of f depend on a and b.
    """

    b_varies: bool

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        *_, jet = inputs
        return (backend.xp.sum(jet[..., 0, :], axis=-1),)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        xp, (*spectrum, drift, jet), (a_dot, b_dot, *_, jet_dot) = backend.xp, inputs, tangents
        change = push_trace(backend, spectrum, _derivative(xp, jet), a_dot, b_dot)
        if jet_dot is not None:
            value_dot, slope_dot, _ = rows_of(jet_dot)
            change = total(change, xp.sum(value_dot + slope_dot * drift, axis=-1))
        return (change,)

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        xp, (*spectrum, drift, jet), (weight,) = backend.xp, inputs, cotangents
        if weight is None:
            return (None,) * len(inputs)
        weight = weight[..., None]
        slopes = _derivative(xp, jet) * weight[..., None]
        a_bar, b_bar = trace_gradients(backend, spectrum, slopes, self.b_varies)
        return a_bar, b_bar, None, None, None, make_jet(xp, weight, weight * drift)


def _derivative(xp: Any, jet: Array) -> Array:
    # The unknown f‴ only sharpens the divided differences of f′, from eps^(2/3) to eps^(4/5).
    return make_jet(xp, *rows_of(jet)[1:])


def trace_gradients(
    backend: Backend, spectrum: Sequence[Array], slopes: Array, b_varies: bool
) -> tuple[Array, Array | None]:
    """Return the gradients of Σ f(w) with respect to A and B, from the jet of f′."""
    rule, (_, _, w, _) = FunctionRule(b_varies), spectrum
    (a_bar,) = backend.apply(rule, *spectrum, slopes)
    if not b_varies:
        return a_bar, None
    return a_bar, backend.apply(rule, *spectrum, -times_w(backend.xp, w, slopes))[0]


def push_trace(
    backend: Backend, spectrum: Sequence[Array], slopes: Array, a_dot: Array, b_dot: Array
) -> Array | None:
    """Return the derivative of Σ f(w) along Ȧ and Ḃ, from the jet of f′."""
    xp, (_, b, _, _) = backend.xp, spectrum
    if a_dot is None and b_dot is None:
        return None
    both = trace_gradients(backend, spectrum, slopes, backend.is_tracked(b) or b_dot is not None)
    products = (
        xp.sum(real(xp, conj(xp, gradient) * tangent), axis=(-2, -1))
        for gradient, tangent in zip(both, (a_dot, b_dot), strict=True)
        if tangent is not None
    )
    return total(*products)
