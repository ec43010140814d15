"""Time partial_eigh against SciPy's eigsh, and print a Markdown table.

    python benchmarks/partial.py                 # the default cases
    python benchmarks/partial.py grid3 wigner    # those whose names contain one of these words
    python benchmarks/partial.py --large         # 10⁶ rows, on which eigsh runs for long

Both are asked for residuals of 1e-10·‖A‖. eigsh's tolerance is relative to each eigenvalue, which
at the small end would ask far more of it, so there it gets the top of ‖A‖·I − A instead. "Error"
is that of the values, over ‖A‖: against the closed form for grids, and else against each other.
"""

import argparse
import functools

import numpy as np
from scipy import sparse, spatial
from scipy.sparse.linalg import eigsh
from timing import best

from anyeig import partial_eigh

TOL = 1e-10
best_time = functools.partial(best, budget=1.0)


def grid(*sides):
    lines = [sparse.diags([-1.0, 2, -1], [-1, 0, 1], shape=(n, n)) for n in sides]
    values = [2 - 2 * np.cos(np.pi * np.arange(1, n + 1) / (n + 1)) for n in sides]
    exact = np.sort(functools.reduce(np.add.outer, values).ravel())
    return functools.reduce(sparse.kronsum, lines).tocsr(), exact


def laplacian(n, heads, tails):
    weights = sparse.coo_array((np.ones(len(heads)), (heads, tails)), shape=(n, n))
    return sparse.csgraph.laplacian(weights + weights.T).tocsr(), None


def neighbours(n):
    """Join each of n random points in a square to its 8 nearest."""
    points = np.random.default_rng(0).random((n, 2))
    nearest = spatial.KDTree(points).query(points, 9)[1][:, 1:]
    return laplacian(n, np.repeat(np.arange(n), 8), nearest.ravel())


def random_graph(n):
    """Join each node to 4 others at random."""
    tails = np.random.default_rng(0).integers(n, size=4 * n)
    return laplacian(n, np.repeat(np.arange(n), 4), tails)


def power_law(n):
    """Join each node to 3 others, of which a few are very popular."""
    tails = (n * np.random.default_rng(0).random(3 * n) ** 2).astype(int)
    return laplacian(n, np.repeat(np.arange(n), 3), tails)


def covariance(n, decay):
    """The sample covariance of 2n rows whose spread along axis i is i^-decay."""
    x = np.random.default_rng(0).standard_normal((2 * n, n)) * np.arange(1.0, n + 1) ** -decay
    return x.T @ x / (2 * n), None


def wigner(n):
    x = np.random.default_rng(0).standard_normal((n, n))
    return x + x.T, None


# name: (the matrix, the numbers of pairs). Sparse ones are solved at the small end.
CASES = {
    "grid2 100²": (lambda: grid(100, 100), (10, 50)),
    "grid2 316²": (lambda: grid(316, 316), (20,)),
    "grid3 22³": (lambda: grid(22, 22, 22), (10, 50)),
    "grid3 46³": (lambda: grid(46, 46, 46), (10, 50)),
    "neighbours 1e4": (lambda: neighbours(10_000), (10, 50)),
    "neighbours 5e4": (lambda: neighbours(50_000), (20,)),
    "random graph 1e4": (lambda: random_graph(10_000), (10, 50)),
    "random graph 1e5": (lambda: random_graph(100_000), (20,)),
    "power law 2e4": (lambda: power_law(20_000), (20,)),
    "covariance 500, decay 0.5": (lambda: covariance(500, 0.5), (5,)),
    "covariance 1000, decay 0.5": (lambda: covariance(1000, 0.5), (10,)),
    "covariance 2000, decay 0.5": (lambda: covariance(2000, 0.5), (1, 10, 50)),
    "covariance 2000, white": (lambda: covariance(2000, 0), (10,)),
    "covariance 5000, decay 1": (lambda: covariance(5000, 1), (10,)),
    "wigner 500": (lambda: wigner(500), (5,)),
    "wigner 2000": (lambda: wigner(2000), (1, 10, 50)),
    "wigner 5000": (lambda: wigner(5000), (10,)),
}
LARGE_CASES = {
    "grid3 100³": (lambda: grid(100, 100, 100), (10,)),
    "random graph 1e6": (lambda: random_graph(1_000_000), (10,)),
}


def compare(a, exact, k):
    """Return the cells of one row."""
    rng = np.random.default_rng(0)
    start = rng.standard_normal(a.shape[0])
    norm = abs(eigsh(a, 1, tol=1e-3, v0=start, return_eigenvectors=False)[0])
    is_sparse = sparse.issparse(a)
    which = "smallest" if is_sparse else "largest"
    given = (norm * sparse.identity(a.shape[0]) - a).tocsr() if is_sparse else a
    ours, values = best_time(lambda: partial_eigh(a, k, which=which, tol=TOL).eigenvalues)
    theirs, peer = best_time(lambda: eigsh(given, k, which="LA", tol=TOL, v0=start)[0])
    peer = np.sort(norm - peer if is_sparse else peer)
    if exact is None:
        errors = f"{np.abs(values - peer).max() / norm:.0e} apart"
    else:
        errors = ", ".join(f"{np.abs(w - exact[:k]).max() / norm:.0e}" for w in (peer, values))
    return f"{which} {k}", f"{theirs:.3g} s", f"{ours:.3g} s", f"{theirs / ours:.1f}×", errors


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", help="run the cases whose names contain one of these")
    parser.add_argument("--large", action="store_true", help="choose among the large cases")
    options = parser.parse_args()
    for warm_up in (grid(100, 100)[0], wigner(1000)[0]):  # compiles or loads the kernels
        partial_eigh(warm_up, 10)
    print("| Matrix | Pairs | eigsh | partial_eigh | Ratio | Error: eigsh, partial_eigh |")
    print("|---" * 6 + "|")
    for name, (build, counts) in (LARGE_CASES if options.large else CASES).items():
        if not options.words or any(word in name for word in options.words):
            a, exact = build()
            for k in counts:
                print("|", " | ".join([name, *compare(a, exact, k)]), "|", flush=True)


if __name__ == "__main__":
    main()
