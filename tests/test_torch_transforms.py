"""vmap, jacrev, jacfwd and their nestings, and autocast."""

import functools

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, families

torch = pytest.importorskip("torch")
from torch.func import grad, jacfwd, jacrev, vmap  # noqa: E402

MASK = torch.tensor([True, False, True])


def flat(*arrays):
    return torch.cat([x.reshape(-1) for x in arrays])


CALLS = {
    "eigh": lambda a, b: flat(*anyeig.eigh(a, b)),
    "masked": lambda a, b: flat(*anyeig.eigh(a, b, mask=MASK, scheme="lowd", broadening="lorn")),
    "eighb": lambda a, b: flat(*anyeig.eighb(a, b, sort_out=False, aux=False)),
    "metric": lambda a, b: anyeig.eigvalsh(a, anyeig.factorize(b)),
    "rcond": lambda a, b: flat(*anyeig.eigh(a, anyeig.factorize(b, rcond=1e-5))),
    "massless": lambda a, b: flat(
        *anyeig.eigh(a, anyeig.factorize(b * MASK * MASK[:, None], rcond=1e-5))
    ),
    "functions": lambda a, b: flat(anyeig.matrix_function(a, torch.sin), anyeig.invsqrtm(b)),
    "projector": lambda a, b: flat(anyeig.projector(a, 1, b=b)),
    "density": lambda a, b: flat(*anyeig.density_matrix(a, b, n_electrons=3, kt=0.3)),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def pencil(*batch, dtype="float64"):
    return map(torch.tensor, families.smooth_pencil(np.random.default_rng(0), (*batch, 3), dtype))


def close(found, expected, limit=1e-11):
    checks.close(found.numpy(force=True), expected.numpy(force=True), limit)


@every_call
def test_vmap_equals_a_loop(call):
    a, b = pencil(2, 2, dtype="complex128")
    loop = torch.stack([torch.stack([call(x, y) for x in a[0]]) for y in b[0]])
    close(vmap(call, (2, 0))(a[0].movedim(0, 2), b[0]), loop.diagonal().T)
    close(vmap(vmap(call, (0, None)), (None, 0))(a[0], b[0]), loop)


def test_vmap_over_masks_and_parameters():
    a, b = pencil()
    masks, numbers = torch.stack([MASK, ~MASK]), torch.tensor([0.5, 1.0], dtype=a.dtype)

    def call(mask, x):
        density = anyeig.density_matrix(a, b, n_electrons=x, kt=x - 0.5, mask=mask)
        return flat(*anyeig.eigh(a, b, mask=mask, factor=x), anyeig.powm(b, x), *density)

    close(vmap(call)(masks, numbers), torch.stack([*map(call, masks, numbers)]))


@every_call
def test_under_vmap_only_the_matrix_at_fault_gets_nan(call):
    a, b = pencil(3)
    a[0, 0, 2], b[1] = 5, -b[1]
    found = vmap(call)(a, b)
    assert found[:2].isnan().any(dim=-1).all()
    close(found[2], call(a[2], b[2]))


def along_two_directions(call):
    """Return a map from two numbers to two numbers, so that its Jacobians are small."""
    (a, a_dot), (b, b_dot) = pencil(2)

    def function(t):
        x = call(a + t[0] * a_dot.flip(0, 1), b + t[1] * b_dot.flip(0, 1))
        return torch.stack([(x * torch.arange(len(x))).sum(), x.square().sum()])

    return function, torch.zeros(2, dtype=a.dtype)


@every_call
def test_jacobians_and_their_nestings(call):
    function, t = along_two_directions(call)
    jacobian = torch.autograd.functional.jacobian
    first = jacobian(function, t)
    close(jacrev(function)(t), first)
    close(jacfwd(function)(t), first)
    close(jacobian(function, t, vectorize=True), first)
    step = 1e-5
    second = torch.stack(
        [
            (jacobian(function, t + x) - jacobian(function, t - x)) / (2 * step)
            for x in step * torch.eye(2, dtype=t.dtype)
        ],
        dim=-1,
    )
    for outer in jacrev, jacfwd:
        for inner in jacrev, jacfwd:
            close(outer(inner(function))(t), second, 1e-7)


@every_call
def test_vmap_inside_and_outside_a_gradient(call):
    a, b = pencil(2)

    def loss(a, b):
        return call(a, b).sin().sum()

    expected = [x.requires_grad_() for x in (a.clone(), b.clone())]
    sum(map(loss, *expected)).backward()
    inside = grad(lambda a, b: vmap(loss)(a, b).sum(), (0, 1))(a, b)
    for found in inside, vmap(grad(loss, (0, 1)))(a, b), vmap(jacfwd(loss, (0, 1)))(a, b):
        for x, leaf in zip(found, expected, strict=True):
            close(x, leaf.grad)


@every_call
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_lowers_nothing(call, backward_inside):
    results = []
    for enabled in False, True:
        a, b = (x.requires_grad_() for x in pencil(dtype="float32"))
        with torch.autocast("cpu", torch.bfloat16, enabled):
            x = call(a, b)
        with torch.autocast("cpu", torch.bfloat16, enabled and backward_inside):
            x.sin().sum().backward()
        results.append(flat(x, a.grad, b.grad))
        assert x.dtype == torch.float32
    close(results[1], results[0], 1e-6)


@pytest.mark.parametrize("devices", [["mps"], ["xpu"], ["cpu", "cuda"]])
def test_autocast_is_off_for_every_device(devices, request):
    for device in devices:  # the context manager refuses a device that is absent
        torch.set_autocast_enabled(device, True)
        request.addfinalizer(functools.partial(torch.set_autocast_enabled, device, False))
    seen = []

    def f(w):
        seen.extend(map(torch.is_autocast_enabled, devices))
        return w

    anyeig.matrix_function(torch.eye(2), f)
    assert set(seen) == {False}
    assert all(map(torch.is_autocast_enabled, devices))
