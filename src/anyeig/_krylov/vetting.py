"""Check and scale a matrix from its product with random columns, without a pass of its own."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from anyeig._base import errors
from anyeig._base.backend import Array, products
from anyeig._base.errors import LinAlgError, Status
from anyeig._base.matrix import adjoint, epsilon, largest_entry
from anyeig._dense.symmetry import ROW_TOLERANCE, Asymmetry, asymmetry_tolerance, clean, is_plain
from anyeig._krylov.columns import squared_norm
from anyeig._krylov.terms import Terms

# Asymmetry, in units of eps, that the probe's own rounding explains: at most 20 was seen on
# symmetric matrices. More only costs a closer look.
_PROBE_NOISE = 32

_FAULTS = {
    "not finite": "is not finite: its products hold NaN or infinity.",
    "not Hermitian": errors.Cause.NOT_HERMITIAN.message,
    "not positive definite": "is not positive definite to working precision.",
}


def fault(name: str, cause: str) -> LinAlgError:
    return LinAlgError(f"{name} {_FAULTS[cause]}", cause=cause)


class Vetted(NamedTuple):
    """A constant Hermitian matrix: the one given, times `factor`."""

    terms: Terms
    factor: float
    image: Array  # its product with the probe


def vet(name: str, terms: Terms, probe: Array, input_eps: float, symmetrize: bool) -> Vetted:
    """Raise unless a matrix is finite and Hermitian, and tame its scale."""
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
        if not symmetrize and is_asymmetric(terms, input_eps):
            raise fault(name, "not Hermitian")
        if terms.dense is not None or terms.sparse is not None:
            terms = terms.symmetrized()
            image = terms.product(probe)
        # An operator cannot be made Hermitian, so it is allowed no more than rounding.
        if terms.operators and _asymmetry(xp, probe, image) > max(ROW_TOLERANCE, 4 * input_eps):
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


def is_asymmetric(terms: Terms, input_eps: float) -> bool:
    """Judge the finite stored parts by the rule of `anyeig._dense.symmetry`."""
    backend, xp = terms.backend, terms.backend.xp
    stored, tolerance = replace(terms, operators=()), asymmetry_tolerance(input_eps, False) or 0.0
    if stored.dense is not None:
        return int(clean(backend, stored.to_dense(), None, tolerance)[1]) != Status.OK
    if stored.sparse is None:
        return False
    moduli, skew = _moduli(stored), _moduli(stored.symmetrized(-1).map(lambda x: 2 * x))
    rows = moduli.row_sums()  # the sums stand in for the largest entries
    if not xp.any(is_plain(xp, skew.row_sums(), rows, xp.max(rows))):
        return False
    one_sided = _moduli(moduli.map(xp.sign).symmetrized(-1))
    whole = Asymmetry(
        *(xp.linalg.vector_norm(_values(x) / xp.max(rows)) for x in (skew, moduli)),
        *(xp.count_nonzero(_values(x)) for x in (skew, one_sided)),
    )
    return not whole.is_rounding(tolerance, terms.n)


def _moduli(terms: Terms) -> Terms:
    assert terms.sparse is not None
    merged = replace(terms, sparse=products().merged(terms.backend, terms.sparse))
    return merged.map(terms.backend.xp.abs)


def _values(terms: Terms) -> Array:
    assert terms.sparse is not None
    return terms.sparse.values
