"""The options of the iterative solvers, and their checks."""

import math
from numbers import Integral
from typing import NamedTuple

from anyeig._errors import check_choice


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
    check_choice("which", which, ("largest", "smallest", "magnitude"))
    check_choice("method", method, ("auto", "dense", "krylov", "chebyshev", "fpl"))
    if method in ("chebyshev", "fpl") and not is_plain:
        raise ValueError(f'method="{method}" takes no b or preconditioner; use "auto" or "krylov"')
    if method == "chebyshev" and which == "magnitude":
        raise ValueError('method="chebyshev" finds one end; for which="magnitude" use "auto"')


def whole_number(name: str, value: object, least: int, n: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number; got {value!r}")
    if not least <= int(value) <= n:
        allowed = f"{least} or more" if n == math.inf else f"from {least} to n = {n}"
        raise ValueError(f"{name} must be {allowed}; got {value}")
    return int(value)


def as_tolerance(tol: float | None, eps: float) -> float:
    if tol is None:
        return 1e-10 if eps < 1e-10 else 1e-5
    if not 4 * eps <= tol < 1:
        raise ValueError(
            f"tol must be below 1 and at least {4 * eps:.1e}, the rounding error of the matrix's "
            f"dtype; got {tol!r}"
        )
    return float(tol)
