"""Hold any eigensolver to the families and checks.

`solve(a)`, `solve(a, b)` and `solve(a, mask=mask)` take stacks of the target's arrays, and return
the eigenvalues and the eigenvectors.
"""

import numpy as np

from anyeig_conformance import autodiff, checks, families, references

ORDERS = (1, 2, 3, 5, 10, 16, 20)


def check_standard(solve, target, dtype=np.float64, orders=ORDERS):
    """Check LAPACK's standard families."""
    for n in orders:
        a = families.lapack_standard(n, dtype)
        checks.check_eigenpairs(a, *target.call(solve, a), label="standard")


def check_generalised(solve, target, dtype=np.float64, orders=ORDERS):
    """Check LAPACK's generalised families."""
    for n in orders:
        a, b = families.lapack_generalised(n, dtype)
        checks.check_eigenpairs(a, *target.call(solve, a, b), b, label="generalised")


def check_padding(solve, target, dtype=np.float64, orders=ORDERS):
    """Check the standard families with padding anywhere in the matrix."""
    rng = np.random.default_rng(0)
    for n in orders:
        a = families.lapack_standard(n, dtype)
        mask = rng.random(a.shape[:-1]) < 0.7
        a = families.pad(a, mask)
        checks.check_padded(a, mask, *target.call(solve, a, mask=mask), label="padded")


def check_gradient(solve, target, dtype=np.float64, orders=ORDERS, *, pullback=None):
    """Check the gradient of a loss on values and vectors against finite differences.

    `pullback(a, w_bar, v_bar)` returns `a_bar`. Without one, the library differentiates `solve`.
    """
    rng = np.random.default_rng(0)
    for n in orders:
        a, weights = families.separated(rng, (3, n), dtype), rng.uniform(1, 2, (3, n))
        c, direction = families.hermitian(rng, (2, 3, n), dtype)
        gradient = _gradient(solve, target, pullback, a, c, weights.astype(a.real.dtype))

        # No choice of signs or phases changes this loss.
        def loss(t, a=a, c=c, direction=direction, weights=weights):
            w, v = np.linalg.eigh(checks.widen(a) + t * checks.widen(direction))
            return np.vdot(c, references.recompose(v, weights)).real + np.vdot(weights, w)

        exact = references.differences(loss, 1e-3)[0]
        error = abs(np.vdot(gradient, direction).real - exact) / np.linalg.norm(gradient)
        checks.within("gradient", error, max(1e-9, 100 * n * checks.epsilon(a)))


def _gradient(solve, target, pullback, a, c, weights):
    if pullback is not None:
        v = target.call(solve, a)[1]
        return target.call(pullback, a, weights, 2 * c @ v * weights[..., None, :])

    def loss(a):
        w, v = solve(a)
        matrix = (v * target.array(weights)[..., None, :]) @ target.xp.matrix_transpose(
            target.xp.conj(v)
        )
        return autodiff.inner(target, c, matrix) + autodiff.inner(target, weights, w)

    return autodiff.gradients(target, loss, a)[0]
