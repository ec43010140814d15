"""Settings that keep the suite cheap. The kit in conformance/ does not depend on them."""

import contextlib
import gc
import importlib.metadata
import os
import subprocess
import sys

import pytest

from anyeig_conformance import effort

# pytest's workers fill the cores, so the libraries' own threads must not spin beside them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Most of JAX's programs run once, so only the long run optimises their machine code.
_QUICK_XLA = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_use_fusion_emitters=false",
    "--xla_cpu_parallel_codegen_split_count=1",
)
with contextlib.suppress(importlib.metadata.PackageNotFoundError):
    # XLA aborts on a flag that it does not know, so name only releases that have these.
    if importlib.metadata.version("jaxlib").startswith("0.10.") and not effort.is_long():
        os.environ.setdefault("XLA_FLAGS", " ".join(_QUICK_XLA))

# Imports and compilers make millions of objects, which the collector would walk again and again.
gc.set_threshold(50_000)


def pytest_configure(config):
    # xdist's default deals out long stretches, and one worker is left to finish its last alone.
    if config.getoption("dist", None) == "load":
        config.option.dist = "worksteal"


def _is_left_to_the_long_run(item):
    """Tell whether this is float64 or complex64, in a test of all four dtypes on every library.

    Torch and strict keep each precision and each kind, and their other tests are in float64.
    """
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return (
        params.get("target") in ("torch", "strict-device1")
        and str(params.get("dtype")) in ("float64", "complex64")
        and not any("dtype" in str(mark.args[0]) for mark in item.iter_markers("parametrize"))
        and "kalman" not in item.path.name
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if not effort.is_long() and "ANYEIG_TARGETS" not in os.environ:
        items[:] = [item for item in items if not _is_left_to_the_long_run(item)]


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Compile each kernel once, where each worker would compile them all."""
    code = f"import gc, runpy; gc.set_threshold{gc.get_threshold()}\n"
    code += "runpy.run_module('anyeig_backends.cpu', run_name='__main__', alter_sys=True)"
    subprocess.run([sys.executable, "-c", code], check=False)
