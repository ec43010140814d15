"""Compile the kernel with NVRTC, and launch it. The launch has not run on a GPU."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver, nvrtc

from anyeig_backends.cuda.kernel import WARP, CudaJob, Variant


def _call(function: Any, *arguments: Any) -> Any:
    """Call a binding, all of which return a status and then their result, if they have one."""
    status, *results = function(*arguments)
    if status != 0:
        raise RuntimeError(f"{function.__name__} failed with {status!r}")
    return results[0] if results else None


def compile_cubin(source: str, architecture: int) -> bytes:
    """Return machine code for a compute capability, such as 90. This needs no GPU."""
    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"eigh.cu", 0, [], [])
    try:
        options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != 0:
            log = bytearray(_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            raise RuntimeError(f"NVRTC failed with {status!r}:\n{log[:-1].decode()}")
        cubin = bytearray(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return bytes(cubin)
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


@functools.cache
def _primary_context(ordinal: int) -> Any:
    _call(driver.cuInit, 0)
    return _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, ordinal))


@contextlib.contextmanager
def _on_device(ordinal: int) -> Iterator[None]:
    """Enter the context that CuPy and torch use. A new thread has none until it asks."""
    _call(driver.cuCtxPushCurrent, _primary_context(ordinal))
    try:
        yield
    finally:
        _call(driver.cuCtxPopCurrent)


@functools.cache
def _load(variant: Variant, ordinal: int) -> Any:
    device, names = _call(driver.cuDeviceGet, ordinal), driver.CUdevice_attribute
    major, minor = (
        _call(driver.cuDeviceGetAttribute, name, device)
        for name in (
            names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    module = _call(driver.cuModuleLoadData, compile_cubin(variant.source(), 10 * major + minor))
    return _call(driver.cuModuleGetFunction, module, b"solve")


def launch(variant: Variant, job: CudaJob, ordinal: int, stream: int) -> None:
    """Queue a job on a stream of a device, without waiting for it."""
    grid, block = (variant.blocks(job.count), 1, 1), (WARP, 1, 1)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(job))
    with _on_device(ordinal):
        function, queue = _load(variant, ordinal), driver.CUstream(stream)
        _call(
            driver.cuLaunchKernel, function, *grid, *block, 0, queue, ctypes.addressof(arguments), 0
        )
