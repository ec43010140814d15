"""Many tests of a batch, at one launch each, and one read for them all."""

from typing import Any

from anyeig.extend import Array


class Screen:
    """A table with a row for each matrix, and `width` columns at most."""

    def __init__(self, xp: Any, batch: tuple[int, ...], width: int, like: Array) -> None:
        self.xp, self.used = xp, 0
        self.table = xp.empty((*batch, width), dtype=xp.bool, device=like.device)

    def below(self, x: Array, limit: Array | float) -> Array:
        """Demand x < limit all along the last axis of `x`. NaN fails."""
        columns = self._claim(x.shape[-1])
        return self.xp.less(self.xp.broadcast_to(x, columns.shape), limit, out=columns)

    def above(self, x: Array, limit: Array | float) -> Array:
        columns = self._claim(x.shape[-1])
        return self.xp.greater(self.xp.broadcast_to(x, columns.shape), limit, out=columns)

    def holds(self, condition: Array) -> None:
        self._claim(condition.shape[-1])[...] = condition

    def all_pass(self) -> bool:
        return bool(self.xp.all(self.table[..., : self.used]))

    def doubtful(self) -> Array:
        return ~self.xp.all(self.table[..., : self.used], axis=-1)

    def _claim(self, count: int) -> Array:
        self.used += count
        return self.table[..., self.used - count : self.used]
