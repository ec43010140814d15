"""The Python side of `eigh.cu`: its variants, their source and their argument."""

import ctypes
import re
from importlib import resources
from typing import NamedTuple

import numpy as np

from anyeig.extend import Limits, Status, grading, phase

WARP = 32
LARGEST_ORDER = 32  # in complex128, a warp's two matrices then take 37 of its 48 KiB


class CudaJob(ctypes.Structure):
    """The kernel's argument, which `eigh.cu` explains."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("a", "b", "basis", "mask")),
        *((name, ctypes.c_void_p) for name in ("factors", "w", "v", "status")),
        *((f"{name}_step", ctypes.c_longlong) for name in ("a", "b", "basis", "mask")),
        ("count", ctypes.c_longlong),
        *((name, ctypes.c_bool) for name in ("checks_symmetry", "triangular", "keeps_inexact")),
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

    def teams(self, count: int) -> int:
        """Count the teams in those blocks."""
        return self.blocks(count) * (WARP // self.team_size)

    def source(self) -> str:
        """Return the whole program, as CUDA C++17."""
        body = resources.files("anyeig_backends.cuda").joinpath("eigh.cu").read_text("ascii")
        precision = np.finfo(np.float64 if self.is_double else np.float32)
        limits = Limits.of(float(precision.eps), self.n)
        definitions = {
            "REAL": "double" if self.is_double else "float",
            "IS_COMPLEX": int(self.is_complex),
            "ORDER": self.n,
            "TEAM_SIZE": self.team_size,
            "EPSILON": float(precision.eps),
            "SMALLEST_NORMAL": float(precision.smallest_normal),
            "TIE_RATIO": phase.TIE_RATIO,
            "ZERO_IN_EPS": grading.ZERO,
            **{f"LIMIT_{name.upper()}": value for name, value in limits._asdict().items()},
            **{f"STATUS_{x}": int(getattr(Status, x)) for x in re.findall(r"STATUS_(\w+)", body)},
        }
        header = "".join(f"#define {name} {value}\n" for name, value in definitions.items())
        return f'{header}#line 1 "eigh.cu"\n{body}'
