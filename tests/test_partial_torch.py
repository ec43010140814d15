"""Derivatives of `partial_eigh` on torch."""

import pytest

import anyeig
from anyeig import LinAlgError, Operator, partial_eigh

torch = pytest.importorskip("torch")


def with_spectrum(values, dtype=torch.float64, seed=0):
    values = torch.as_tensor(values, dtype=torch.float64)
    generator = torch.Generator().manual_seed(seed)
    q = torch.linalg.qr(torch.randn(len(values), len(values), dtype=dtype, generator=generator))[0]
    return (q * values) @ q.mH


def loss(w, v):
    """Depends on each value, and on the phase of each vector."""
    weights = torch.cos(torch.arange(v.numel(), dtype=w.dtype)).reshape(v.shape)
    return (w**2).sum() + (weights * (v + (1j * v if v.is_complex() else 0)).real).sum()


def assert_same_gradients(found, expected, inputs):
    for x, y in zip(*(torch.autograd.grad(z, inputs) for z in (found, expected)), strict=True):
        torch.testing.assert_close(x, y, rtol=0, atol=1e-7 * float(y.abs().max()))


SPECTRUM = [-7, -5, *torch.linspace(-2, 2, 46).tolist(), 4, 6]
KEPT = {"smallest": [0, 1, 2], "largest": [-3, -2, -1], "magnitude": [0, 1, -1]}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(
    ("method", "which"),
    [("auto", "magnitude"), ("krylov", "magnitude"), ("chebyshev", "smallest"), ("fpl", "largest")],
)
def test_gradient_equals_that_of_eigh(dtype, method, which):
    a = with_spectrum(SPECTRUM, dtype).requires_grad_()
    w, v = anyeig.eigh(a)
    found = loss(*partial_eigh(a, 3, which=which, method=method)[:2])
    assert_same_gradients(found, loss(w[KEPT[which]], v[:, KEPT[which]]), [a])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_generalised_gradient(dtype, scale):
    a = (scale * with_spectrum(SPECTRUM, dtype)).requires_grad_()
    b = (scale * with_spectrum(torch.linspace(1, 3, 50), dtype, seed=1)).requires_grad_()
    w, v = anyeig.eigh(a, b)
    found = partial_eigh(a, 3, b=b, method="krylov")
    root = scale**0.5
    assert_same_gradients(loss(found[0], root * found[1]), loss(w[-3:], root * v[:, -3:]), [a, b])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_both_modes_against_finite_differences(dtype):
    a = with_spectrum([-1, 0, 1, 3, 5], dtype).requires_grad_()
    b = with_spectrum([1, 1, 2, 2, 3], dtype, seed=1).requires_grad_()

    def solve(a, b):
        return partial_eigh(a, 2, b=b, method="krylov")[:2]

    assert torch.autograd.gradcheck(solve, (a, b), check_forward_ad=True, fast_mode=True)


def operator_loss(d, u, method="krylov"):
    operator = Operator(lambda x, d, u: d[:, None] * x + u @ (u.T @ x), 40, like=d, params=(d, u))
    return loss(*partial_eigh(operator, 2, method=method)[:2])


def dense_loss(d, u):
    w, v = anyeig.eigh(torch.diag(d) + u @ u.T)
    return loss(w[-2:], v[:, -2:])


