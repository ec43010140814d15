"""Check and scale a matrix from its product with random columns, without a pass of its own."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from anyeig import _errors as errors
from anyeig._backend import Array, products
from anyeig._checks import clean, rounding_noise
from anyeig._errors import LinAlgError
from anyeig._matrix import adjoint, epsilon, largest_entry
from anyeig._partial.columns import squared_norm
from anyeig._partial.terms import Terms

# Asymmetry, in units of eps, that the probe's own rounding explains: at most 20 was seen on
# symmetric matrices. More only costs a closer look.
_PROBE_NOISE = 32

_FAULTS = {
    "not finite": "is not finite: its products hold NaN or infinity.",
    "not Hermitian": "is not symmetric (not Hermitian). Fill both triangles, or pass "
    "symmetrize=True to solve the Hermitian part.",
    "not positive definite": "is not positive definite to working precision.",
}


def fault(name: str, cause: str) -> LinAlgError:
    return LinAlgError(f"{name} {_FAULTS[cause]}", cause=cause)


class Vetted(NamedTuple):
    """A constant Hermitian matrix: the one given, times `factor`."""

    terms: Terms
    factor: float
    image: Array  # its product with the probe


def vet(name: str, terms: Terms, probe: Array, tolerance: float | None) -> Vetted:
    """Raise unless a matrix is finite and Hermitian to within `tolerance`, and tame its scale."""
    xp = terms.backend.xp
    terms = terms.map(terms.backend.detach)
    image = terms.product(probe)
    if not terms.backend.is_readable(image):
        raise TypeError(
            "the iterative methods must read values, which they cannot under vmap, jit or another "
            'trace. Call partial_eigh outside it, or pass method="dense".'
        )
    size = float(largest_entry(xp, image))
    if not math.isfinite(size):
        raise fault(name, "not finite")
    factor = _taming_factor(size, xp.finfo(probe.dtype).bits)
    if factor != 1:
        terms, image = terms.map(lambda x: factor * x), factor * image

    if _asymmetry(xp, probe, image) > _PROBE_NOISE * epsilon(xp, probe):
        if tolerance is not None and is_plainly_asymmetric(terms, tolerance):
            raise fault(name, "not Hermitian")
        if terms.dense is not None or terms.sparse is not None:
            terms = terms.symmetrized()
            image = terms.product(probe)
        if terms.operators and _asymmetry(xp, probe, image) > (tolerance or 1e-3):
            message = "is not symmetric (not Hermitian), by its products. Pass (A + Aᴴ)/2."
            raise LinAlgError(f"{name} {message}", cause="not Hermitian")
    return Vetted(replace(terms, is_hermitian=True), factor, image)


def _taming_factor(size: float, bits: int) -> float:
    """Return a power of 4 that keeps squares in range, and entries within single precision."""
    harmless, largest = (16, 126) if bits == 32 else (40, 1022)
    exponent = 2 * (math.frexp(size)[1] // 2)
    return 1.0 if abs(exponent) <= harmless else 2.0 ** -max(-largest, min(exponent, largest))


def _asymmetry(xp: Any, probe: Array, image: Array) -> float:
    """Estimate ‖A − Aᴴ‖/‖A‖ in the Frobenius norm."""
    n, m = probe.shape
    form = adjoint(xp, probe) @ image
    skew, size = (math.sqrt(squared_norm(xp, x)) for x in (form - adjoint(xp, form), image))
    return skew / size * math.sqrt(n / m) if size else 0.0


def is_plainly_asymmetric(terms: Terms, tolerance: float) -> bool:
    """Judge the finite stored parts row by row, so that neither grading nor size hides an entry."""
    backend, xp = terms.backend, terms.backend.xp
    stored = replace(terms, operators=())
    if stored.dense is not None:
        return int(clean(backend, stored.to_dense(), None, tolerance)[1]) != errors.OK
    if stored.sparse is None:
        return False
    skew, rows = _absolute_row_sums(stored.symmetrized(-1)), _absolute_row_sums(stored)
    noise = rounding_noise(epsilon(xp, rows)) * xp.max(rows)
    return bool(xp.any(2 * skew > tolerance * rows + noise))


def _absolute_row_sums(terms: Terms) -> Array:
    assert terms.sparse is not None
    merged = replace(terms, sparse=products().merged(terms.backend, terms.sparse))
    return merged.map(terms.backend.xp.abs).row_sums()
