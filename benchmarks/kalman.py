"""Compare `kalman.fit_noise` with statsmodels, and measure how its cost grows.

python benchmarks/kalman.py                       # everything, in about five minutes
python benchmarks/kalman.py speed --kinds slow --steps 10000 --sizes 4x2d
python benchmarks/kalman.py accuracy --systems 200
"""

import argparse
import time
import tracemalloc

import numpy as np

from anyeig import kalman
from anyeig_conformance import state_space
from anyeig_conformance.state_space_peer import NoiseModel

TARGETS = {"ordinary": 20, "slow": 5, "singular": 5, "missing": 1}
# States x outputs, and d or f for diagonal or full. statsmodels needs most of a minute for a
# larger model of 10⁵ steps.
SIZES = {10_000: ["1x1f", "2x1d", "2x2f", "4x2d"], 100_000: ["1x1f", "2x1d", "2x2d"]}


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def best_of(function, *arguments):
    """Return the result and the least time of up to 7 calls, fewer once a second has passed."""
    runs = [timed(function, *arguments)]
    while len(runs) < 7 and sum(seconds for _, seconds in runs) < 1:
        runs.append(timed(function, *arguments))
    return min(runs, key=lambda run: run[1])


def fit(system):
    return kalman.fit_noise(system.y, system.a, system.c, structure=system.structure)


def peer_of(system):
    return NoiseModel(system.y, system.a, system.c, system.structure)


def draw(kind, size, n_steps):
    n, p = map(int, size[:-1].split("x"))
    structure = {"d": "diagonal", "f": "full"}[size[-1]]
    return state_space.draw(n + p, kind, n, p, structure, n_steps)


def real(_):
    table("Real series", "Series", "anyeig", "statsmodels", "Rank of Q", "Rank of R")
    for name in ("nile", "infl_tbill", "growth"):
        y = state_space.real_series(name)
        unit = np.eye(y.shape[1])
        result, peer = kalman.fit_noise(y, unit, unit), NoiseModel(y, unit, unit)
        ranks = [f"{np.linalg.matrix_rank(x)} of {len(x)}" for x in (result.q, result.r)]
        theirs = peer.exact_log_likelihood(peer.search())
        row(name, f"{result.log_likelihood:.5f}", f"{theirs:.5f}", *ranks)


def accuracy(options):
    leads = {kind: [] for kind in state_space.KINDS}
    for seed in range(options.systems):
        system = state_space.random_system(seed)
        peer = peer_of(system)
        lead = fit(system).log_likelihood - peer.exact_log_likelihood(peer.search())
        leads[state_space.KINDS[seed % len(leads)]].append(lead)
    title = "Log-likelihood, less that of statsmodels' fit"
    table(title, "Kind", "Systems", "Least", "Greatest", "Below -0.001", "Above 0.001")
    for kind, values in leads.items():
        if values:
            extremes = f"{min(values):.1e}", f"{max(values):.1e}"
            counts = sum(x < -1e-3 for x in values), sum(x > 1e-3 for x in values)
            row(kind, len(values), *extremes, *counts)


def speed(options):
    columns = ["Kind", "N", "Size", "anyeig (ms)", "statsmodels (ms)", "Ratio", "Target"]
    table("Time of a fit", *columns, "Ratio, search only", "Lead in log-likelihood")
    for n_steps in options.steps or SIZES:
        for kind in options.kinds:
            for size in options.sizes or SIZES.get(n_steps, SIZES[100_000]):
                system = draw(kind, size, n_steps)
                peer = peer_of(system)
                # statsmodels' fit is these two calls. The second gives its standard errors.
                parameters, search = best_of(peer.search)
                theirs = search + best_of(peer.smooth, parameters)[1]
                result, ours = best_of(fit, system)
                lead = result.log_likelihood - peer.exact_log_likelihood(parameters)
                times = f"{1e3 * ours:.1f}", f"{1e3 * theirs:.0f}", f"{theirs / ours:.1f}×"
                rest = f"{TARGETS[kind]}×", f"{search / ours:.1f}×", f"{lead:.1e}"
                row(kind, n_steps, size, *times, *rest)


def growth(options):
    columns = ["Kind", "Size", "N", "Time (ms)", "µs a step", "Peak (MB)", "Bytes a step"]
    table("Growth with N", *columns, "Evaluations")
    for kind in options.kinds:
        for size in options.sizes or ["2x2d"]:
            for n_steps in options.steps or (10**4, 10**5, 10**6):
                system = draw(kind, size, n_steps)
                result, seconds = best_of(fit, system)
                tracemalloc.start()
                fit(system)
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                times = f"{1e3 * seconds:.1f}", f"{1e6 * seconds / n_steps:.2f}"
                memory = f"{peak / 1e6:.1f}", peak // n_steps
                row(kind, size, n_steps, *times, *memory, result.n_evaluations)


def main():
    parts = {part.__name__: part for part in (real, accuracy, speed, growth)}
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
        parts[name](options)


if __name__ == "__main__":
    main()
