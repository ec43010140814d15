"""What a GPU would have been asked to do.

A *launch* is one piece of work put on a stream: a ufunc, a reduction, a fill, a copy or an upload,
also where CuPy makes it unasked, as before a product of transposed stacks. A call of cuBLAS,
cuSOLVER, cuSPARSE, CUB or Thrust counts as one, however many kernels it runs. Views and allocations
are free. A *read* is anything that makes the host wait for a value.
"""

import contextlib
from typing import NamedTuple


class Tally(NamedTuple):
    launches: list[str]
    reads: list[str]


_OPEN: list[Tally] = []


@contextlib.contextmanager
def counting():
    """Collect the names of the launches and reads inside."""
    _OPEN.append(Tally([], []))
    try:
        yield _OPEN[-1]
    finally:
        _OPEN.pop()


def launch(*names):
    for tally in _OPEN:
        tally.launches.extend(names)


def read(name):
    for tally in _OPEN:
        tally.reads.append(name)
