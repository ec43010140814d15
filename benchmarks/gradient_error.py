"""Plot the gradient error of ⟨C, log A⟩ against the gap between two eigenvalues of A."""

import warnings
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import anyeig

GAPS = np.array([0, *np.logspace(-16, 0, 33)])
TRIALS = 25


def by_hand(eigh):
    def logm(a):
        w, v = eigh(a)
        return (v * w.log()[..., None, :]) @ v.mH

    return logm


METHODS = {
    "torch.linalg.eigh": by_hand(torch.linalg.eigh),
    "eigh, factor=1e-12": by_hand(lambda a: anyeig.eigh(a, factor=1e-12)),
    "eigh": by_hand(anyeig.eigh),
    "logm": anyeig.logm,
}


def problem(gap, rng):
    """Return matrices, cotangents and the exact gradients, from the Daleckii–Krein formula."""
    w = np.array([0.5, 3, 3 + gap, 7])
    q = np.linalg.qr(rng.normal(size=(TRIALS, 4, 4))).Q
    c = rng.normal(size=q.shape)
    c, back = c + c.swapaxes(1, 2), q.swapaxes(1, 2)
    x = w[:, None] / w - 1
    differences = np.divide(np.log1p(x), x, out=np.ones_like(x), where=x != 0) / w
    return (q * w) @ back, c, q @ (differences * (back @ c @ q)) @ back


def error(logm, a, c, exact):
    """Return the median relative error. NaN counts as the top of the plot."""
    a = torch.tensor(a, requires_grad=True)
    (gradient,) = torch.autograd.grad(logm(a), a, torch.tensor(c))
    errors = np.abs(gradient.numpy() - exact).max((1, 2)) / np.abs(exact).max((1, 2))
    return np.median(np.nan_to_num(errors, nan=10, posinf=10))


def main():
    warnings.simplefilter("ignore", anyeig.TiedEigenvaluesWarning)
    rng = np.random.default_rng(0)
    problems = [problem(gap, rng) for gap in GAPS]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, logm), marker in zip(METHODS.items(), "xsdo", strict=True):
        errors = [error(logm, *case) for case in problems]
        axes.plot(GAPS, errors, marker=marker, markersize=4, label=name)
        print(f"{name}: at worst {max(errors):.1e}")
    axes.set_xscale("symlog", linthresh=1e-16)
    axes.set_xticks([0, *np.logspace(-15, 0, 6)])
    axes.set(yscale="log", xlabel="gap", ylabel="relative error of the gradient", xlim=(-5e-17, 2))
    axes.set_title("⟨C, log A⟩ in float64, with eigenvalues 0.5, 3, 3 + gap and 7")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "gradient_error.png", dpi=110)


if __name__ == "__main__":
    main()
