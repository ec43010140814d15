"""Track a target from fixes that come at irregular times, and stop for a while.

The target has a position and a velocity in the plane, and is pushed about by white acceleration.
Both noise levels are fitted from the fixes alone.

python examples/tracking.py [plot.png]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Ellipse

from anyeig import kalman

TRUE_Q, TRUE_R = 0.04, 9.0  # in m²/s³ and m²
GAP = slice(180, 220)
COVERS_95 = 5.991  # of a χ² with two degrees of freedom


def motion(dt):
    """Return A and G for each interval, such that G Gᵀ is what unit acceleration noise adds."""
    a = np.array([[dt**0, dt], [0 * dt, dt**0]])
    g = np.sqrt(dt) * np.array([[dt / 2, dt / 12**0.5], [dt**0, 0 * dt]])
    return (np.kron(np.moveaxis(x, -1, 0), np.eye(2)) for x in (a, g))


def simulate(a, g, rng):
    states = [np.array([0.0, 0.0, 2.0, 0.0])]
    for move, push in zip(a[:-1], g[:-1], strict=True):
        states.append(move @ states[-1] + push @ rng.normal(0, TRUE_Q**0.5, 4))
    positions = np.array(states)[:, :2]
    return positions, positions + rng.normal(0, TRUE_R**0.5, positions.shape)


def main(output="tracking.png"):
    rng = np.random.default_rng(3)
    dt = rng.exponential(1.0, 400)  # from each fix to the next
    a, g = motion(dt)
    truth, fixes = simulate(a, g, rng)
    fixes[GAP] = np.nan

    model = {"a": kalman.PerStep(a), "c": np.eye(2, 4), "g": kalman.PerStep(g)}
    fit = kalman.fit_noise(fixes, **model, structure="scalar")
    print(f"acceleration {fit.q[0, 0]:.3f} ± {fit.q_error[0, 0]:.3f} m²/s³   (truly {TRUE_Q})")
    print(f"fixes        {fit.r[0, 0]:.1f} ± {fit.r_error[0, 0]:.1f} m²   (truly {TRUE_R})")

    figure, axes = plt.subplots(
        1, 2, figsize=(7, 5.5), sharex=True, sharey=True, layout="constrained"
    )
    shown = slice(GAP.start - 30, GAP.stop + 30)
    for axis, function in zip(axes, (kalman.filter_states, kalman.smooth_states), strict=True):
        states = function(fixes, **model, q=fit.q, r=fit.r)
        track, doubt = states.mean[:, :2], states.covariance[:, :2, :2]
        errors = track - truth
        distances = np.einsum("ti,tij,tj->t", errors, np.linalg.inv(doubt), errors)
        covered, rms = np.mean(distances < COVERS_95), np.sqrt(np.mean(errors[GAP] ** 2) * 2)
        print(f"{function.__name__}: error in the gap {rms:.1f} m; 95% regions cover {covered:.0%}")
        for centre, values, vectors in zip(
            track[shown], *np.linalg.eigh(doubt[shown]), strict=True
        ):
            angle = np.degrees(np.arctan2(vectors[1, 0], vectors[0, 0]))
            size = 2 * np.sqrt(COVERS_95 * values)
            axis.add_patch(
                Ellipse(centre, *size, angle=angle, color="tab:orange", alpha=0.08, lw=0)
            )
        axis.plot(*fixes[shown].T, ".", color="0.5", ms=3, label="fixes")
        axis.plot(*truth[shown].T, color="black", lw=1, label="truth")
        axis.plot(*track[shown].T, color="tab:red", lw=1, label="estimate, with 95% regions")
        axis.set(title=function.__name__, xlabel="east (m)", aspect="equal")
    axes[0].set_ylabel("north (m)")
    figure.legend(*axis.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(output, dpi=90)
    return covered


if __name__ == "__main__":
    main(*sys.argv[1:])
