"""A call leaves nothing behind: no memory, and no state that changes a later result."""

import gc
import hashlib
import sys
import weakref

import numpy as np
import pytest
from processes import SHAPES, bits, in_new_process, problem

import anyeig
from anyeig_conformance import effort
from anyeig_conformance.routes import kernel_count

pytest.importorskip("numba")
CALLS = 10**4 if effort.is_long() else 4000


def digests(jobs):
    return {
        job: hashlib.sha256(b"".join(bits(anyeig.eigh(*problem(job))))).hexdigest() for job in jobs
    }


def print_digests():
    print(sorted(digests(["small", "single", "kernel"]).items()))


def test_results_have_the_same_bits_whatever_was_called_before(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    for job in SHAPES:
        a, b = problem(job, seed=1)
        anyeig.eigh(a * np.nan, b, on_error="nan")  # NaN in the memory that will be reused
        anyeig.eigh(a * 1e-300, b, mask=np.arange(a.shape[-1]) != 1)
    assert f"{sorted(digests(SHAPES).items())}\n" == in_new_process(print_digests)


def test_the_kernel_leaves_subnormal_arithmetic_on(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    anyeig.eigh(*problem("kernel"))
    assert (np.float64(sys.float_info.min) / 2).tobytes() != bytes(8)


def live_blocks():
    gc.collect()
    return sys.getallocatedblocks()


@pytest.mark.parametrize("job", ["kernel", "small"])
def test_memory_does_not_grow(monkeypatch, job):
    """Every array holds a Python object, and kernels cannot allocate: count Python's blocks."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    a, b = (x[: kernel_count(20), :17, :17].copy() for x in problem(job))
    assert (anyeig.explain(a).route == "kernel") == (job == "kernel")
    for _ in range(200):  # fills the caches
        anyeig.eigh(a, b)
    before = live_blocks()
    for _ in range(CALLS):
        anyeig.eigh(a, b)
    assert live_blocks() - before < CALLS / 20


def test_a_graph_is_freed_without_the_garbage_collector(request):
    torch = pytest.importorskip("torch")
    a, b = (torch.tensor(x, requires_grad=True) for x in problem("small"))
    gc.disable()
    request.addfinalizer(gc.enable)
    for runs_backward in True, False:
        w, v = anyeig.eigh(a, b)
        if runs_backward:
            (w.sum() + v.sum()).backward()
        references = [weakref.ref(w), weakref.ref(v)]
        del w, v
        assert [reference() for reference in references] == [None, None]
