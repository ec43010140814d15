"""Refuse a mean that the model cannot have. The fit would blow Q or R up to explain it."""

from anyeig._base.backend import Array
from anyeig._base.errors import first_failure
from anyeig._base.matrix import diagonal
from anyeig._filter.algebra import inner
from anyeig.kalman._filtering import Filter
from anyeig.kalman._objective import Objective, Point
from anyeig.kalman._unknowns import infer_flat

# With a roughly right A, the means of pooled trials may scatter this much more than it predicts.
SCATTER = 10
# Noise with this many times the variance of the series' own steps may have swallowed a mean.
SWOLLEN = 2


def check_mean(objective: Objective, optimum: Point) -> None:
    """Raise where an intercept would plainly raise the likelihood. Each test is a lower bound."""
    series, xp = objective.series, objective.series.xp
    noise = objective.noise(optimum.parameters)
    is_plain = _is_plain(objective, Filter(series, noise, intercept=True).run())
    if not xp.all(
        is_plain[..., None] | (diagonal(xp, noise.outputs) < SWOLLEN * series.output_unit**2)
    ):
        guess = xp.zeros_like(optimum.parameters) + objective.space.identity
        freed = Filter(series, objective.noise(guess), intercept=True).run()
        rise = 2 * (objective.value(freed)[0] - optimum.value)
        count = objective.total(xp.ones_like(freed.squares)) * series.p
        is_plain = is_plain | (_is_plain(objective, freed) & (rise > _by_chance(objective, count)))
    index = first_failure(series.backend, is_plain)
    if index is not None:
        raise ValueError(
            f"the mean of y{'' if objective.pool else list(index) or ''} is plainly not zero, and "
            "no state of the model can hold it. Pass intercept=True to fit it. If y only starts "
            "far from zero, pass initial."
        )


def _is_plain(objective: Objective, freed: Filter) -> Array:
    """Compare the likelihoods with and without an intercept, each at its best scale of noise."""
    series, xp, total = objective.series, objective.series.xp, objective.total
    estimate, information = freed.intercept_fit()
    pull = estimate @ information
    explained, left = total(inner(xp, pull, estimate)), total(freed.squares)
    count, whole = total(xp.ones_like(freed.squares)) * series.p, left + explained
    ratio = objective.n_observed * xp.log(whole / xp.abs(left))
    is_plain = ratio > _by_chance(objective, count)
    if not objective.pool:
        return is_plain
    pull, information = total(pull, 2), total(information, 2)
    common = inner(xp, pull @ infer_flat(series.backend, information).doubt, pull)
    shared = -objective.n_observed * xp.log1p(-common / whole)
    is_shared = shared > _by_chance(objective, xp.full_like(count, series.p))
    return is_shared | (is_plain & (explained > SCATTER * count * left / objective.n_observed))


def _by_chance(objective: Objective, count: Array) -> Array:
    """Return what so many idle parameters add to twice the log-likelihood, once in 10⁹ series.

    A model that is only roughly right does worse, so the bound also grows with the length.
    """
    xp = objective.series.xp
    return xp.maximum(count + 8 * xp.sqrt(count) + 27, xp.sqrt(objective.n_observed))
