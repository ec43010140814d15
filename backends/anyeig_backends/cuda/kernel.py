"""The Python side of `eigh.cu`: its variants, their source and their argument."""

import ctypes
from importlib import resources
from typing import NamedTuple

import numpy as np

from anyeig._base import errors
from anyeig._dense.grading import grading_limit, spread_limit
from anyeig._dense.phase import TIE_RATIO
from anyeig._dense.symmetry import GRADCHECK_STEP, rounding_noise

WARP = 32
LARGEST_ORDER = 32  # in complex128, a warp's two matrices then take 37 of its 48 KiB

_STATUSES = (
    "OK",
    "ILL_CONDITIONED",
    "OVERFLOW",
    "NO_CONVERGENCE",
    "A_NOT_HERMITIAN",
    "A_NOT_FINITE",
)


class Job(ctypes.Structure):
    """The kernel's argument. The arrays are contiguous, and `v` may be null."""

    _fields_ = (
        ("a", ctypes.c_void_p),
        ("w", ctypes.c_void_p),
        ("v", ctypes.c_void_p),
        ("status", ctypes.c_void_p),
        ("count", ctypes.c_longlong),
        ("tolerance", ctypes.c_double),
    )


class Variant(NamedTuple):
    """What the kernel is compiled for."""

    n: int
    is_double: bool
    is_complex: bool

    @property
    def team_size(self) -> int:
        """The threads for one matrix: the least power of two that leaves each two rows at most.

        Smaller teams idle less during the serial part of QL, but fewer of their warps fit in
        shared memory. Two rows is an estimate of the balance, not a measurement.
        """
        return 1 << ((self.n - 1) // 2).bit_length()

    def blocks(self, count: int) -> int:
        """Count the blocks, of one warp each, that solve `count` matrices."""
        return -(-count // (WARP // self.team_size))

    def source(self) -> str:
        """Return the whole program, as CUDA C++17."""
        limits = np.finfo(np.float64 if self.is_double else np.float32)
        eps = float(limits.eps)
        definitions = {
            "REAL": "double" if self.is_double else "float",
            "IS_COMPLEX": int(self.is_complex),
            "ORDER": self.n,
            "TEAM_SIZE": self.team_size,
            "EPSILON": eps,
            "SMALLEST_NORMAL": float(limits.smallest_normal),
            "NOISE": rounding_noise(float(limits.eps)),
            "GRADCHECK_STEP": GRADCHECK_STEP,
            "GRADING_LIMIT": grading_limit(eps),
            "SPREAD_LIMIT": spread_limit(eps, eps),
            "TIE_RATIO": TIE_RATIO,
            **{f"STATUS_{name}": getattr(errors.Status, name) for name in _STATUSES},
        }
        header = "".join(f"#define {name} {value}\n" for name, value in definitions.items())
        body = resources.files("anyeig_backends.cuda").joinpath("eigh.cu").read_text("ascii")
        return f'{header}#line 1 "eigh.cu"\n{body}'
