"""The one declaration of each dense function's arrays, and the way from a call to its adapter."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from anyeig._base.backend import Array, Backend, Shape, backend_of, device, is_container, unwrapped
from anyeig._base.errors import check_room
from anyeig._base.inputs import (
    as_mask,
    as_operands,
    batch_shape,
    check_square,
    to_array,
    without_gaps,
)
from anyeig._base.matrix import may_hold, select
from anyeig._base.planning import planned

F = TypeVar("F", bound=Callable[..., Any])

_FEW_ENTRIES = 2**21  # a request with no more is not worth measuring


class Declaration(NamedTuple):
    """Which parameters of a function hold arrays. Any may also take a `mask`."""

    public: Callable[..., Any]  # what users call
    parameters: tuple[str, ...]  # all of them, in order
    matrices: tuple[str, ...]  # stacks, or a Metric; they decide the size and the precision
    directions: tuple[str, ...] = ()  # stacks along which to differentiate
    numbers: tuple[str, ...] = ()  # one for each matrix
    varying: tuple[str, ...] = ()  # numbers that change between calls, and steer no Python code
    pools: str = ""  # a number that, if it is given, ties the matrices of the last batch axis
    cotangents: tuple[str, ...] = ()  # the parameters of the pullback, if one is returned
    stacks: tuple[int, int] = (1, 1)  # held at once, for each solve and for each result

    def batches(self, backend: Backend, named: dict[str, Any]) -> tuple[dict[str, Shape], int]:
        """Make the operands arrays of `backend`, in place. Return their batch shapes, and n."""
        stacks = {
            name: getattr(x, "b", x)
            for name in self.matrices + self.directions
            if (x := named.get(name)) is not None
        }
        owner, converted, _ = as_operands(**stacks)
        if owner is not backend:
            raise TypeError(f"a {backend.name} array is among matrices of {owner.name}")
        like, batches = converted[0], {}
        for name, x in zip(stacks, converted, strict=True):
            check_square(name, x, None if x is like else like.shape[-1])
            batches[name] = x.shape[:-2]
            if backend_of(stacks[name]) is None:  # an array keeps its dtype, which tells its noise
                named[name] = x
        if named.get("mask") is not None:
            named["mask"] = as_mask(backend, named["mask"], like)
            batches["mask"] = named["mask"].shape[:-1]
        for name in (*self.numbers, self.pools):
            x = named.get(name)
            if getattr(x, "ndim", None) == 0 and backend_of(x) is not backend:
                named[name] = cast(Array, x).item()
            elif not isinstance(x, int | float | None):
                named[name] = to_array(backend, name, x, like)
                batches[name] = named[name].shape
        if named.get(self.pools) is not None:
            batches |= {name: (*batches[name], 1) for name in self.numbers if name in batches}
        batch_shape(**batches)
        return batches, like.shape[-1]

    def check_room(self, backend: Backend, matrices: list[Array], named: dict[str, Any]) -> None:
        """Count the least that any route needs, so that no request that fits is refused."""
        xp, like = backend.xp, matrices[0]
        batches = {f"matrix {i}": x.shape[:-2] for i, x in enumerate(matrices)}
        solved = batch_shape(**batches, mask=getattr(named.get("mask"), "shape", ())[:-1])
        numbers = {name: getattr(named.get(name), "shape", ()) for name in self.numbers}
        n, solves = like.shape[-1], math.prod(solved)
        count = math.prod(batch_shape(a=solved, **numbers))  # numbers multiply only the results
        is_complex = xp.isdtype(like.dtype, "complex floating")
        is_floating = is_complex or xp.isdtype(like.dtype, "real floating")
        bits = xp.finfo(like.dtype).bits if is_floating else 0
        is_copied = bits < 32 or math.prod(like.shape[:-2]) < solves  # converted, or broadcast
        per_solve, per_result = self.stacks
        scratch = min(solves, 1) * (1 + per_solve)
        squares = max(per_solve, is_copied) * solves + per_result * count + scratch
        noun = "matrix" if count == 1 else "matrices"
        check_room(
            backend,
            like,
            max(bits // 8, 4) * (solves * n + (1 + is_complex) * squares * n * n),
            f"{self.public.__name__} for {count:,} {noun} of order {n:,}",
            "For a few pairs, use partial_eigh." if count == 1 else "Solve the batch in parts.",
        )


# By the function that `Backend.call` is given.
DECLARATIONS: dict[Callable[..., Any], Declaration] = {}


def declare(*matrices: str, **fields: Any) -> Callable[[F], F]:
    """Declare a function that treats each matrix of a batch on its own, and send its calls through
    `Backend.call`, which may compile it or run it chunk by chunk."""

    def decorate(function: F) -> F:
        find_caller = planned(functools.partial(_find_caller, function))

        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            if kwargs:
                return find_caller(" ".join(kwargs), *args, *kwargs.values())(
                    function, args, kwargs
                )
            return find_caller("", *args)(function, args, kwargs)

        parameters = tuple(inspect.signature(function).parameters)
        DECLARATIONS[function] = Declaration(public, parameters, matrices, **fields)
        return cast(F, public)

    return decorate


def _find_caller(
    function: Callable[..., Any], keywords: str, *arguments: Any
) -> Callable[..., Any]:
    """`keywords` names the last arguments."""
    backend, first, entries, may_round = None, (), 1, False
    for x in arguments:
        if is_container(x):  # first, because it shows a column named b as an attribute
            return _call_on_values
        x = getattr(x, "b", x)  # a Metric belongs to the library of its b
        if hasattr(x, "shape") and (own := backend_of(x)) is not None:
            backend, xp, shape = backend or own, own.xp, x.shape
            plain = xp.float64, xp.float32, xp.complex128, xp.complex64, xp.bool
            may_round = may_round or (len(shape) > 1 and x.dtype not in plain)
            # A quick estimate: operands that match the first do not broadcast it. Under a trace,
            # sizes may be symbols.
            if own.is_readable(x) and shape not in (first[: len(shape)], first[-2:]):
                first, entries = first or shape, entries * math.prod(shape)
    if backend is None:
        return lambda function, args, kwargs: function(*args, **kwargs)
    call = backend.plan(function, keywords.split(), arguments)
    if may_round or entries > _FEW_ENTRIES:
        return functools.partial(_call_with_care, backend, call, entries > _FEW_ENTRIES)
    return call


def _call_on_values(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call again with arrays for containers. In a matrix, a gap is NaN, which the solve judges."""
    declaration = DECLARATIONS[function]

    def read(name: str, x: Any) -> Any:
        return unwrapped(x) if name in declaration.matrices else without_gaps(name, x)

    names = itertools.chain(declaration.parameters, itertools.repeat("an extra argument"))
    options = {name: read(name, x) for name, x in kwargs.items()}
    return declaration.public(*map(read, names, args), **options)


