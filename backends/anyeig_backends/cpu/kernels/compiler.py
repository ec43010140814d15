"""How kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from anyeig._dense import broadening as _broadening
from anyeig._dense import broadening as _tie_warning
from anyeig._dense import divided
from anyeig._dense import phase as _phase
from anyeig._dense import ties as _ties
from anyeig_backends.cpu.kernels.cache import CheckedFiles

# The modules of the core whose formulas and constants are compiled into kernels.
CORE_SOURCES = _broadening, _phase, _tie_warning, _ties, divided
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def _fingerprint() -> str:
    """Hash the sources. numba watches only a kernel's own file, and not those of its steps."""
    core = [Path(str(module.__file__)) for module in CORE_SOURCES]
    paths = *sorted(Path(__file__).parent.glob("*.py")), *core
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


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
        compiled = numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    except RuntimeError:  # no folder is writable
        return numba.njit(function, nogil=True, **_OPTIONS)
    if cache := getattr(compiled, "_cache", None):  # there is none under NUMBA_DISABLE_JIT
        cache._cache_file = CheckedFiles(cache._cache_file)
    return compiled
