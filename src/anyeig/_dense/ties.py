"""The default derivative of `eigh` where eigenvalues tie, or nearly.

With G = Vᴴ V̄, the gradient in the eigenbasis is T = twist/gap, where the twist is the
anti-Hermitian part of G. Both vanish at a tie. So while a derivative is recorded, `part_ties` opens
the gaps a little, and `settle` reads from the cotangents which kind of loss this is:

    the loss                          how it shows                  T
    takes the group as a whole        w̄ is level, no twist          0
    sees one f(A), and a sum over w   w̄ᵢ = ρ Gᵢᵢ/2 + κ, ρ = f′/f    ρ herm(G)/2, which is exact
    sees several functions            the twist clears its noise    twist/gap
    depends on the basis of the tie   the twist dwarfs w̄·gap        0, since none exists
    has a kink of f inside the tie    some w̄ᵢ is 0, or ρ flips      twist/gap if clear, else 0

Where none of these holds and the term matters, the derivative is refused.
"""

import math
from typing import Any, NamedTuple

from anyeig._base.backend import Array, Arrays, Backend, device
from anyeig._base.matrix import (
    adjoint,
    conj,
    diagonal,
    epsilon,
    forms,
    indices,
    is_complex,
    only_if,
    pairs,
    select,
)
from anyeig._dense.padding import real_pairs, zero_ghosts, zero_padding
from anyeig._dense.phase import fix_phase

# How two neighbours are linked: not tied; tied, with a gap that shows; tied, with a gap of noise.
APART, PARTED, BLURRED = range(3)
# Which derivative of a matrix is the first to be refused; 0 for none.
SECOND, FIRST = 1, 2
# The noise of a value is this many times each of its `rounding_errors`.
INHERENT_MARGIN, SOLVER_MARGIN = 8, 2
CHAIN_STEPS = 2  # values within this many steps of a neighbour form one group


def step_of(eps: float) -> float:
    """Return how far apart tied values are set, relative to their size.

    A gradient is off by the step, and a second derivative by eps over it. Double precision has the
    room for a longer one, which takes coronene's density from 4e-3 to 3e-4.
    """
    return eps**0.75 * (4.0 if eps < 1e-10 else 1.0)


def widest_group(eps: float) -> float:
    """Return the number of steps that a group of more members has to share."""
    return 8.0 if eps < 1e-10 else 32.0


def size_of_zero(eps: float) -> float:
    """Return the size that the values of a zero matrix are given, so that they have steps."""
    return eps**2


def ties_at(gap: Array, noise: Array, step: Array | float) -> tuple[Array, Array]:
    """Tell whether neighbours tie, and whether their gap is noise even after the step."""
    # A step is exact, so it needs less margin than a gap that the solver left.
    return (gap <= noise) | (gap <= step * CHAIN_STEPS), (gap <= noise) & (step * 4.0 <= noise)


def are_close(gap: Array, radius: Array, eps: float) -> Array:
    """Tell whether rounding could spoil the second derivative of twist/gap."""
    return abs(gap) <= eps**0.4 * radius


def is_unclear(rounding: Array, gap: Array, whole: Array, n: int, eps: float) -> Array:
    """Tell whether the noise of twist/gap shows in a gradient of the size `whole`."""
    return rounding > abs(gap) * whole * (eps**0.6 * math.sqrt(n))


def twist_rounding(pull: Array, g_ij: Array, g_ji: Array, eps: float) -> Array:
    """Return the rounding of a twist, from the geometric mean of the two pulls, and |G|."""
    return (pull * 2.0 + g_ij + g_ji) * eps


def twist_noise(rounding: Array, eps: float) -> Array:
    """Return the twist that rounding explains. Single precision has no room for a wide margin."""
    return rounding * (64.0 if eps < 1e-10 else 4.0)


def negligible(whole: Array, eps: float) -> Array:
    """Return the term that a gradient of the size `whole` can do without."""
    return whole * eps**0.6


def drift_of(xp: Any, span: Array, zero: Array, eps: float) -> Array:
    """Return by how much f′/f may vary over a relative `span` of values, and still be one f."""
    return xp.maximum(xp.minimum(span * 256.0, zero + 1e-4), zero + eps**0.4)


