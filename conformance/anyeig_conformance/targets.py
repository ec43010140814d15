"""The array libraries and devices that the suite runs on."""

import functools
import importlib
import importlib.util
import os
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import numpy as np
import pytest
from array_api_compat import array_namespace, device

BUILT_IN = ("numpy", "torch", "strict", "strict-device1", "jax", "cupy", "torch-cuda")
_ADAPTERS = {entry.name: entry for entry in entry_points(group="anyeig.backends")}
NAMES = tuple(dict.fromkeys([*BUILT_IN, *_ADAPTERS]))


def chosen() -> tuple[str, ...]:
    """Return the names in $ANYEIG_TARGETS, which commas separate, or else all of them."""
    names = tuple(filter(None, os.environ.get("ANYEIG_TARGETS", "").split(",")))
    for name in names:
        if name not in NAMES:
            raise pytest.UsageError(f"unknown backend {name!r}; choose from {', '.join(NAMES)}")
    return names or NAMES


@dataclass(frozen=True)
class Target:
    """One array library on one device."""

    name: str
    xp: Any
    device: Any
    host: Any
    skips_autodiff: str | None = None  # the reason, if this run leaves it out

    @property
    def has_kernel(self) -> bool:
        """Whether large batches must reach the CPU kernel."""
        return self.name in ("numpy", "torch") and importlib.util.find_spec("numba") is not None

    def array(self, x: Any, dtype: Any = None) -> Any:
        """Copy data to the target. NumPy arrays are read-only, so that a write to them fails."""
        if x is None:
            return None
        x = np.array(x, dtype=dtype, order="C")
        if self.name == "numpy":
            x.flags.writeable = False
            return x
        if self.name == "jax":  # whose asarray compiles for each shape
            return importlib.import_module("jax").device_put(x, self.device)
        return self.xp.asarray(x, device=self.device)

    def numpy(self, x: Any) -> np.ndarray:
        """Copy a result to NumPy, after checking that it has the target's library and device."""
        assert array_namespace(x) is self.xp, f"the result left the library: it is a {type(x)}"
        assert device(x) == self.device, f"the result is on another device: {device(x)}"
        if self.name.startswith("torch"):
            return x.numpy(force=True)
        if self.name == "cupy":
            return x.get()
        # On NumPy 1, array_api_strict's `to_device` fails.
        x = x if self.host is None else self.xp.asarray(x, device=self.host)
        return np.asarray(x) if self.name in BUILT_IN else np.from_dlpack(x)

    def call(self, function: Any, *arguments: Any, **options: Any) -> Any:
        """Call a function with NumPy's arrays copied to the target, and its results copied back."""

        def send(x: Any) -> Any:
            return self.array(x) if isinstance(x, np.ndarray) else x

        options = {name: send(x) for name, x in options.items()}
        return map_arrays(self.numpy, function(*map(send, arguments), **options))


def map_arrays(function: Any, result: Any) -> Any:
    """Apply a function to each array of a result, which may hold tuples and None."""
    if not isinstance(result, tuple):
        return None if result is None else function(result)
    parts = [map_arrays(function, part) for part in result]
    return type(result)(*parts) if hasattr(result, "_fields") else tuple(parts)


def load(name: str) -> Target:
    """Return a target, or skip the test if its library or device is missing."""
    if reason := absence(name):
        pytest.skip(reason)
    return _find(name)


def absence(name: str) -> str | None:
    """Return why a target cannot run here, or None if it can."""
    target = _find(name)
    return target if isinstance(target, str) else None


@functools.cache
def _find(name: str) -> Target | str:
    if name not in BUILT_IN:
        return _on_default_device(name, _ADAPTERS[name].load().xp)
    library = "array_api_strict" if name.startswith("strict") else name.partition("-")[0]
    if importlib.util.find_spec(library) is None:
        return f"{library} is not installed"
    module = importlib.import_module(library)
    if library == "array_api_strict":
        host = module.Device("CPU_DEVICE")
        return Target(name, module, module.Device("device1") if "-" in name else host, host)
    if library == "jax":
        module.config.update("jax_enable_x64", True)
        return _on_default_device(name, module.numpy)
    if name == "cupy" and not module.is_available():
        return "no GPU"
    if name == "torch-cuda" and not module.cuda.is_available():
        return "no GPU"
    xp = importlib.import_module(f"array_api_compat.{library}")
    probe = xp.zeros(1, device="cuda") if name == "torch-cuda" else xp.zeros(1)
    return Target(name, xp, device(probe), "cpu")


def _on_default_device(name: str, xp: Any) -> Target:
    probe = xp.zeros(1)
    return Target(name, array_namespace(probe), device(probe), None)
