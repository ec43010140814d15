"""The kernels that fill levels with electrons. Each matrix is scalar work, in double precision.

They leave to the portable code a parameter out of range, and a level whose extent is in doubt.
"""

import math
from typing import Any

from anyeig_backends.cpu.kernels.compiler import kernel, step
from anyeig_backends.cpu.kernels.derivatives import layout, store_weighted
from anyeig_backends.cpu.kernels.groups import Piece, aim_ahead, begin_group, load
from anyeig_backends.cpu.kernels.simd import as_grid, lane_count

FILLED, DOUBTFUL, IMPOSSIBLE = range(3)
_ENDLESS = 1e75  # any |x| beyond this is as good as infinite, and sums of a few stay finite
_MAX_STEPS = 60


@step
def entry(x: Any, i: int) -> float:
    """Return the number of matrix i. An array of one serves all."""
    return float(x[i if len(x) > 1 else 0])


@step
def reduced(distance: float, kt: float) -> float:
    return min(max(distance / kt, -_ENDLESS), _ENDLESS)


@step
def tail(ratios: Any, start: int, stop: int, peak: float) -> tuple[float, float]:
    """Return ln Σσ(x + t) − ln peak over one side of the gap, and the slope of ln Σσ(x + t)."""
    total, squares = 1e-300, 0.0
    for i in range(start, stop):
        term = ratios[i] / (1 + ratios[i] * peak)
        total, squares = total + term, squares + term * term
    return math.log(total), 1 - peak * squares / total


@step
def search(w: Any, n: int, origin: float, kt: float, filling: float, ratios: Any) -> float:
    """Return (μ − origin)/kt, as `fermi_shift` of the core finds it."""
    k = int(filling)
    fraction, up = filling - k, reduced(origin - w[k], kt)
    down = reduced(w[k - 1] - origin, kt) if k else -_ENDLESS
    for i in range(n):
        x = reduced(origin - w[i], kt)
        ratios[i] = math.exp(-x - down if i < k else x - up)
    log_fraction = math.log(fraction) if fraction else 0.0
    lo = (log_fraction if fraction else down) - math.log(n)
    hi, t = math.log(n) - up - math.log1p(-fraction), log_fraction - math.log1p(-fraction)
    for _ in range(_MAX_STEPS):
        log_up, up_rate = tail(ratios, k, n, math.exp(up + t))
        log_down, down_rate = tail(ratios, 0, k, math.exp(down - t))
        excess = (up - down) + 2 * t + (log_up - log_down)
        if fraction:
            log_holes = down - t + log_down
            larger = max(log_holes, log_fraction)
            log_needed = larger + math.log1p(math.exp(-abs(log_holes - log_fraction)))
            excess = up + t + log_up - log_needed
            down_rate *= math.exp(log_holes - log_needed)
        change = excess / (up_rate + down_rate)
        lo, hi = t if excess < 0 else lo, t if excess > 0 else hi
        t = t - change if lo <= t - change <= hi else (lo + hi) / 2
        if not abs(change) > 1e-8:
            break
    return t


@kernel
def search_rows(
    w: Any, counts: Any, origin: Any, kt: Any, filling: Any, out: Any, start: int, stop: int
) -> None:
    """`out` is as long as a row of `w` for each matrix, and gets the shift in its first column."""
    for i in range(start, stop):
        n, own = int(entry(counts, i)), entry(filling, i)
        if 0 < own < n:
            t = search(w[i if len(w) > 1 else 0], n, entry(origin, i), entry(kt, i), own, out[i])
            out[i, 0] = t * entry(kt, i)
        else:
            out[i, 0] = math.nan


@step
def smear(w: Any, n: int, origin: float, t: float, kt: float, out: Any) -> float:
    """Write σ(x + t), and return its entropy."""
    entropy = 0.0
    for i in range(n):
        x = reduced(origin - w[i], kt) + t
        small = math.exp(-abs(x))
        minority = small / (1 + small)
        out[i] = 1 - minority if x > 0 else minority
        entropy += abs(x) * minority + math.log1p(small)
    return entropy


