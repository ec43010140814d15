"""Where each stage finds its matrices in scratch memory. Lengths count real numbers."""

from typing import Any, NamedTuple

from anyeig_backends.cpu.kernels.compiler import inline
from anyeig_backends.cpu.kernels.simd import (
    REGISTER_BYTES,
    VECTOR_BYTES,
    Grid,
    as_real,
    lane_count,
    numbers,
    part_count,
    view,
)
from anyeig_backends.cpu.kernels.single.crew import CACHE_LINE, OWN

PLAIN = 0  # the size of vector that stands for single numbers
PANELS = 4  # that a seat holds; a product reads its other factor once for so many
# The lines, each as long as a complex row.
D, E, TAU, WEIGHTS, STATE, Q, REFLECTORS, _, PARTIAL_SUMS = range(9)
UNIT, NORM, A_SIZE = range(3)  # the entries of STATE
MERGE_LISTS = 16


class Layout(NamedTuple):
    n: int
    rows: int  # n, rounded up to whole tiles
    stride: int  # of a real row: an odd number of vectors, so that a column fills the whole cache
    seats: int
    lines: int  # where each region begins, after the counters
    gram: int
    lists: int
    reflectors: int
    halves: int  # two real matrices, or one complex one
    private: int
    list_length: int
    seat_length: int
    end: int


@inline
def lay_out(n: int, width: int, parts: int, seats: int) -> Layout:
    """`width` is the lanes of a panel, and `parts` is 2 for complex numbers."""
    rows, stride = (n + 7) // 8 * 8, ((n + width - 1) // width | 1) * width
    list_length, seat_length = (
        stride + n // 8 * width + width,
        PANELS * ((rows + 16) * width + stride),
    )
    lines = (OWN + 3 * seats) * CACHE_LINE
    gram = lines + (PARTIAL_SUMS + seats) * 2 * stride
    lists = gram + rows * 8
    reflectors = lists + MERGE_LISTS * list_length
    halves = reflectors + rows * stride * parts
    private = halves + 2 * rows * stride
    end = private + seats * seat_length + CACHE_LINE
    return Layout(
        n, rows, stride, seats, lines, gram, lists, reflectors, halves, private,
        list_length, seat_length, end,
    )  # fmt: skip


@inline
def line(memory: Any, layout: Layout, which: int) -> Any:
    """Point at a line of real numbers."""
    return numbers(memory, layout.lines + which * 2 * layout.stride)


@inline
def plain_lines(memory: Any, layout: Layout) -> Grid:
    return view(memory, layout.lines, 2 * layout.stride, PLAIN)


@inline
def vector_lines(memory: Any, layout: Layout) -> Grid:
    return view(memory, layout.lines, 2 * layout.stride, REGISTER_BYTES)


@inline
def matrix_at(memory: Any, layout: Layout, offset: int) -> Grid:
    """View a matrix, a register at a time."""
    parts = part_count(view(memory, 0, 0, PLAIN))
    return view(memory, offset, layout.stride * parts, REGISTER_BYTES)


@inline
def panels(memory: Any, layout: Layout, seat: int, index: int) -> Grid:
    """View one of a seat's two panels, as a grid with one column."""
    like = view(memory, 0, 0, VECTOR_BYTES)
    length = lane_count(like) * part_count(like)
    offset = layout.private + seat * layout.seat_length + index * (layout.rows + 8) * length
    return view(memory, offset, length, VECTOR_BYTES)


@inline
def tridiagonal_vectors(memory: Any, layout: Layout, level: int) -> tuple[Grid, Grid]:
    """View the real eigenvectors of a level of the tree by numbers, and by panels."""
    offset = layout.halves + (level & 1) * layout.rows * layout.stride
    by_numbers = as_real(view(memory, offset, layout.stride, PLAIN))
    return by_numbers, as_real(view(memory, offset, layout.stride, VECTOR_BYTES))
