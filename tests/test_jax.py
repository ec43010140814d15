"""JAX arrays: eager calls, jit and vmap, and which route each takes."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from jax_precision import enable_x64

import anyeig
from anyeig_conformance import checks, families, references

jax = pytest.importorskip("jax")
jnp, export = jax.numpy, pytest.importorskip("jax.export").export

C = np.array([[1.0, 2, 3], [2, -1, 1], [3, 1, 2]])
KERNEL_BATCH = 400


@pytest.fixture(autouse=True)
def x64():
    with enable_x64(True):
        yield


def definite(*shape, dtype=np.float64, seed=0):
    x = np.random.default_rng(seed).normal(size=(*shape, shape[-1]))
    return (x @ x.swapaxes(-1, -2) + np.eye(shape[-1])).astype(dtype)


def assert_same(found, expected, tolerance=1e-11):
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    for x, y in zip(found, expected, strict=True):
        assert isinstance(x, jax.Array)
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def everything(a, b, mask):
    return (
        anyeig.eigh(a, b, mask=mask),
        anyeig.eigvalsh(a, anyeig.factorize(b, scheme="lowd")),
        anyeig.eighb(a, b),
        [f(a) for f in (anyeig.sqrtm, anyeig.invsqrtm, anyeig.logm, anyeig.nearest_psd)],
        anyeig.powm(a, 1.5, mask=mask),
        anyeig.matrix_function(a, lambda w: 1 / (1 + w)),
        anyeig.projector(a, 2, b=b),
        anyeig.density_matrix(a, b, n_electrons=3, kt=0.5, mask=mask),
    )


def operands(dtype):
    mask = np.arange(4) != np.arange(5)[:, None]
    return definite(5, 4, dtype=dtype), definite(4, dtype=dtype, seed=1), mask


def test_eager_calls_compile_nothing_and_equal_numpy(caplog):
    given = operands(np.float64)
    arrays = [jax.device_put(x) for x in given]
    with jax.log_compiles():
        found = everything(*arrays)
        jax.jit(lambda: 0)()  # shows that the log is heard
    compilations = [line for line in caplog.messages if "Finished XLA compilation" in line]
    assert 1 <= len(compilations) <= 3  # with the sum and the quotient in the test's own function
    assert_same(found, everything(*given), 0)


def test_jit_without_x64_stays_in_single_precision():
    given = operands(np.float32)
    with enable_x64(False):
        assert_same(jax.jit(everything)(*given), everything(*given), 1e-4)
        assert_same(anyeig.eigvalsh(jnp.array([[2, 1], [1, 2]])), np.float32([1, 3]), 1e-6)


def test_a_users_function_gets_jax_arrays():
    found = anyeig.matrix_function(jnp.asarray(C), lambda w: w.at[0].set(0.0))
    assert_same(found, anyeig.matrix_function(C, lambda w: w * [0, 1, 1]))


def test_an_explicit_pullback_returns_jax_arrays():
    result, pullback = anyeig.eigh_vjp(jnp.asarray(C))
    assert_same(pullback(result.eigenvalues)[0], C)
    assert_same(jax.jit(pullback)(result.eigenvalues)[0], C)


def test_numpy_operands_are_refused():
    with pytest.raises(TypeError, match="numpy"):
        anyeig.eigh(jnp.asarray(C), np.eye(3))


@pytest.mark.parametrize(("count", "calls_back"), [(3, False), (KERNEL_BATCH, True)])
def test_a_failure_raises_eagerly_and_is_one_nan_under_a_trace(count, calls_back):
    pytest.importorskip("numba")
    a = definite(count, 3)
    a[1, 0, 0], a[2, 0, 1] = np.nan, 0.0
    with pytest.raises(anyeig.LinAlgError, match=r"a\[1\] is not finite"):
        anyeig.eigh(jnp.asarray(a))
    lowered = jax.jit(jax.vmap(anyeig.eigh)).lower(a)
    # XLA's own route calls back only in a branch, for a graded matrix.
    assert ("syevd" not in lowered.as_text()) == calls_back
    w, v = lowered.compile()(a)
    assert np.isnan(w).any(axis=-1).nonzero()[0].tolist() == [1, 2]
    assert_same((w, v), anyeig.eigh(a, on_error="nan"))


def test_jit_solves_for_no_vectors_that_it_does_not_need():
    pytest.importorskip("numba")
    lowered = jax.jit(anyeig.eigvalsh).lower(definite(KERNEL_BATCH, 3)).as_text()
    (line,) = [line for line in lowered.splitlines() if "callback" in line]
    assert f"{KERNEL_BATCH}x3x3" not in line.rpartition("->")[2]


def test_jit_solves_extreme_scales():
    scales = np.float32([1e38, 1e-36])[:, None]
    w = jax.jit(anyeig.eigvalsh)(scales[..., None] * np.float32([[2, 1], [1, 2]]))
    np.testing.assert_allclose(np.asarray(w) / scales, [[1, 3], [1, 3]], rtol=1e-6)


def test_a_metric_passes_through_jit_and_may_be_ill_conditioned():
    n = np.arange(10)
    a = 2 * np.eye(10) - np.eye(10, k=1) - np.eye(10, k=-1)
    metric = jax.jit(anyeig.factorize)(1 / (n[:, None] + n + 1))
    assert isinstance(metric, anyeig.Metric)
    assert float(jax.jit(anyeig.eigvalsh)(a, metric)[0]) == pytest.approx(0.0734609405069942, 1e-11)


def test_constants_can_be_solved_under_jit():
    a = jnp.asarray(C)
    found = jax.jit(lambda: anyeig.matrix_function(a, jnp.exp))()
    assert_same(found, anyeig.expm(C))


def run_script(script):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "JAX_PLATFORMS": "cpu"}
    # jaxlib's own eigh can deadlock if XLA has no more threads than devices.
    environment["PJRT_NPROC"] = "4"
    environment.pop("XLA_FLAGS", None)  # here XLA optimises as it does for a user
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, check=True, env=environment, timeout=300)  # a deadlock must fail


def test_devices_and_the_threads_of_a_callback():
    # Both need a fresh process: devices are fixed at the start, and threads are kept.
    pytest.importorskip("numba")
    run_script("""
        import jax, numpy as np, anyeig
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_enable_x64", True)
        x = np.random.default_rng(0).normal(size=(40_000, 3, 3))
        a = x + x.swapaxes(1, 2)

        # XLA flushes subnormal numbers. The kernel's threads must not learn that from it.
        tiny = np.tile(np.diag([1e-310, 2e-310, 3e-310]), (len(a), 1, 1))
        jax.jit(anyeig.eigvalsh)(a).block_until_ready()
        np.testing.assert_allclose(anyeig.eigvalsh(tiny), tiny.sum(-1), rtol=1e-9)

        second = jax.devices()[1]
        assert anyeig.eigvalsh(jax.device_put(a, second)).device == second

        mesh = Mesh(np.array(jax.devices()), ("batch",))
        sharded = jax.device_put(a, NamedSharding(mesh, P("batch")))
        np.testing.assert_allclose(anyeig.eigvalsh(sharded), anyeig.eigvalsh(a), atol=1e-12)

        squares = jax.shard_map(
            lambda a: anyeig.eigvalsh(a) ** 2, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")
        )
        gradient = jax.jit(jax.grad(lambda a: squares(a).sum()))(sharded)
        np.testing.assert_allclose(gradient, 2 * a, atol=1e-12)
    """)


# An exported program cannot call back. Without x64 it has no double precision to turn to either.
@pytest.mark.parametrize(("dtype", "is_exported"), [("f4", False), ("f8", False), ("f4", True)])
def test_graded_matrices_under_jit(dtype, is_exported):
    a = families.graded(np.random.default_rng(0), 5, dtype)
    expected = np.stack([references.definite_values(x) for x in a])
    with enable_x64(dtype == "f8"):
        solve = jax.jit(lambda a: tuple(anyeig.eigh(a)))
        w, v = (export(solve)(a).call if is_exported else solve)(a)
    checks.check_small_pairs(a, expected, np.asarray(w), np.asarray(v))


def test_large_integers_without_x64():
    with enable_x64(False):
        a = jnp.asarray([2**24 + np.eye(2, dtype=int), np.eye(2, dtype=int)])
        for b in None, jnp.eye(2):
            assert anyeig.eigvalsh(a, b).tolist() == [[1, 2**25], [1, 1]]
        np.testing.assert_equal(np.asarray(jax.jit(anyeig.eigvalsh)(a)), [[np.nan] * 2, [1, 1]])


def test_a_large_matrix_can_be_exported():
    a = jnp.asarray(np.diag(np.arange(64.0)) + 1)
    exported = export(jax.jit(anyeig.eigvalsh))(a)
    np.testing.assert_allclose(exported.call(a), np.linalg.eigvalsh(a), rtol=1e-4, atol=1e-4)
