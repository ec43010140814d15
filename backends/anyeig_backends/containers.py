"""Objects of pandas and xarray, and masked arrays, read as NumPy's arrays with NaN for each gap.

They are known by the names of their types, so that nothing is imported for them.
"""

from typing import Any

import numpy as np

_NUMERIC = "biufc"


def _family(x: object) -> str | None:
    if not hasattr(x, "__array_ufunc__"):  # torch.compile cannot list the bases of every type
        return None
    for kind in type(x).__mro__:
        library = kind.__module__.partition(".")[0]
        if library in ("pandas", "xarray") and hasattr(x, "__array__"):
            return library
        if (library, kind.__name__) in (("numpy", "MaskedArray"), ("pandas", "NAType")):
            return kind.__name__
    return None


def is_container(x: object) -> bool:
    return _family(x) is not None


def unwrapped(x: Any) -> Any:
    """Return the values of a container, also inside nested lists, and anything else as it is."""
    if isinstance(x, (list, tuple)):  # NumPy would stack what lies under the masks of its items
        return x if set(map(type, x)) <= {float, int} else [unwrapped(item) for item in x]
    family = _family(x)
    if family == "pandas":
        return _from_pandas(x)
    if family == "MaskedArray":
        has_gaps = x.dtype.kind in _NUMERIC and np.ma.is_masked(x)
        return np.asarray(x.astype(_with_nan(x.dtype)).filled(np.nan) if has_gaps else x)
    return x if family is None else np.asarray(np.nan if family == "NAType" else x)


def _with_nan(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind in "fc" else np.dtype(np.float64)


def _from_pandas(x: Any) -> Any:
    """Name the dtype: left to itself, pandas turns nullable or mixed columns into objects."""
    dtypes = set(x.dtypes) if x.ndim == 2 else {x.dtype}
    if all(dtype.kind in _NUMERIC for dtype in dtypes):
        common = np.result_type(bool, *(getattr(d, "numpy_dtype", d.type) for d in dtypes))
        if common.kind in "fc" or np.any(np.asarray(x.isna())):
            return x.to_numpy(_with_nan(common), na_value=np.nan)
        return x.to_numpy(common)
    # One pd.NA among floats makes a column of objects, so only the entries tell what it holds.
    values = np.array(np.where(x.isna(), np.nan, x.to_numpy(object)).tolist())
    if values.dtype.kind in _NUMERIC:
        return values.reshape(x.shape)
    if x.ndim == 1:
        raise TypeError(f"expected numbers, got a {type(x).__name__} of dtype {x.dtype}")
    others = [f"{name!r} ({d})" for name, d in x.dtypes.items() if d.kind not in _NUMERIC]
    raise TypeError(
        f"expected numbers in every column, got {', '.join(others[:5])}. Drop such columns, or "
        "move them to the index."
    )
