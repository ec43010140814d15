"""torch.compile(fullgraph=True): the same values and the same derivatives as eager code."""

import shutil

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, effort, families

torch = pytest.importorskip("torch")
C = torch.tensor(families.C)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def top_vector_loss(a):
    top = anyeig.eigh(a).eigenvectors[:, 2]
    return top @ C @ top


def tie():
    """Return diag(2, 2, 5), and the gradient of `top_vector_loss` there."""
    gradient = np.zeros((3, 3))
    gradient[:2, 2] = gradient[2, :2] = families.C[:2, 2] / 3
    return torch.tensor(np.diag([2.0, 2, 5])), gradient


CALLS = {
    "eighb": lambda a, b: anyeig.eighb(a, b).eigenvectors,
    "logm": lambda a, b: anyeig.logm(b) + a,
    "density": lambda a, b: anyeig.density_matrix(a, b, n_electrons=3, kt=0.3).density,
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_values_and_gradients(call):
    if call is CALLS["density"] and not effort.is_long():
        pytest.skip("slow to compile: runs with ANYEIG_LONG=1")
    results = []
    for function in call, compiled(call):
        pair = families.smooth_pencil(np.random.default_rng(0), (200, 3))
        a, b = (torch.tensor(x, requires_grad=True) for x in pair)
        x = function(a, b)
        (C * x).sum().backward()
        results.append([y.numpy(force=True) for y in (x, a.grad, b.grad)])
    for expected, found in zip(*results, strict=True):
        checks.close(found, expected, 1e-12)


def test_weights_make_one_graph():
    def call(h):
        return anyeig.density_matrix(h, n_electrons=3, weights=0.25).density

    h = torch.tensor(families.hermitian(np.random.default_rng(0), (4, 3)))
    torch.testing.assert_close(torch.compile(call, fullgraph=True, backend="eager")(h), call(h))


def test_vmap_at_a_tie():
    a, expected = tie()
    a = torch.stack([a, a]).requires_grad_()
    compiled(torch.vmap(top_vector_loss))(a).sum().backward()
    checks.close(a.grad.numpy(), [expected, expected], checks.TIE_STEP)


def test_func_grad_keeps_the_rule():
    a, expected = tie()
    checks.close(compiled(torch.func.grad(top_vector_loss))(a).numpy(), expected, checks.TIE_STEP)


def test_a_bad_matrix_gets_nan_at_any_batch_size():
    solve = compiled(anyeig.eigvalsh, dynamic=True)
    for count in 2, 5:
        a = np.tile(families.C, (count, 1, 1))
        a[0, 0, 1] = 9
        w = solve(torch.tensor(a)).numpy()
        assert np.isnan(w[0]).all()
        checks.close(w[1:], np.linalg.eigvalsh(a[1:]))


def test_cuda_graphs_leave_out_the_operator():
    anyeig.eigvalsh(torch.eye(2, device="meta"))  # defines it
    assert torch.Tag.cudagraph_unsafe in torch.ops.anyeig.forward.default.tags


def test_autocast_lowers_nothing():
    a = C.float() @ C.float()
    with torch.autocast("cpu", torch.bfloat16):
        root, square = compiled(lambda a: (anyeig.sqrtm(a), a @ a), "eager")(a)
    assert square.dtype == torch.bfloat16
    torch.testing.assert_close(root @ root, a)


@pytest.mark.skipif(not effort.is_long(), reason="slow to compile: runs with ANYEIG_LONG=1")
@pytest.mark.skipif(shutil.which("g++") is None, reason="inductor needs a C++ compiler")
def test_inductor():
    a, _ = tie()
    a.requires_grad_()
    compiled(lambda a: anyeig.eigvalsh(a).square().sum(), "inductor")(a).backward()
    checks.close(a.grad.numpy(), 2 * a.numpy(force=True), checks.TIE_STEP)


def test_the_first_run_of_a_complex_graph():
    a = torch.tensor(families.hermitian(np.random.default_rng(0), (2, 4), complex))
    checks.close(compiled(lambda a: anyeig.expm(a))(a).numpy(), anyeig.expm(a).numpy())
