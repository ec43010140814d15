import numpy as np
import pytest

from anyeig_conformance import targets


@pytest.fixture(params=targets.NAMES)
def target(request):
    return targets.load(request.param)


@pytest.fixture(params=["float32", "float64", "complex64", "complex128"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(20240)
