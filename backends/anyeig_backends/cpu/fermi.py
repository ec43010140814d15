"""The search for the Fermi level on the CPU: the portable code, on a layout that suits it."""

import math

import numpy as np

from anyeig._base.backend import Array, default_backend
from anyeig._functions import fermi as portable
from anyeig_backends.cpu.host import Host, flatten

_ENTRIES_PER_PIECE = 2**15  # every temporary then stays in the cache


def fermi_shift(host: Host, *arrays: Array) -> Array:
    """Do what its namesake does. With the batch innermost, short rows still fill SIMD lanes."""
    views = [None if x is None else host.to_numpy(x) for x in arrays]
    batch = np.broadcast_shapes(*(x.shape[:-1] for x in views if x is not None))
    count, length = math.prod(batch), max(_ENTRIES_PER_PIECE // arrays[0].shape[-1], 1)
    flat = [None if x is None else flatten(x, batch) for x in views]
    shift = np.empty((count, 1), host.to_numpy(arrays[0]).dtype)
    with np.errstate(all="ignore"):
        for start in range(0, count, length):
            span = slice(start, start + length)
            piece = (x if x is None or len(x) == 1 else np.asfortranarray(x[span]) for x in flat)
            shift[span] = portable.fermi_shift(default_backend(), *piece)
    return host.from_numpy(shift.reshape(*batch, 1))
