from pathlib import Path

import numpy as np
import pytest

from anyeig_conformance import effort, routes, targets


def pytest_configure(config):
    config.addinivalue_line("markers", "sample: its first case runs on every target, even JAX")


def pytest_collection_modifyitems(items):
    """Give a sampled target the first case of each module, and of each test marked `sample`."""
    reasons, seen, here = effort.sampled(targets.chosen()), set(), str(Path(__file__).parent)
    for item in items:
        name = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        if name not in reasons or not str(item.path).startswith(here):
            continue
        keys = {(name, item.path)}
        if item.get_closest_marker("sample"):
            keys.add((name, item.path, item.originalname))
        if keys <= seen:
            item.add_marker(pytest.mark.skip(reason=reasons[name]))
        seen |= keys


@pytest.fixture(params=targets.chosen())
def target(request):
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
    return routes.Runner(target, in_batch=request.param == "in_batch")


@pytest.fixture
def rng():
    return np.random.default_rng(20240)