def least_square(eps: float) -> float:
    """Return the floor under the mean x² that the fit of a slope divides by."""
    return eps**0.8


def own_slope(slope: Array, x: Array, y: Array, eps: float) -> Array:
    """Correct a group's slope towards one member's y/x, as far as its x can be divided by."""
    return slope + (y - slope * x) * x / (x * x + eps**0.8)


# The forward pass


def may_tie(xp: Any, w: Array, mask: Array | None) -> Array:
    """Mark, from the values alone, the matrices in which `link` may find a tie."""
    eps, n = epsilon(xp, w), w.shape[-1]
    radius = xp.max(xp.abs(w), axis=-1, keepdims=True)
    reach = CHAIN_STEPS * step_of(eps) + 16 * math.sqrt(n) * eps
    near = w[..., 1:] - w[..., :-1] <= reach * radius
    return xp.any(near if mask is None else near & real_pairs(xp, mask)[..., 1:], axis=-1)


def rounding_errors(xp: Any, a: Array, b: Array | None, w: Array, v: Array) -> tuple[Array, Array]:
    """Return how far rounding the matrices moves each value, and how far the solver has."""
    inherent = forms(xp, xp.abs(a), xp.abs(v))
    if b is not None:
        inherent = inherent + xp.abs(w) * forms(xp, xp.abs(b), xp.abs(v))
    return epsilon(xp, w) * inherent, xp.abs(forms(xp, a, v) - w)


def link(
    xp: Any, w: Array, noise: Array, step: Array | float = 0.0, is_real: Array | None = None
) -> Array:
    """Return how each value is linked to the next, from the noise of each, if parted by `step`."""
    gaps, noise = w[..., 1:] - w[..., :-1], noise[..., 1:] + noise[..., :-1]
    tied, blurred = ties_at(gaps, noise, step)
    tied = tied if is_real is None else tied & is_real[..., 1:]
    return xp.astype(tied, xp.int8) + xp.astype(tied & blurred, xp.int8)


def part_ties(
    backend: Backend,
    a: Array,
    b: Array | None,
    mask: Array | None,
    w: Array,
    v: Array,
    *,
    moves: bool,
    may_wait: bool,
) -> Arrays:
    """Return the values, the vectors and their links. This is a primitive.

    With `moves`, values that tie are set a step apart, and their vectors in general position.
    """
    xp = backend.xp
    apart = xp.zeros_like(w[..., 1:], dtype=xp.int8)
    return only_if(
        backend,
        may_tie(xp, w, mask),
        may_wait,
        lambda: _part(xp, zero_padding(xp, a, mask), b, mask, w, v, moves),
        (w, v, apart),
    )


def _part(
    xp: Any, a: Array, b: Array | None, mask: Array | None, w: Array, v: Array, moves: bool
) -> Arrays:
    is_real = real_pairs(xp, mask)
    inherent, error = rounding_errors(xp, a, b if b is None else zero_padding(xp, b, mask), w, v)
    noise = INHERENT_MARGIN * inherent + SOLVER_MARGIN * error
    if not moves:
        return w, v, link(xp, w, noise, is_real=is_real)
    size, eps = _sizes(xp, w, noise, is_real), epsilon(xp, w)
    step = step_of(eps) * xp.minimum(size[..., 1:], size[..., :-1])
    gaps = w[..., 1:] - w[..., :-1]
    if is_real is not None:
        gaps = select(xp, is_real[..., 1:], gaps, xp.inf)
    members = xp.sum(xp.astype(same_group(xp, gaps <= CHAIN_STEPS * step), w.dtype), axis=-1)
    short_step = step * xp.clip(widest_group(eps) / members[..., 1:], max=1.0)
    moved = w + _shifts(xp, short_step - gaps)
    # The zero matrix has no size to keep, and stays semidefinite.
    is_zero = xp.all(w == 0, axis=-1, keepdims=True)
    moved = zero_ghosts(xp, xp.where(is_zero, moved - moved[..., :1], moved), is_real)
    links = link(xp, w, xp.where(is_zero, size, noise), step, is_real)
    return moved, _mix(xp, v, same_group(xp, gaps <= CHAIN_STEPS * short_step)), links


