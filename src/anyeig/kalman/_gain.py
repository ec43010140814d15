"""The steady state of the filter, as the limit of ever longer segments."""

from anyeig._base.backend import Array
from anyeig._base.matrix import diagonal, epsilon, from_basis, identity, select
from anyeig.kalman._blocks import inner, pad
from anyeig.kalman._chain import Group
from anyeig.kalman._frame import state_frame
from anyeig.kalman._series import Noise, Series
from anyeig.kalman._sharing import Alike
from anyeig.kalman._smoother import normalized, state_shift
from anyeig.kalman._steps import Steps

GROUP_SIZE = 8
# 8¹¹ steps. Only a filter with a pole on the unit circle has not forgotten its start by then.
MAX_LEVELS = 11


def steady_gain(series: Series, noise: Noise) -> Array:
    """Return P Cᵀ (C P Cᵀ + R)⁻¹ in standard units, P being the error of the predicted state."""
    xp, n = series.xp, series.n
    eps = epsilon(xp, noise.step)
    noise = normalized(series, noise)[0]
    # An unstable state that no noise reaches would get no gain, and the filter would diverge.
    trace = identity(xp, series.a) * (eps * diagonal(xp, noise.step)[..., None, :n] + eps**2)
    noise = Noise(noise.step + pad(xp, trace, 0, series.p), noise.start)
    shift = state_shift(series, noise)
    frame, one = state_frame(series.backend, shift), Alike(xp, shift, 1)
    form = Steps(series.backend, series.dynamics, noise.step, shift, one, None, frame).forms
    group = Group(series.backend, form, n, GROUP_SIZE)
    for _ in range(MAX_LEVELS):
        memory = form[..., n:, :n]
        if xp.all(inner(xp, memory, memory) < eps):
            break
        form = group.eliminate(group.assemble(form)).form[..., None, :, :]
    cross = series.c @ (from_basis(xp, frame, form[..., 0, n:, n:]) + shift)
    gain = xp.linalg.solve(cross @ series.c.mT + noise.step[..., n:, n:], cross).mT
    return select(xp, ~series.untracked[..., None], gain, xp.nan)
