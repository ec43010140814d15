"""The kernel for `anyeig._dense.padding.coupled_rows`. One pass over memory needs no lanes."""

from typing import Any

from anyeig_backends.cpu.kernels.compiler import kernel


@kernel
def mark_coupled_rows(start: int, stop: int, x: Any, coupled: Any) -> None:
    for m in range(start, stop):
        marks = coupled[m]
        for i in range(len(marks)):
            row, own, count = x[m, i], marks[i], 0
            for j in range(len(marks)):
                is_nonzero = row[j] != 0
                marks[j] |= is_nonzero
                count += is_nonzero
            marks[i] = own or count > (row[i] != 0)
