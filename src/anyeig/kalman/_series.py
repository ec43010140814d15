"""The smoother's equations for one series: its steps, its start, and the units of both.

The smoother makes this function of the states x and their adjoints s = (r, u) stationary:

    Σ  ½ sᵀ Ω s + sᵀ [A; C] x[t] − rᵀ x[t+1] − sᵀ source[t],      Ω = cov(G w, v)

There, u is P⁻¹ Y. Eliminating u would need R⁻¹, which a singular R lacks. So a covariance Π is
moved from each state into the noise of the step that follows it. That changes no output, and
the matrix to invert becomes C Π Cᵀ + R.
"""

import math
from typing import Any, NamedTuple

from anyeig._base.backend import Array, Backend
from anyeig._base.errors import check_room
from anyeig._base.matrix import diagonal, epsilon, identity, may_hold, select, to_basis
from anyeig.kalman._algebra import (
    block_diagonal,
    concat,
    eye,
    gramian,
    has_spread,
    inner,
    left_divide,
    null_projector,
    outer,
    pad,
    stability,
    transposed,
    zeros,
)
from anyeig.kalman._chain import Chain, Grouping, Sharing, share_steps
from anyeig.kalman._model import StateSpace

# A direction of the first state is unseen if the outputs explain less than this share of its
# variance. That leaves a few thousand rounding errors of room where the share is exactly zero.
UNSEEN = 1e-12
# Nothing is unseen if the observability Gramian, whose diagonal is one, is this far from singular.
PLAINLY_OBSERVABLE = 1e-6
# Up to this many series, an array call costs more than the arithmetic of a large group.
SMALL_BATCH = 4
LONG_HORIZON = 256  # steps, for `noise_effects`
# Smoothing holds at least this many float64 a step for each state and output: 2.8 to 5.7 by
# tracemalloc, without gaps.
SERIES_COPIES = 2


class TimeSteps:
    """The time steps of a series, with u eliminated.

    `observed` has a row of zeros and ones for each row of `sharing`; None means all ones.
    The chain's x and r are along the columns of `frame`; sources and adjoints are not.

    Attributes
    ----------
    forms : the table of the steps' forms.
    log_det : the sum of ln det of their pivots.
    """

    def __init__(
        self,
        backend: Backend,
        dynamics: Array,
        noise: Array,
        shift: Array,
        sharing: Sharing,
        observed: Array | None,
        frame: Array,
    ) -> None:
        self._sharing = sharing
        self._xp = xp = backend.xp
        n = dynamics.shape[-1]
        p = dynamics.shape[-2] - n
        noise = noise + dynamics @ shift @ dynamics.mT - pad(xp, shift, 0, p)
        whole = block_diagonal(xp, frame, eye(xp, frame, p))
        dynamics, noise = whole.mT @ dynamics @ frame, to_basis(xp, whole, noise)
        border = concat(xp, [dynamics, noise[..., :n]], axis=-1)[..., None, :, :]
        state_rows, output_rows = border[..., :n, :], border[..., n:, :]
        pivot = noise[..., None, n:, n:]
        if observed is None:
            weights, precision, log_det = left_divide(backend, pivot, output_rows)
        else:
            both = outer(observed)
            pivot = pivot * both + identity(xp, pivot) * (1 - both)
            seen_rows = output_rows * observed[..., None]
            weights, precision, log_det = left_divide(backend, pivot, seen_rows)
            precision = precision * both
        self.log_det = sharing.total(log_det)
        pick_r = eye(xp, noise, n, 2 * n, k=n)
        above = dynamics[..., None, :n, :].mT @ pick_r
        self.forms = concat(xp, [above, state_rows], axis=-2) - output_rows.mT @ weights
        # s = lift @ (x, r) + precision @ source
        self._lift = concat(xp, [frame[..., None, :, :] @ pick_r, -weights], axis=-2)
        self._precision = pad(xp, precision, n, 0)

    def loads(self, sources: Array) -> Array:
        return self._sharing.times(sources, self._lift)

    def adjoints(self, unknowns: Array, sources: Array) -> Array:
        """Return each step's s from its (x, r)."""
        times = self._sharing.times
        return times(unknowns, transposed(self._xp, self._lift)) + times(sources, self._precision)

    def adjoint_variance(self, blocks: Array) -> Array:
        """Return the sum of var(s) over the steps, from the chain's inverse blocks."""
        own = self._sharing.repeats[:, None, None] * self._precision
        return self._xp.sum(self._lift @ blocks @ self._lift.mT + own, axis=-3)


