"""What the GPU routes need from torch. It has not run on a GPU."""

import torch

from anyeig.extend import Array
from anyeig_backends.cuda.gpu import Gpu
from anyeig_backends.generic import GenericBackend

# The cuSOLVER of CUDA 12.6 is reported to return complex64 vectors that are not orthonormal, with
# no error, and that of CUDA 12.8 not to (pytorch#192483).
_CUDA_VERSION = tuple(map(int, (torch.version.cuda or "0").split(".")))
_WIDEN_COMPLEX64 = _CUDA_VERSION < (12, 8)


class TorchGpu(Gpu):
    backend: GenericBackend
    # XsyevBatched is reported to fail above about 32,000 matrices and to work at 16,000
    # (mujocolab/mjlab#732).
    matrices_per_call = 16_000

    def takes(self, x: Array) -> bool:
        """Tell whether `x` is on a GPU, and watched by no trace or transform."""
        return x.is_cuda and self.backend.is_readable(x) and not self.backend.is_tracked(x)

    def routine(self, count: int, n: int) -> str:
        return "torch.linalg chooses one of cuSOLVER's routines"

    def library_eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        if _WIDEN_COMPLEX64 and a.dtype == torch.complex64 and len(a) > 1:
            w, v = self.backend.library_eigh(a.to(torch.complex128), vectors=vectors)
            return w.float(), None if v is None else v.to(a.dtype)
        return self.backend.library_eigh(a, vectors=vectors)

    def contiguous(self, x: Array) -> Array:
        return x.resolve_conj().resolve_neg().contiguous()

    def address(self, x: Array) -> int:
        return x.data_ptr()

    def queue(self, x: Array) -> tuple[int, int]:
        return x.device.index, torch.cuda.current_stream(x.device).cuda_stream
