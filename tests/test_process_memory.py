"""Under a cap on memory, a dense request beyond it is refused with its size, before any work."""

import sys
from pathlib import Path

import numpy as np
import pytest
from processes import in_new_process

import anyeig


def ask_for_too_much():
    import resource

    eye, spread = np.eye(32), np.broadcast_to
    anyeig.sqrtm(eye)  # the libraries load first
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    many, rows, columns = (spread(eye, (*x, 32, 32)) for x in ([10**6], [1000, 1], [1000]))
    requests = [
        ("8.4", anyeig.eigh, (many,), {}),
        ("8.4", anyeig.factorize, (many,), {}),
        ("8.4", anyeig.eigvalsh, (rows, columns), {}),
        ("8.4", anyeig.eigh, (eye,), {"mask": spread(True, (10**6, 32))}),
        ("16.6", anyeig.sqrtm, (many,), {}),
        ("8.2", anyeig.powm, (eye, spread(2.0, 10**6)), {}),
        ("16.4", anyeig.density_matrix, (eye,), {"n_electrons": spread(2.0, 10**6)}),
        ("2.4", anyeig.eigh, (spread(1.0, (10**4, 10**4)),), {}),
    ]
    for size, function, arguments, options in requests:
        with pytest.raises(MemoryError, match=f"^{function.__name__} for .* needs {size} GB"):
            function(*arguments, **options)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < peak + 10**4  # KiB
    assert anyeig.eigvalsh(rows[:2], columns[:1]).shape == (2, 1, 32)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on address space")
def test_a_dense_request_beyond_memory_is_refused():
    in_new_process(ask_for_too_much, OMP_NUM_THREADS=1, OPENBLAS_NUM_THREADS=1)
