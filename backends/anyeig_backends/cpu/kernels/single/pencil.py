"""Reduce A z = λ B z to Wᴴ A W y = λ y, where W = L⁻ᴴ and B = L Lᴴ. Each task is a panel."""

from typing import Any

from anyeig_backends.cpu.kernels.compiler import step
from anyeig_backends.cpu.kernels.simd import (
    TILE_ROWS,
    Grid,
    adjoint,
    conj,
    entry,
    inverse_sqrt,
    lane_count,
    member,
    raise_to,
    real,
    set_entry,
    strip,
)
from anyeig_backends.cpu.kernels.single.crew import FACTORED, counter, wait_for
from anyeig_backends.cpu.kernels.single.layout import Layout, matrix_at, panels
from anyeig_backends.cpu.kernels.single.panels import (
    NO_END,
    add_columns,
    clear,
    conjugated,
    multiply_rows,
    pack,
    tile_at,
    tile_height,
    unpack,
)


@step
def substitute(
    memory: Any, lower: Grid, panel: Grid, start: int, stop: int, first: int, count: int
) -> None:
    """Overwrite panel[start:stop] by L⁻¹ times it. The diagonal of `lower` holds reciprocals.

    If the panel is `count` columns of B from `first` on, the result is those rows of L, which are
    written as they are needed. A pivot that is not positive leaves NaN.
    """
    for top in range(start, stop, tile_height(panel)):
        if count:  # another thread may still be finding these rows
            wait_for(memory, counter(memory, FACTORED, 0), min(top + 1, first))
        tile = tile_at(panel, top)
        tile[0] = tile[0] - multiply_rows(strip(lower, top, stop, TILE_ROWS), panel, start, top)
        for i in range(top, min(top + tile_height(panel), stop)):
            row, x = lower[i], panel[i, 0]
            for k in range(top, i):
                x -= entry(row, k) * panel[k, 0]
            if count and i >= first:
                panel[i, 0] = x
                set_entry(row, i, inverse_sqrt(real(entry(panel[i], i - first))))
            panel[i, 0] = x * real(entry(row, i))
            for lane in range(max(i + 1 - first, 0), count):
                set_entry(lower[first + lane], i, conj(entry(panel[i], lane)))


@step
def factorize(memory: Any, layout: Layout, seat: int, task: int) -> None:
    """Overwrite the lower triangle of B by L."""
    lower, panel = matrix_at(memory, layout, layout.halves), panels(memory, layout, seat, 0)
    first = task * lane_count(panel)
    count = min(lane_count(panel), layout.n - first)
    pack(panel, lower, first, count, first + count)
    substitute(memory, lower, panel, 0, first + count, first, count)
    raise_to(counter(memory, FACTORED, 0), first + count)


@step
def invert(memory: Any, layout: Layout, basis: Any, seat: int, task: int) -> None:
    """Write W, from the diagonal block of each panel on."""
    lower, panel = matrix_at(memory, layout, layout.halves), panels(memory, layout, seat, 0)
    first = task * lane_count(panel)
    count = min(lane_count(panel), layout.n - first)
    clear(panel, first, layout.rows)
    for lane in range(count):
        set_entry(panel[first + lane], lane, 1.0)
    substitute(memory, lower, panel, first, layout.n, first, 0)
    unpack(conjugated(panel), member(basis, 0), first, count, first, layout.n)


@step
def transform(
    memory: Any, layout: Layout, basis: Any, m: int, is_full: bool, seat: int, task: int
) -> None:
    """Write the lower triangle of Wᴴ A W, with whole diagonal blocks."""
    n, w = layout.n, member(basis, m)
    a, c = matrix_at(memory, layout, layout.halves), matrix_at(memory, layout, layout.reflectors)
    columns, result = panels(memory, layout, seat, 0), panels(memory, layout, seat, 1)
    first = task * lane_count(result)
    count = min(lane_count(result), n - first)
    end = first + count
    reach = n if is_full else end
    pack(columns, adjoint(w), first, count, reach)
    clear(result, 0, end)
    for top in range(0, reach, tile_height(result)):
        tile = multiply_rows(strip(a, top, NO_END, TILE_ROWS), columns, 0, reach)
        add_columns(
            result, strip(conjugated(w), top, n, TILE_ROWS), tile, 0 if is_full else top, end
        )
    unpack(conjugated(result), c, first, count, 0, end)
