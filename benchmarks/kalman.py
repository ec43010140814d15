"""Compare `anyeig.kalman` with statsmodels, and measure how its cost grows.

python benchmarks/kalman.py                       # everything, in about ten minutes
python benchmarks/kalman.py speed --kinds slow --steps 10000 --sizes 4x2d
python benchmarks/kalman.py accuracy --systems 200
"""

import argparse
import functools
import tracemalloc
import warnings

import numpy as np
from timing import best, duration, ratio, table

from anyeig import kalman
from anyeig_conformance import state_space
from anyeig_conformance.state_space_peer import NoiseModel

TARGETS = {"ordinary": 20, "slow": 5, "singular": 5, "missing": 1}
# States x outputs, and d or f for diagonal or full. statsmodels needs most of a minute for a
# larger model of 10⁵ steps.
SIZES = {10_000: ["1x1f", "2x1d", "2x2f", "4x2d"], 100_000: ["1x1f", "2x1d", "2x2d"]}


def best_of(function, *arguments):
    """Return the least time and the result. A fit that takes a minute is never repeated."""
    return best(lambda: function(*arguments), budget=1.0, most=7)


def fit(system):
    return kalman.fit_noise(system.y, system.a, system.c, structure=system.structure)


def peer_of(system):
    return NoiseModel(system.y, system.a, system.c, system.structure)


def draw(kind, size, n_steps):
    n, p = map(int, size[:-1].split("x"))
    structure = {"d": "diagonal", "f": "full"}[size[-1]]
    return state_space.draw(n + p, kind, n, p, structure, n_steps)


def real(_):
    for name in ("nile", "infl_tbill", "growth"):
        y = state_space.real_series(name)
        unit = np.eye(y.shape[1])
        result, peer = kalman.fit_noise(y, unit, unit), NoiseModel(y, unit, unit)
        ranks = [f"{np.linalg.matrix_rank(x)} of {len(x)}" for x in (result.q, result.r)]
        theirs = peer.exact_log_likelihood(peer.search())
        yield f"`{name}`", f"{result.log_likelihood:.5f}", f"{theirs:.5f}", *ranks


def lead(seed):
    system = state_space.random_system(seed)
    peer = peer_of(system)
    return fit(system).log_likelihood - peer.exact_log_likelihood(peer.search())


def accuracy(options):
    kinds = state_space.KINDS
    for first, kind in enumerate(kinds[: options.systems]):
        leads = [lead(seed) for seed in range(first, options.systems, len(kinds))]
        misses = sum(not x >= -1e-3 for x in leads)
        yield kind, len(leads), f"{min(leads):.1e}", f"{max(leads):.1e}", misses


def speed(options):
    for n_steps in options.steps or SIZES:
        for kind in options.kinds:
            for size in options.sizes or SIZES.get(n_steps, SIZES[100_000]):
                system = draw(kind, size, n_steps)
                peer = peer_of(system)
                # statsmodels' fit is these two calls. The second gives its standard errors.
                search, parameters = best_of(peer.search)
                theirs = search + best_of(peer.smooth, parameters)[0]
                ours, result = best_of(fit, system)
                ahead = result.log_likelihood - peer.exact_log_likelihood(parameters)
                ratios = ratio(theirs / ours), ratio(search / ours), f"{TARGETS[kind]}×"
                yield kind, n_steps, size, duration(ours), duration(theirs), *ratios, f"{ahead:.1e}"


def varying_system(size, n_steps, seed=0):
    """Return a target's irregular fixes along some axes, of which a tenth are missing."""
    rng, axes = np.random.default_rng(seed), int(size.split("x")[1][:-1])
    y, a, c, g = state_space.tracking(rng, n_steps, axes=axes)
    y[rng.random(y.shape) < 0.1] = np.nan
    return y, a, c, 0.04 * np.eye(axes), 0.09 * np.eye(axes), g


def per_step(x):
    return kalman.PerStep(x) if x is not None and x.ndim == 3 else x


def smoothing_cell(kind, size, n_steps, count):
    """Time `count` series with gaps of their own. The peer's models are built beforehand."""
    if kind == "varying":
        y, a, c, q, r, g = varying_system(size, n_steps)
    else:
        (y, a, c, q, r, _), g = draw(kind, size, n_steps), None
    y = np.stack([np.roll(y, 7 * i, axis=0) for i in range(count)])
    peers = [NoiseModel(one, a, c, g=g) for one in y]
    y = y[0] if count == 1 else y
    smooth = functools.partial(kalman.smooth_states, y, per_step(a), c, q, r, g=per_step(g))
    smooth()  # the first call loads the kernels
    ours, _ = best_of(smooth)
    with warnings.catch_warnings(action="ignore"):  # about disturbances, which are not asked for
        theirs, _ = best_of(lambda: [peer.smoothed(q, r) and None for peer in peers])
    return f"{duration(ours)}, {ratio(theirs / ours)}"


def smoothing(options):
    for count, n_steps in (1, 1000), (1, 100_000), (200, 1000):
        for size in options.sizes or ["2x1d", "4x2d", "12x6d"]:
            kinds = "ordinary", "missing", "varying"
            yield count, n_steps, size, *(smoothing_cell(x, size, n_steps, count) for x in kinds)


def varying(options):
    for n_steps in options.steps or (1000, 10_000):
        for size in options.sizes or ["2x1d", "4x2d", "6x3f"]:
            y, a, c, _, _, g = varying_system(size, n_steps)
            structure = {"d": "diagonal", "f": "full"}[size[-1]]
            peer = NoiseModel(y, a, c, structure, g)
            search, parameters = best_of(peer.search)
            theirs = search + best_of(peer.smooth, parameters)[0]
            model = {"a": per_step(a), "c": c, "g": per_step(g), "structure": structure}
            ours, result = best_of(functools.partial(kalman.fit_noise, y, **model))
            ahead = result.log_likelihood - peer.exact_log_likelihood(parameters)
            yield n_steps, size, duration(ours), ratio(theirs / ours), f"{ahead:.1e}"


def peak_memory(function, *arguments):
    tracemalloc.start()
    function(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.0f} MB"


def growth(options):
    for size in options.sizes or ["2x2d", "30x5d"]:
        for n_steps in options.steps or (20_000, 200_000):
            system, cells = draw("missing", size, n_steps), []
            for call in (kalman.log_likelihood, *system[:5]), (fit, system):
                cells += duration(best_of(*call)[0]), peak_memory(*call)
            yield size, n_steps, *cells


HEADERS = {
    real: "Series, anyeig, statsmodels, Rank of Q, Rank of R",
    accuracy: "Kind, Systems, Least lead, Greatest lead, Behind by over 0.001",
    speed: "Kind, N, Size, anyeig, statsmodels, Ratio, Search only, Target, Lead",
    smoothing: "Series, N, Size, Constant, With gaps, Irregular with gaps",
    varying: "N, Size, anyeig, Ratio, Lead",
    growth: "Size, N, Likelihood, Its memory, Fit, Its memory",
}


def main():
    parts = {part.__name__: part for part in HEADERS}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--kinds", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--steps", nargs="+", type=int, help="lengths N")
    parser.add_argument("--sizes", nargs="+", help="such as 4x2d: 4 states, 2 outputs, diagonal")
    parser.add_argument("--systems", type=int, default=60, help="how many, for accuracy")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}")
    for name in options.parts or parts:
        print(f"\n### {name}\n")
        table(HEADERS[parts[name]].split(", "), parts[name](options))


if __name__ == "__main__":
    main()
