"""One way to differentiate on each library that can."""

import importlib

import numpy as np
import pytest

from anyeig._base.backend import backend_of
from anyeig_conformance import checks, families


def transforms(target):
    """Return the module that has the target's `grad` and `jvp`, or skip the test."""
    module = {"torch": "torch.func", "jax": "jax"}.get(target.name.partition("-")[0])
    if module is None or backend_of(target.array(0.0)).slope(abs) is None:
        pytest.skip("no autodiff")
    if target.skips_autodiff:
        pytest.skip(target.skips_autodiff)
    return importlib.import_module(module)


def inner(target, c, x):
    """Return Re ⟨C, X⟩ for a NumPy array C."""
    xp = target.xp
    c = xp.astype(target.array(np.conj(c)), x.dtype)
    return xp.sum(xp.real(c * x))


def gradients(target, loss, *arrays):
    """Return the gradients G of a real loss, which changes by Re ⟨G, X⟩, at NumPy arrays."""
    module, arrays = transforms(target), [target.array(x) for x in arrays]
    if target.name == "jax":
        found = module.grad(loss, argnums=range(len(arrays)))(*arrays)
        return [target.numpy(x).conj() for x in found]
    # torch's plain backward pass is the one that most code uses, and the one that has kernels.
    loss(*(x.requires_grad_() for x in arrays)).backward()
    return [target.numpy(x.grad) for x in arrays]


def moved(target, t, points, directions, dtype=None):
    """Return each point plus t times its direction. The first axis is that of t."""
    steps = []
    for x, direction in zip(points, directions, strict=True):
        along = target.xp.reshape(t, (-1, *[1] * min(np.ndim(x), 2)))
        steps.append(target.array(x, dtype) + along * target.array(direction, dtype))
    return steps


def check_curve(target, curve, exact, limits, *, dtype=np.float64, name="", floor=0.0):
    """Hold the derivatives of `curve(t)` at 0 to `exact`, in forward and in reverse mode.

    `t` has one entry for each item on the first axis of the result. `exact` holds the first and
    second derivatives, and `limits` the relative errors allowed, for as many orders as it lists.
    `floor` is the least that errors are relative to.
    """
    module, xp, count = transforms(target), target.xp, len(exact[0])
    exact = [x.reshape(count, -1) for x in exact]
    zero, one = (target.array(np.full(count, x, dtype)) for x in (0, 1))

    def size(x):
        return np.maximum(np.linalg.norm(x, axis=-1), floor or 1e-300)

    # Weights along the exact answers keep the projection from being small by chance.
    noise = families.normal(np.random.default_rng(0), exact[0].shape, exact[0].dtype)
    weights = sum(x / size(x)[:, None] for x in (*exact, noise))

    def forward(order, t):
        if order == 0:
            return xp.reshape(curve(t), (count, -1))
        return module.jvp(lambda t: forward(order - 1, t), (t,), (one,))[1]

    def loss(order, t):
        if order == 0:
            return inner(target, weights, forward(0, t))
        return xp.sum(module.grad(lambda t: loss(order - 1, t))(t))

    for order, limit in enumerate(limits):
        label, right = f"{name} derivative {order + 1}".strip(), exact[order]
        miss = np.linalg.norm(target.numpy(forward(order + 1, zero)) - right, axis=-1)
        checks.within(label, miss / size(right), limit)
        (slope,) = gradients(target, lambda t, k=order: loss(k, t), np.zeros(count, dtype))
        miss = np.abs(slope - np.sum(weights.conj() * right, axis=-1).real)
        checks.within(label, miss / size(right), limit)
