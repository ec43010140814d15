import itertools
from pathlib import Path

import numpy as np
import pytest

from anyeig_conformance import effort, routes, targets

_jax_tests = itertools.count()


def pytest_configure(config):
    config.addinivalue_line("markers", "sample: its first case runs on every target, even JAX")


def pytest_collection_modifyitems(items):
    """Keep only the first case of each test on a target that is absent or sampled."""
    reasons, seen, kept = effort.sampled(targets.chosen()), set(), []
    here = str(Path(__file__).parent)
    for item in items:
        name = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        is_ours = name in targets.NAMES and str(item.path).startswith(here)
        if is_ours and ((absence := targets.absence(name)) or name in reasons):
            if (name, item.path, item.originalname) in seen:
                continue
            seen.add((name, item.path, item.originalname))
            if absence or not item.get_closest_marker("sample"):
                item.add_marker(pytest.mark.skip(reason=absence or reasons[name]))
        kept.append(item)
    items[:] = kept


@pytest.fixture(params=targets.chosen())
def target(request):
    # JAX keeps every compiled program mapped, and XLA crashes when Linux has no mappings left.
    if request.param == "jax" and next(_jax_tests) % 20 == 19:
        pytest.importorskip("jax").clear_caches()
    return targets.load(request.param)


@pytest.fixture(params=["float64", "float32", "complex128", "complex64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture(params=["float64", "complex128"])
def double(request):
    return np.dtype(request.param)


@pytest.fixture(params=["chol", "lowd"])
def scheme(request):
    return request.param


@pytest.fixture(params=["alone", "in_batch"])
def run(request, target):
    if request.param == "in_batch" and target.name.startswith("strict") and not effort.is_long():
        pytest.skip("no kernel")
    return routes.Runner(target, in_batch=request.param == "in_batch")


@pytest.fixture
def rng():
    return np.random.default_rng(20240)
