"""Map a function over the chunks of a batch, NumPy's or CuPy's, with one task for each."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from array_api_compat import is_cupy_array

from anyeig.extend import Array, LinAlgError, Metric, batch_shape
from anyeig_backends.numpy import CONCURRENT_CALLS

Shape = tuple[int, ...]
Chunks = tuple[Shape, ...]


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for an array, so that a task holds no graph."""

    position: int


def _map_arrays(f: Callable[[Any], Any], x: Any) -> Any:
    """Apply `f` to the arrays and slots inside tuples, dictionaries and metrics."""
    if isinstance(x, Metric):
        return Metric(**_map_arrays(f, vars(x)))
    if isinstance(x, dict):
        return {key: _map_arrays(f, value) for key, value in x.items()}
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)(_map_arrays(f, value) for value in x)
    return f(x) if isinstance(x, da.Array | np.ndarray | _Slot) or is_cupy_array(x) else x


def gpu_chunk(*arrays: Array) -> Array | None:
    """Return an empty array of CuPy if any of these has such chunks, for NumPy's `like`."""
    return next((x._meta for x in arrays if is_cupy_array(x._meta)), None)


def _take_arrays(x: Any, arrays: list[Array]) -> Any:
    """Move the arrays inside `x` to a list, and return `x` with slots in their place."""

    def take(array: Array) -> _Slot:
        arrays.append(array)
        return _Slot(len(arrays) - 1)

    return _map_arrays(take, x)


def _put_arrays(template: Any, arrays: list[Array]) -> Any:
    return _map_arrays(lambda slot: arrays[slot.position], template)


def map_chunks(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    batches: dict[str, Shape],
    n: int,
    pools: bool = False,
) -> Any:
    """Return `function(**arguments)`, lazily.

    The arguments named in `batches` hold Dask arrays that begin with those batch axes. Any other
    axis, there and in the results, has length `n`. If the function `pools` the last batch axis,
    that stays whole in each chunk, and only results with further axes have it.
    """
    pool = batch_shape(**batches)[-1:] if pools else ()
    batches = {name: shape[:-1] if pools else shape for name, shape in batches.items()}
    batch = batch_shape(**batches)
    axes = tuple(range(len(batch)))
    arrays: list[Array] = []
    labels: list[Shape] = []
    template = dict(arguments)
    for name, shape in batches.items():
        template[name] = _take_arrays(arguments[name], arrays)
        labels += [axes[len(axes) - len(shape) :]] * (len(arrays) - len(labels))

    # One matrix of order 1 shows the form of the results, and any bad option, without computing.
    like = gpu_chunk(*arrays)
    samples = [np.asarray(np.ones((1,) * x.ndim, x.dtype), like=like) for x in arrays]
    trial = _put_arrays(template, samples)
    if trial.get("on_error", "raise") == "raise":
        trial["on_error"] = "nan"
    outputs: list[Array] = []
    form = _take_arrays(_as_arrays(function(**trial)), outputs)

    operands: list[Any] = []
    fresh = itertools.count(len(axes))
    for x, own in zip(arrays, labels, strict=True):
        operands += [
            _whole_matrices(x, len(own)),
            (*own, *itertools.islice(fresh, x.ndim - len(own))),
        ]
    sizes, aligned = da.unify_chunks(*operands)
    operands[::2] = aligned
    chunks = tuple(sizes[axis] for axis in axes)

    nothing = np.empty((0,) * len(axes))
    places = da.map_blocks(_place, chunks=chunks, meta=nothing)
    task = _Task(function, template, batches, chunks, pool, like)
    solved = da.blockwise(task, axes, places, axes, *operands, meta=nothing, token="anyeig")

    def pick(position: int, sample: Array) -> Array:
        new = dict(zip(range(len(axes), sample.ndim), (*pool, n, n), strict=False))
        meta = np.empty((0,) * sample.ndim, sample.dtype, like=like)
        return da.blockwise(
            operator.getitem, (*axes, *new), solved, axes, position, None, new_axes=new, meta=meta
        )

    return _put_arrays(form, list(itertools.starmap(pick, enumerate(outputs))))


def _as_arrays(result: Any) -> Any:
    """Turn the scalars that NumPy returns for a single matrix into arrays."""
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_as_arrays, result))
    return np.asarray(result) if isinstance(result, np.generic) else result


def _whole_matrices(x: Array, rank: int) -> Array:
    if math.prod(x.numblocks[rank:]) == 1:
        return x
    # Joining the pieces multiplies the size of a chunk, so the batch is cut to Dask's limit.
    limit = x.rechunk((*["auto"] * rank, *x.shape[rank:])).chunksize if x.size else x.shape
    return x.rechunk((*map(min, x.chunksize[:rank], limit), *x.shape[rank:]))


def _place(block_id: Shape) -> Shape:
    return block_id


@dataclasses.dataclass(frozen=True)
class _Task:
    """Solves one chunk, and returns every array of the result."""

    function: Callable[..., Any]
    template: dict[str, Any]
    batches: dict[str, Shape]
    chunks: Chunks
    pool: Shape
    like: Array | None  # lists become chunks of NumPy, which must join the others

    def __call__(self, place: Shape, *blocks: Any) -> tuple[Array, ...]:
        token = CONCURRENT_CALLS.set(math.prod(map(len, self.chunks)))
        try:
            arrays = [np.asanyarray(_unwrap(x), like=self.like) for x in blocks]
            result = self.function(**_put_arrays(self.template, arrays))
        except LinAlgError as error:
            raise self._relocate(error, place) from None
        finally:
            CONCURRENT_CALLS.reset(token)
        outputs: list[Array] = []
        _take_arrays(_as_arrays(result), outputs)
        return tuple(outputs)

    def _relocate(self, error: LinAlgError, place: Shape) -> LinAlgError:
        """Name the matrix that failed by its index in the whole batch."""
        starts = [sum(sizes[:i]) for sizes, i in zip(self.chunks, place, strict=True)]
        whole = self.batches.get(error.operand or "", tuple(map(sum, self.chunks)))
        starts, whole = starts + [0] * len(self.pool), whole + self.pool
        axes = zip(error.index[::-1], starts[::-1], whole[::-1], strict=False)
        return error.at(tuple(i + start if size > 1 else 0 for i, start, size in axes)[::-1])


def _unwrap(block: Any) -> Array:
    """Dask lists the blocks along each matrix axis, and there is just one."""
    while isinstance(block, list):
        (block,) = block
    return block
