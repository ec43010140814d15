"""A plan is a cache of decisions: it makes a call short, and never changes its result."""

import gc
import inspect
import pickle
import sys
import weakref

import numpy as np
import pytest
from processes import pencil

import anyeig
from anyeig._base import planning


def python_calls(function):
    """Count the Python functions that a second call runs. A compiled kernel is not one."""
    function()
    calls = []

    def note(frame, event, _):
        if event == "call" and not frame.f_code.co_name.endswith(("_groups", "_members")):
            calls.append(frame.f_code.co_name)

    gc.disable()  # a collection would run the callbacks of JAX and Hypothesis
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return len(calls) - 1


@pytest.mark.parametrize("shape", [(8, 6), (100, 8), (3000, 12), (40, 64), (9, 100)])
def test_a_batch_with_b_takes_few_calls(monkeypatch, shape):
    pytest.importorskip("numba")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # os.environ decodes a value in Python
    a, b = pencil(shape)
    assert python_calls(lambda: anyeig.eigh(a, b)) <= 60
    assert python_calls(lambda: anyeig.eigh(a, b[0])) <= 60
    assert python_calls(lambda: anyeig.density_matrix(a, b, n_electrons=6)) <= 150
    assert python_calls(lambda: anyeig.density_matrix(a, b, n_electrons=6, kt=0.1)) <= 150


@pytest.mark.parametrize(("off", "on"), [(False, True), (0, 1), (np.False_, np.True_)])
def test_an_option_is_not_taken_from_an_earlier_call(off, on):
    a = np.array([[1.0, 4.0], [0.0, 1.0]])
    for _ in range(2):
        assert anyeig.eigvalsh(a, symmetrize=on) == pytest.approx([-1, 3])
        with pytest.raises(anyeig.LinAlgError):
            anyeig.eigvalsh(a, symmetrize=off)
    assert np.isnan(anyeig.eigvalsh(a, on_error=np.str_("nan"))).all()
    with pytest.raises(anyeig.LinAlgError):
        anyeig.eigvalsh(a, on_error=np.str_("raise"))


def test_an_operand_is_not_taken_for_an_earlier_one_of_its_shape():
    a, b = (x[0] for x in pencil((1, 4)))
    expected = anyeig.eigvalsh(a, b)
    assert anyeig.eigvalsh(a.astype(">f8"), b) == pytest.approx(expected)
    assert anyeig.eigvalsh(a, anyeig.factorize(b)) == pytest.approx(expected)
    assert anyeig.eigvalsh(a.astype("f4"), b.astype("f4")).dtype == np.float32
    with pytest.raises(anyeig.LinAlgError, match="not finite"):
        anyeig.eigvalsh(np.ma.masked_array(a, np.eye(4)), b)
    with pytest.raises(TypeError):
        anyeig.eigvalsh(anyeig.factorize(b), b)


def test_integers_follow_the_default_dtype_of_the_moment():
    torch = pytest.importorskip("torch")
    a = torch.tensor([[2, 1], [1, 2]])
    assert anyeig.eigvalsh(a).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert anyeig.eigvalsh(a).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_plans_keep_no_array_and_do_not_pile_up():
    a, b = pencil((3000, 12))
    anyeig.density_matrix(a, b, n_electrons=2)
    references = [weakref.ref(x) for x in (a, b)]
    del a, b
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    lookup = planning.planned(lambda x: x.shape)
    for n in range(3000):
        assert lookup(np.empty((n, 0))) == (n, 0)
    assert len(inspect.getclosurevars(lookup).nonlocals["plans"]) <= 1024


def test_a_cause_is_its_phrase_and_survives_a_pickle():
    with pytest.raises(anyeig.LinAlgError) as caught:
        anyeig.eigh(np.eye(2), np.stack([np.eye(2), -np.eye(2)]))
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.cause == f"{error.cause}" == "not positive definite"
    assert str(error) == f"b[1] {error.cause.message}"
    assert str(error.at((7, 1))) == f"b[7, 1] {error.cause.message}"


def test_an_error_of_the_user_keeps_its_message_wherever_it_is_placed():
    assert str(anyeig.LinAlgError("mine").at((3,))) == "mine"


@pytest.mark.parametrize(("dtype", "kt"), [("f8", 1e-200), ("f8", 1e-320), ("f4", 1e-40)])
def test_occupations_are_finite_at_any_kt(dtype, kt):
    found = anyeig.density_matrix(np.diag([0, 1, 2]).astype(dtype), n_electrons=3, kt=kt)
    assert found.occupations == pytest.approx([2, 1, 0])
