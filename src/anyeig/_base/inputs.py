"""Turn what users pass into arrays of one library, device and floating dtype."""

from typing import Any, NamedTuple

from anyeig._base.backend import (
    Array,
    Backend,
    Shape,
    backend_of,
    default_backend,
    device,
    is_container,
    unwrapped,
)
from anyeig._base.matrix import epsilon
from anyeig._base.matrix import is_complex as is_complex_array


class Operands(NamedTuple):
    """Checked arrays, in the order given."""

    backend: Backend
    arrays: list[Array]
    input_eps: float  # of the coarsest input: its rounding noise survives promotion


def as_operands(**named: Any) -> Operands:
    """Convert arrays, lists and numbers to a common floating dtype; None stays None.

    Floating arrays decide the precision, which is at least single. Integers, bools and lists
    follow them, or else take the library's default.
    """
    backend, like = _common_backend(named)
    xp = backend.xp
    given_arrays = [x for x in named.values() if x is not None]
    if len(given_arrays) == 1 and given_arrays[0] is like:  # the common case, in a few steps
        dtype = like.dtype
        if dtype == xp.float64 or dtype == xp.float32 or is_complex_array(xp, like):
            return Operands(backend, list(named.values()), epsilon(xp, like))
    arrays: list[Array] = [
        None if x is None else to_array(backend, name, x, like) for name, x in named.items()
    ]
    is_complex, bits, input_eps = False, 0, 0.0
    for (name, given), x in zip(named.items(), arrays, strict=True):
        if x is None or xp.isdtype(x.dtype, ("bool", "integral")):
            continue
        if not xp.isdtype(x.dtype, ("real floating", "complex floating")):
            raise TypeError(f"{name} must hold numbers; got dtype {x.dtype}")
        is_complex = is_complex or xp.isdtype(x.dtype, "complex floating")
        if backend_of(given) is not None:
            info = xp.finfo(x.dtype)
            if info.bits > 64:
                raise TypeError(f"{name} has dtype {x.dtype}; convert it to double precision")
            bits, input_eps = max(bits, info.bits), max(input_eps, float(info.eps))
    bits = bits or xp.finfo(xp.asarray(0.0).dtype).bits
    if is_complex:
        dtype = xp.complex128 if bits == 64 else xp.complex64
    else:
        dtype = xp.float64 if bits == 64 else xp.float32
    for i, (name, given) in enumerate(named.items()):
        if given is None or arrays[i].dtype == dtype:
            continue
        if backend_of(given) is None:
            # Python floats are doubles, which the library's default may have rounded.
            arrays[i] = to_array(backend, name, given, like, dtype)
        else:
            arrays[i] = xp.astype(arrays[i], dtype)
    return Operands(backend, arrays, input_eps)


def to_array(backend: Backend, name: str, x: Any, like: Array, dtype: Any = None) -> Array:
    """Check that an array belongs beside `like`, or make one there from a list or a number."""
    owner = backend_of(x)
    if isinstance(x, (int, float)) and like is not None:  # filled in place: a GPU need not wait
        return backend.xp.full((), x, dtype=dtype, device=device(like))
    if owner is None:
        x = unwrapped(x)
        try:
            return backend.xp.asarray(x, dtype=dtype, device=None if like is None else device(like))
        except ValueError as error:
            raise ValueError(
                f"{name} is not a rectangular array of numbers. For matrices of different "
                "sizes, use anyeig.pack."
            ) from error
    if owner.name != backend.name:
        raise TypeError(f"{name} is a {owner.name} array, among arrays of {backend.name}")
    x = backend.asarray(x)
    if device(x) != device(like) and device(x) is not None and device(like) is not None:
        raise TypeError(f"{name} is on device {device(x)}, among arrays on {device(like)}")
    return x


