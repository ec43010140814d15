"""The CUDA routes on NumPy arrays, with eigh.cu compiled for the CPU. No GPU takes part."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import array_api_compat.numpy as xp
import numpy as np

from anyeig_backends import cuda
from anyeig_backends.generic import GenericBackend


@functools.cache
def _compile(variant):
    shim = Path(__file__).with_suffix(".h")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernel.so"
        # Like NVRTC, the compiler fuses multiplications with additions, if the CPU can.
        options = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", "-include", shim]
        command = ["c++", *options, "-o", library, "-x", "c++", "-"]
        subprocess.run(command, input=variant.source(), text=True, check=True)
        return ctypes.CDLL(library)


def run(variant, job, seed=0):
    """Do on the CPU what a launch does on a GPU."""
    line = _compile(variant).run(ctypes.byref(job), variant.blocks(job.count), seed)
    assert not line, f"only part of a warp reached the barrier at eigh.cu:{line}"


class HostGpu(cuda.Gpu):
    matrices_per_call = 5
    seed = 0  # for the order in which the threads of a warp take turns

    def __init__(self, backend):
        super().__init__(backend)
        self.launches, self.chunks = [], []

    def launch(self, variant, job, like):
        self.launches.append(variant)
        run(variant, job, self.seed)

    def routine(self, count, n):
        return "NumPy solves them"

    def library_eigh(self, a, *, vectors):
        self.chunks.append(a.shape)
        return self.backend.library_eigh(a, vectors=vectors)

    def contiguous(self, x):
        return np.ascontiguousarray(x)

    def address(self, x):
        return x.ctypes.data

    def queue(self, x):
        raise AssertionError("there is no stream on the host")


class HostBackend(GenericBackend):
    """Like a backend on a GPU, it tells the core that a look at values is not free."""

    def __init__(self):
        super().__init__(xp, "numpy")
        self.gpu = HostGpu(self)
        self.eigh, self.accelerate = self.gpu.eigh, self.gpu.accelerate

    def route(self, shape, like):
        return self.gpu.route(shape)
