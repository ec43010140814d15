"""Around the CUDA kernel, no operator would wait for a device. They run here on CPU tensors."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, families

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from anyeig_backends import torch as adapter  # noqa: E402

# These read values, or make a tensor from the host's memory.
WAITING = {"_local_scalar_dense", "equal", "is_nonzero", "lift_fresh", "masked_select", "nonzero"}


class Waits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        if name in WAITING or any(i is not None and i.dtype == torch.bool for i in indices):
            self.seen.append(name)
        return operator(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _gpu_route(monkeypatch):
    monkeypatch.setattr(adapter.TorchBackend, "is_on_host", lambda self, x: False)
    monkeypatch.setattr(adapter.steps, "_is_transformed", lambda: True)  # they are for the CPU
    monkeypatch.setattr(adapter.TorchGpu, "takes", lambda self, x: True)
    monkeypatch.setattr(adapter.TorchBackend, "route", lambda *_: ("cuda", ""))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("scheme", ["chol", "lowd"])
@pytest.mark.parametrize("b_shape", [None, (4,), (3, 4)], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_a_solve_and_its_gradient_do_not_wait(dtype, scheme, b_shape, padded):
    rng = np.random.default_rng(0)
    a = torch.tensor(families.hermitian(rng, (3, 4), dtype), requires_grad=True)
    b = b_shape and torch.tensor(families.metric(rng, b_shape, dtype), requires_grad=True)
    mask = torch.arange(4) != 1 if padded else None
    with Waits() as waits:
        w, v = anyeig.eigh(a, b, mask=mask, scheme=scheme, on_error="nan")
        (w.sum() + v.real.sum()).backward()
    assert not waits.seen
    assert a.grad.isfinite().all()


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("kt", [0.0, 0.1])
def test_the_screened_routes_take_tensors(dtype, kt):
    rng = np.random.default_rng(0)
    h, s = families.separated(rng, (3, 6), dtype), families.metric(rng, (3, 6), dtype)
    h[1] *= 1e12  # it is solved again
    mask, options = np.arange(6) != 1, {"n_electrons": 4, "kt": kt}
    *tensors, rows = map(torch.tensor, (h, s, mask))
    for function, more in (anyeig.eigh, {}), (anyeig.density_matrix, options):
        found, expected = function(*tensors, mask=rows, **more), function(h, s, mask=mask, **more)
        for x, y in zip(found, expected, strict=True):
            for i in range(3):
                checks.close(x[i].numpy(), y[i], 1e3 * checks.epsilon(y))


def test_raising_reads_only_the_status():
    """Once to find graded matrices, and once to find failures, when no work is left to wait for."""
    with Waits() as waits:
        anyeig.eigh(torch.eye(3))
    assert len(waits.seen) == 2