def _sizes(xp: Any, w: Array, noise: Array, is_real: Array | None) -> Array:
    """Return the size of each value. A zero inside the spectrum takes that of the nearest level."""
    size = xp.abs(w)
    is_level = size > noise if is_real is None else (size > noise) & is_real
    has_both_signs = xp.any(is_level & (w < 0), axis=-1) & xp.any(is_level & (w > 0), axis=-1)
    nearest = xp.min(select(xp, is_level, size, xp.inf), axis=-1, keepdims=True)
    size = xp.where(has_both_signs[..., None] & ~is_level, nearest, size)
    return select(xp, xp.any(w != 0, axis=-1, keepdims=True), size, size_of_zero(epsilon(xp, w)))


def _shifts(xp: Any, lack: Array) -> Array:
    """Return the least shifts of the values that widen each gap by what it lacks."""
    i, j = pairs(indices(xp, lack))
    # Each sum starts afresh, so that large values cannot swamp the steps of small ones.
    sums = xp.cumulative_sum(select(xp, j >= i, lack[..., None, :]), axis=-1)
    zero = xp.zeros_like(lack[..., :1])
    up = xp.concat([zero, xp.max(sums, axis=-2)], axis=-1)
    down = xp.concat([xp.max(sums, axis=-1), zero], axis=-1)
    return (select(xp, up > 0, up) - select(xp, down > 0, down)) / 2


def direction(xp: Any, v: Array) -> Array:
    """Return a fixed vector with no symmetry, in the dtype of the vectors."""
    place = xp.astype(indices(xp, v) + 1, v.dtype)
    u = 1.5 + xp.sin(2.4 * place)
    return u * xp.exp(0.7j * place**2) if is_complex(xp, v) else u


def _mix(xp: Any, v: Array, same: Array) -> Array:
    """Reflect each group's vectors in its part of `direction`.

    Symmetry can empty the diagonal of a block of the gradient, from which `settle` reads the rest.
    """
    u = direction(xp, v)
    length = xp.sum(select(xp, same, xp.abs(u) ** 2), axis=-1, keepdims=True)
    outer = select(xp, same, u[:, None] * conj(xp, u))
    mixed = fix_phase(xp, v - v @ (outer * (2 / length)))
    return xp.where(xp.count_nonzero(same, axis=-2, keepdims=True) > 1, mixed, v)


def groups(xp: Any, linked: Array) -> Array:
    """Number the chains of linked neighbours."""
    first = xp.zeros((*linked.shape[:-1], 1), dtype=xp.int32, device=device(linked))
    return xp.cumulative_sum(xp.concat([first, xp.astype(~linked, xp.int32)], axis=-1), axis=-1)


def same_group(xp: Any, linked: Array) -> Array:
    return xp.equal(*pairs(groups(xp, linked)))


def lacks_second_tangent(xp: Any, w: Array, links: Array, is_real: Array | None) -> Array:
    """Mark the values so near another that eps/gap², the noise of a second tangent, can show."""
    eps, edge = epsilon(xp, w), xp.zeros_like(links[..., :1], dtype=xp.bool)
    # That noise is then 1e-3 in double precision and 0.25 in single.
    least = math.sqrt(eps) * (32.0 if eps < 1e-10 else 2.0) * xp.abs(w[..., 1:])
    near = (links != APART) | (w[..., 1:] - w[..., :-1] < least)
    near = near if is_real is None else near & is_real[..., 1:]
    return xp.concat([near, edge], axis=-1) | xp.concat([edge, near], axis=-1)


def true_gaps(xp: Any, w: Array, links: Array, is_real: Array | None) -> tuple[Array, Array]:
    """Return λⱼ − λᵢ, and where it is more than noise."""
    w_i, w_j = pairs(w)
    gaps, radius = w_j - w_i, xp.max(xp.abs(w), axis=-1)[..., None, None]
    # A long chain can end in values that are well apart. The added eps serves the zero matrix.
    eps = epsilon(xp, w)
    near = xp.abs(gaps) <= 16 * math.sqrt(w.shape[-1]) * eps * (radius + eps)
    is_noise = (gaps == 0) | (same_group(xp, links == BLURRED) & near)
    return gaps, ~is_noise if is_real is None else ~is_noise & xp.logical_and(*pairs(is_real))


# The backward pass


