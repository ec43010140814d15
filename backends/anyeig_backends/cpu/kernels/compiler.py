"""How kernels are compiled, and cached on disk."""

import contextlib
import hashlib
import pickle
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.core.serialize import dumps

from anyeig.extend import broadening, divided, phase, ties

# The kernels, and the modules of the core whose formulas and constants they compile.
SOURCES = (
    *sorted(Path(__file__).parent.rglob("*.py")),
    *(Path(str(module.__file__)) for module in (broadening, divided, phase, ties)),
)
# numba watches only a kernel's own file, and not those of its steps.
_FINGERPRINT = hashlib.sha256(b"".join(path.read_bytes() for path in SOURCES)).hexdigest()[:12]
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def step(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return _unspecialised(numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def inline(function: Callable[..., Any]) -> Any:
    """Compile a step of an inner loop into its callers."""
    return _unspecialised(
        numba.njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
    )


def _unspecialised(compiled: Any) -> Any:
    """Keep numba from compiling a function again for each constant that it is called with."""
    template = compiled.get_call_template
    compiled.get_call_template = lambda kinds, named: template(
        tuple(map(numba.types.unliteral, kinds)), named
    )
    return compiled


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    function.__qualname__ += f"_{_FINGERPRINT}"
    try:
        compiled = numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    except RuntimeError:  # no folder is writable
        return numba.njit(function, nogil=True, **_OPTIONS)
    if cache := getattr(compiled, "_cache", None):  # there is none under NUMBA_DISABLE_JIT
        cache._cache_file = _CheckedFiles(cache._cache_file)
    return compiled


def entry_point(compiled: Any, *arguments: Any) -> Callable[..., Any]:
    """Return a kernel's machine code for arguments like these, which then checks no types.

    Arrays of two or more axes may have any strides, and may be read-only.
    """
    kinds = (numba.typeof(x) for x in arguments)
    return compiled.compile(
        tuple(
            numba.types.Array(t.dtype, t.ndim, "A") if getattr(t, "ndim", 0) > 1 else t
            for t in kinds
        )
    )


class _Notice(event.Listener):
    """Tells a user at a terminal, once, why the call takes so long."""

    is_due = True

    def on_start(self, started: Any) -> None:
        if self.is_due and started.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.is_due = False
            if sys.stderr is not None and sys.stderr.isatty():
                print("anyeig: compiling a kernel, about 10 s for each new dtype", file=sys.stderr)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Notice())


class _CheckedFiles:
    """Wraps the index and data files of one kernel. An entry that is damaged counts as absent.

    A full disk or a killed job can leave machine code that still unpickles, and then crashes.
    """

    def __init__(self, files: Any) -> None:
        self.files, self.flush = files, files.flush

    def load(self, key: Any) -> Any:
        try:
            checksum, entry = self.files.load(key)
            if zlib.crc32(entry) == checksum:
                own_key, data = pickle.loads(entry)
                # A new index reuses the names of the old one's files.
                return data if own_key == key else None
        except Exception:  # there is no entry, or garbage, on which pickle raises any error
            pass
        return None

    def save(self, key: Any, data: Any) -> None:
        entry = dumps((key, data))
        checked = zlib.crc32(entry), entry
        with contextlib.suppress(OSError):  # the kernel runs without its cache
            try:
                self.files.save(key, checked)
            except Exception:
                self.flush()
                self.files.save(key, checked)
