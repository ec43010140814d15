"""A first look at a series: whether it can be fitted, the size of its noise, and its level."""

from anyeig._base.backend import Array
from anyeig._base.errors import Cause, first_failure
from anyeig._base.matrix import epsilon, identity, select
from anyeig._filter.algebra import concat, transposed
from anyeig._filter.recursions import times
from anyeig.kalman._model import refuse
from anyeig.kalman._objective import LEAST_SIZE, Objective
from anyeig.kalman._series import Series
from anyeig.kalman._smoothing import Smoother

# Beyond this many innovations from zero, a series is measured from a path near it.
FAR = 1e6


def first_guess(objective: Objective, resolution: Array) -> tuple[Array, Smoother, Array]:
    """Return a multiple of the identity, the series smoothed there, and what was taken from y."""
    series, space, xp = objective.series, objective.space, objective.series.xp
    guess = xp.broadcast_to(space.identity, (*objective.batch, space.count))
    smoother, offset = objective.smoother(guess), 0.0
    _check_sample_size(objective, smoother)
    scale = objective.total(smoother.squares) / objective.total(smoother.freedom)
    variances = scale[..., None] * series.output_unit**2
    is_bounded = xp.isfinite(smoother.log_det + scale)
    if None in space.structures:
        scale = select(xp, scale > LEAST_SIZE, scale, LEAST_SIZE)
    else:
        is_bounded = is_bounded & xp.any(variances > resolution**2, axis=-1)
    refuse(series.backend, ~is_bounded, Cause.UNBOUNDED_LIKELIHOOD, "the likelihood of y")
    if xp.any(resolution**2 > (4 * epsilon(xp, guess) * FAR) ** 2 * variances):
        objective.series, offset = _centered(objective.smoother(guess, with_states=True))
    return scale[..., None] * guess, smoother, offset


def _centered(smoother: Smoother) -> tuple[Series, Array]:
    """Measure y from its intercept, and the states from a path near them. Also return the first.

    The likelihood stays the same. A series far from zero otherwise leaves rounding errors that
    change with Q and R.
    """
    series, backend, xp = smoother.series, smoother.series.backend, smoother.series.xp
    path = concat(xp, [stretch.own.states for stretch, _, _ in smoother.backwards()][::-1], -2)
    a, c, _, _, y, drive = series.steps(slice(0, series.n_steps))
    offset, mean = smoother.intercept(), series.model.mean
    jumps = times(backend, path, transposed(xp, a)) - xp.roll(path, -1, axis=-2)
    y = (y - offset[..., None, None, :]) - times(backend, path, transposed(xp, c))
    centered = series.with_model(
        y=y[..., 0, :, :],
        inputs=(jumps if drive is None else jumps + drive)[..., 0, :, :],
        b=identity(xp, a)[None, ...],
        d=None,
        mean=(0.0 if mean is None else mean) - path[..., 0, :],
    )
    return centered, offset


def _check_sample_size(objective: Objective, smoother: Smoother) -> None:
    series, xp = objective.series, objective.series.xp
    index = first_failure(series.backend, objective.total(series.counts, 1) == 0)
    if index is not None:
        *place, output = index
        subject = f"y{'' if objective.pool else place or ''}"
        raise ValueError(
            f"output {output} of {subject} is NaN throughout. Drop it, and its row of c."
        )
    fitted = series.p if objective.intercept and not objective.is_restricted else 0
    freedom = objective.total(smoother.freedom - fitted)
    freedom = xp.broadcast_to(freedom, objective.batch)
    index = first_failure(series.backend, freedom <= objective.space.count)
    if index is not None:
        raise ValueError(
            f"y{'' if objective.pool else list(index) or ''} has too few samples: "
            f"{objective.space.count} parameters need more than the {int(freedom[index])} values "
            "that are observed and not used up by a diffuse start or an intercept"
        )
