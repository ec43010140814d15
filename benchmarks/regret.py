"""Play both learners on three streams; print their mean regret and plot it to docs/regret.png.

The figures depend only on the seeds. Run: python benchmarks/regret.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from anyeig.online import ExponentialWeights, PerturbedLeader

N, HORIZON, SEEDS, EVERY = 20, 2000, 8, 20
PLOT = Path(__file__).resolve().parents[1] / "docs" / "regret.png"
BOUNDS = {
    PerturbedLeader: ("1.5·sqrt(nT·ln(T/n))", 1.5 * np.sqrt(N * HORIZON * np.log(HORIZON / N))),
    ExponentialWeights: ("2·sqrt(T·ln n)", 2 * np.sqrt(HORIZON * np.log(N))),
}
COLOURS = {PerturbedLeader: "#0072B2", ExponentialWeights: "#D55E00"}


def random_stream(rng):
    """Symmetric Gaussian matrices of norm 1."""
    a = rng.standard_normal((HORIZON, N, N))
    a = a + a.swapaxes(1, 2)
    return a / np.linalg.norm(a, 2, axis=(1, 2), keepdims=True)


def spiked_stream(rng):
    """x xᵀ for unit vectors x that favour one direction, which there is a price for finding."""
    x = rng.standard_normal((HORIZON, N))
    x[:, 0] *= 4
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    return x[:, :, None] * x[:, None, :]


def alternating_stream(rng):
    """Reward whichever of two axes is behind, so that the leader is always the wrong one."""
    a = np.zeros((HORIZON, N, N))
    a[0::2, 0, 0] = a[1::2, 1, 1] = 1
    a[0] /= 2
    return a


def learner_regret(kind, stream, seed):
    learner, regrets = kind(N, HORIZON, seed=seed), []
    for a in stream:
        learner.update(a)
        if learner.n_rounds % EVERY == 0:
            regrets.append(learner.regret)
    return regrets


def plain_leader_regret(stream):
    """Follow the leader with no perturbation, gaining nothing in the first round."""
    values, vectors = np.linalg.eigh(np.cumsum(stream, axis=0))
    leaders = vectors[:-1, :, -1]
    gains = np.einsum("ti,tij,tj->t", leaders, stream[1:], leaders)
    return (values[:, -1] - np.cumsum([0, *gains]))[EVERY - 1 :: EVERY]


def main():
    makers = {"random": random_stream, "spiked": spiked_stream, "alternating": alternating_stream}
    figure, panels = plt.subplots(1, 3, figsize=(10, 3.8), sharey=True, layout="constrained")
    rounds = np.arange(EVERY, HORIZON + 1, EVERY)
    print("| Stream | Plain leader | `PerturbedLeader` | `ExponentialWeights` |\n|---|---|---|---|")
    for panel, (name, make) in zip(panels, makers.items(), strict=True):
        streams = [make(np.random.default_rng(1000 + seed)) for seed in range(SEEDS)]
        plain = np.mean([plain_leader_regret(stream) for stream in streams], axis=0)
        panel.plot(rounds, plain, color="0.45", label="plain leader")
        finals = [plain[-1]]
        for kind, (formula, bound) in BOUNDS.items():
            mean = np.mean(
                [learner_regret(kind, s, seed) for seed, s in enumerate(streams)], axis=0
            )
            panel.plot(rounds, mean, color=COLOURS[kind], label=kind.__name__)
            panel.axhline(bound, color=COLOURS[kind], linestyle=":", label=formula)
            finals.append(mean[-1])
        panel.set(title=f"{name} stream", xlabel="round", xlim=(0, HORIZON))
        panel.set_yscale("log")
        panel.spines[["top", "right"]].set_visible(False)
        print(f"| {name} |", " | ".join(f"{regret:.0f}" for regret in finals), "|")
    print("| bound | none |", " | ".join(f"{f} = {b:.0f}" for f, b in BOUNDS.values()), "|")
    panels[0].set(ylabel=f"mean regret (n = {N}, {SEEDS} seeds)", ylim=(1, 1500))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(PLOT, dpi=100)


if __name__ == "__main__":
    main()
