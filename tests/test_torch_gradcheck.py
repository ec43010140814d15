"""torch's own checks of derivatives, at their default tolerances, and higher orders."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, datasets, families, references

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad, gradcheck, gradgradcheck  # noqa: E402

MASK = torch.tensor([True, False, True])


def leaves(*arrays):
    return tuple(torch.tensor(x, requires_grad=True) for x in arrays)


def check_two_orders(function, inputs):
    """Check every mode along random directions; the first order of real input, entry by entry."""
    modes = {"check_forward_ad": True, "check_batched_grad": True}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert gradcheck(function, inputs, fast_mode=inputs[0].is_complex(), **modes)
        assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


SOLVERS = {
    "chol": anyeig.eigh,
    "lowd": lambda a, b: anyeig.eigh(a, b, scheme="lowd", broadening="lorn"),
    "masked": lambda a, b: anyeig.eigh(a, b, mask=MASK, broadening=None),
    "values": anyeig.eigvalsh,
    "eighb": anyeig.eighb,
    "metric": lambda a, b: anyeig.eigh(a, anyeig.factorize(b)),
}
either_field = pytest.mark.parametrize("dtype", ["float64", "complex128"])


@either_field
@pytest.mark.parametrize("solve", SOLVERS.values(), ids=SOLVERS)
def test_generalised(solve, dtype):
    check_two_orders(solve, leaves(*families.smooth_pencil(np.random.default_rng(0), (3,), dtype)))


@either_field
@pytest.mark.parametrize("generalised", [False, True])
def test_every_entry_of_the_second_order(dtype, generalised):
    pair = families.pencil(np.random.default_rng(1), [-1, 1, 2], dtype)
    inputs = leaves(*pair[: 1 + generalised])
    assert gradcheck(anyeig.eigh, inputs)
    assert gradgradcheck(anyeig.eigh, inputs)


def test_a_b_that_is_broadcast():
    a, b = families.smooth_pencil(np.random.default_rng(0), (2, 2))
    check_two_orders(anyeig.eigh, leaves(a, b[0]))
    check_two_orders(anyeig.eigh, leaves(a[0], b))


FUNCTIONS = {
    "logm": anyeig.logm,
    "sqrtm": lambda a: anyeig.sqrtm(a, mask=MASK),
    "any": lambda a: anyeig.matrix_function(a, torch.tanh),
    "projector": lambda a: anyeig.projector(a, 2),
}


@either_field
@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_functions_at_a_tie(function, dtype):
    a = families.with_spectrum(np.random.default_rng(0), [1, 1, 2], dtype)
    check_two_orders(function, leaves(a))


def test_density_matrix_at_a_tie():
    def fields(h, s, electrons, kt):
        result = anyeig.density_matrix(h, s, n_electrons=electrons, kt=kt)
        return torch.cat([x.reshape(-1) for x in result[:5]])

    pair = families.pencil(np.random.default_rng(0), [0.5, 0.5])
    check_two_orders(fields, leaves(*pair, np.array(1.5), np.array(0.3)))


def top_eigenvalue(t):
    one = torch.ones_like(t)
    return anyeig.eigvalsh(torch.stack([one, t, t, -one]).reshape(2, 2))[1]


def by_backward(f):
    return lambda t: torch.autograd.grad(f(t), t, create_graph=True)[0]


@pytest.mark.parametrize(
    "orders",
    [
        [by_backward] * 3,
        [torch.func.jacfwd] * 3,
        [torch.func.jacfwd, torch.func.grad, torch.func.jacfwd],
        [torch.func.grad, torch.func.jacfwd, torch.func.grad],
    ],
    ids=["backward", "forward", "forward-reverse-forward", "reverse-forward-reverse"],
)
def test_a_third_derivative(orders):
    f = top_eigenvalue
    for differentiate in orders:
        f = differentiate(f)
    # The eigenvalue is √(1 + t²).
    checks.close(f(*leaves(np.array(0.5))).numpy(force=True), -3 * 0.5 / 1.25**2.5)


def test_a_third_derivative_of_a_matrix_function_is_refused():
    f = by_backward(by_backward(by_backward(lambda t: anyeig.logm(t.reshape(1, 1)).sum())))
    with pytest.raises(NotImplementedError, match="second order"):
        f(*leaves(np.array(2.0)))


def test_dual_tensors_get_the_rule_of_eigh_jvp():
    rng = np.random.default_rng(0)
    a, b = families.smooth_pencil(rng, (200, 3), complex)
    a_dot, b_dot = families.normal(rng, (2, 200, 3, 3), complex)
    with forward_ad.dual_level():
        duals = (forward_ad.make_dual(*map(torch.tensor, x)) for x in ((a, a_dot), (b, b_dot)))
        found = [forward_ad.unpack_dual(x).tangent for x in anyeig.eigh(*duals)]
    for x, expected in zip(found, anyeig.eigh_jvp(a, a_dot, b, b_dot)[1], strict=True):
        checks.close(x.numpy(), expected)


@pytest.mark.parametrize(("dtype", "limit"), [("float64", 1e-9), ("float32", 2e-3)])
@pytest.mark.parametrize("scheme", ["chol", "lowd"])
@pytest.mark.parametrize("name", ["CH4", "benzene", "SF6"])
@pytest.mark.parametrize("copies", [1, 16])
def test_the_occupied_projector(name, scheme, dtype, limit, copies):
    molecule = datasets.entries("chemistry/xtb.npz")[name]
    h, s, k = molecule["h"], molecule["s"], int(molecule["n_electrons"]) // 2
    c = families.hermitian(np.random.default_rng(0), h.shape[:1])
    inputs = leaves(*(np.tile(x, (copies, 1, 1)).astype(dtype) for x in (h, s)))
    occupied = anyeig.eighb(*inputs, scheme).eigenvectors[..., :k]
    (torch.tensor(c.astype(dtype)) * (occupied @ occupied.mT)).sum().backward()
    for x, exact in zip(inputs, references.projector_gradients(h, s, k, c), strict=True):
        checks.close(
            x.grad.numpy(),
            np.broadcast_to(exact, x.shape),
            limit,
            name=f"torch projector gradient, {dtype}",
        )


def test_the_warning_at_a_tie_comes_from_the_backward_pass():
    (a,) = leaves(4 * np.eye(3))
    w, v = anyeig.eigh(a, factor=1e-12)
    loss = (torch.tensor(families.C) * ((v * w.sqrt()) @ v.mT)).sum()
    with pytest.warns(anyeig.TiedEigenvaluesWarning, match="matrix_function") as caught:
        loss.backward()
    assert len(caught) == 1
    assert a.grad.isfinite().all()


@pytest.mark.parametrize("options", [{}, {"broadening": "split", "factor": 1e-9}])
def test_values_move_only_while_a_derivative_is_recorded(options):
    def gaps(a):
        return anyeig.eigh(a, **options).eigenvalues.diff()

    (a,) = leaves(np.eye(3))
    assert gaps(a).min() > 0
    with torch.no_grad():
        assert not gaps(a).any()
    assert not torch.vmap(gaps)(a.detach()[None]).any()
    assert not torch.compile(gaps, fullgraph=True, backend="aot_eager")(a.detach()).any()


def test_jvp_by_two_backward_passes():
    def lowest(a):
        v = anyeig.eigh(a).eigenvectors[:, :1]
        return v @ v.mT

    a, direction = torch.diag(torch.tensor([1, 1.005, 5])), torch.zeros(3, 3)
    direction[0, 1] = direction[1, 0] = 1
    found = torch.autograd.functional.jvp(lowest, a, direction)[1]
    checks.close(found.numpy(), -200 * direction.numpy(), 1e-4)
    curvature = torch.autograd.functional.hessian(
        lambda t: (lowest(a + t * direction) - lowest(a)).square().sum(), torch.tensor(0.0)
    )
    checks.close(curvature.numpy(), 1.6e5, 1e-3)


def test_inference_mode_and_results_that_are_changed_in_place():
    (a,) = leaves(families.C)
    with torch.inference_mode():
        expected = anyeig.eigvalsh(a * 1)
    w = anyeig.eigh(a).eigenvalues
    w += 1
    torch.testing.assert_close(w.detach(), expected + 1)