def without_gaps(name: str, x: Any) -> Any:
    """Read a container whose NaN no later check would find. Anything else comes back as it is."""
    if not is_container(x):
        return x
    values = unwrapped(x)
    if default_backend().xp.any(values != values):
        raise ValueError(f"{name} has missing entries (masked, NA or NaN). Fill them first.")
    return values


def _common_backend(named: dict[str, Any]) -> tuple[Backend, Array]:
    """Return the first array too, and put it in `named`, so that it is read only once."""
    for name, x in named.items():
        backend = backend_of(x)
        if backend is not None:
            named[name] = backend.asarray(x)
            return backend, named[name]
    return default_backend(), None


def check_square(name: str, x: Array, n: int | None = None) -> None:
    """Raise ValueError unless `x` is a stack of square matrices, of order `n` if given."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or (n is not None and x.shape[-1] != n):
        order = "n" if n is None else n
        raise ValueError(
            f"{name} must be square, with shape (..., {order}, {order}); got {tuple(x.shape)}"
        )


def as_mask(backend: Backend, mask: Any, like: Array) -> Array | None:
    """Check a padding mask for the matrices `like`."""
    if mask is None:
        return None
    mask = to_array(backend, "mask", without_gaps("mask", mask), like)
    if mask.dtype != backend.xp.bool:
        raise TypeError(f"mask must be boolean (True for a real row); got dtype {mask.dtype}")
    if mask.ndim < 1 or mask.shape[-1] != like.shape[-1]:
        raise ValueError(f"mask must have shape (..., {like.shape[-1]}); got {tuple(mask.shape)}")
    return mask


def batch_shape(**batches: Shape) -> Shape:
    """Broadcast the batch shapes of named operands."""
    rank = max(map(len, batches.values()))
    result = [1] * rank
    for shape in batches.values():
        for axis, size in enumerate(shape, start=rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = ", ".join(f"{name} has {tuple(s)}" for name, s in batches.items())
                raise ValueError(f"the batch shapes do not broadcast: {listed}")
    return tuple(result)


def as_direction(backend: Backend, name: str, x: Any, like: Array) -> Array | None:
    """Check a tangent or cotangent, and give it the shape and dtype of `like`."""
    if x is None:
        return None
    xp, x = backend.xp, without_gaps(name, x)
    is_complex = xp.isdtype(to_array(backend, name, x, like).dtype, "complex floating")
    if is_complex and not xp.isdtype(like.dtype, "complex floating"):
        raise TypeError(f"{name} is complex, but what it belongs to is real")
    x = to_array(backend, name, x, like, like.dtype)
    sizes = zip(x.shape[::-1], like.shape[::-1], strict=False)
    if x.ndim > like.ndim or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"{name} must have shape {tuple(like.shape)}; got {tuple(x.shape)}")
    return xp.broadcast_to(xp.astype(x, like.dtype, copy=False), like.shape)


def as_parameter(backend: Backend, name: str, x: Any, like: Array) -> Array:
    """Check a real parameter, and give it the precision of the real array `like`."""
    xp = backend.xp
    if type(x) is float or type(x) is int:  # filled in place: a GPU need not wait
        return xp.full((), x, dtype=like.dtype, device=device(like))
    x = without_gaps(name, x)
    if backend_of(x) is default_backend() and x.ndim == 0:
        x = x.item()  # NumPy's scalars serve with any library
    if not xp.isdtype(to_array(backend, name, x, like).dtype, ("integral", "real floating")):
        raise TypeError(f"{name} must be real; got {x!r}")
    return xp.astype(to_array(backend, name, x, like, like.dtype), like.dtype, copy=False)


def sum_to_batch(xp: Any, x: Array, batch: Shape) -> Array:
    """Sum a stack of cotangents over the axes along which its operand was broadcast.

    None stays None.
    """
    if x is None:
        return None
    padded = (*[1] * (x.ndim - 2 - len(batch)), *batch)
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return xp.reshape(xp.sum(x, axis=axes) if axes else x, (*batch, *x.shape[-2:]))
