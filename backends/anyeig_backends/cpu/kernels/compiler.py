"""How kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

import anyeig

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def _fingerprint() -> str:
    """Hash the sources. numba watches only a kernel's own file, and not those of its steps."""
    folders = Path(__file__).parent, Path(anyeig.__file__).parent
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]


_FINGERPRINT = _fingerprint()


def step(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a step of an inner loop into its callers."""
    return numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    function.__qualname__ += f"_{_FINGERPRINT}"
    try:
        return numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    except RuntimeError:  # no folder is writable
        return numba.njit(function, nogil=True, **_OPTIONS)
