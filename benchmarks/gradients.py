"""Forward plus backward on torch, against tad-mctc and plain torch. Run it through `dense.py`."""

import numpy as np
import torch
from tad_mctc.storch import eighb as tad_eighb
from timing import batch_size, duration, hermitian, normal, positive, ratio, seconds, table

import anyeig

KT = 0.1


def _both_ways(function, *arrays):
    """Time `function` and the pullback of a fixed cotangent through its result."""
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    cotangent = torch.tensor(normal(arrays[0].shape, arrays[0].dtype))
    return seconds(lambda: torch.autograd.grad(function(*leaves), leaves, cotangent))


def _pairs(function):
    def scaled_vectors(a, b):
        w, v = function(a, b)
        return v * w[..., None, :]

    return scaled_vectors


def _molecules(count=301, largest=100):
    sizes = np.random.default_rng(0).integers(2, largest + 1, count)
    return [anyeig.pack([make((n, n)) for n in sizes])[0] for make in (hermitian, positive)]


def eighb():
    def row(name, a, b):
        mine, theirs = (_both_ways(_pairs(f), a, b) for f in (anyeig.eighb, tad_eighb))
        return [name, duration(mine), duration(theirs), ratio(theirs / mine)]

    def rows():
        for n in 3, 9, 16, 35, 64, 140, 256:
            shape = batch_size(n), n, n
            yield row(f"{shape[0]} of order {n}", hermitian(shape), positive(shape))
        yield row("One of order 1200", hermitian((1200, 1200)), positive((1200, 1200)))
        yield row("301 padded, of orders 2 to 100", *_molecules())

    return table(["Pairs", "anyeig", "tad-mctc", "Speed-up"], rows())


def _recompose(v, values):
    return (v * values[..., None, :]) @ v.mH


def _plain_logm(a):
    w, v = torch.linalg.eigh(a)
    return _recompose(v, w.log())


def _plain_cold(h):
    v = torch.linalg.eigh(h).eigenvectors[..., : h.shape[-1] // 2]
    return 2 * v @ v.mH


def _plain_warm(h):
    """Find the Fermi level by bisection, and differentiate it by a last step of Newton's."""
    (w, v), filling = torch.linalg.eigh(h), h.shape[-1] // 2
    with torch.no_grad():
        lo, hi = w[..., :1] - 1, w[..., -1:] + 1
        for _ in range(20):
            level = (lo + hi) / 2
            over = torch.sigmoid((level - w) / KT).sum(-1, keepdim=True) > filling
            lo, hi = torch.where(over, lo, level), torch.where(over, level, hi)
    f = torch.sigmoid((level - w) / KT)
    slope = (f * (1 - f) / KT).sum(-1, keepdim=True).detach()
    level = level - (f.sum(-1, keepdim=True) - filling) / slope
    return _recompose(v, 2 * torch.sigmoid((level - w) / KT))


def _density(kt):
    return lambda h: anyeig.density_matrix(h, n_electrons=h.shape[-1] // 2 * 2, kt=kt).density


def functions():
    cases = {
        "`logm`": (anyeig.logm, _plain_logm),
        "Density, kt = 0": (_density(0.0), _plain_cold),
        f"Density, kt = {KT}": (_density(KT), _plain_warm),
    }
    dtypes = "float64", "float32"

    def row(count, n):
        cells = []
        for pair in cases.values():
            stacks = (positive((count or batch_size(n, d), n, n), d) for d in dtypes)
            times = ([_both_ways(f, a) for f in pair] for a in stacks)
            cells.append(" / ".join(ratio(theirs / mine) for mine, theirs in times))
        return [f"One of order {n}" if count else f"Batch of order {n}", *cells]

    sizes = [(None, n) for n in (2, 3, 7, 15, 32, 47, 64, 130, 260)] + [
        (1, 10),
        (1, 300),
        (1, 1200),
    ]
    return table(["Matrices", *cases], (row(*size) for size in sizes))
