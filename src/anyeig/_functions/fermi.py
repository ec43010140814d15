"""Fermi–Dirac occupations, and the Fermi level that gives them a chosen sum.

Energies are measured from an origin near the Fermi level, so that a small kt does not round away.
With x = (μ − w)/kt, the occupation is σ(x) = 1/(1 + e⁻ˣ).
"""

import math
from typing import Any, NamedTuple

from anyeig._base.backend import Array, Arrays, Backend
from anyeig._base.matrix import epsilon, indices, may_hold, select, total
from anyeig._dense.divided import make_jet
from anyeig._dense.padding import zero_ghosts
from anyeig._functions.spectrum import push_trace, trace_gradients

_FAR = 1e4  # an |x| at which the exponential has long underflowed
_MAX_STEPS = 60  # of the search; bisection alone would need about this many


class Smearing(NamedTuple):
    """The terms of which everything about σ(x) is made."""

    side: Array  # the sign of x, a constant, so that nothing below has a kink
    depth: Array  # |x|
    minority: Array  # σ(−|x|): the electrons above the Fermi level, and the holes below it

    @property
    def occupation(self) -> Array:
        return (1 + self.side) / 2 - self.side * self.minority

    @property
    def tilt(self) -> Array:
        """σ″/σ′."""
        return self.side * (2 * self.minority - 1)


def smear(backend: Backend, x: Array) -> Smearing:
    xp = backend.xp
    side = xp.copysign(xp.ones_like(x), backend.detach(x))
    depth = side * x
    tail = xp.exp(-depth)
    return Smearing(side, depth, tail / (1 + tail))


def reduced(xp: Any, distance: Array, kt: Array) -> Array:
    """Return x = distance/kt, finite however small kt is."""
    limit = xp.finfo(kt.dtype).max ** 0.25
    is_far = xp.abs(distance) > limit * kt
    return xp.where(is_far, xp.sign(distance) * limit, select(xp, ~is_far, distance) / kt)


def occupation_jets(xp: Any, smearing: Smearing, kt: Array) -> tuple[Array, Array]:
    """Return the jets in w of the occupation and of its entropy."""
    side, depth, minority = smearing
    x, slope, tilt = side * depth, minority * (1 - minority) / kt, smearing.tilt
    occupation = make_jet(xp, smearing.occupation, -slope, slope * tilt / kt)
    entropy = depth * minority - xp.log1p(-minority)
    return occupation, make_jet(xp, entropy, x * slope, -slope * (1 + x * tilt) / kt)


def response(backend: Backend, x: Array, real: Array | None) -> tuple[Smearing, Array, Array]:
    """Return σ′(x)·eᵐ and m, where the constant m = min |x| keeps the first from underflowing."""
    xp, smearing = backend.xp, smear(backend, x)
    nearest = xp.min(backend.detach(smearing.depth), axis=-1, keepdims=True)
    weights = xp.exp(nearest - smearing.depth) * (1 - smearing.minority) ** 2
    return smearing, zero_ghosts(xp, weights, real), nearest


def capped(xp: Any, nearest: Array) -> Array:
    """Cap m so that eᵐ is finite with room to spare: in a wide gap dμ/dN exceeds any float."""
    cap = math.log(xp.finfo(nearest.dtype).max) * 0.75
    return select(xp, nearest < cap, nearest, cap)


class FermiInputs(NamedTuple):
    """The inputs of `FermiLevelRule`, or their tangents or cotangents."""

    a: Array = None
    b: Array = None
    w: Array = None
    v: Array = None
    drift: Array = None  # as in `TraceRule`
    real: Array = None
    origin: Array = None
    kt: Array = None
    filling: Array = None


class FermiLevelRule(NamedTuple):
    """`FermiInputs` → (μ − origin,), with Σσ(x) = filling.

    Its derivative is implicit: dμ = Σ p (dw + x dkt) + kt·dN/Σσ′, with p = σ′/Σσ′.
    """

    b_varies: bool

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        x = FermiInputs(*inputs)
        return (backend.accelerate(fermi_shift, x.w, x.real, x.origin, x.kt, x.filling),)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        x, dot = FermiInputs(*inputs), FermiInputs(*tangents)
        shares, by_kt, by_filling = _sensitivities(backend, x, *outputs)
        by_matrices = push_trace(backend, (x.a, x.b, x.w, x.v), shares, dot.a, dot.b)
        terms = (
            None if by_matrices is None else by_matrices[..., None],
            None if dot.kt is None else by_kt * dot.kt,
            None if dot.filling is None else by_filling * dot.filling,
        )
        return (total(*terms),)

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        x, (weight,) = FermiInputs(*inputs), cotangents
        if weight is None:
            return FermiInputs()
        shares, by_kt, by_filling = _sensitivities(backend, x, *outputs)
        slopes = shares * weight[..., None]
        a_bar, b_bar = trace_gradients(backend, (x.a, x.b, x.w, x.v), slopes, self.b_varies)
        return FermiInputs(a_bar, b_bar, kt=by_kt * weight, filling=by_filling * weight)


