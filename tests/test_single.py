"""The kernel for one matrix: hard spectra at every shape of its tree, and its threads."""

import io
import sys
import threading

import numpy as np
import pytest
from processes import bits, pencil

import anyeig
from anyeig_backends.cpu import lapack, routes, single, threads
from anyeig_backends.cpu.host import kernels
from anyeig_conformance import checks, families

pytest.importorskip("numba")
dtypes = pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "complex64"])


@pytest.fixture(autouse=True)
def _no_fallback(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(lapack, "solve_portably", lambda *_: pytest.fail("fell back"))
    raw = kernels("groups").aligned(2**23, np.dtype(np.uint8))
    raw[:] = 0xFF  # NaN wherever a stage has not written
    single._keep(raw)


def hard_matrices(rng, n, dtype):
    """Yield matrices that deflate in every way: by small z, by close poles, and by no coupling."""
    q = np.linalg.qr(families.hermitian(rng, (n,), dtype))[0]
    for blur in 0, 1e-13, 1e-6:
        a = (q * (rng.integers(3, size=n) + blur * rng.random(n))) @ q.conj().T
        yield (a + a.conj().T) / 2
    for couplings in np.ones(n - 1), np.where(np.arange(n - 1) % 21 == 20, 1e-8, 1.0):
        yield (
            np.diag(abs(np.arange(n) % 21 - 10.0)) + np.diag(couplings, 1) + np.diag(couplings, -1)
        )
    yield 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)
    yield np.kron(np.eye(n), [[2, 1], [1, 2]])[:n, :n]
    yield from (np.ones((n, n)), np.zeros((n, n)), np.diag(rng.permutation(n) // 2 + 1))


@dtypes
@pytest.mark.parametrize("n", [1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 65, 130, 259])
def test_hard_spectra(dtype, n):
    for a in hard_matrices(np.random.default_rng(n), n, dtype):
        a = a.astype(dtype)
        w, v = anyeig.eigh(a)
        checks.check_eigenpairs(a, w, v)
        checks.close(anyeig.eigvalsh(a), w, 20 * np.finfo(dtype).eps)


@dtypes
@pytest.mark.parametrize("n", [5, 37, 141])
def test_each_form_of_b_and_any_layout(dtype, n):
    a, b = pencil((3, n), dtype=dtype)
    b = b[0]
    for metric in b, anyeig.factorize(b), anyeig.factorize(b, scheme="lowd"):
        checks.check_eigenpairs(a, *anyeig.eigh(a, metric), b)
    expected = bits(anyeig.eigh(a[0], b))
    unaligned = np.frombuffer(b"\0" + a[0].tobytes(), dtype, offset=1).reshape(n, n)
    for same in (
        np.asfortranarray(a[0]),
        a[0, ::-1].copy()[::-1],
        a[0].repeat(2, 1)[:, ::2],
        unaligned,
    ):
        assert bits(anyeig.eigh(same, b)) == expected == bits(anyeig.eigh(same, b=b))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("seats", [2, 5])
def test_the_bits_do_not_depend_on_which_threads_come(monkeypatch, dtype, seats):
    monkeypatch.setenv("OMP_NUM_THREADS", str(seats))
    a, b = (x[0] for x in pencil((1, 301), dtype=dtype))
    w, v = anyeig.eigh(a, b)
    checks.check_eigenpairs(a, w, v, b)
    for _ in range(10):
        assert bits(anyeig.eigh(a, b)) == bits((w, v))
    with monkeypatch.context() as patch:  # as beside another caller: no helper comes
        patch.setattr(single, "_crews", {0})
        assert bits(anyeig.eigh(a, b)) == bits((w, v))
    monkeypatch.setattr(routes, "LARGEST_UNWATCHED", 0)
    assert bits(anyeig.eigh(a, b)) == bits((w, v))


def test_ctrl_c_stops_the_threads_of_a_large_solve(monkeypatch):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread receives signals")
    a, _ = pencil((1, 1500))
    threads.pool("anyeig")
    results = []

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        bind = single.Solver.bind
        patch.setattr(single.Solver, "bind", lambda *x: results.append(x[-3]) or bind(*x))
        patch.setattr(threading.Thread, "join", interrupted)
        before = set(threading.enumerate())
        with pytest.raises(KeyboardInterrupt):
            anyeig.eigh(a)
    workers = set(threading.enumerate()) - before
    (w,) = results
    w[:] = -7
    for worker in workers:
        worker.join()
    assert (w == -7).all(), "the solve went on to its end"
    checks.check_eigenpairs(a[:, :200, :200], *anyeig.eigh(a[:, :200, :200]))


def test_a_terminal_is_told_of_a_compile_once(monkeypatch):
    from anyeig_backends.cpu.kernels import compiler

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for stream, lines in (io.StringIO(), 0), (Terminal(), 1):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(compiler.NOTICE, "is_due", True)
        for _ in range(2):
            function = eval("lambda: 1", {"__name__": compiler.__name__})
            assert compiler.numba.njit(function)() == 1
        assert stream.getvalue().count("anyeig: compiling") == lines


def test_ctrl_c_before_the_caller_takes_its_seat_frees_the_helper(monkeypatch):
    (a,), _ = pencil((1, 260))
    offer = threads.offer

    def interrupted(*arguments):
        offer(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(threads, "offer", interrupted)
        with pytest.raises(KeyboardInterrupt):
            anyeig.eigh(a)
    assert threads.pool("anyeig").submit(int).result(60) == 0
    checks.check_eigenpairs(a, *anyeig.eigh(a))


@pytest.mark.parametrize("shape", [(5,), (3, 5), (40, 5), (120,)])
def test_a_metric_is_solved_by_its_factor_however_it_is_passed(monkeypatch, shape):
    a, b = pencil(shape)
    metric = anyeig.factorize(b)
    expected = anyeig.eigvalsh(a, b)
    b *= 2
    for found in anyeig.eigvalsh(a, metric), anyeig.eigvalsh(a, b=metric, on_error="raise"):
        checks.close(found, expected)
    monkeypatch.undo()
    with pytest.raises(anyeig.LinAlgError, match="not positive definite"):
        anyeig.eigh(a, anyeig.factorize(-b, on_error="nan"))