class Settle(NamedTuple):
    """(w, links, is_real, w̄, G, pull) → (T, where it stands in for twist/gap, what is refused).

    `pull` is Σₖ |vₖᵢ|·|v̄ₖᵢ|. This is a rule so that a trace can skip it at run time, and all that
    it returns is constant.
    """

    may_wait: bool

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        xp, (w, links, is_real, _, g, _) = backend.xp, inputs
        radius = xp.max(xp.abs(w), axis=-1, keepdims=True)
        close = are_close(w[..., 1:] - w[..., :-1], radius, epsilon(xp, w)) | (links != APART)
        close = close if is_real is None else close & is_real[..., 1:]
        nothing = xp.zeros_like(g, dtype=xp.int8)
        idle = xp.zeros_like(g), nothing, nothing[..., 0, 0]

        def look_closer() -> Arrays:
            needed = close & _may_serve(xp, *inputs)
            return only_if(backend, needed, self.may_wait, lambda: settle(xp, *inputs), idle)

        return only_if(backend, close, self.may_wait, look_closer, idle)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        return None, None, None

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        return (None,) * len(inputs)


def _may_serve(
    xp: Any, w: Array, links: Array, is_real: Array | None, w_bar: Array, g: Array, pull: Array
) -> Array:
    """Mark the neighbours that `settle` may serve. A large float32 matrix always has close ones."""
    eps, distance = epsilon(xp, w), xp.abs(xp.subtract(*pairs(w)))
    is_far = ~are_close(distance, _largest(xp, xp.abs(w[..., None, :])), eps)
    rounding = 2 * (_largest(xp, pull[..., None, :]) + _largest(xp, xp.abs(g)))
    unit = select(xp, rounding > 0, rounding, 1.0)
    far = xp.abs(g - adjoint(xp, g)) / (2 * unit) / select(xp, is_far, distance, xp.inf)
    largest = _largest(xp, far)
    squares = _squares(xp, far, select(xp, largest > 0, largest, 1.0))
    norm = largest[..., 0] * xp.sqrt(squares)[..., None]
    gaps, sizes = w[..., 1:] - w[..., :-1], xp.maximum(xp.abs(w[..., 1:]), xp.abs(w[..., :-1]))
    again = xp.clip(eps**0.4 * sizes / select(xp, gaps > 0, gaps, 1.0), min=1.0)
    return (links != APART) | is_unclear(eps * again, gaps, norm, w.shape[-1], eps)


