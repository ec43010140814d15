import collections
import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest

from anyeig_conformance import effort, routes, targets

_jax_tests = itertools.count()
# Modules and tests, by the start of their names, for which JAX compiles many loose operations or
# which are long on any target. Elsewhere only autodiff makes it compile much.
_SLOW_ON_JAX = (
    "test_families_of_large",
    "test_molecules",
    "test_online",
    "test_partial",
    "test_properties",
    "test_tridiagonal",
)


def pytest_configure(config):
    config.addinivalue_line("markers", "sample: its first case runs on every target, even JAX")


def pytest_collection_modifyitems(items):
    """Keep only a few cases of each test on a target that is absent or sampled."""
    reasons, tests = effort.sampled(targets.chosen()), collections.defaultdict(list)
    here = str(Path(__file__).parent)
    for item in items:
        name = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        is_ours = name in targets.NAMES and str(item.path).startswith(here)
        if is_ours and (targets.absence(name) or name in reasons):
            tests[name, item.path, item.originalname].append(item)
    dropped = set()
    for (name, path, test), (first, *others) in tests.items():
        absence, is_slow = (
            targets.absence(name),
            any(x.startswith(_SLOW_ON_JAX) for x in (path.stem, test)),
        )
        if absence or not first.get_closest_marker("sample"):
            if name == "jax" and not (absence or is_slow):
                others = others[:-1]  # the last case differs from the first in every parameter
            else:
                first.add_marker(pytest.mark.skip(reason=absence or reasons[name]))
        dropped.update(others)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(params=targets.chosen())
def target(request):
    found = targets.load(request.param)
    if found.name != "jax":
        return found
    # JAX keeps every compiled program mapped, and XLA crashes when Linux has no mappings left.
    if effort.is_long() and next(_jax_tests) % 20 == 19:
        pytest.importorskip("jax").clear_caches()
    if request.node.get_closest_marker("sample"):
        return found
    return dataclasses.replace(found, skips_autodiff=effort.sampled(targets.chosen()).get("jax"))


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