@step
def level_around(w: Any, n: int, place: int, least: float, most: float) -> tuple[int, int, bool]:
    """Return the range of the level that holds w[place], and whether both of its ends are clear."""
    first = last = min(max(place, 0), n - 1)
    while first and w[first] - w[first - 1] <= least * max(abs(w[first]), abs(w[first - 1])):
        first -= 1
    while last + 1 < n and w[last + 1] - w[last] <= least * max(abs(w[last]), abs(w[last + 1])):
        last += 1
    is_clear = first == 0 or w[first] - w[first - 1] > most
    return first, last + 1, is_clear and (last + 1 == n or w[last + 1] - w[last] > most)


@step
def stack(w: Any, n: int, filling: float, least: float, most: float, out: Any) -> Any:
    """Fill from the bottom. Return the Fermi level, the entropy, and whether they are sure."""
    top, top_end, top_is_clear = level_around(w, n, math.ceil(filling) - 1, least, most)
    bottom, bottom_end, bottom_is_clear = level_around(w, n, int(filling), least, most)
    level = entropy = 0.0
    for i in range(n):
        share = (top <= i < top_end) / (top_end - top)
        share = (share + (bottom <= i < bottom_end) / (bottom_end - bottom)) / 2
        out[i] = p = (i < bottom) + share * (filling - bottom)
        level += share * w[i]
        if 0 < p < 1:
            entropy -= p * math.log(p) + (1 - p) * math.log1p(-p)
    return level, entropy, top_is_clear and bottom_is_clear


@step
def fill(
    w: Any, n: int, target: float, is_count: bool, kt: float, least: float, most: float, out: Any
) -> tuple[float, float, int]:
    """Write the occupations, each up to 1. Return the Fermi level, the entropy and a flag."""
    if not (0 <= kt < math.inf and (0 <= target <= n if is_count else math.isfinite(target))):
        return 0.0, 0.0, IMPOSSIBLE
    if n == 0 or math.isnan(w[0]):
        return 0.0, 0.0, DOUBTFUL
    most *= max(abs(w[0]), abs(w[n - 1]))
    if is_count and kt > 0 and 0 < target < n:
        highest = float(w[math.ceil(target) - 1])
        origin = highest + (w[int(target)] - highest) / 2
        t = search(w, n, origin, kt, target, out)
        return origin + t * kt, smear(w, n, origin, t, kt, out), FILLED
    if is_count:
        level, entropy, is_clear = stack(w, n, target, least, most, out)
        return level, entropy, FILLED if is_clear else DOUBTFUL
    if kt > 0:
        return target, smear(w, n, target, 0.0, kt, out), FILLED
    flag = FILLED
    for i in range(n):
        out[i], flag = w[i] < target, flag if abs(w[i] - target) > most else DOUBTFUL
    return target, 0.0, flag


@kernel
def fill_groups(
    piece: Piece,
    v: Any,
    w: Any,
    counts: Any,
    target: Any,
    is_count: bool,
    kt: Any,
    full: float,
    widths: tuple[float, float],
    outputs: tuple[Any, ...],
) -> None:
    """See `fill_levels`. `sums` gets the band energies, the entropies and the Fermi levels."""
    start, stop, memory, integers, _, _ = piece
    (least, most), (density, weighted, sums, occupations, flags) = widths, outputs
    width = lane_count(as_grid(memory, 0))
    for first in range(start, stop, width):
        for i in range(first, min(first + width, stop)):
            values, count, out = (
                w[i if len(w) > 1 else 0, 0],
                int(entry(counts, i)),
                occupations[i, 0],
            )
            own = entry(target, i) / full if is_count else entry(target, i)
            level, entropy, flags[i] = fill(
                values, count, own, is_count, entry(kt, i), least, most, out
            )
            energy = 0.0
            for k in range(len(out)):
                out[k] = out[k] * full if k < count else 0.0
                energy += out[k] * values[k]
            sums[0, i], sums[1, i], sums[2, i] = energy, entropy * full, level
        lines, n, _, _ = begin_group(first, piece, v.shape[1])
        reals, u, x, y, _ = layout(lines, n)
        aim_ahead(integers, 0, v, first + width, u)
        aim_ahead(integers, 1, density, first, u)
        aim_ahead(integers, 2, weighted, first, u)
        load(u, v, integers, n, n)
        load(reals, occupations, integers, 1, n)
        store_weighted(density, reals[0], u, x, y, integers, n)
        for k in range(n):
            reals[2, k] = reals[0, k]
        load(reals, w, integers, 1, n)
        for k in range(n):
            reals[0, k] *= reals[2, k]
        store_weighted(weighted, reals[0], u, x, y, integers, n)
