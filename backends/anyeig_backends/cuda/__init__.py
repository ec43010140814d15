"""Routes for arrays on an NVIDIA GPU, shared by CuPy and torch. See docs/gpu.md."""

from anyeig_backends.cuda.gpu import Gpu, use_kernel

__all__ = ["Gpu", "use_kernel"]
