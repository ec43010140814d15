"""Fit the Hubbard U of a self-consistent tight-binding ring, by gradient descent through the loop.

Two of the ring's levels are degenerate, as in 1,3,5-triazine. `density_matrix` has exact
derivatives there, where `torch.linalg.eigh` has none.
"""

import torch

import anyeig

SITES, KT, TRUE_U = 6, 0.05, 1.3
ring = torch.eye(SITES, dtype=torch.float64).roll(1, 0)
CORE = torch.diag(torch.tensor([-0.6, 0.0] * 3, dtype=torch.float64)) - (ring + ring.T)
OVERLAP = torch.eye(SITES, dtype=torch.float64) + 0.1 * (ring + ring.T)


def charges(u):
    """Return the self-consistent excess of electrons on each site, by Mulliken's rule."""
    q = torch.zeros(SITES, dtype=torch.float64)
    for _ in range(100):
        h = CORE + OVERLAP * (u * (q[:, None] + q) / 2)
        density = anyeig.density_matrix(h, OVERLAP, n_electrons=SITES, kt=KT).density
        change = (density * OVERLAP).sum(-1) - 1 - q
        q = q + 0.5 * change
        if change.abs().max() < 1e-9:
            return q
    raise RuntimeError("the charges did not converge")


def main():
    target = charges(TRUE_U)
    u = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([u], lr=6.0)
    for step in range(21):
        optimizer.zero_grad()
        loss = (charges(u) - target).square().sum()
        loss.backward()
        if step % 4 == 0:
            print(f"step {step:2}: U = {u.item():.5f}, loss = {loss.item():.1e}")
        optimizer.step()
    print(f"fitted U = {u.item():.4f}; the charges were made with {TRUE_U}")


if __name__ == "__main__":
    main()
