"""Products with a panel: a few columns, one a lane. A tile is as many of its rows as fill half of
the registers."""

from anyeig_backends.cpu.kernels.compiler import inline
from anyeig_backends.cpu.kernels.simd import (
    TILE_ROWS,
    Grid,
    Lanes,
    Line,
    add_product,
    adjoint,
    conj,
    entry,
    full_like,
    part_count,
    set_entry,
    strip,
    transpose,
)

NO_END = 2**31  # for the strips of a matrix that is padded to whole tiles


@inline
def tile_height(like: Grid) -> int:
    return TILE_ROWS // part_count(like)


@inline
def tile_at(panel: Grid, top: int) -> Line:
    """Return the strip whose entry 0 is the tile."""
    return strip(panel, top, NO_END, TILE_ROWS)


@inline
def multiply_rows(rows: Line, panel: Grid, start: int, stop: int) -> Lanes:
    """Return the tile rows[:, start:stop] · panel[start:stop]."""
    total = full_like(entry(rows, 0) * panel[0, 0], 0.0)
    for k in range(start, stop):
        total = add_product(entry(rows, k), panel[k, 0], total)
    return total


@inline
def add_columns(panel: Grid, rows: Line, tile: Lanes, start: int, stop: int) -> None:
    """Add rows[:, start:stop]ᵀ · tile to panel[start:stop]."""
    for i in range(start, stop):
        panel[i, 0] = add_product(entry(rows, i), tile, panel[i, 0])


@inline
def clear(panel: Grid, start: int, stop: int) -> None:
    for i in range(start, stop):
        panel[i, 0] = 0.0


@inline
def pack(panel: Grid, x: Grid, first: int, count: int, stop: int) -> None:
    """Set panel[:stop] to the adjoint of `count` rows of x."""
    clear(panel, 0, stop)
    for lane in range(count):
        row = x[first + lane]
        for i in range(stop):
            set_entry(panel[i], lane, conj(entry(row, i)))


@inline
def unpack(panel: Grid, x: Grid, first: int, count: int, start: int, stop: int) -> None:
    """Set `count` rows of x to the transpose of panel[start:stop]."""
    for lane in range(count):
        row = x[first + lane]
        for i in range(start, stop):
            set_entry(row, i, entry(panel[i], lane))


@inline
def conjugated(x: Grid) -> Grid:
    return adjoint(transpose(x))
