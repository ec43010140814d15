"""The route "lapack": `anyeig._dense.solve.solve` for sound input, in as few passes as possible.

Like the kernel it diagnoses nothing, and leaves whatever is doubtful to the portable code.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from anyeig import extend
from anyeig.extend import Limits, Status, clean, default_backend, is_graded, phase
from anyeig_backends.cpu import blas, routes
from anyeig_backends.cpu.host import NDArray
from anyeig_backends.cpu.threads import Team

_ALONE = Team()
# By the bytes of a result and of the arithmetic. NumPy solves in double, whatever it is given.
_EPS = {4: 2.0**-23, 8: 2.0**-52}
_LIMITS = {(i, j): Limits.of(_EPS[i], 1, _EPS[j]) for i in _EPS for j in _EPS}
_FEW = 24  # numbers that Python's own min and max search faster than NumPy's


class Options(NamedTuple):
    """Those of the primitive `solve`."""

    vectors: bool
    tolerance: float | None
    triangular: bool = False


class _DoubtError(np.linalg.LinAlgError):
    """The input needs the portable code."""


def solve(
    a: NDArray, b: Any, basis: Any, options: Options, team: Team = _ALONE
) -> tuple[NDArray, Any, NDArray]:
    """Solve flat stacks without padding. Return the values, the vectors as rows, and the status.

    A large matrix may use the threads of `team`.
    """
    try:
        sound_a = _hermitian(a, options)
        sound_b = b if b is None or basis is not None else _hermitian(b, options)
        if routes.takes_steps(a.shape[-1]):
            w, rows, basis_rows = _by_steps(sound_a, sound_b, basis, options, team)
            limits = _LIMITS[w.itemsize, w.itemsize]
        else:
            w, rows, basis_rows = _by_numpy(sound_a, sound_b, basis, options)
            limits = _LIMITS[w.itemsize, 8 if b is None else w.itemsize]
        smallest, radius = _extremes(w)
        if b is not None:
            _check_growth(a, b, basis_rows, w, basis is None or options.triangular)
        status = np.zeros(len(a), np.int8)
        if smallest * limits.spread < radius and _may_be_graded(a, b, radius / limits.grading):
            status[is_graded(default_backend(), sound_a, b, None, w)] = Status.ILL_CONDITIONED
        return w, rows, status
    except np.linalg.LinAlgError:
        w, v, status = extend.solve(default_backend(), a, b, basis, None, **options._asdict())
        return w, None if v is None else v.swapaxes(-1, -2), status


def _extremes(x: NDArray) -> tuple[float, float]:
    """Return the least and the largest modulus of finite numbers."""
    if x.size <= _FEW:
        moduli = list(map(abs, x.ravel().tolist()))
        least, largest, probe = min(moduli), max(moduli), sum(moduli)
    else:
        x = np.abs(x).ravel()
        least, largest = x.item(x.argmin()), x.item(x.argmax())
        probe = largest
    if not math.isfinite(probe):
        raise _DoubtError
    return least, largest


def _may_be_graded(a: NDArray, b: Any, radius: float) -> bool:
    """Spare the full test where the diagonal shows that a matrix is only near singular."""
    entries = a.diagonal(0, -2, -1)
    least, _ = _extremes(entries if b is None else entries / b.diagonal(0, -2, -1))
    bound = radius if b is None else radius * a.shape[-1]  # on the largest entry
    return least < bound


def _hermitian(x: NDArray, options: Options) -> NDArray:
    if not np.count_nonzero(x != x.swapaxes(-1, -2).conj()):
        return x
    x, status = clean(default_backend(), x, None, options.tolerance)
    if status.any():
        raise _DoubtError
    return x


def _by_numpy(a: NDArray, b: Any, basis: Any, options: Options) -> tuple[NDArray, Any, Any]:
    if b is not None:
        if basis is None:
            basis = np.linalg.inv(np.linalg.cholesky(b).swapaxes(-1, -2).conj())
        a = basis.swapaxes(-1, -2).conj() @ a @ basis
        a += (a.swapaxes(-1, -2).conj() - a) / 2
        if not np.isfinite(a).all():
            raise _DoubtError
    if not options.vectors:
        return np.linalg.eigvalsh(a), None, basis
    w, v = np.linalg.eigh(a)
    rows = np.ascontiguousarray((v if b is None else basis @ v).swapaxes(-1, -2))
    _fix_phase(rows)
    return w, rows, basis


def _by_steps(
    a: NDArray, b: Any, basis: Any, options: Options, team: Team
) -> tuple[NDArray, Any, Any]:
    from anyeig_backends.cpu import lapack

    (a,), is_full = a, basis is not None and not options.triangular
    reduced = np.conjugate(basis[0].T.conj() @ a @ basis[0] if is_full else a, order="C")
    inverse = None
    if basis is not None and not is_full:
        inverse = np.ascontiguousarray(basis[0].conj())
        lapack.multiply(reduced, inverse, b"L", b"N")
        lapack.multiply(reduced, inverse, b"R", b"C")
    elif b is not None and basis is None:
        inverse = np.conjugate(b[0], order="C")
        lapack.reduce_by_cholesky(reduced, inverse)
    exponent, factor = _normalize(reduced), basis if inverse is None else inverse
    d, e, tau = lapack.tridiagonalize(reduced)
    if not options.vectors:
        return np.ldexp(lapack.eigenvalues(d, e), exponent)[None], None, factor
    w, rows = lapack.eigenpairs(d, e)
    rows, blocks = rows.astype(a.dtype, copy=False), lapack.reflector_blocks(reduced, tau)

    def finish(pieces: Iterator[tuple[int, int]]) -> None:
        for start, stop in pieces:
            part = rows[start:stop]
            lapack.reflect(part, reduced, blocks)
            if inverse is not None:
                lapack.multiply(part, inverse, b"L", b"C")
            elif is_full:
                part[...] = part @ basis[0].T
            _fix_phase(part)

    blas.share(finish, len(a), -(-len(a) // team.size), team)
    return np.ldexp(w, exponent)[None], rows[None], factor


def _normalize(x: NDArray) -> int:
    """Scale x in place, if it needs that, and return the binary exponent of its former unit."""
    parts = x.view(x.real.dtype)
    size = max(parts.max(), -parts.min())
    if not math.isfinite(size):
        raise _DoubtError
    safe = _LIMITS[8, 8].safe_scale
    exponent = 0 if 1 / safe < size < safe else math.frexp(size)[1]
    if exponent:
        np.ldexp(parts, -exponent, out=parts)
    return exponent


def _check_growth(a: NDArray, b: NDArray, basis: NDArray, w: NDArray, triangular: bool) -> None:
    """Pass only what `anyeig._dense.solve` is sure to find well-conditioned."""
    weights = b.diagonal(0, -2, -1).real
    norm = weights.max(axis=-1, keepdims=True)
    inverses = np.einsum("...ij,...ij->...i", basis, basis.conj()).real
    limit = _LIMITS[w.itemsize, w.itemsize].growth
    if not (inverses * (weights if triangular else norm)).max() <= limit:
        raise _DoubtError
    least = np.abs(w).max(axis=-1) / limit * norm[:, 0]
    on_diagonal = np.abs(a.diagonal(0, -2, -1)).max(axis=-1)
    if (least > on_diagonal).any() and (least > np.abs(a).max(axis=(-2, -1))).any():
        raise _DoubtError


def _fix_phase(rows: NDArray) -> None:
    rows = rows.reshape(-1, rows.shape[-1])
    moduli = np.abs(rows)
    largest = moduli >= np.maximum.reduce(moduli, -1, keepdims=True) * phase.TIE_RATIO
    place = np.arange(len(rows)), largest.argmax(-1)
    if rows.dtype.kind == "c":
        height = moduli[place]
        rows *= (rows[place].conj() / height)[:, None]
        rows[place] = height
    else:
        rows *= np.sign(rows[place])[:, None]
