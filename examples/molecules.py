"""Solve H c = e S c for a padded batch of molecules, and differentiate it.

molecules.npz holds converged GFN2-xTB matrices, in hartree, computed with tblite 0.8.0 for this
project. The part on derivatives runs if torch is installed.
"""

import importlib.util
import time
from pathlib import Path

import numpy as np

import anyeig

COPIES = 200  # of each molecule, to make a batch of a size worth timing


def load():
    with np.load(Path(__file__).with_name("molecules.npz")) as data:
        names = [key.removesuffix("/h") for key in data if key.endswith("/h")]
        return names, *(
            [data[f"{name}/{key}"] for name in names] for key in ("h", "s", "n_electrons")
        )


def one_by_one(hs, ss):
    """Do the same job with NumPy alone."""
    for h, s in zip(hs, ss, strict=True):
        inverse = np.linalg.inv(np.linalg.cholesky(s))
        w, y = np.linalg.eigh(inverse @ h @ inverse.T)
        yield w, inverse.T @ y


def timed(call):
    start = time.perf_counter()
    return call(), (time.perf_counter() - start) * 1e3


def differentiate(h, s, mask, electrons):
    """The gradient of the band energy is the density matrix, at degenerate levels too."""
    import torch

    h, s = torch.tensor(h, requires_grad=True), torch.tensor(s, requires_grad=True)
    w, v = anyeig.eigh(h, s, mask=torch.tensor(mask))
    occupations = 2 * (torch.arange(w.shape[-1]) < torch.tensor(electrons)[:, None] // 2)
    density = (v * occupations[:, None, :]) @ v.mT
    (density * h).sum().backward()
    print(f"torch: d(band energy)/dH is the density to {(h.grad - density).abs().max():.0e}")


def main():
    names, hs, ss, electrons = load()
    hs, ss, electrons = hs * COPIES, ss * COPIES, np.array(electrons * COPIES)
    (h, mask), (s, _) = anyeig.pack(hs), anyeig.pack(ss)
    print(anyeig.explain(h, s))
    anyeig.eigh(h, s, mask=mask)  # the first call compiles the kernel, and caches it on disk

    (w, _), ours = timed(lambda: anyeig.eigh(h, s, mask=mask))
    reference, theirs = timed(lambda: list(one_by_one(hs, ss)))
    print(f"{'molecule':10}{'orbitals':>9}{'HOMO':>10}{'gap':>10}   (hartree)")
    for name, levels, real, count in zip(names, w, mask, electrons // 2, strict=False):
        homo, lumo = levels[count - 1], levels[count]
        print(f"{name:10}{real.sum():9}{homo:10.5f}{lumo - homo:10.5f}")
    error = max(abs(x[: len(y)] - y).max() for x, (y, _) in zip(w, reference, strict=True))
    print(f"{len(h)} molecules in {ours:.0f} ms; a NumPy loop takes {theirs:.0f} ms")
    print(f"and gives the same eigenvalues to {error:.0e}")
    if importlib.util.find_spec("torch"):
        differentiate(h, s, mask, electrons)


if __name__ == "__main__":
    main()