def _call_with_care(
    backend: Backend,
    call: Callable[..., Any],
    is_large: bool,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Refuse a request that cannot fit in memory, and widen integers that would be rounded."""
    declaration = DECLARATIONS[function]
    named = {**dict(zip(declaration.parameters, args, strict=False)), **kwargs}
    operands = [getattr(x := named.get(name), "b", x) for name in declaration.matrices]
    matrices = [x for x in operands if backend_of(x) is backend]
    if is_large and matrices:
        with contextlib.suppress(ValueError):  # the call itself says what is wrong with a shape
            check_square("a", matrices[0])
            declaration.check_room(backend, matrices, named)
    return call_in_double(
        backend, lambda *xs, **options: call(function, xs, options), args, kwargs, matrices
    )


def _exceeds_single(xp: Any, x: Array) -> Array:
    """Mark the integers that float32 may not hold."""
    return xp.abs(xp.astype(x, xp.float32)) >= 2.0**24


def call_in_double(
    backend: Backend,
    call: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    matrices: list[Array],
    is_delegated: bool = True,
) -> Any:
    """Return `call(*args, **kwargs)`, with the integer arrays among its `matrices` widened.

    Only those that single precision would round are. Results keep the precision of `as_operands`.
    """
    xp = backend.xp
    integers = [x for x in matrices if xp.isdtype(x.dtype, "integral")]
    integers = integers if integers and _asks_for_single(xp, matrices) else []
    large = [x for x in integers if may_hold(backend, _exceeds_single(xp, backend.asarray(x)))]
    if not large:
        return call(*args, **kwargs)
    has_double = "float64" in xp.__array_namespace_info__().dtypes(device=device(large[0]))

    def widened(x: Any) -> Any:
        if hasattr(x, "b"):  # a Metric
            return dataclasses.replace(x, b=widened(x.b))
        if not any(x is y for y in large):
            return x
        return xp.astype(x, xp.float64) if has_double else _without_double(backend, x, is_delegated)

    def rounded(x: Any) -> Any:
        if isinstance(x, tuple):
            parts = [rounded(part) for part in x]
            return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)
        if hasattr(x, "b"):  # it keeps its integers, so that its solves come here too
            return dataclasses.replace(x, b=large[0])
        if callable(x):  # a pullback
            return lambda *args, **kwargs: rounded(x(*args, **kwargs))
        if not hasattr(x, "dtype") or x.dtype not in (xp.float64, xp.complex128):
            return x
        return xp.astype(x, xp.float32 if x.dtype == xp.float64 else xp.complex64)

    result = call(*map(widened, args), **{name: widened(x) for name, x in kwargs.items()})
    return rounded(result) if has_double else result


def _asks_for_single(xp: Any, arrays: list[Array]) -> bool:
    kinds = "real floating", "complex floating"
    dtypes = [x.dtype for x in arrays if xp.isdtype(x.dtype, kinds)] or [xp.asarray(0.0).dtype]
    return all(xp.finfo(dtype).bits < 64 for dtype in dtypes)


def _without_double(backend: Backend, x: Array, is_delegated: bool) -> Array:
    """Refuse to round, by NaN under a trace. On the host, `Backend.call` can turn to NumPy."""
    xp, inexact = backend.xp, _exceeds_single(backend.xp, x)
    if not backend.is_readable(x):
        return select(xp, ~inexact, xp.astype(x, xp.float32), xp.nan)
    if not (is_delegated and backend.is_on_host(x)) and xp.any(inexact):
        raise ValueError(
            f"float32 would round the integers of this matrix, and {backend.name} has no float64 "
            "here. Solve it with NumPy, or convert it to float32 yourself."
        )
    return x
