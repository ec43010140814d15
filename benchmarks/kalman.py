"""Compare `kalman.fit_noise` with statsmodels, and measure how its cost grows.

python benchmarks/kalman.py                       # everything, in about five minutes
python benchmarks/kalman.py speed --kinds slow --steps 10000 --sizes 4x2d
python benchmarks/kalman.py accuracy --systems 200
"""

import argparse
import tracemalloc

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


def growth(options):
    for kind in options.kinds:
        for size in options.sizes or ["2x2d"]:
            for n_steps in options.steps or (10**4, 10**5, 10**6):
                system = draw(kind, size, n_steps)
                seconds, result = best_of(fit, system)
                tracemalloc.start()
                fit(system)
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                times = duration(seconds), duration(seconds / n_steps)
                memory = f"{peak / 1e6:.1f} MB", f"{peak // n_steps} B"
                yield kind, size, n_steps, *times, *memory, result.n_evaluations


HEADERS = {
    real: "Series, anyeig, statsmodels, Rank of Q, Rank of R",
    accuracy: "Kind, Systems, Least lead, Greatest lead, Behind by over 0.001",
    speed: "Kind, N, Size, anyeig, statsmodels, Ratio, Search only, Target, Lead",
    growth: "Kind, Size, N, Time, Time a step, Peak memory, Memory a step, Evaluations",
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