@pytest.fixture
def params():
    u = torch.randn(40, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return torch.linspace(0, 5, 40, dtype=torch.float64), u


@pytest.mark.parametrize("method", ["auto", "krylov"])
def test_operator_params(params, method):
    params = [x.requires_grad_() for x in params]
    assert_same_gradients(operator_loss(*params, method), dense_loss(*params), params)


@pytest.mark.parametrize("transform", ["grad", "jacrev", "jacfwd"])
def test_function_transforms(params, transform):
    found = getattr(torch.func, transform)(operator_loss)(*params)
    torch.testing.assert_close(found, torch.func.grad(dense_loss)(*params), rtol=0, atol=1e-8)


def test_sigma_under_a_function_transform():
    def total(a, method):
        return loss(*partial_eigh(a, 2, sigma=0.5, method=method)[:2])

    found, expected = (
        torch.func.grad(total)(with_spectrum(SPECTRUM), x) for x in ("krylov", "dense")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-7)


def test_gradient_of_a_batch_with_one_singular_b():
    a = torch.tensor([[2.0, -1], [-1, 2]], dtype=torch.float64, requires_grad=True)
    b = torch.diag_embed(torch.tensor([[1.0, 0], [1, 1]], dtype=torch.float64))
    partial_eigh(a, 1, b=b, which="smallest").eigenvalues.sum().backward()
    torch.testing.assert_close(a.grad, torch.tensor([[1.5, 1], [1, 0.75]], dtype=torch.float64))


def test_vmap_takes_the_dense_route():
    a = torch.stack([with_spectrum(torch.linspace(0, top, 300)) for top in (1, 2)])
    w = torch.vmap(lambda x: partial_eigh(x, 1).eigenvalues)(a)
    torch.testing.assert_close(w, torch.tensor([[1.0], [2.0]], dtype=torch.float64))
    with pytest.raises(TypeError, match="must read values"):
        torch.vmap(lambda x: partial_eigh(x, 1, method="krylov").eigenvalues)(a)


@pytest.mark.parametrize("layout", ["to_sparse_coo", "to_sparse_csr"])
@pytest.mark.parametrize("method", ["dense", "chebyshev"])
@pytest.mark.filterwarnings("ignore:Sparse CS")
def test_sparse_gradient_keeps_the_pattern(layout, method):
    dense = with_spectrum(SPECTRUM).triu(-2).tril(2).requires_grad_()
    a = getattr(dense.detach(), layout)().requires_grad_()
    loss(*partial_eigh(a, 2, method=method)[:2]).backward()
    loss(*(x[..., -2:] for x in anyeig.eigh(dense))).backward()
    assert a.grad.layout == a.layout
    torch.testing.assert_close(a.grad.to_dense(), dense.grad.triu(-2).tril(2), rtol=0, atol=1e-7)


@pytest.mark.parametrize("method", ["dense", "krylov"])
def test_gradient_beside_a_penalty(method):
    a = with_spectrum(SPECTRUM).requires_grad_()
    stiff = a + torch.diag(1e20 * (torch.arange(50) >= 45).double())
    w, v, *_ = partial_eigh(stiff, 2, which="smallest", method=method)
    values, vectors = anyeig.eigh(a[:45, :45])
    assert_same_gradients(loss(w, v[:45]), loss(values[:2], vectors[:, :2]), [a])


def test_tie_among_the_wanted_pairs():
    a = with_spectrum([*torch.linspace(0, 1, 37).tolist(), 2, 2, 3]).requires_grad_()
    c = with_spectrum(torch.linspace(-1, 1, 40), seed=1)
    v, reference = partial_eigh(a, 3, method="krylov")[1], anyeig.eigh(a)[1][:, -3:]
    assert_same_gradients(torch.trace(v.T @ c @ v), torch.trace(reference.T @ c @ reference), [a])


def test_tie_with_a_pair_left_out_is_an_error():
    a = with_spectrum([*torch.linspace(0, 1, 38).tolist(), 2, 2]).requires_grad_()
    with pytest.raises(LinAlgError, match="Choose k so that a gap follows it"):
        loss(*partial_eigh(a, 1, method="krylov")[:2]).backward()


def test_second_derivative_is_refused_and_not_wrong():
    a = with_spectrum(SPECTRUM).requires_grad_()
    w = partial_eigh(a, 1, method="krylov").eigenvalues
    (gradient,) = torch.autograd.grad(w.sum(), a, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        gradient[0, 0].backward()


def test_graph_does_not_grow_with_the_iterations():
    def graph_size_and_products(tol):
        a = with_spectrum(torch.linspace(0, 1, 200)).requires_grad_()
        result = partial_eigh(a, 2, method="krylov", tol=tol)
        seen, frontier = set(), [result.eigenvectors.grad_fn]
        while frontier:
            seen.add(node := frontier.pop())
            frontier += [f for f, _ in node.next_functions if f is not None and f not in seen]
        return len(seen), result.n_matvecs

    loose, tight = graph_size_and_products(1e-2), graph_size_and_products(1e-12)
    assert tight[1] > 2 * loose[1]
    assert tight[0] == loose[0]


@pytest.mark.filterwarnings("ignore:Sparse CS")
def test_a_sparse_matrix_ignores_the_default_device():
    a = with_spectrum(SPECTRUM).to_sparse_coo()
    with torch.device("meta"):
        w = partial_eigh(a, 2, method="krylov").eigenvalues
    assert w.tolist() == pytest.approx([4, 6])


def test_autocast_and_half_precision():
    a = with_spectrum(SPECTRUM).float()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        w = partial_eigh(a, 2, method="krylov").eigenvalues
    torch.testing.assert_close(w, torch.tensor([4.0, 6.0]), rtol=1e-5, atol=0)
    half = a.bfloat16()
    w = partial_eigh(half, 2, method="krylov").eigenvalues
    torch.testing.assert_close(w, anyeig.eigvalsh(half)[-2:], rtol=1e-5, atol=0)
