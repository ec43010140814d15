"""Time StreamingPCA against scikit-learn's IncrementalPCA, and print a Markdown table.

Both get the same batches, and the time includes reading `components_`. "Lost" is the share of the
variance of all the rows that lies outside the components. Run: python benchmarks/streams.py
"""

import numpy as np
import torch
from sklearn.decomposition import IncrementalPCA
from timing import best

from anyeig.online import StreamingPCA

REPEATS = 2
# rows, columns, components, rows in a batch, dtype, p: the spread along axis i is i^-p
CASES = [
    (2_000, 50, 5, 5, "float64", 0.5),
    (200_000, 50, 5, 10_000, "float64", 0.5),
    (20_000, 256, 16, 256, "float32", 0.5),
    (10_000, 500, 10, 1_000, "float64", 0.5),
    (10_000, 784, 16, 128, "float32", 1.0),
    (4_000, 1_000, 10, 20, "float64", 0.5),
    (10_000, 1_000, 10, 200, "float64", 0.0),
    (10_000, 1_000, 10, 5_000, "float64", 0.5),
    (6_000, 1_200, 50, 100, "float64", 0.5),
    (4_000, 2_000, 20, 500, "float32", 0.5),
    (4_000, 2_000, 100, 200, "float64", 0.5),
    (6_000, 3_000, 3, 50, "float64", 0.5),
    (1_000, 20_000, 10, 100, "float64", 0.5),
]


def make_rows(rows, n, dtype, p):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, n)) * np.arange(1.0, n + 1) ** -p
    # An orthogonal transform, so that the principal axes are not the columns.
    spectrum = np.fft.fft(x)
    return ((spectrum.real + spectrum.imag) / np.sqrt(n) + 1).astype(dtype)


def best_fit(kind, x, k, batch):
    """Return the shortest time of several fits, and the components."""

    def fit():
        pca = kind(k)
        for first in range(0, len(x), batch):
            pca.partial_fit(x[first : first + batch])
        return pca.components_

    seconds, components = best(fit, least=REPEATS)
    return seconds, np.asarray(components, dtype=np.float64)


def lost(x, components):
    centred = x - x.mean(axis=0, dtype=np.float64)
    return 1 - np.sum((centred @ components.T) ** 2) / np.sum(centred**2)


def main():
    print(
        "| Rows × n | k | Batch | dtype | Decay | IncrementalPCA | NumPy input | torch input "
        "| Lost: IncrementalPCA | Lost: NumPy | Lost: torch |\n" + "|---" * 11 + "|"
    )
    for rows, n, k, batch, dtype, p in CASES:
        x = make_rows(rows, n, dtype, p)
        peer, *ours = fits = [
            best_fit(IncrementalPCA, x, k, batch),
            best_fit(StreamingPCA, x, k, batch),
            best_fit(StreamingPCA, torch.from_numpy(x), k, batch),
        ]
        cells = [f"{rows} × {n}", k, batch, dtype, p, f"{peer[0] * 1e3:.0f} ms"]
        cells += [f"{seconds * 1e3:.0f} ms, {peer[0] / seconds:.1f}×" for seconds, _ in ours]
        cells += [f"{lost(x, components):.3%}" for _, components in fits]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
