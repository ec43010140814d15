"""CuPy's own Python layer, with its compiled core and NVIDIA's libraries replaced by NumPy.

It shows that calls fit CuPy's interface, that no host array mixes with the device's, and what is
launched and read. It is not a GPU: it says nothing of streams, speed or a card's rounding.
"""

import importlib.abc
import importlib.machinery
import sys

from cupy_stand_in import arrays, cusparse, device, kernels, libraries


class _Replacer(importlib.abc.MetaPathFinder):
    """Changes some modules as soon as they have loaded, before others copy names from them."""

    def find_spec(self, name, path, target=None):
        if name not in _CHANGES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_change(module):
            load(module)
            _CHANGES[name](module)

        spec.loader.exec_module = load_and_change
        return spec


def _replace_core(_):
    for name, module in list(sys.modules.items()):
        if name.startswith("cupy._core"):
            vars(module).update(kernels.replacements(module) | arrays.REPLACEMENTS.get(name, {}))


def _replace_device(_):
    for name, replacements in device.REPLACEMENTS.items():
        vars(sys.modules[name]).update(replacements)


def _replace_libraries(package):
    for name, module in libraries.BINDINGS.items():
        setattr(package, name, module)
        sys.modules[f"{package.__name__}.{name}"] = module


_CHANGES = {
    "cupy": _replace_device,  # last, since compiled modules check the real classes as they load
    "cupy._core": _replace_core,
    "cupy.fft": lambda module: vars(module).update(libraries.TRANSFORMS),
    "cupy_backends.cuda.libs": _replace_libraries,
    "cupyx.cusparse": lambda module: vars(module).update(cusparse.REPLACEMENTS),
}


def install():
    """Make `import cupy` give the stand-in, for the rest of this process."""
    assert "cupy" not in sys.modules, "CuPy is already imported"
    sys.meta_path.insert(0, _Replacer())
    sys.modules["cupyx._cusolver"] = libraries.COMPILED_WRAPPERS
