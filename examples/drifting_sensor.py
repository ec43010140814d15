"""Calibrate the filter of a drifting sensor from its readings alone.

A thermometer in a tank reads the temperature, plus a bias that drifts, plus noise. The tank is
heated by a known input. An occasional reference measurement reads the temperature alone.

python examples/drifting_sensor.py [plot.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

from anyeig import kalman

# The states are the temperature above ambient and the bias. The outputs are the thermometer and
# the reference.
A = np.array([[0.98, 0.0], [0.0, 1.0]])
B = np.array([[0.1], [0.0]])
C = np.array([[1.0, 1.0], [1.0, 0.0]])
TRUE_Q, TRUE_R = np.diag([0.05, 0.02]) ** 2, np.diag([0.6, 0.2]) ** 2
# Variances as they are often guessed: too much faith in the thermometer, and too little drift.
GUESSED_Q, GUESSED_R = np.diag([0.3, 0.001]) ** 2, np.diag([0.3, 0.3]) ** 2


def simulate(n_steps, rng):
    heater = (np.arange(n_steps) // 250 % 2).astype(float)[:, None]
    states = np.zeros((n_steps, 2))
    for t in range(n_steps - 1):
        states[t + 1] = A @ states[t] + B @ heater[t] + np.sqrt(TRUE_Q) @ rng.standard_normal(2)
    readings = states @ C.T + rng.standard_normal((n_steps, 2)) @ np.sqrt(TRUE_R)
    readings[np.arange(n_steps) % 50 != 0, 1] = np.nan
    return heater, states, readings


def main(output="drifting_sensor.png"):
    heater, states, readings = simulate(10_000, np.random.default_rng(0))
    fit = kalman.fit_noise(readings, A, C, structure="diagonal", inputs=heater, b=B)

    print(f"identifiable: {fit.identifiable}")
    names = "temperature", "drift", "thermometer", "reference"
    columns = (fit.q, fit.r), (fit.q_error, fit.r_error), (TRUE_Q, TRUE_R)
    columns = [np.r_[np.diag(q), np.diag(r)] for q, r in columns]
    for name, estimate, error, truth in zip(names, *columns, strict=True):
        print(f"variance of {name:12} {estimate:.5f} ± {error:.5f}   (truly {truth:.5f})")

    figure, axes = plt.subplots(2, 2, figsize=(10, 5.5), sharey="row", layout="constrained")
    filters = {"Before: guessed": (GUESSED_Q, GUESSED_R), "After: fitted": (fit.q, fit.r)}
    steps, last = np.arange(len(states)), slice(-800, None)
    for (top, bottom), (title, (q, r)) in zip(axes.T, filters.items(), strict=True):
        path = kalman.filter_states(readings, A, C, q, r, inputs=heater, b=B).mean
        rms = np.sqrt(np.mean((path - states)[:, 0] ** 2))
        print(f"{title} Q and R, RMS error of the temperature {rms:.2f} K")
        top.plot(steps[last], readings[last, 0], ".", color="0.8", ms=2, label="thermometer")
        for axis, shown, i in ((top, last, 0), (bottom, slice(None), 1)):
            axis.plot(steps[shown], path[shown, i], color="tab:orange", lw=1, label="filter")
            axis.plot(steps[shown], states[shown, i], color="black", lw=1, label="truth")
        top.set_title(f"{title} Q and R (RMS error {rms:.2f} K)")
        bottom.set_xlabel("step")
    axes[0, 0].set_ylabel("temperature (K)")
    axes[1, 0].set_ylabel("bias of the thermometer (K)")
    figure.legend(*top.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(output, dpi=90)
    return fit


if __name__ == "__main__":
    main(*sys.argv[1:])
