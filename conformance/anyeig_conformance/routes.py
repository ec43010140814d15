"""Reach each route: a matrix alone is solved by itself, and a big batch side by side in lanes."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

import anyeig
from anyeig_conformance import families
from anyeig_conformance.targets import Target, map_arrays


@functools.cache
def kernel_count(n):
    """Return a batch size that the CPU kernel takes, and that leaves its last group part full."""
    counts = [2**power + 3 for power in range(5 if n <= 40 else 3, 13)]
    stacks = (np.broadcast_to(0.0, (count, n, n)) for count in counts)
    return next((len(a) for a in stacks if anyeig.explain(a).route == "kernel"), counts[0])


def check_route(target, a, b=None, *, kernel):
    """Check, on a target with the CPU kernel, whether these NumPy arrays would reach it."""
    if target.has_kernel:
        route = anyeig.explain(target.array(a), target.array(b))
        many = np.broadcast_to(0.0, (4099, *a.shape[-2:]))  # some orders never take lanes
        assert (route.route == "kernel") == (kernel and anyeig.explain(many).route == "kernel"), (
            str(route)
        )


class Runner(NamedTuple):
    """Calls a function on one problem: alone, or in a batch beside easy ones."""

    target: Target
    in_batch: bool

    @property
    def index(self):
        """Where the problem sits in the batch."""
        return (5,) if self.in_batch else ()

    def __call__(self, function, *matrices, mask=None, **options):
        """Return, in NumPy, the problem's own part of `function(*matrices, **options)`."""
        if self.in_batch:
            matrices = [
                self.among_easy(x, operand) if np.ndim(x) == 2 else x
                for operand, x in enumerate(matrices)
            ]
            check_route(self.target, matrices[0], kernel=True)
        if mask is not None:
            options["mask"] = np.ones(matrices[0].shape[:-1], bool)
            options["mask"][self.index] = mask
        result = self.target.call(function, *matrices, **options)
        return map_arrays(lambda x: x[self.index], result)

    def fails(self, cause, match, function, *matrices, **options):
        """Check that the call raises for this problem, and gives it NaN when asked to."""
        with pytest.raises(anyeig.LinAlgError, match=match) as caught:
            self(function, *matrices, **options)
        assert (caught.value.cause, caught.value.index) == (cause, self.index)
        result = self(function, *matrices, on_error="nan", **options)
        for x in result if isinstance(result, tuple) else [result]:
            assert np.isnan(x).all(), 'on_error="nan" gave a finite value'

    def among_easy(self, x, operand=0):
        """Return the batch that holds this matrix."""
        stack = _easy(x.shape[-1], operand).astype(x.dtype)
        stack[self.index] = x
        return stack


@functools.cache
def _easy(n, operand):
    rng, shape = np.random.default_rng(operand), (kernel_count(n), n)
    # The second operand is b: near the identity, it leaves the gaps of a open.
    if operand:
        return np.eye(n) + families.hermitian(rng, shape) / (20 * n**1.5)
    return families.separated(rng, shape) / n
