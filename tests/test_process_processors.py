"""The kernels as they are built for processors other than this one.

The AVX2 build is run. The NEON build is run as generic x86 code, and its LLVM IR is then compiled
for AArch64, but that machine code is not run. The quick effort builds one kernel for AVX2, and
the long one every dtype and kernel for both.
"""

import platform
import re

import numpy as np
import pytest
from processes import SHAPES, in_new_process, pencil, solve_and_check

import anyeig
from anyeig_conformance import checks, effort, families

llvm = pytest.importorskip("llvmlite.binding")
if platform.machine() != "x86_64":
    pytest.skip("the host must be x86-64", allow_module_level=True)

AARCH64 = "aarch64-unknown-linux-gnu"


DTYPES = ["float32", "float64", "complex64", "complex128"] if effort.is_long() else ["float64"]


def check_solves(dtype):
    from anyeig_backends.cpu.kernels.solve import solve_groups

    count, n = SHAPES["kernel"]
    a, b = families.lapack_generalised(n, np.dtype(dtype), count)
    solve_and_check(a, b)
    a, b = pencil((count, n), dtype=dtype)
    mask = np.arange(n) < np.arange(count)[:, None] % (n + 1)
    checks.check_padded(a, mask, *anyeig.eigh(a, b, mask=mask), b)
    return [solve_groups]


def check_one_matrix(dtype):
    from anyeig_backends.cpu.kernels.single.driver import solve_members

    solve_and_check(*pencil((1, 230), dtype=dtype))
    return [solve_members]


def check_derivatives(dtype):
    from anyeig_backends.cpu.kernels import derivatives

    rng = np.random.default_rng(0)
    a, b = families.smooth_pencil(rng, SHAPES["kernel"], dtype)
    cotangents = a[..., 0].real, b
    in_batch = anyeig.eigh_vjp(a, b)[1](*cotangents)
    alone = anyeig.eigh_vjp(a[-1], b[-1])[1](*(x[-1] for x in cotangents))
    for found, expected in zip(in_batch, alone, strict=True):
        checks.close(found[-1], expected)
    root, pullback = anyeig.matrix_function_vjp(b, anyeig.sqrtm)
    checks.close(root @ root, b)
    checks.close(pullback(root @ a + a @ root), a)
    return [derivatives.pull_back_groups, derivatives.assemble_groups, derivatives.gradients_groups]


def checked_kernels(dtype):
    kernels = check_solves(dtype)
    if effort.is_long():
        kernels += check_derivatives(dtype) + check_one_matrix(dtype)
    assert all(kernel.signatures for kernel in kernels), "a kernel was not reached"
    return kernels


def build_for_avx2(dtype):
    for kernel in checked_kernels(dtype):
        for assembly in kernel.inspect_asm().values():
            assert re.search(r"vfmadd\d+p[sd].*%ymm", assembly)
            assert "%zmm" not in assembly


@pytest.mark.parametrize("dtype", DTYPES)
def test_avx2(tmp_path, dtype):
    if not llvm.get_host_cpu_features().get("avx2"):
        pytest.skip("this processor lacks AVX2")
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    in_new_process(build_for_avx2, dtype, NUMBA_CACHE_DIR=tmp_path, **target)


def build_for_neon(dtype):
    from anyeig_backends.cpu.kernels import simd

    simd._TRIPLE = AARCH64
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(AARCH64).create_target_machine(features="+neon")
    for kernel in checked_kernels(dtype):
        for code in kernel.inspect_llvm().values():
            assert "llvm.x86" not in code
            module = llvm.parse_assembly(code)
            module.triple, module.data_layout = AARCH64, str(machine.target_data)
            assert re.search(r"fmla\s+v\d+\.(2d|4s)", machine.emit_assembly(module))


@pytest.mark.skipif(not effort.is_long(), reason="slow to compile: runs with ANYEIG_LONG=1")
@pytest.mark.parametrize("dtype", DTYPES)
def test_neon(tmp_path, dtype):
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    in_new_process(build_for_neon, dtype, NUMBA_CACHE_DIR=tmp_path, **target)
