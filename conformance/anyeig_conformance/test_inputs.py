"""What may be passed: dtypes, layouts, batch axes. What comes back, and that it repeats."""

import numpy as np
import pytest

import anyeig
from anyeig_conformance import checks, families, references, routes, targets

SMALL = np.array([[1, 1, 0], [1, 0, 1], [0, 1, 1]])


@pytest.mark.parametrize("kind", ["int8", "uint8", "int64", "bool"])
def test_integers_become_the_default_float(target, kind):
    w, v = target.call(anyeig.eigh, SMALL.astype(kind))
    default = target.numpy(target.xp.asarray(0.0, device=target.device)).dtype
    checks.check_eigenpairs(SMALL.astype(default), w, v)


@pytest.mark.sample
def test_large_integers_are_not_rounded_before_the_solve(target):
    a, eye = 2**24 + np.eye(2, dtype=int), np.eye(2, dtype="f4")
    values, turn = np.array([1, 2**25 + 1]), np.array([[1, 1], [-1, 1]]) / 2**0.5
    default = target.numpy(target.xp.asarray(0.0, device=target.device)).dtype
    cases = [
        (anyeig.eigvalsh, values),
        (lambda a: anyeig.eighb(a).eigenvalues, values),
        (lambda a: anyeig.eigh_jvp(a, a)[1][0], values),
        (lambda a: anyeig.eigh_vjp(a)[1]([1.0, 1.0])[0] + 1, eye + 1),
        (anyeig.logm, references.recompose(turn, np.log(values))),
        (lambda a: anyeig.density_matrix(a, n_electrons=2).band_energy, np.array(2)),
    ]
    if target.name != "jax":  # which has no float64 without x64, and no route through NumPy here
        cases.append((lambda a: anyeig.partial_eigh(a, 2).eigenvalues, values))
    for function, expected in cases:
        found = target.call(function, a)
        assert found.dtype == default
        checks.close(found, expected, 1e-6, scale=expected)
    # Beside float32, the results are float32 in every library.
    for found, expected in (
        (target.call(anyeig.eigvalsh, a, eye), values),
        (target.call(anyeig.eigvalsh, eye, a), 1 / values[::-1]),
    ):
        assert found.dtype == np.float32
        checks.close(found, expected, 1e-6, scale=expected)
    found = target.call(lambda a: anyeig.eigvalsh(a, anyeig.factorize(a)), a)
    checks.close(found, [1, 1], 1e-6)


def test_a_list_follows_the_array_beside_it(target, dtype):
    a, b = SMALL.astype(dtype), [[2, 0, 0], [0, 2.5, 0], [0, 0, 3]]
    checks.check_eigenpairs(a, *target.call(anyeig.eigh, a, b), np.array(b))
    assert anyeig.eigvalsh(b).dtype == np.float64


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_half_precision_is_solved_in_float32(target, kind):
    half = getattr(target.xp, kind, None)
    if half is None:
        pytest.skip(f"no {kind}")
    a = SMALL.astype(np.float32)
    w, v = target.call(anyeig.eigh, target.xp.astype(target.array(a), half))
    checks.check_eigenpairs(a, w, v)


@pytest.mark.parametrize(("first", "second"), [("f4", "f8"), ("f8", "c8"), ("c8", "f4")])
def test_mixed_dtypes_are_promoted(run, rng, first, second):
    a, b = families.hermitian(rng, (4,), first), families.metric(rng, (4,), second)
    checks.check_eigenpairs(a.astype(np.result_type(a, b)), *run(anyeig.eigh, a, b), b)


def layouts(target, a):
    xp = target.xp
    yield target.xp.matrix_transpose(target.array(np.swapaxes(a, -1, -2)))
    yield xp.flip(target.array(a[::-1, ::-1, ::-1]))
    yield target.array(np.repeat(np.repeat(a, 2, axis=0), 2, axis=-1))[::2, :, ::2]
    yield xp.conj(target.array(a.conj()))
    if target.name.startswith("torch"):
        yield target.array(a.conj()).conj()
    if target.name == "numpy":
        yield np.asfortranarray(a)
        yield a.astype(a.dtype.newbyteorder())
        yield np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape)


