"""Find the rows of padding in a large stack, on the CPU."""

from collections.abc import Iterator

import numpy as np

from anyeig._base.backend import Array
from anyeig._dense import padding as portable
from anyeig_backends.cpu import routes, threads
from anyeig_backends.cpu.host import Host, as_input

_SECONDS_PER_ENTRY = 5e-10


def coupled_rows(host: Host, x: Array) -> Array:
    """Do what `anyeig._dense.padding.coupled_rows` does."""
    if routes.route(x.shape)[0] != "kernel":
        return portable.coupled_rows(host, x)
    from anyeig_backends.cpu.kernels.groups import mark_coupled_rows

    stack = as_input(host.to_numpy(x).reshape(-1, *x.shape[-2:]))
    coupled = np.zeros(stack.shape[:2], bool)

    def work(pieces: Iterator[tuple[int, int]]) -> None:
        for piece in pieces:
            mark_coupled_rows(*piece, stack, coupled)

    threads.share(work, len(stack), 1, stack.size * _SECONDS_PER_ENTRY, host.team())
    return host.from_numpy(coupled.reshape(x.shape[:-1]))
