"""Requests that cannot fit in memory are refused before any work."""

import re
import sys

import numpy as np
import pytest
from processes import in_new_process

from anyeig import partial_eigh
from anyeig.online import ExponentialWeights, PerturbedLeader, StreamingPCA

sparse = pytest.importorskip("scipy.sparse")


def ask_for_too_much():
    import resource

    a = sparse.identity(10**6, format="csr")
    with open("/proc/self/statm") as status:
        cap = int(status.read().split()[0]) * resource.getpagesize() + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for request in (
        lambda: partial_eigh(a, 10**5),
        lambda: partial_eigh(a, 10**5, method="fpl"),
        lambda: partial_eigh(a, 100),  # too much only under the cap
        lambda: partial_eigh(a, 1, method="dense"),
        lambda: StreamingPCA(10**5).partial_fit(np.ones((1, 10**6))),
        lambda: StreamingPCA(100).partial_fit(np.ones((1, 10**6))),
        lambda: PerturbedLeader(10**8, 10),
        lambda: ExponentialWeights(10**8, 10),
    ):
        with pytest.raises(MemoryError) as caught:
            request()
        print(caught.value)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_partial_eigh_and_the_learners_state_the_size():
    messages = in_new_process(ask_for_too_much).splitlines()
    assert len(messages) == 8
    assert all(re.search(r"needs [\d,.]+ GB", message) for message in messages), messages
