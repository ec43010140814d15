"""The sign and phase rule: the first of the largest entries of a vector is real and positive."""

from typing import Any

from anyeig._base.backend import Array
from anyeig._base.matrix import conj, is_complex, real, select

# Entries within this ratio of the largest count as tied with it, so that rounding cannot choose
# between entries that symmetry makes equal. It is no ratio of small integers, nor the root of one.
TIE_RATIO = 0.99173


def pivots(xp: Any, v: Array) -> Array:
    """Mark, in each column, the entry that the rule makes positive."""
    moduli = xp.abs(v)
    largest = moduli >= TIE_RATIO * xp.max(moduli, axis=-2, keepdims=True)
    return largest & (xp.cumulative_sum(xp.astype(largest, xp.int32), axis=-2) == 1)


def _at(xp: Any, marked: Array, x: Array) -> Array:
    return xp.sum(select(xp, marked, x), axis=-2, keepdims=True)


def fix_phase(xp: Any, v: Array) -> Array:
    """Apply the rule to columns, none of which is zero."""
    marked = pivots(xp, v)
    pivot = _at(xp, marked, v)
    v = v * (conj(xp, pivot) / xp.abs(pivot))
    return xp.where(marked, xp.astype(xp.real(v), v.dtype), v) if is_complex(xp, v) else v


def push_phase(xp: Any, v: Array, v_dot: Array) -> Array:
    """Rotate each column's tangent so that its pivot stays real."""
    if not is_complex(xp, v):
        return v_dot
    marked = pivots(xp, v)
    angle = _at(xp, marked, xp.imag(v_dot)) / _pivot_height(xp, marked, v)
    return v_dot - 1j * (v * angle)


def pull_phase(xp: Any, v: Array, v_bar: Array) -> Array:
    """Apply the adjoint of `push_phase`."""
    if not is_complex(xp, v):
        return v_bar
    marked = pivots(xp, v)
    torque = xp.sum(xp.imag(xp.conj(v) * v_bar), axis=-2, keepdims=True)
    return v_bar - 1j * (xp.astype(marked, v.dtype) * (torque / _pivot_height(xp, marked, v)))


def _pivot_height(xp: Any, marked: Array, v: Array) -> Array:
    height = _at(xp, marked, real(xp, v))
    return select(xp, height != 0, height, 1.0)  # the rules zero the columns of ghosts
