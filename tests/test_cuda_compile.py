"""NVRTC accepts the CUDA kernel. Nothing here runs it."""

import re

import pytest

from anyeig_backends.cuda.kernel import LARGEST_ORDER, Variant
from anyeig_conformance import effort

pytest.importorskip("cuda.bindings")

from anyeig_backends.cuda import driver

LONG = pytest.mark.skipif(not effort.is_long(), reason="slow to compile: runs with ANYEIG_LONG=1")


@pytest.mark.parametrize(
    "variant",
    [
        Variant(1, is_double=False, is_complex=False),
        pytest.param(Variant(3, is_double=True, is_complex=False), marks=LONG),
        pytest.param(Variant(8, is_double=False, is_complex=True), marks=LONG),
        # This takes the most shared memory, and NVRTC refuses more than a block can have.
        Variant(LARGEST_ORDER, is_double=True, is_complex=True),
    ],
    ids=str,
)
def test_compiles_for_an_h100(variant):
    cubin = driver.compile_cubin(variant.source(), 90)
    assert cubin.startswith(b"\x7fELF")
    assert b".text.solve\0" in cubin


def test_a_compile_error_shows_its_place():
    source = Variant(2, is_double=True, is_complex=False).source() + "not C++"
    with pytest.raises(RuntimeError, match=re.escape("eigh.cu(")):
        driver.compile_cubin(source, 90)
