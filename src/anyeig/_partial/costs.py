"""What the routes of `partial_eigh` cost, in time and in memory."""

import math

from anyeig._base.errors import check_room
from anyeig._krylov.columns import entry_size
from anyeig._partial.operands import Operands
from anyeig._partial.options import Request

# Up to this order (130 MB), a matrix that resists iteration is made dense.
_AFFORDABLE_ORDER = 4096
# The least that is held at once, so that nothing is refused that would fit: matrices of order n
# in a dense solve, and columns for each wanted pair in a search.
_DENSE_COPIES, _SEARCH_COPIES, _LEADER_COPIES = 3, 5, 3


def may_go_dense(operands: Operands, request: Request, spent: float) -> bool:
    """Tell whether a dense solve may follow a search that took so many products."""
    a = operands.a
    is_affordable = a.n <= _AFFORDABLE_ORDER or a.dense is not None
    return request.method == "auto" and is_affordable and spent + a.n <= request.max_matvecs


def budget(operands: Operands, request: Request, is_filtered: bool) -> float:
    """Return the products allowed to a search: under "auto", those worth a dense solve."""
    # A dense solve takes about as long as 4n dense products, or n²/100 steps of a sparse filter.
    n, is_sparse = operands.a.n, all(x.is_sparse for x in (operands.a, operands.b) if x)
    is_cheap = is_filtered and is_sparse and operands.preconditioner is None
    trial = max(4 * n, n * n // 100 if is_cheap else 0)
    return trial if may_go_dense(operands, request, trial) else request.max_matvecs


def check_memory(operands: Operands, request: Request, is_dense: bool) -> None:
    """Raise MemoryError at once if the route cannot fit."""
    a, k, count = operands.a, request.k, math.prod(operands.batch)
    column = a.n * entry_size(a.backend.xp, a.like)
    if is_dense:
        # A dense array is one of the copies already.
        columns = (_DENSE_COPIES - (a.dense is not None)) * a.n * math.prod(a.batch)
        what, remedy = "a dense solve", "Ask for fewer pairs, by an iterative method."
    else:
        columns = (_LEADER_COPIES if request.method == "fpl" else _SEARCH_COPIES) * k
        what, remedy = "a search", "Ask for fewer pairs."
    asked = f"{what} for {k:,} pairs of a matrix of order {a.n:,}"
    check_room(a.backend, a.like, column * (columns + count * k), asked, remedy)
