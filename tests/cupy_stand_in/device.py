"""One imaginary device, whose memory is the host's and whose work is done at once."""

import ctypes

import numpy as np

from cupy_stand_in import tally

_MEMORY = 16 * 2**30


class Device:
    id, mem_info = 0, (_MEMORY, _MEMORY)
    cusolver_handle = cublas_handle = 0

    def __init__(self, device=None):
        if getattr(device, "id", device) not in (None, 0):
            raise ValueError(f"there is no device {device!r}")

    def __eq__(self, other):
        return isinstance(other, Device)

    def __hash__(self):
        return 0

    def __repr__(self):
        return "<CUDA Device 0>"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def synchronize(self):
        tally.read("synchronize")


class Stream(Device):
    ptr = 0


class Pointer:
    def __init__(self, values):
        self.ptr = values.ctypes.data

    def memset_async(self, value, size):
        tally.launch("memset")
        ctypes.memset(self.ptr, value, size)

    def copy_from_async(self, source, size):
        tally.launch("memcpy")
        ctypes.memmove(self.ptr, source.ptr, size)


def at_address(address, dtype, *shape):
    """View memory in C order."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(int(address)), dtype).reshape(shape)


CUDA = {"Device": Device, "get_current_stream": Stream, "is_available": lambda: True}
REPLACEMENTS = {
    "cupy.cuda": CUDA,
    "cupy.cuda.device": {
        "Device": Device,
        **dict.fromkeys(["get_device_id", "get_cublas_handle", "get_cusolver_handle"], lambda: 0),
    },
    "cupy_backends.cuda.api.runtime": {
        "getDevice": lambda: 0,
        "setDevice": Device,
        "getDeviceCount": lambda: 1,
    },
}
