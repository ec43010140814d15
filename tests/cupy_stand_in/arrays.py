"""`cupy.ndarray` and the compiled routines around it, on NumPy's memory."""

import functools
import importlib
import operator
import types

import numpy as np

from cupy_stand_in import tally
from cupy_stand_in.device import Device, Pointer


def wrap(values):
    x = object.__new__(ndarray)
    x._values = np.asarray(values)
    return x


def values_of(x):
    """Return the memory of an array, or a scalar as it is. Refuse all else, as CuPy does."""
    if type(x) is ndarray:
        return x._values
    if isinstance(x, int | float | complex | np.generic):
        return x
    raise TypeError(f"Unsupported type {type(x)}")


def launched(name, function, *arguments, **options):
    """Count a launch, and compute its result without warnings, which a GPU cannot give."""
    tally.launch(name)
    with np.errstate(all="ignore"):
        return function(*arguments, **options)


def _view_or_copy(name):
    def method(self, *arguments, **options):
        result = getattr(self._values, name)(*arguments, **options)
        if result.size and not np.may_share_memory(result, self._values):
            tally.launch("copy")
        return wrap(result)

    return method


def _kernel(name):
    def method(self, *arguments, **options):
        arguments = (x._values if type(x) is ndarray else x for x in arguments)
        return wrap(launched(name, getattr(self._values, name), *arguments, **options))

    return method


def _reduction(name):
    def method(self, *arguments, **options):
        result = launched(name, getattr(self._values, name), *arguments, **options)
        return wrap(np.asarray(result, order="C"))

    return method


def _read(name):
    def method(self, *arguments):
        tally.read(name)
        return getattr(self._values, name)(*arguments)

    return method


def _forwarded(name):
    return property(operator.attrgetter(f"_values.{name}"))


@functools.cache
def _in_cupy(name):
    return operator.attrgetter(name)(importlib.import_module("cupy"))


def _operators(name, ufunc):
    def defers(other):
        if hasattr(other, "__array_ufunc__"):
            return other.__array_ufunc__ is None or hasattr(other, "dask")
        return getattr(other, "__array_priority__", 0) > ndarray.__array_priority__

    return {
        f"__{name}__": lambda x, y: NotImplemented if defers(y) else _in_cupy(ufunc)(x, y),
        f"__r{name}__": lambda x, y: _in_cupy(ufunc)(y, x),
        f"__i{name}__": lambda x, y: _in_cupy(ufunc)(x, y, out=x),
    }


def _index(key):
    """Return NumPy's form of an index, and the arrays in it."""
    parts = [
        array(x, copy=None)._values if isinstance(x, ndarray | np.ndarray | list) else x
        for x in (key if type(key) is tuple else (key,))
    ]
    arrays = [x for x in parts if type(x) is np.ndarray]
    for x in arrays:
        if x.dtype == bool:
            tally.read("boolean index")
    if len(arrays) > 1:
        tally.launch(*["combine indices"] * (1 + len(arrays)))
    return (*parts, *([] if any(x is ... for x in parts) else [...])), arrays


