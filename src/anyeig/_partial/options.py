"""The options of the iterative solvers, and their checks."""

from typing import Literal, NamedTuple

from anyeig._base.options import check_choice


class Request(NamedTuple):
    """The checked options of `partial_eigh`."""

    k: int
    which: str
    method: str
    tol: float
    max_matvecs: float
    seed: int
    symmetrize: bool


def check_method(method: str, which: str, is_plain: bool) -> None:
    """Raise unless a method can find this end. A plain problem has no b or preconditioner."""
    check_choice("which", which, Literal["largest", "smallest", "magnitude"])
    check_choice("method", method, Literal["auto", "dense", "krylov", "chebyshev", "fpl"])
    if method in ("chebyshev", "fpl") and not is_plain:
        raise ValueError(f'method="{method}" takes no b or preconditioner; use "auto" or "krylov"')
    if method == "chebyshev" and which == "magnitude":
        raise ValueError('method="chebyshev" finds one end; for which="magnitude" use "auto"')


def as_tolerance(tol: float | None, eps: float) -> float:
    if tol is None:
        return 1e-10 if eps < 1e-10 else 1e-5
    if not 4 * eps <= tol < 1:
        raise ValueError(
            f"tol must be below 1 and at least {4 * eps:.1e}, the rounding error of the matrix's "
            f"dtype; got {tol!r}"
        )
    return float(tol)
