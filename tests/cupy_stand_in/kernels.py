"""The kernels that CuPy would compile, done by NumPy. One that is not listed here raises."""

import functools

import numpy as np

from cupy_stand_in.arrays import launched, ndarray, values_of, wrap


def _sum_duplicates(values, rows, columns, places, sums, new_rows, new_columns):
    np.add.at(sums, places, values)
    new_rows[places], new_columns[places] = rows, columns


def _sum_complex_duplicates(real, imag, rows, columns, places, real_sums, imag_sums, *new):
    _sum_duplicates(real, rows, columns, places, real_sums, *new)
    np.add.at(imag_sums, places, imag)


def _has_canonical_rows(starts, columns):
    return np.array([(np.diff(row) > 0).all() for row in np.split(columns, starts[1:-1])])


def _into_last(function):
    def kernel(*arguments):
        arguments[-1][...] = function(*arguments)
        return arguments[-1]

    return kernel


# By CuPy's name, where NumPy has no ufunc of that name.
_UFUNCS = {
    "copy": lambda x: x,
    "where": np.where,
    "is_close": np.isclose,
    "is_close_complex": np.isclose,
}
_ELEMENTWISE = {
    "cupy_tri": _into_last(lambda _, k, out: np.tri(*out.shape, k)),
    "cupy_tril_kernel": _into_last(lambda k, x: np.tril(x, k)),
    "cupy_triu_kernel": _into_last(lambda k, x: np.triu(x, k)),
    "cupyx_scipy_sparse_has_canonical_format": _has_canonical_rows,
    "cupy_searchsorted_kernel": _into_last(
        lambda x, bins, _, right, *__: np.searchsorted(bins, x, "right" if right else "left")
    ),
    "cupyx_scipy_sparse_coo_sum_duplicates_diff": lambda rows, columns: (
        (np.diff(rows, prepend=rows[:1]) != 0) | (np.diff(columns, prepend=columns[:1]) != 0)
    ).astype(rows.dtype),
    "cupyx_scipy_sparse_coo_sum_duplicates_assign": _sum_duplicates,
    "cupyx_scipy_sparse_coo_sum_duplicates_assign_complex": _sum_complex_duplicates,
}


def _norm(x, **options):
    return np.sqrt(np.sum((x * x.conj()).real, **options))


_REDUCTIONS = {
    "cupy_count_nonzero": np.count_nonzero,
    "_norm_ord2": _norm,
    "_norm_ord2_complex": _norm,
}


class ufunc:
    """One of CuPy's own ufuncs, which says what dtypes it takes."""

    def __init__(self, real):
        self.name, self.__name__ = real.name, real.name.removeprefix("cupy_")
        self.nin, self.nout, self.types, self.__doc__ = real.nin, real.nout, real.types, ""

    def __call__(self, *arguments, out=None, dtype=None, casting=None):
        inputs = [values_of(x) for x in arguments[: self.nin]]
        (out,) = arguments[self.nin :] or (out if type(out) is tuple else (out,))
        self._check(tuple(x.dtype.char for x in inputs if type(x) is np.ndarray))
        result = launched(self.__name__, self._function(out), *inputs)
        if out is None:
            # CuPy's results are in C order, whatever that of the operands.
            return wrap(np.asarray(result, dtype, order="C"))
        with np.errstate(all="ignore"):
            rule = casting or ("unsafe" if self.__name__ == "copy" else "same_kind")
            np.copyto(out._values, result, rule)
        return out

    def _function(self, out):
        if self.__name__ == "arange":
            return lambda start, step: start + np.arange(out.size, dtype=out.dtype) * step
        return _UFUNCS.get(self.__name__) or getattr(np, self.__name__)

    @functools.cache  # noqa: B019 (ufuncs last as long as the process)
    def _check(self, dtypes):
        takes_complex = any("D" in loop.partition("->")[0] for loop in self.types)
        if {"F", "D"} & set(dtypes) and not takes_complex:
            raise TypeError(f"Wrong type ({dtypes}) of arguments for {self.name}")


class ElementwiseKernel:
    def __init__(self, in_params, out_params, operation, name="kernel", *_, **__):
        self.name = name

    def __call__(self, *arguments, size=None):
        result = launched(self.name, _ELEMENTWISE[self.name], *map(values_of, arguments))
        return result if result is None else wrap(result)


def create_reduction_func(name, *_, **__):
    def reduce(x, axis=None, keepdims=False):
        if type(x) is not ndarray:
            raise TypeError(f"expected a cupy.ndarray, got {type(x)}")
        result = launched(name, _REDUCTIONS[name], x._values, axis=axis, keepdims=keepdims)
        return wrap(np.asarray(result, order="C"))

    return reduce


def replacements(module):
    """Return what stands in for the kernels that one of CuPy's compiled modules exports."""
    found = {key: ufunc(x) for key, x in vars(module).items() if _is_real_ufunc(x)}
    for name in {"create_ufunc", "create_comparison"} & vars(module).keys():
        found[name] = _wrapping(getattr(module, name))
    if module.__name__ != "cupy._core":
        return found
    return found | {
        "ElementwiseKernel": ElementwiseKernel,
        "create_reduction_func": create_reduction_func,
    }


def _wrapping(create):
    return lambda *arguments, **options: ufunc(create(*arguments, **options))


def _is_real_ufunc(x):
    return (type(x).__module__, type(x).__name__) == ("cupy._core._kernel", "ufunc")
