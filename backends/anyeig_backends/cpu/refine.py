"""The stable solve on the CPU: only the matrices that need it take part."""

import numpy as np

from anyeig._base.backend import Array, Arrays
from anyeig._base.errors import Status
from anyeig._dense import refine as portable
from anyeig_backends.cpu.host import Host


def refine(host: Host, a: Array, b: Array, mask: Array, *results: Array) -> Arrays:
    """Do what its namesake does, in the memory of `results` if that is writable."""
    chosen = host.to_numpy(results[-1]) == Status.ILL_CONDITIONED
    if chosen.all():
        return portable.refine(host, a, b, mask, *results)
    if not chosen.any():
        return results
    where = np.nonzero(chosen)

    def pick(x: Array) -> Array:
        if x is None:
            return None
        shape = *chosen.shape, *x.shape[chosen.ndim :]
        return host.from_numpy(np.broadcast_to(host.to_numpy(x), shape)[where])

    merged, refined = [], portable.refine(host, *map(pick, (a, b, mask, *results)))
    for old, new in zip(results, refined, strict=True):
        if old is not None:
            old = np.require(host.to_numpy(old), requirements="W")
            old[where] = host.to_numpy(new)
        merged.append(None if old is None else host.from_numpy(old))
    return tuple(merged)
