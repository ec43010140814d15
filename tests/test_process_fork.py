"""Calls after `fork`. Each body runs in a new interpreter, whose threads are all its own."""

import functools
import multiprocessing
import threading

import pytest
from processes import bits, in_new_process, problem, solve_and_check

import anyeig
from anyeig_backends.cpu import blas
from anyeig_conformance import checks, effort

pytest.importorskip("numba")
if "fork" not in multiprocessing.get_all_start_methods():
    pytest.skip("this system cannot fork", allow_module_level=True)


def solve_both():
    return [bits(solve_and_check(*problem(route))) for route in ("kernel", "single")]


def blas_threads():
    import threadpoolctl

    return {x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"}


def solve_and_report():
    return solve_both(), blas_threads(), threading.active_count() > 1


def in_fork(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function)


def fork_between_and_during_calls():
    expected = solve_and_report()
    assert in_fork(solve_and_report) == expected

    inside, leave = threading.Event(), threading.Event()

    def stay_inside_a_call():
        with blas.single_threaded():
            inside.set()
            leave.wait()

    threading.Thread(target=stay_inside_a_call, daemon=True).start()
    inside.wait()
    found = in_fork(solve_and_report)
    leave.set()
    assert found[1] == expected[1], "the child kept the limit of a thread that it does not have"
    assert found == expected


def test_a_child_has_threads_of_its_own_and_the_blas_settings_of_its_parent():
    in_new_process(fork_between_and_during_calls, OMP_NUM_THREADS=2, OPENBLAS_NUM_THREADS=2)


def solve_tensors(torch, pair):
    return tuple(anyeig.eigh(*map(torch.from_numpy, pair)))


def load_data():
    import torch

    pairs = [problem(route, seed) for route in ("kernel", "single", "small") for seed in (0, 1)]
    solve = functools.partial(solve_tensors, torch)
    loader = torch.utils.data.DataLoader(
        pairs, batch_size=None, collate_fn=solve, num_workers=2, multiprocessing_context="fork"
    )
    for _ in "before the parent has solved anything", "and after":
        for (a, b), (w, v) in zip(pairs, loader, strict=True):
            checks.check_eigenpairs(a, w.numpy(), v.numpy(), b)
        for pair in pairs:
            solve(pair)


@pytest.mark.skipif(not effort.is_long(), reason="slow to start: runs with ANYEIG_LONG=1")
def test_data_loader_workers():
    pytest.importorskip("torch")
    in_new_process(load_data, OMP_NUM_THREADS=2)


def solve_tensors_on_threads():
    import torch

    return bits(solve_tensors(torch, problem("kernel")))


def fork_after_torch_threads():
    import torch

    torch.ones(10**6).sum()  # starts them before anyeig has seen a tensor
    found = in_fork(solve_tensors_on_threads)
    assert solve_tensors_on_threads() == found == in_fork(solve_tensors_on_threads)


def test_a_child_does_not_wait_for_the_threads_that_torch_had():
    pytest.importorskip("torch")
    in_new_process(fork_after_torch_threads, OMP_NUM_THREADS=2)