class ndarray:
    __module__ = "cupy"
    __slots__ = ("__weakref__", "_values")
    __array_priority__ = 100
    __hash__ = None
    __class_getitem__ = classmethod(types.GenericAlias)

    def __init__(self, shape, dtype=float, order="C"):
        self._values = np.empty(shape, dtype, order or "C")
        self._values.ravel("K").view(np.uint8).fill(255)  # NaN until it is written

    shape, dtype, ndim, size = map(_forwarded, ["shape", "dtype", "ndim", "size"])
    strides, itemsize, nbytes, flags = map(_forwarded, ["strides", "itemsize", "nbytes", "flags"])
    _c_contiguous, _f_contiguous = map(_forwarded, ["flags.c_contiguous", "flags.f_contiguous"])
    device = Device()
    data = property(lambda self: Pointer(self._values))
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))
    real = property(lambda self: wrap(self._values.real))
    imag = property(lambda self: wrap(self._values.imag))

    transpose, swapaxes, squeeze = map(_view_or_copy, ["transpose", "swapaxes", "squeeze"])
    ravel, flatten, view = map(_view_or_copy, ["ravel", "flatten", "view"])
    copy, take, repeat, round = map(_kernel, ["copy", "take", "repeat", "round"])
    sum, prod, mean, max, min = map(_reduction, ["sum", "prod", "mean", "max", "min"])
    any, all, var, std = map(_reduction, ["any", "all", "var", "std"])
    item, tolist, __bool__, __int__ = map(_read, ["item", "tolist", "__bool__", "__int__"])
    __float__, __complex__, __format__ = map(_read, ["__float__", "__complex__", "__format__"])
    __repr__, __str__ = map(_read, ["__repr__", "__str__"])

    def reshape(self, *shape, order="C", copy=None):
        result = _view_or_copy("reshape")(self, *shape, order=order)
        return result.copy() if copy else result

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        with np.errstate(all="ignore"):
            result = self._values.astype(dtype, order or "K", copy=bool(copy))
        if result is self._values:
            return self
        tally.launch("copy")
        return wrap(result)

    def diagonal(self, offset=0, axis1=0, axis2=1):
        view = self._values.diagonal(offset, axis1, axis2)
        view.flags.writeable = self._values.flags.writeable
        return wrap(view)

    def trace(self, offset=0, axis1=0, axis2=1, dtype=None, out=None):
        return self.diagonal(offset, axis1, axis2).sum(-1, dtype, out)

    def conj(self):
        return _in_cupy("conjugate")(self) if self.dtype.kind == "c" else self

    def clip(self, min=None, max=None, out=None):
        bounds = (x if x is None else values_of(x) for x in (min, max))
        return wrap(launched("clip", self._values.clip, *bounds, out=out))

    def argmax(self, axis=None, out=None, dtype=None, keepdims=False):
        return _reduction("argmax")(self, axis, out, keepdims=keepdims)

    def argmin(self, axis=None, out=None, dtype=None, keepdims=False):
        return _reduction("argmin")(self, axis, out, keepdims=keepdims)

    def sort(self, axis=-1, kind=None, *, descending=False):
        self._values[...] = np.take_along_axis(
            self._values, self.argsort(axis, kind, descending=descending)._values, axis
        )

    def argsort(self, axis=-1, kind=None, *, descending=False):
        if descending:
            raise NotImplementedError("the stand-in sorts only in ascending order")
        return wrap(launched("sort", self._values.argsort, axis, "stable"))

    def cumsum(self, axis=None, dtype=None, out=None):
        return scan(self, axis, 0, dtype, out)

    def nonzero(self):
        tally.read("nonzero")
        return tuple(map(wrap, launched("nonzero", self._values.nonzero)))

    def fill(self, value):
        launched("fill", self._values.fill, values_of(value))

    def get(self, stream=None, order="C", out=None, blocking=True):
        tally.read("get")
        return self._values.copy(order)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        key, arrays = _index(key)
        if arrays:
            return wrap(np.asarray(launched("take", self._values.__getitem__, key), order="C"))
        return wrap(self._values[key])

    def __setitem__(self, key, value):
        key, arrays = _index(key)
        value = array(value, copy=None) if arrays else value
        launched("put", self._values.__setitem__, key, values_of(value))

    def __reduce__(self):
        return array, (self.get(),)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if method != "__call__" or any(hasattr(x, "dask") for x in inputs):
            return NotImplemented
        return _in_cupy(ufunc.__name__)(*inputs, **options)

    def __array_function__(self, function, kinds, arguments, options):
        if any(kind not in (ndarray, np.ndarray) for kind in kinds):
            return NotImplemented
        path = [*function.__module__.split(".")[1:], function.__name__]
        return _in_cupy(".".join(path))(*arguments, **options)


_ARITHMETIC = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "true_divide", "pow": "power",
    "floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift",
}  # fmt: skip
_COMPARISONS = {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "eq": "equal", "ne": "not_equal",
}  # fmt: skip
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}

for _name, _ufunc in (_ARITHMETIC | _COMPARISONS).items():
    for _key, _method in _operators(_name, _ufunc).items():
        if _name in _ARITHMETIC or _key == f"__{_name}__":
            setattr(ndarray, _key, _method)
