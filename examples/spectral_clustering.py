"""Find the communities of a graph with 30,000 nodes from four eigenvectors.

Needs SciPy. Run: python examples/spectral_clustering.py
"""

import numpy as np
from scipy import sparse
from scipy.cluster.vq import kmeans2
from scipy.optimize import linear_sum_assignment

import anyeig

N_GROUPS, GROUP_SIZE, EDGES_A_NODE = 4, 7_500, 8
STRAY_SHARE = 0.3  # of the edges, which may end in any group


def planted_graph(rng):
    """Return the adjacency matrix of a random graph, and the group of each node."""
    n = N_GROUPS * GROUP_SIZE
    heads = np.repeat(np.arange(n), EDGES_A_NODE)
    within = heads - heads % GROUP_SIZE + rng.integers(GROUP_SIZE, size=len(heads))
    tails = np.where(rng.random(len(heads)) < STRAY_SHARE, rng.integers(n, size=len(heads)), within)
    edges = sparse.coo_array((np.ones(len(heads)), (heads, tails)), shape=(n, n))
    return edges + edges.T, np.arange(n) // GROUP_SIZE


def main():
    rng = np.random.default_rng(0)
    adjacency, groups = planted_graph(rng)
    laplacian = sparse.csgraph.laplacian(adjacency, normed=True)

    # One pair more than there are groups shows the gap after them.
    result = anyeig.partial_eigh(laplacian, N_GROUPS + 1, which="smallest", tol=1e-6)
    print("smallest eigenvalues:", result.eigenvalues.round(4))

    points = result.eigenvectors[:, :N_GROUPS]
    points = points / np.linalg.norm(points, axis=1, keepdims=True)
    centres = [points[0]]
    while len(centres) < N_GROUPS:  # each next centre is the point least like those so far
        centres.append(points[np.argmin(np.max(points @ np.transpose(centres), axis=1))])
    _, labels = kmeans2(points, np.array(centres))

    counts = np.histogram2d(labels, groups, bins=N_GROUPS)[0]
    matched = counts[linear_sum_assignment(counts, maximize=True)].sum()
    print(f"nodes in their planted group: {matched / len(groups):.1%}")


if __name__ == "__main__":
    main()