def settle(
    xp: Any, w: Array, links: Array, is_real: Array | None, w_bar: Array, g: Array, pull: Array
) -> Arrays:
    """Apply the table. See `Settle`."""
    eps, n = epsilon(xp, w), w.shape[-1]
    gaps, resolved = true_gaps(xp, w, links, is_real)
    twist, distance = (g - adjoint(xp, g)) / 2, xp.abs(gaps)
    mean_pull = xp.multiply(*pairs(xp.sqrt(pull)))
    rounding = twist_rounding(mean_pull, xp.abs(g), adjoint(xp, xp.abs(g)), eps)
    noise, inverse = twist_noise(rounding, eps), 1 / select(xp, gaps != 0, gaps, xp.inf)
    direct = twist * inverse
    blur = select(xp, gaps != 0, rounding * xp.abs(inverse) / math.sqrt(n), xp.inf)

    own = xp.equal(*pairs(indices(xp, w)))
    is_pair = ~own if is_real is None else ~own & xp.logical_and(*pairs(is_real))
    tied = same_group(xp, links != APART)
    radius = _largest(xp, xp.abs(w[..., None, :]))
    close = tied | are_close(gaps, radius, eps)
    # The floor keeps noise from counting as a gradient where the loss is stationary.
    far = select(xp, ~close, xp.abs(direct) + blur * eps**-0.5)
    whole = xp.maximum(_largest(xp, far), _largest(xp, xp.abs(w_bar[..., None, :])))

    unit = select(xp, whole > 0, whole, 1.0)
    on_values = _squares(xp, w_bar[..., None, :], unit)
    norm = unit * xp.sqrt(_squares(xp, far, unit) + on_values)[..., None, None]

    # A second derivative divides the noise by the gap once more.
    again = xp.clip(eps**0.4 * xp.abs(w[..., None] * inverse), min=1.0)
    again = rounding * xp.maximum(again, adjoint(xp, again))
    unclear = is_unclear(again, gaps, xp.maximum(norm, xp.abs(direct)), n, eps)
    is_pulled = xp.logical_or(*pairs(xp.any(g != 0, axis=-2)))
    is_parted = same_group(xp, links == PARTED)
    # The steps of a zero matrix can vanish in an f like log(1 + w), and its twist with them.
    is_mute = ~is_pulled & (radius < eps**2) & (whole > eps**2)
    blur = select(xp, ~is_mute, blur, xp.inf)
    served = is_pair & close & (unclear | (is_parted & is_pulled) | (gaps == 0) | is_mute)

    near = served | own
    span = xp.max(select(xp, near, distance), axis=-1) / select(xp, w != 0, xp.abs(w), 1.0)

    def fit(members: Array, w_bar: Array) -> Arrays:
        return _one_function(xp, members, span[..., None], w_bar, g, pull, whole)

    model, fits, is_sure = fit(near, w_bar)
    spread = _over(xp, near, w_bar, xp.max, -xp.inf) - _over(xp, near, w_bar, xp.min, xp.inf)
    spread, fits = xp.maximum(*pairs(spread)), xp.logical_and(*pairs(fits))
    # Equal values share one ρ, even if f is so steep that it drifts across the rest of their group.
    equal_model, equal_fits, _ = fit(near & (gaps == 0), w_bar)
    is_equal = ~fits & (gaps == 0) & equal_fits[..., None]
    model, fits = xp.where(is_equal, equal_model, model), fits | is_equal
    # In a generic basis a block's other entries are about as large as the spread of its diagonal.
    is_clear = blur < spread
    miss = xp.abs(twist - model * gaps)
    # An f that cancels, as log(1 + w) does near 0, puts its own rounding into the twist.
    slack = select(xp, tied & xp.logical_and(*pairs(is_sure)), eps**0.4 * xp.abs(g - twist))
    # Where the blur is near the spread, the twist agrees with any model.
    agrees = (16 * blur < spread) & (miss <= rounding)
    modelled = served & xp.where(fits, miss <= noise + slack, agrees)

    extent = _over(xp, tied, w_bar, xp.max, -xp.inf) - _over(xp, tied, w_bar, xp.min, xp.inf)
    turns = tied & ~modelled & (xp.abs(twist) > noise + eps**-0.4 * extent[..., None] * distance)
    has_none = tied & xp.any(tied & xp.any(turns, axis=-1)[..., None, :], axis=-1)[..., None]

    is_clear = (gaps != 0) & (is_clear | (xp.abs(twist) > noise))
    turn = select(xp, ~has_none, xp.where(modelled, model, select(xp, is_clear | ~served, direct)))
    # On a kink of f, as in max(w, 0) or |w| at a null space, one bounded term is as good as any.
    is_flat = _over(xp, tied, xp.abs(w_bar), xp.min, xp.inf) == 0
    is_even = fit(near, xp.where(w < 0, -w_bar, w_bar))[1]
    has_kink = tied & ~fits & (is_flat | is_even)[..., None]
    doubt = select(xp, served & ~modelled & ~has_none & ~has_kink, xp.minimum(blur, spread))
    size = _squares(xp, select(xp, is_pair, turn), unit) + on_values
    first = _squares(xp, doubt, unit) > (1e-4 if eps < 1e-10 else 1e-2) * xp.clip(size, min=1.0)
    matters = xp.maximum(xp.abs(turn), spread) > eps**0.4 * whole
    second = xp.any(served & ~has_none & matters, axis=(-2, -1))
    refused = xp.maximum(xp.astype(first, xp.int8) * FIRST, xp.astype(second, xp.int8) * SECOND)

    replaced = is_pair & (served | has_none | (~resolved & ~is_pulled))
    return turn, xp.astype(replaced, xp.int8), refused