for _name, _ufunc in _UNARY.items():
    setattr(ndarray, f"__{_name}__", lambda x, ufunc=_ufunc: _in_cupy(ufunc)(x))


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, blocking=False):
    if isinstance(obj, list | tuple) and obj and all(type(x) is ndarray for x in obj):
        obj = concatenate([x[None] for x in obj], 0, None, dtype, "unsafe")
    if type(obj) is ndarray:
        x = obj.astype(dtype or obj.dtype, order, copy=copy)
    else:
        x = wrap(launched("upload", np.array, obj, dtype, order=order or "K"))
        if x.dtype.kind not in "biufc" or x.dtype.char in "gG":
            raise ValueError(f"Unsupported dtype {x.dtype}")
    return x if x.ndim >= ndmin else x[(None,) * (ndmin - x.ndim)]


def empty_like(a, dtype=None, order="K", subok=None, shape=None):
    return wrap(np.empty_like(values_of(a), dtype, order, shape=shape))


def concatenate(arrays, axis, out=None, dtype=None, casting="same_kind"):
    if any(type(x) is not ndarray for x in arrays):
        raise TypeError("Only cupy arrays can be concatenated")
    tally.launch(*["copy"] * (len(arrays) if len(arrays) <= 8 else 2))
    parts = [x._values for x in arrays]
    return wrap(np.asarray(np.concatenate(parts, axis, dtype=dtype, casting=casting), order="C"))


def scan(a, axis, op, dtype=None, out=None):
    tally.launch("copy")
    return wrap(launched("scan", (np.cumsum, np.cumprod)[op], values_of(a), axis, dtype))


def matmul(a, b, out=None):
    """cuBLAS reads a lone matrix in either order, but stacks only in C order."""
    a, b = values_of(a), values_of(b)
    dtype = np.result_type(a, b)
    is_stack = max(a.ndim, b.ndim) > 2
    for x in a, b:
        if x.dtype != dtype or not (x.flags.c_contiguous if is_stack else x.flags.forc):
            tally.launch("copy")
    if is_stack and a.shape[:-2] != b.shape[:-2]:
        tally.launch(*["addresses"] * 3)
    result = launched("gemm", np.matmul, a, b, out=out if out is None else out._values)
    return wrap(np.asarray(result, order="C")) if out is None else out


def addresses(a):
    count = a.size // (a.shape[-1] * a.shape[-2])
    tally.launch("addresses")
    return wrap(a.data.ptr + a.nbytes // count * np.arange(count, dtype=np.uintp))


def _view(function):
    def routine(a, *arguments, **options):
        if type(a) is not ndarray:
            raise TypeError(f"expected a cupy.ndarray, got {type(a)}")
        return wrap(function(a._values, *arguments, **options))

    return routine


class broadcast:
    def __init__(self, *arrays):
        self.shape = np.broadcast_shapes(*(x.shape for x in arrays))
        self.values = tuple(_view(np.broadcast_to)(x, self.shape) for x in arrays)


_CORE = {
    "ndarray": ndarray,
    "array": array,
    "empty_like": empty_like,
    "ascontiguousarray": lambda a, dtype=None: array(wrap(values_of(a)), dtype, None, "C", ndmin=1),
    "asfortranarray": lambda a, dtype=None: array(wrap(values_of(a)), dtype, None, "F", ndmin=1),
}
_MANIPULATION = {
    "broadcast": broadcast,
    "broadcast_to": _view(np.broadcast_to),
    "moveaxis": _view(np.moveaxis),
    "_move_single_axis": _view(np.moveaxis),
    "rollaxis": _view(np.rollaxis),
    "concatenate_method": concatenate,
}
REPLACEMENTS = {
    "cupy._core": {**_CORE, **_MANIPULATION, "matmul": matmul, "_mat_ptrs": addresses},
    "cupy._core.core": _CORE,
    "cupy._core._routines_manipulation": {**_MANIPULATION, "_expand_dims": _view(np.expand_dims)},
    "cupy._core._routines_math": {"scan_core": scan},
}