def _sensitivities(backend: Backend, given: FermiInputs, shift: Array) -> Arrays:
    """Return the jet of p, and the derivatives of μ with respect to kt and to the filling."""
    xp, w, drift, kt = backend.xp, given.w, given.drift, given.kt
    x = reduced(xp, given.origin - w + shift, kt)
    smearing, weights, nearest = response(backend, x, given.real)
    tilt = smearing.tilt
    slopes = -weights * tilt / kt
    moved = weights + slopes * drift  # the sums must feel the matrices too
    norm = xp.sum(moved, axis=-1, keepdims=True)
    shares = make_jet(xp, weights, slopes, weights * (3 * tilt * tilt - 1) / 2 / kt / kt)
    by_kt = xp.sum(moved * (x - drift / kt), axis=-1, keepdims=True) / norm
    return shares / norm[..., None], by_kt, kt * xp.exp(capped(xp, nearest)) / norm


def fermi_shift(
    backend: Backend, w: Array, real: Array | None, origin: Array, kt: Array, filling: Array
) -> Array:
    """Find t·kt with Σσ(x + t) = filling, which is strictly between 0 and the number of levels.

    With k = floor(filling), the electrons in levels k and up must equal the holes below them plus
    the fraction of the filling. In a wide gap both underflow, so their logarithms are balanced.
    The origin is level k if there is a fraction, and else midway between k − 1 and k.
    """
    xp, n = backend.xp, w.shape[-1]
    x, whole = reduced(xp, origin - w, kt), xp.floor(filling)
    fraction = filling - whole
    is_below = xp.zeros_like(x) + xp.astype(indices(xp, x), x.dtype) < whole  # in the layout of x
    electrons = _Tail.of(xp, x, ~is_below if real is None else ~is_below & real)
    holes = _Tail.of(xp, -x, is_below)

    is_whole = fraction == 0
    log_fraction = xp.log(select(xp, ~is_whole, fraction, 1.0))
    has_fraction = may_hold(backend, ~is_whole)
    lo = xp.where(is_whole, holes.edge, log_fraction) - math.log(n)
    hi = -electrons.edge - xp.log1p(-fraction) + math.log(n)
    t = log_fraction - xp.log1p(-fraction)
    for _ in range(_MAX_STEPS):
        (log_up, up_rate), (log_down, down_rate) = electrons.at(xp, t), holes.at(xp, -t)
        # The edges cancel first, because they can be huge.
        excess = (electrons.edge - holes.edge) + 2 * t + (log_up - log_down)
        if has_fraction:
            log_holes = holes.edge - t + log_down
            log_needed = xp.logaddexp(log_holes, log_fraction)
            excess = xp.where(is_whole, excess, electrons.edge + t + log_up - log_needed)
            down_rate = xp.where(is_whole, down_rate, down_rate * xp.exp(log_holes - log_needed))
        step = excess / (up_rate + down_rate)
        lo, hi = xp.where(excess < 0, t, lo), xp.where(excess > 0, t, hi)
        newton = t - step
        t = xp.where((lo <= newton) & (newton <= hi), newton, (lo + hi) / 2)
        # Newton's method squares the error, so a step this small leaves rounding alone.
        if backend.is_readable(step) and not xp.any(xp.abs(step) > epsilon(xp, x) ** 0.5):
            break
    return kt * t


class _Tail(NamedTuple):
    """One side of the gap, scaled by its nearest level: Σσ(y + d) = eʸ Σ r/(1 + r eʸ), r = eᵈ."""

    edge: Array
    ratios: Array

    @classmethod
    def of(cls, xp: Any, x: Array, members: Array) -> "_Tail":
        x = select(xp, members, x, -xp.inf)
        edge = xp.max(x, axis=-1, keepdims=True)
        edge = select(xp, xp.isfinite(edge), edge, -_FAR)
        return cls(edge, xp.exp(x - edge))

    def at(self, xp: Any, t: Array) -> tuple[Array, Array]:
        """Return ln Σσ(x + t) − (edge + t), and the derivative of ln Σσ(x + t)."""
        peak = xp.exp(self.edge + t)
        terms = self.ratios / (1 + self.ratios * peak)
        sums = xp.sum(terms, axis=-1, keepdims=True) + xp.finfo(t.dtype).smallest_normal
        return xp.log(sums), 1 - peak * xp.sum(terms * terms, axis=-1, keepdims=True) / sums