def _one_function(
    xp: Any, near: Array, span: Array, w_bar: Array, g: Array, pull: Array, whole: Array
) -> Arrays:
    """Fit w̄ = ρ·Gᵢᵢ/2 + κ around each value. Return T, where it fits, and where not by chance.

    For the loss ⟨C, f(A)⟩, Gᵢⱼ = 2 cᵢⱼ fⱼ and w̄ᵢ = cᵢᵢ f′ᵢ, while Tᵢⱼ = cᵢⱼ (f′ᵢ + f′ⱼ)/2.
    `span` is the distance to the farthest value that is `near`, relative to each value.
    """
    eps = epsilon(xp, g)
    unit = _over(xp, near, pull, xp.max, 0.0)
    unit = select(xp, unit > 0, unit, 1.0)[..., None]
    own_x, own_y = diagonal(xp, g)[..., None] / 2 / unit, w_bar[..., None]
    x = select(xp, near, diagonal(xp, g)[..., None, :] / 2 / unit)
    y = select(xp, near, w_bar[..., None, :])
    count = xp.sum(xp.astype(near, x.dtype), axis=-1, keepdims=True)
    drift = drift_of(xp, span, xp.zeros_like(span), eps)

    def mean(z: Array) -> Array:
        return xp.sum(z, axis=-1, keepdims=True) / count

    def fit(x: Array, y: Array) -> tuple[Array, Array]:
        slope = mean(x * y) / xp.clip(mean(x * x), min=least_square(eps))
        allowed = drift * xp.max(xp.abs(y), axis=-1, keepdims=True) + negligible(whole, eps)
        return slope, xp.max(xp.abs(y - slope * x), axis=-1, keepdims=True) <= allowed

    slope, fits = fit(x, y)
    x_apart, y_apart = (select(xp, near, z - mean(z)) for z in (x, y))
    other_slope, other_fits = fit(x_apart, y_apart)
    # A line passes through any two points.
    is_level = xp.max(xp.abs(y_apart), axis=-1, keepdims=True) <= eps**0.5 * whole
    other_fits = is_level | (other_fits & (count > 2))
    constant = select(xp, ~fits, mean(y) - other_slope * mean(x))
    slope = xp.where(fits, slope, other_slope)
    slope = own_slope(slope, own_x, own_y - constant, eps)  # ρ changes along a group
    half = slope * (adjoint(xp, g) / unit) / 4
    # In single precision, one spare point fits by chance once in a few hundred times.
    spare = count - xp.where(fits, xp.ones_like(count), 2 * xp.ones_like(count))
    is_sure = (fits | other_fits) & ~is_level & (spare > (0 if eps < 1e-10 else 1))
    return half + adjoint(xp, half), (fits | other_fits)[..., 0], is_sure[..., 0]


def _over(xp: Any, members: Array, x: Array, reduce: Any, neutral: float) -> Array:
    """Reduce `x` over the members that each row marks."""
    return reduce(select(xp, members, x[..., None, :], neutral), axis=-1)


def _largest(xp: Any, x: Array) -> Array:
    return xp.max(x, axis=(-2, -1), keepdims=True)


def _squares(xp: Any, x: Array, unit: Array) -> Array:
    return xp.sum((xp.abs(x) / unit) ** 2, axis=(-2, -1))


# Refusal

_REMEDY = (
    "Build the loss with anyeig.matrix_function or density_matrix, which are exact there, or pass "
    "a factor to eigh for a broadened, approximate derivative."
)


def refuse(backend: Backend, x: Array, refused: Array, order: str, raises: bool) -> Array:
    """Raise if `refused` holds anywhere and can be read. Otherwise give NaN there."""
    xp = backend.xp
    if raises and backend.is_readable(refused):
        if not xp.any(refused):
            return x
        raise NotImplementedError(
            f"the {order} derivative of this loss cannot be found from eigh, because eigenvalues "
            f"tie, or nearly. {_REMEDY}"
        )
    return select(xp, ~refused, x, xp.nan)


class LastDerivative(NamedTuple):
    """(x, refused) → (x,), whose own derivative is refused where `refused` is not 0."""

    raises: bool

    def forward(self, backend: Backend, *inputs: Array) -> Arrays:
        return (inputs[0] * 1,)

    def jvp(self, backend: Backend, inputs: Arrays, outputs: Arrays, tangents: Arrays) -> Arrays:
        (_, refused), (x_dot, *_) = inputs, tangents
        if x_dot is None:
            return (None,)
        return (refuse(backend, x_dot, (refused != 0) & (x_dot != 0), "second", self.raises),)

    def vjp(self, backend: Backend, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Arrays:
        return *self.jvp(backend, inputs, outputs, cotangents), None
