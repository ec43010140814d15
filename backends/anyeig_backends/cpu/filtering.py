"""The Kalman recursions on the CPU. The public functions stand in for those of `recursions`."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from anyeig.extend import Array, Arrays, batch_shape, recursions
from anyeig_backends.cpu.host import Host, NDArray, has_fast_extra, kernels
from anyeig_backends.cpu.threads import share

_ABSENT = np.empty((1, 1, 0, 0))
_SECONDS_PER_STEP, _SECONDS_PER_PRODUCT = 2e-8, 1e-10
_SHORTEST_SHARED = 2e-4  # seconds; waking a thread takes a good part of that
_entry_points: dict[str, Callable[..., None]] = {}


def _or_portable(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """Give a launcher NumPy's arrays, and leave to the primitive what it cannot serve."""
    portable = getattr(recursions, launcher.__name__)

    @functools.wraps(launcher)
    def run(host: Host, *arrays: Array, **options: Any) -> Any:
        if not has_fast_extra():
            return portable(host, *arrays, **options)
        views = [None if x is None else host.to_numpy(x) for x in arrays]
        views = [x if x is None or x.flags.aligned else x.copy() for x in views]
        found = launcher(host, *views, **options)
        return tuple(None if x is None else host.from_numpy(x) for x in found)

    return run


def _run(host: Host, name: str, arguments: Arrays, room: int, count: int, seconds: float) -> None:
    """Run a kernel over range(count), with `room` numbers of scratch memory for each thread."""
    if name not in _entry_points:
        compiled = getattr(kernels("filtering"), name)
        _entry_points[name] = kernels("compiler").entry_point(
            compiled, *arguments, np.empty(0), 0, 0
        )

    def work(pieces: Iterator[tuple[int, int]]) -> None:
        scratch = np.zeros(room + 8)
        for piece in pieces:
            _entry_points[name](*arguments, scratch, *piece)

    if count > 1 and seconds > _SHORTEST_SHARED:
        share(work, count, 1, seconds, host.team())
    else:
        work(iter([(0, count)]))


def _batch(*stacks: NDArray | None) -> tuple[int, ...]:
    shapes = {x.shape[:-3] for x in stacks if x is not None}
    return shapes.pop() if len(shapes) == 1 else batch_shape(**{str(x): x for x in shapes})


def _members(x: NDArray | None, batch: tuple[int, ...]) -> NDArray:
    """Merge the batch axes of a stack of steps into one, of length 1 if all members share it."""
    if x is None:
        return _ABSENT
    count = math.prod(x.shape[:-3])
    if count not in (1, math.prod(batch)):
        x, count = np.broadcast_to(x, (*batch, *x.shape[-3:])), math.prod(batch)
    return x.reshape(count, *x.shape[-3:])


def _side(*sizes: int) -> int:
    width = kernels("filtering").WIDTH
    return -(-max(sizes) // width) * width


def _seconds(steps: int, products: int) -> float:
    return steps * (_SECONDS_PER_STEP + products * _SECONDS_PER_PRODUCT)


@_or_portable
def filter_gains(host: Host, *arrays: Any, n_steps: int, with_states: bool) -> Arrays:
    a, c, g, q, r, observed, start, _ = arrays  # only a scan needs the spread
    p, n = c.shape[-2:]
    observed = np.ones((1, p), bool) if observed is None else np.ascontiguousarray(observed)
    stacks = a, c, g, q, r, observed.view(np.int8)[..., None, :], start[..., None, :, :]
    batch = _batch(*stacks)
    count, side, kept = math.prod(batch), _side(n, p, q.shape[-1]), n * with_states
    tables = [
        np.empty((count, n_steps, *shape))
        for shape in ((n + p, n + p), (kept, kept), (n + p, kept))
    ]
    following, log_det, lengths = np.empty((count, n, n)), np.empty(count), np.ones(count, np.int64)
    inputs = (_members(x, batch) for x in stacks)
    arguments = *inputs, *tables, following, log_det, lengths, recursions.DEGENERATE, side
    room, seconds = kernels("filtering").SQUARES * side**2, _seconds(count * n_steps, 4 * side**3)
    _run(host, "filter_gains", arguments, room, count, seconds)
    length = int(lengths.max(initial=1))
    if count > 1 and lengths.min() < length:
        for table in tables:
            kernels("filtering").extend_rows(table, lengths, length)
    if 2 * length < n_steps:  # a view would keep all the rows alive
        tables = [table[:, :length].copy() for table in tables]
    table, *states = (x[:, :length].reshape(*batch, length, *x.shape[2:]) for x in tables)
    ends = log_det.reshape(batch), following.reshape(*batch, n, n)
    return table, *ends, *(states if with_states else (None, None))


@_or_portable
def propagate(host: Host, *arrays: Any, reverse: bool = False, with_states: bool = True) -> Arrays:
    table, inputs, drive, start = arrays
    table, start = table.swapaxes(-1, -2) if reverse else table, start[..., None, :]
    batch = _batch(table, inputs, drive, start)
    k = max(x.shape[-3] for x in (inputs, drive, start) if x is not None)
    n_steps, n, (height, width) = inputs.shape[-2], start.shape[-1], table.shape[-2:]
    # Series that share a table are more columns of it.
    own = (1,) * (len(batch) + 3 - table.ndim) + table.shape[:-3]
    rank = max((i + 1 for i, size in enumerate(own) if size != 1), default=0)
    table = _members(table.reshape(*own[:rank], *table.shape[-3:]), batch[:rank])
    members, columns = math.prod(batch[:rank]), k * math.prod(batch[rank:])

    def merged(x: NDArray) -> NDArray:
        if x.shape[:-2] != (*batch, k):
            x = np.broadcast_to(x, (*batch, k, *x.shape[-2:]))
        return x.reshape(members, columns, *x.shape[-2:])

    states, outputs, end = (
        np.empty((*batch, k, *shape))
        for shape in ((n_steps, n * with_states), (n_steps, width - n), (1, n))
    )
    module = kernels("filtering")
    given = merged(inputs), _ABSENT if drive is None else merged(drive), merged(start)
    arguments = table, *given, merged(states), merged(outputs), merged(end), reverse
    room = (module.BLOCK + 1) * module.WIDTH * (2 * width + height + 6)
    count = members * -(-columns // module.WIDTH)
    _run(host, "propagate", arguments, room, count, _seconds(count * n_steps, 4 * height * width))
    return states if with_states else None, outputs, end[..., 0, :]


@_or_portable
def propagate_variance(host: Host, *arrays: Any, n_steps: int) -> Arrays:
    table, g, filtered, cross, end = arrays
    n, order = end.shape[-1], table.shape[-1]
    stacks = table, g, filtered, None if cross is None else cross[..., :n, :], end[..., None, :, :]
    batch = _batch(*stacks)
    count, m, kept = math.prod(batch), n if g is None else g.shape[-1], n * (cross is not None)
    smoothed, start = np.empty((count, n_steps, kept, kept)), np.empty((count, n, n))
    sums = np.zeros((count, m, m)), np.zeros((count, order - n, order - n))
    side = _side(order, m)
    arguments = *(_members(x, batch) for x in stacks), smoothed, start, *sums, side
    seconds = _seconds(count * n_steps, 2 * side**3)
    _run(host, "propagate_variance", arguments, 7 * side**2, count, seconds)
    found = (start, smoothed) if kept else (start, *sums)
    return tuple(x.reshape(*batch, *x.shape[1:]) for x in found)