@pytest.mark.parametrize("count", [2, 300])
def test_layout_does_not_matter(target, dtype, rng, count):
    a, b = families.pencil(rng, np.tile([1, 2, 3, 4], (count, 1)), dtype)
    expected = target.call(anyeig.eigh, a, b)
    for pair in zip(layouts(target, a), layouts(target, b), strict=True):
        for found, right in zip(target.call(anyeig.eigh, *pair), expected, strict=True):
            checks.close(found, right)


@pytest.mark.parametrize("count", [2, 300])
def test_inputs_are_left_alone_and_results_repeat(target, dtype, rng, count):
    a, b = families.pencil(rng, rng.uniform(1, 2, (count, 5)), dtype)
    given = a + np.triu(a) * 1e-6, b, rng.random((count, 5)) < 0.8
    a, b, mask = map(target.array, given)

    def everything():
        results = [*anyeig.eigh(a), *anyeig.eigh(a, b, mask=mask), *anyeig.eighb(a, b, "lowd")]
        results += [anyeig.logm(a), *anyeig.density_matrix(a, b, n_electrons=3, kt=0.1)]
        return [target.numpy(x).copy() for x in results]

    first = everything()
    target.call(anyeig.eigh, 1e6 * families.hermitian(rng, (count, 5), dtype))
    for x, y in zip(
        [*first, *given], [*everything(), *map(target.numpy, (a, b, mask))], strict=True
    ):
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize(
    "batches",
    [
        ((2, 3), (), ()),
        ((), (3,), ()),
        ((), (), (4,)),
        ((2, 1), (3,), (2, 1, 1)),
        ((150,), (), ()),
        ((), (150,), ()),
        ((1,), (), (150,)),
        ((30, 1), (5,), (30, 5)),
        ((30, 5), (30, 1), (5,)),
    ],
    ids=str,
)
def test_batch_axes_broadcast(target, scheme, rng, batches):
    a, b = families.hermitian(rng, (*batches[0], 5)), families.metric(rng, (*batches[1], 5))
    mask = rng.random((*batches[2], 5)) < 0.8
    whole = np.broadcast_to(a, (*np.broadcast_shapes(*batches), 5, 5))
    checks.check_padded(whole, mask, *target.call(anyeig.eigh, a, b, mask=mask, scheme=scheme), b)
    whole = np.broadcast_to(a, np.broadcast_shapes(a.shape, b.shape))
    checks.check_eigenpairs(whole, *target.call(anyeig.eigh, a, b, scheme=scheme), b)


def test_the_result_is_a_named_tuple(target):
    result = anyeig.eigh(target.array(families.C))
    assert result._fields == ("eigenvalues", "eigenvectors")


def test_the_route_follows_from_shapes_alone(target):
    stack = np.zeros((routes.kernel_count(4), 4, 4))
    route = anyeig.explain(target.array(stack))
    assert route.reason in str(route)
    assert anyeig.explain(target.array(stack + np.nan)) == route
    assert anyeig.explain(target.array(stack[0]), target.array(stack)) == route
    routes.check_route(target, stack, kernel=True)
    routes.check_route(target, stack[0], kernel=False)


def test_mixed_libraries_are_a_type_error(target):
    other = targets.load("strict" if target.name == "numpy" else "numpy")
    a, b = target.array(families.C), other.array(np.eye(3))
    for operands in (a, b), (b, a):
        with pytest.raises(TypeError, match="among arrays"):
            anyeig.eigh(*operands)
    with pytest.raises(TypeError, match="mask"):
        anyeig.eigh(a, mask=other.array([True] * 3))


def test_mixed_devices_are_a_type_error(target):
    if target.name not in ("strict-device1", "torch-cuda"):
        pytest.skip("one device")
    with pytest.raises(TypeError, match="device"):
        anyeig.eigh(target.array(families.C), target.xp.asarray(np.eye(3), device=target.host))
