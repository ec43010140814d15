"""anyeig among the caller's threads, and within the caller's thread settings."""

import functools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import HANG, bits, in_new_process, problem, solve_and_check

import anyeig
from anyeig_backends.cpu import blas, threads

pytest.importorskip("numba")
threadpoolctl = pytest.importorskip("threadpoolctl")
routes = pytest.mark.parametrize("route", ["kernel", "single"])


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")


@pytest.fixture
def blas_threads():
    """Give BLAS a setting that is neither its default nor 1, and return a reader of it."""
    pytest.importorskip("scipy.linalg")  # loads its BLAS
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
    # Not `with`: while that is open, threadpoolctl ignores what other threads ask for.
    with ThreadPoolExecutor(1) as pool:
        limit = pool.submit(blas.limit, limits=3).result()
    yield lambda: {library["num_threads"] for library in blas.info()}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limit.restore_original_limits).result()


def before_each_piece(monkeypatch, action):
    """Call `action()` on whichever thread is about to take a piece of work."""
    share = threads.share

    class Pieces:
        def __init__(self, pieces):
            self.pieces = pieces

        def __iter__(self):
            return self

        def __next__(self):
            piece = next(self.pieces)
            action()
            return piece

    monkeypatch.setattr(
        threads, "share", lambda work, *rest: share(lambda pieces: work(Pieces(pieces)), *rest)
    )


def test_many_callers_get_the_bits_of_a_lone_caller():
    problems = [problem(route, seed) for seed in range(4) for route in ("kernel", "single")]
    expected = [bits(solve_and_check(*pair)) for pair in problems]
    start = threading.Barrier(len(problems))

    def call(pair):
        start.wait(HANG)
        return [bits(anyeig.eigh(*pair)) for _ in range(3)]

    with ThreadPoolExecutor(len(problems)) as pool:
        for found, alone in zip(pool.map(call, problems), expected, strict=True):
            assert found == [alone] * 3


def test_threads_share_no_iterator():
    """Without the GIL, one that is shared can give a piece to two threads."""
    iterators, taken, together = [], [], threading.Barrier(3)

    def work(pieces):
        iterators.append(pieces)
        together.wait(HANG)
        taken.extend(pieces)

    threads.share(work, 1000, 1, 100.0, threads.Team(3))
    assert len(set(iterators)) == 3
    assert sorted(taken) == [(i, i + 1) for i in range(1000)]


def solve_after_main():
    def solve():
        threading.main_thread().join()
        for route in "kernel", "single":
            solve_and_check(*problem(route))
        print("solved")

    threading.Thread(target=solve).start()


def test_a_thread_may_outlive_the_main_one():
    assert in_new_process(solve_after_main).strip() == "solved"


@routes
def test_blas_settings_are_left_alone_even_by_an_error(route, blas_threads):
    a, b = problem(route)
    anyeig.eigh(a, b)
    assert blas_threads() == {3}
    with pytest.raises(anyeig.LinAlgError):
        anyeig.eigh(a, -b)
    assert blas_threads() == {3}


def test_blas_settings_survive_callers_that_leave_in_the_order_they_came(blas_threads):
    """If each restored what it had found, the second would leave the first one's limit behind."""

    def call(inside, resume):
        with blas.single_threaded():  # as around a sparse search
            inside.set()
            resume.wait(HANG)

    with ThreadPoolExecutor(2) as pool:
        callers, seen = [], []
        for _ in range(2):
            inside, resume = threading.Event(), threading.Event()
            callers.append((pool.submit(call, inside, resume), resume))
            inside.wait(HANG)
        for caller, resume in callers:
            resume.set()
            caller.result()
            seen.append(blas_threads())
    assert seen == [{1}, {3}]


def count_threads(monkeypatch, a, b, expected):
    """Count the threads that take work. Each waits for the expected number, so none is missed."""
    seen, together = set(), threading.Barrier(expected)

    def arrive():
        if threading.get_ident() not in seen:
            seen.add(threading.get_ident())
            together.wait(HANG)

    before_each_piece(monkeypatch, arrive)
    anyeig.eigh(a, b)
    return len(seen)


@routes
@pytest.mark.parametrize(("setting", "count"), [("1", 1), ("2", 2), ("1,4", 1)])
def test_numpy_input_obeys_omp_num_threads(monkeypatch, route, setting, count):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert count_threads(monkeypatch, *problem(route), count) == count


@routes
@pytest.mark.parametrize("count", [1, 2])
def test_tensors_obey_torch_set_num_threads(monkeypatch, request, route, count):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("OMP_NUM_THREADS", str(3 - count))
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(count)
    assert count_threads(monkeypatch, *map(torch.from_numpy, problem(route)), count) == count
    assert torch.get_num_threads() == count


@routes
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_ctrl_c_abandons_a_batch_and_the_next_call_works(monkeypatch, route, library, blas_threads):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread receives signals")
    pair = problem(route)
    expected = bits(anyeig.eigh(*pair))
    a, b = (pytest.importorskip(library).asarray(np.stack([x] * 50)) for x in pair)
    taken, interrupted = [], threading.Event()

    def interrupt():
        taken.append(threading.get_ident())
        if threading.current_thread() is threading.main_thread():
            interrupted.set()
            signal.raise_signal(signal.SIGINT)
        interrupted.wait(HANG)

    # A process that a shell starts in the background ignores SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        before_each_piece(patch, lambda: taken.append(None))
        anyeig.eigh(a, b)
        whole = len(taken)
    taken.clear()
    with monkeypatch.context() as patch:
        before_each_piece(patch, interrupt)
        with pytest.raises(KeyboardInterrupt):
            anyeig.eigh(a, b)
    signal.signal(signal.SIGINT, before)
    assert len(taken) < whole / 2
    assert blas_threads() == {3}
    assert bits(anyeig.eigh(*pair)) == expected