class Noise(NamedTuple):
    """Covariances of one step's (G w, v), and of the first state. Both are linear in (Q, R)."""

    step: Array
    start: Array


class Series:
    """All that the likelihood needs apart from Q and R, with outputs and states of order one.

    Attributes
    ----------
    output_unit, state_unit, q_unit, r_unit : the standard units, in the caller's.
    dynamics, shaping : A above C, and G.
    sources : (−drive, y) for each step.
    start_source : minus the mean of the first state.
    sharing, observed : which steps have the same gaps, and the table of those (see `TimeSteps`).
    counts, n_observed : how many values each output has, and their sum.
    freedom : what a diffuse start leaves of `n_observed`.
    untracked : which states share in an explosive one that no output sees.
    log_jacobian : what the change of units took from ln det P.
    """

    def __init__(self, model: StateSpace) -> None:
        self.backend = backend = model.backend
        self.xp = xp = backend.xp
        self.n_steps, self.p = model.y.shape[-2:]
        self.n = n = model.a.shape[-1]
        count = math.prod(model.batch)
        check_room(
            backend,
            model.a,
            8 * SERIES_COPIES * count * self.n_steps * (n + self.p),
            f"smoothing {count:,} series of {self.n_steps:,} steps with {n:,} states",
            "Pass the batch in parts, or fewer steps.",
        )

        self.output_unit = _output_unit(xp, backend.detach(model.y), model.observed)
        c = model.c / self.output_unit[..., None]
        # A unit of each state moves the outputs by one, within n steps.
        effects = backend.detach(gramian(xp, model.a.mT, c.mT @ c, min(n, self.n_steps)))
        self.state_unit = xp.sqrt(_reciprocal(xp, diagonal(xp, effects)))
        self._observability = effects * outer(self.state_unit)
        g = model.g / self.state_unit[..., None]
        noise_unit = _reciprocal(xp, xp.max(xp.abs(backend.detach(g)), axis=-2))
        self.q_unit, self.r_unit = outer(noise_unit), outer(self.output_unit)

        self.a = model.a * self.state_unit[..., None, :] / self.state_unit[..., None]
        self.c = c * self.state_unit[..., None, :]
        self.shaping = g * noise_unit[..., None, :]
        self.dynamics = concat(xp, [self.a, self.c], axis=-2)
        outputs = eye(xp, c, self.p, n + self.p, k=n) / self.output_unit[..., None]
        self.sources = model.y @ outputs
        if model.drive is not None:
            states = eye(xp, c, n, n + self.p) / self.state_unit[..., None]
            self.sources = self.sources - model.drive @ states
        self.start_source = zeros(xp, c, 1, n)

        observed = None if model.observed is None else xp.astype(model.observed, c.dtype)
        self.sharing = share_steps(backend, c, observed, self.n_steps)
        self.observed = None if observed is None else self.sharing.compress(observed)
        counts = self.n_steps if self.observed is None else self.sharing.total(self.observed.mT)
        self.counts = counts * xp.ones_like(self.output_unit)
        self.n_observed = self.freedom = xp.sum(self.counts, axis=-1)
        self.log_jacobian = 2 * xp.sum(self.counts * xp.log(self.output_unit), axis=-1)
        few_forms = self.observed is None and count <= SMALL_BATCH
        self.grouping = Grouping(backend, n, self.sharing, few_forms=few_forms)

        stable, self._n_terms = model.start()
        self._proper = stable[..., None, None]
        self._flat_prior: Array = None
        self.untracked = xp.zeros_like(self.state_unit, dtype=xp.bool)
        if not backend.is_readable(stable) or not xp.all(stable):
            self._make_diffuse(~stable)
        if backend.is_readable(stable) and not xp.any(stable):
            self._n_terms = 0

    def noise(self, q: Array, r: Array) -> Noise:
        """Return the noise for Q and R in standard units."""
        xp = self.xp
        shaped = self.shaping @ q @ self.shaping.mT
        step = block_diagonal(xp, shaped, r)
        start = gramian(xp, select(xp, self._proper, self.a), shaped, self._n_terms)
        return Noise(step, select(xp, self._proper, start))

    def noise_effects(self) -> Array:
        """Return the Gram matrix of what a unit of each process noise does to the outputs."""
        xp = self.xp
        # Slow poles that lie close together take many steps to be told apart.
        late = gramian(xp, self.a.mT, self.c.mT @ self.c, min(self.n_steps, LONG_HORIZON))
        late = late * _reciprocal(xp, xp.linalg.trace(late))[..., None, None]
        effects = self._observability + select(xp, xp.isfinite(late), late)
        return self.shaping.mT @ effects @ self.shaping

    def observed_by_step(self) -> Array:
        """Return the zeros and ones (..., N, p) of a series that has gaps."""
        table: Array = self.observed
        return self.sharing.expand(table[..., None])[..., 0]

    def prior(self, covariance: Array) -> Array:
        """Return the chain's start: the first state has this covariance, unless it is diffuse."""
        form = pad(self.xp, covariance, 0, self.n)
        if self._flat_prior is None:
            return form
        return self.xp.where(self._proper, form, self._flat_prior)

    def center(self, states: Array) -> None:
        """Measure the states from a path near them. The likelihood stays the same.

        A series far from zero otherwise leaves rounding errors that change with Q and R.
        """
        xp = self.xp
        following = xp.roll(states, -1, axis=-2) @ eye(xp, states, self.n, self.n + self.p)
        self.sources = self.sources + (following - states @ self.dynamics.mT)
        self.start_source = self.start_source + states[..., :1, :]

    def _make_diffuse(self, diffuse: Array) -> None:
        xp, n = self.xp, self.n
        unit = identity(xp, self.a)
        is_plain = has_spread(self.backend, self._observability, 0.0, PLAINLY_OBSERVABLE)
        in_doubt = may_hold(self.backend, ~is_plain)
        if in_doubt:
            self._calm_hidden_states(diffuse)
        unseen = self._unseen() if in_doubt or self.observed is not None else xp.zeros_like(unit)
        # A flat prior cancels the tie between the first r and x. Unseen states need a proper one.
        tie = eye(xp, unit, 2 * n, k=n)
        self._flat_prior = tie + tie.mT + pad(xp, unit, 0, n) - pad(xp, unseen, n, 0)
        # It is the limit of κI in the caller's units of the state, not in ours.
        seen = unit - unseen
        volume = xp.linalg.slogdet(seen @ (seen / self.state_unit[..., None] ** 2) + unseen)[1]
        self.log_jacobian = self.log_jacobian + select(xp, diffuse, volume)
        self.freedom = self.n_observed - select(xp, diffuse, xp.round(xp.linalg.trace(seen)))

    def _calm_hidden_states(self, diffuse: Array) -> None:
        """Stop unobservable states that would grow until their rounding errors swamp the others."""
        xp, backend = self.xp, self.backend
        a, c = backend.detach(self.a), backend.detach(self.c)
        unseen = null_projector(backend, self._observability, UNSEEN)
        own = unseen @ a @ unseen
        leak = concat(xp, [a @ unseen - own, c @ unseen], axis=-2)
        is_slow, _ = stability(backend, own * (1 - 1 / (1 + self.n_steps)), epsilon(xp, a))
        explodes = diffuse & ~is_slow & (inner(xp, leak, leak) < UNSEEN**2)
        self.untracked = explodes[..., None] & (diagonal(xp, unseen) > UNSEEN)
        self.a = self.a - select(xp, explodes[..., None, None], own)
        self.dynamics = concat(xp, [self.a, self.c], axis=-2)

    def _unseen(self) -> Array:
        """Return the projector on the directions of the first state that no output reveals."""
        xp, backend, n = self.xp, self.backend, self.n
        unit = identity(xp, self.a)
        # Under unit noise and a unit prior, the start block is the variance that is explained.
        noise = eye(xp, unit, n + self.p)
        dynamics = backend.detach(self.dynamics)
        steps = TimeSteps(backend, dynamics, noise, unit, self.sharing, self.observed, unit)
        chain = Chain(self.grouping, steps.forms, zeros(xp, unit, 2 * n, 2 * n))
        return null_projector(backend, chain.start_block, UNSEEN)


def _reciprocal(xp: Any, x: Array) -> Array:
    return 1 / select(xp, x > 0, x, 1.0)


def _output_unit(xp: Any, y: Array, observed: Array | None) -> Array:
    """Return the mean size of each output's steps, or failing that of its values."""
    steps = (y - xp.roll(y, -1, axis=-2))[..., :-1, :]
    if observed is not None:
        steps = select(xp, (observed & xp.roll(observed, -1, axis=-2))[..., :-1, :], steps)
    step, value = _mean_size(xp, steps), _mean_size(xp, y)
    return xp.where(step > 0, step, select(xp, value > 0, value, 1.0))


def _mean_size(xp: Any, x: Array) -> Array:
    """Average the sizes that are not zero over time."""
    sizes = xp.abs(x)
    ones = xp.ones_like(x[..., :, 0])[..., None, :]  # a product is faster than a strided sum
    return ((ones @ sizes) * _reciprocal(xp, ones @ xp.sign(sizes)))[..., 0, :]
