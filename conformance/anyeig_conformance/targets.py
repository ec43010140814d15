"""The array libraries and devices that the suite runs on."""

import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from array_api_compat import array_namespace, device, to_device

NAMES = ("numpy", "torch", "strict", "strict-device1", "cupy", "torch-cuda")


@dataclass(frozen=True)
class Target:
    """One array library on one device."""

    name: str
    xp: Any
    device: Any
    host: Any

    def array(self, x: Any, dtype: Any = None) -> Any:
        """Copy data to the target. NumPy arrays are read-only, so that a write to them fails."""
        x = np.array(x, dtype=dtype, order="C")
        if self.name == "numpy":
            x.flags.writeable = False
            return x
        return self.xp.asarray(x, device=self.device)

    def numpy(self, x: Any) -> np.ndarray:
        """Copy a result to NumPy, after checking that it has the target's library and device."""
        assert array_namespace(x) is self.xp
        assert device(x) == self.device
        if self.name == "numpy":
            return np.asarray(x)
        if self.name.startswith("torch"):
            return x.numpy(force=True)
        return x.get() if self.name == "cupy" else np.asarray(to_device(x, self.host))


def load(name: str) -> Target:
    """Return a target, or skip the test if its library or device is missing."""
    library = name.partition("-")[0]
    module = pytest.importorskip("array_api_strict" if library == "strict" else library)
    if library == "strict":
        host = module.Device("CPU_DEVICE")
        return Target(name, module, module.Device("device1") if "-" in name else host, host)
    if name == "cupy" and not module.is_available():
        pytest.skip("no GPU")
    if name == "torch-cuda" and not module.cuda.is_available():
        pytest.skip("no GPU")
    xp = importlib.import_module(f"array_api_compat.{library}")
    probe = xp.zeros(1, device="cuda") if name == "torch-cuda" else xp.zeros(1)
    return Target(name, xp, device(probe), "cpu")
