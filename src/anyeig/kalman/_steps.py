"""One time step as a segment of the chain.

The smoother makes this function of the states x and their adjoints s = (r, u) stationary:

    Σ  ½ sᵀ Ω s + sᵀ [A; C] x[t] − rᵀ x[t+1] − sᵀ source[t],      Ω = cov(G w, v)

There, u is P⁻¹ Y. Eliminating u would need R⁻¹, which a singular R lacks. So a covariance Π is
moved from each state into the noise of the step that follows it. That changes no output, and
the matrix to invert becomes C Π Cᵀ + R.
"""

from anyeig._base.backend import Array, Backend
from anyeig._base.matrix import identity, to_basis
from anyeig.kalman._blocks import block_diagonal, concat, divide, eye, outer, pad, transposed
from anyeig.kalman._sharing import Sharing


class Steps:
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
        self._n = n = dynamics.shape[-1]
        p = dynamics.shape[-2] - n
        noise = noise + dynamics @ shift @ dynamics.mT - pad(xp, shift, 0, p)
        whole = block_diagonal(xp, frame, eye(xp, frame, p))
        dynamics, noise = whole.mT @ dynamics @ frame, to_basis(xp, whole, noise)
        border = concat(xp, [dynamics, noise[..., :n]], axis=-1)[..., None, :, :]
        state_rows, output_rows = border[..., :n, :], border[..., n:, :]
        pivot = noise[..., None, n:, n:]
        if observed is None:
            weights, precision, log_det = divide(backend, pivot, output_rows)
        else:
            both = outer(observed)
            pivot = pivot * both + identity(xp, pivot) * (1 - both)
            weights, precision, log_det = divide(backend, pivot, output_rows * observed[..., None])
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
