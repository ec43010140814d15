"""The hook that binds a `Rule` to JAX's transformations.

`forward_p` is the rule, and its derivative is `tangent_p`: a linear map that evaluates by
`rule.jvp` and transposes by `rule.vjp`. They are primitives because JAX inlines a `custom_jvp`
wherever it splits known from unknown inputs: inside another rule in reverse mode, and in the body
of a scan. A second derivative then comes out wrong, silently. `cotangent_p` is the pullback of
`eigh`, which inspects its cotangents, so that JAX could not transpose it back by itself.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from anyeig.extend import (
    Array,
    Arrays,
    Backend,
    EighRule,
    FactorRule,
    Rule,
    Status,
    fermi,
    unrecorded,
)
from anyeig_backends import cpu
from anyeig_backends.jax import host, renamed

_LEAST_CALLBACK = 2000  # entries, below which a callback costs more than the kernels gain
Slots = tuple[bool, ...]  # which entries of a tuple are arrays, and not None


class Bound(NamedTuple):
    """The constant part of a call. A primitive takes and returns only arrays that are present."""

    backend: Backend
    kind: type  # rules of different kinds can be equal as tuples
    rule: Rule
    inputs: Slots
    outputs: Slots
    tangents: Slots = ()
    cotangents: Slots = ()
    recorded: Rule | None = None  # what takes the rule's place once it is differentiated


def apply(backend: Backend, rule: Rule, inputs: Arrays) -> Arrays:
    """Implement `Backend.apply` under a transformation."""
    plain = unrecorded(rule)
    return _bind(backend, plain, inputs, None if plain is rule or plain == rule else rule)


def _bind(backend: Backend, rule: Rule, inputs: Arrays, recorded: Rule | None = None) -> Arrays:
    specs = tuple(x if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
    key: Any = backend, type(rule), rule, specs, jax.dtypes.canonicalize_dtype(float)
    # Only a tuple is sure to hold no arrays, which the cache would keep alive.
    outputs = (_output_specs if isinstance(rule, tuple) else _output_specs.__wrapped__)(*key)
    bound = Bound(backend, type(rule), rule, _slots(inputs), _slots(outputs), recorded=recorded)
    arrays = _vary_alike(tuple(map(_gathered, _present(inputs))))
    results = forward_p.bind(*arrays, bound=bound, specs=_present(outputs))
    return _spread(bound.outputs, results)


@functools.lru_cache(maxsize=1024)
def _output_specs(backend: Backend, kind: type, rule: Rule, inputs: Arrays, default: Any) -> Arrays:
    """Trace the rule for its shapes. `kind` and the `default` dtype only key the cache."""
    outputs = jax.eval_shape(functools.partial(rule.forward, backend), *inputs)
    return tuple(x if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs)


def _gathered(x: Array) -> Array:
    """Undo sharding over explicit mesh axes, whose types the rules do not propagate."""
    sharding = jax.typeof(x).sharding
    return renamed.reshard(x, _whole(sharding)) if any(sharding.spec) else x


def _whole(sharding: Any) -> Any:
    return jax.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec())


def _vary_alike(arrays: Arrays) -> Arrays:
    """Under `shard_map`, mark all arrays as varying over each mesh axis over which any does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return arrays
    own = list(map(renamed.varying_axes, arrays))
    union = frozenset().union(*own)
    return tuple(renamed.vary(x, tuple(union - axes)) for x, axes in zip(arrays, own, strict=True))


def _slots(arrays: Sequence[Array]) -> Slots:
    return tuple(x is not None for x in arrays)


def _present(arrays: Sequence[Array]) -> Arrays:
    return tuple(x for x in arrays if x is not None)


def _spread(slots: Slots, arrays: Sequence[Array]) -> Arrays:
    remaining = iter(arrays)
    return tuple(next(remaining) if is_present else None for is_present in slots)


def _chosen(slots: Slots, entries: Sequence[Array]) -> Arrays:
    return tuple(x for x, is_present in zip(entries, slots, strict=True) if is_present)


def _fit(x: Array, like: Any) -> Array:
    """Give a result the shape and dtype that were promised for it; None is zero."""
    if x is None:
        return jnp.zeros(like.shape, like.dtype)
    return jnp.broadcast_to(x.astype(like.dtype), like.shape)


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _nonzero(x: Array) -> Array:
    return None if isinstance(x, ad.Zero) else x


def _zero_like(x: Array) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def branch(needed: Array, work: Callable[[], Arrays], idle: Arrays) -> Arrays:
    """Implement `Backend.branch`."""

    def like_idle(results: Arrays) -> Arrays:
        return _vary_alike((*map(_fit, results, idle), needed))[:-1]

    return jax.lax.cond(needed, lambda: like_idle(work()), lambda: like_idle(idle))


# The rule itself


def _forward(*arrays: Array, bound: Bound, specs: Arrays) -> list[Array]:
    with bound.backend.exact_arithmetic():
        outputs = bound.rule.forward(bound.backend, *_spread(bound.inputs, arrays))
    return list(map(_fit, _chosen(bound.outputs, outputs), specs))


def _lower_on_cpu(context: Any, *operands: Any, bound: Bound, specs: Arrays) -> Any:
    evaluate: Callable[..., Any] = _forward_in_xla
    is_exported = context.module_context.lowering_parameters.for_export
    if _is_unsplit(context.module_context.axis_context) and not is_exported:  # it has no Python
        if _gains_from_callback(bound.rule, specs[0].shape, context.avals_in[0].shape[-1]):
            evaluate = _call_back
        elif isinstance(bound.rule, EighRule):  # XLA's own compiles slowly
            evaluate = functools.partial(_forward_with_remedy, _call_back)
    return mlir.lower_fun(evaluate)(context, *operands, bound=bound, specs=specs)


def _forward_in_xla(*arrays: Array, bound: Bound, specs: Arrays) -> Sequence[Array]:
    if isinstance(bound.rule, EighRule) and bound.rule.scheme != "stable":
        return _forward_with_remedy(_forward_stably, *arrays, bound=bound, specs=specs)
    return _forward(*arrays, bound=bound, specs=specs)


def _forward_stably(*arrays: Array, bound: Bound, specs: Arrays) -> list[Array]:
    a, b, _, *others = _spread(bound.inputs, arrays)
    inputs = a, b, None, *others  # the basis may be another scheme's
    rule = cast(EighRule, bound.rule)._replace(scheme="stable")
    bound = bound._replace(rule=rule, inputs=_slots(inputs))
    return _forward(*_present(inputs), bound=bound, specs=specs)


def _forward_with_remedy(
    remedy: Callable[..., Any], *arrays: Array, bound: Bound, specs: Arrays
) -> Arrays:
    """Solve again only if a problem proves ill-conditioned, as an eager call does."""
    outputs = tuple(_forward(*arrays, bound=bound, specs=specs))
    _, _, status, _ = _spread(bound.outputs, outputs)
    needed = jnp.any(status == Status.ILL_CONDITIONED)
    return branch(needed, lambda: remedy(*arrays, bound=bound, specs=specs), outputs)


def _is_unsplit(devices: Any) -> bool:
    """Tell whether each device runs the program as written: XLA cannot split a callback."""
    if isinstance(devices, mlir.SPMDAxisContext):
        return devices.manual_axes == frozenset(devices.mesh.axis_names)
    return isinstance(devices, mlir.ShardingContext) and devices.num_devices == 1


def _call_back(*arrays: Array, bound: Bound, specs: Arrays) -> Sequence[Array]:
    inputs, outputs = _spread(bound.inputs, arrays), _spread(bound.outputs, specs)
    return _present(host.callback(bound.rule, inputs, outputs))


def _gains_from_callback(rule: Rule, shape: tuple[int, ...], n: int) -> bool:
    """Tell whether NumPy beats XLA, from the shape of the rule's first output."""
    if isinstance(rule, EighRule):
        return cpu.route((*shape, n))[0] != "lapack" and math.prod(shape) * n >= _LEAST_CALLBACK
    if isinstance(rule, FactorRule):
        return cpu.route(shape)[0] == "kernel" and math.prod(shape) >= _LEAST_CALLBACK
    # XLA would compile every step that the search might take.
    return isinstance(rule, fermi.FermiLevelRule)


def _forward_jvp(primals: Arrays, tangents: Arrays, *, bound: Bound, specs: Arrays) -> Any:
    if bound.recorded is not None:
        outputs = _bind(bound.backend, bound.recorded, _spread(bound.inputs, primals))
        whole = bound._replace(rule=bound.recorded, outputs=_slots(outputs), recorded=None)
        present = _present(outputs)
        dots = _push(whole, (*primals, *present), _spread(bound.inputs, tangents), present)
        return _chosen(bound.outputs, outputs), _chosen(bound.outputs, _spread(whole.outputs, dots))
    outputs = forward_p.bind(*primals, bound=bound, specs=specs)
    return outputs, _push(bound, (*primals, *outputs), _spread(bound.inputs, tangents), outputs)


def _push(bound: Bound, point: Arrays, tangents: Arrays, like: Sequence[Array]) -> list[Array]:
    """Apply the derivative at `point`, which is the inputs and then the outputs."""
    tangents = tuple(map(_nonzero, tangents))
    if not _present(tangents):
        return list(map(_zero_like, like))
    specs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like if _is_inexact(x))
    bound = bound._replace(tangents=_slots(tangents))
    results = iter(tangent_p.bind(*point, *_present(tangents), bound=bound, specs=specs))
    return [next(results) if _is_inexact(x) else _zero_like(x) for x in like]


def _drop_unused(used: list[bool], *context: Any) -> Any:
    """Skip eigenvectors that were asked for only in case of a derivative."""
    equation = context[-1]  # from 0.12, after the liveness of inputs, which only effects need
    if not any(used):
        return [False] * len(equation.invars), None
    bound, specs = equation.params["bound"], equation.params["specs"]
    rule = bound.rule
    if isinstance(rule, EighRule) and bound.outputs[1] and not (used[1] or rule.moves):
        kept = (True, False, True)
        bound = bound._replace(
            rule=rule._replace(vectors=False),
            outputs=(*kept, False),
            recorded=bound.recorded or rule,
        )
        equation = equation.replace(
            outvars=list(_chosen(kept, equation.outvars)),
            params={"bound": bound, "specs": _chosen(kept, specs)},
        )
    return [True] * len(equation.invars), equation


# Its derivative


def _split(bound: Bound, arrays: Sequence[Array]) -> tuple[Arrays, Arrays, Arrays]:
    """Return the inputs, the outputs and the tangents among the operands of `tangent_p`."""
    n_inputs, n_known = len(bound.inputs), len(bound.inputs + bound.outputs)
    entries = _spread(bound.inputs + bound.outputs + bound.tangents, arrays)
    return entries[:n_inputs], entries[n_inputs:n_known], entries[n_known:]


def _varying(outputs: Arrays) -> Slots:
    return tuple(x is not None and _is_inexact(x) for x in outputs)


def _tangent(*arrays: Array, bound: Bound, specs: Arrays) -> list[Array]:
    inputs, outputs, tangents = _split(bound, arrays)
    with bound.backend.exact_arithmetic():
        results = bound.rule.jvp(bound.backend, inputs, outputs, tangents)
    return list(map(_fit, _chosen(_varying(outputs), results), specs))


def _tangent_jvp(primals: Arrays, tangents: Arrays, *, bound: Bound, specs: Arrays) -> Any:
    results = tangent_p.bind(*primals, bound=bound, specs=specs)
    n_point = sum(bound.inputs + bound.outputs)
    linear = _push(bound, primals[:n_point], _spread(bound.tangents, tangents[n_point:]), results)
    if not _present(tuple(map(_nonzero, tangents[:n_point]))):
        return results, linear
    evaluate = functools.partial(_tangent, bound=bound, specs=specs)
    curved = _differentiate(evaluate, primals, tangents[:n_point])[1]
    return results, list(map(ad.add_tangents, linear, curved))


def _differentiate(evaluate: Callable[..., Any], primals: Arrays, tangents: Arrays) -> Any:
    """Return the jvp along the tangents of the first few primals."""
    moving = [i for i, x in enumerate(tangents) if _nonzero(x) is not None]

    def at(*point: Array) -> list[Array]:
        moved = dict(zip(moving, point, strict=True))
        return evaluate(*(moved.get(i, x) for i, x in enumerate(primals)))

    both = jax.jvp(at, [primals[i] for i in moving], [tangents[i] for i in moving])
    return [list(_vary_alike((*x, primals[0]))[:-1]) for x in both]


def _transpose(cotangents: Arrays, *arrays: Array, bound: Bound, specs: Arrays) -> list[Array]:
    inputs, outputs, tangents = _split(bound, arrays)
    cotangents = _spread(_varying(outputs), tuple(map(_nonzero, cotangents)))
    wanted = tuple(x.aval if ad.is_undefined_primal(x) else None for x in tangents)
    pull = cotangent_p.bind if isinstance(bound.rule, EighRule) else _cotangent
    results = pull(
        *_present(inputs + outputs + cotangents),
        bound=bound._replace(tangents=_slots(wanted), cotangents=_slots(cotangents)),
        specs=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in _present(wanted)),
    )
    results = _chosen(bound.tangents, _spread(_slots(wanted), results))
    return [*[None] * sum(bound.inputs + bound.outputs), *results]


def _cotangent(*arrays: Array, bound: Bound, specs: Arrays) -> list[Array]:
    inputs, outputs, cotangents = _split(bound._replace(tangents=bound.cotangents), arrays)
    with bound.backend.exact_arithmetic():
        results = bound.rule.vjp(bound.backend, inputs, outputs, _conjugates(cotangents))
    results = tuple(map(_sum_to, _conjugates(_chosen(bound.tangents, results)), specs))
    return list(_vary_alike((*results, arrays[0]))[:-1])


def _cotangent_jvp(primals: Arrays, tangents: Arrays, **parameters: Any) -> Any:
    return _differentiate(functools.partial(_cotangent, **parameters), primals, tangents)


def _transpose_back(tangents: Arrays, *arrays: Array, bound: Bound, specs: Arrays) -> list[Array]:
    n_point = sum(bound.inputs + bound.outputs)
    point, outputs = arrays[:n_point], arrays[sum(bound.inputs) : n_point]
    batch = specs[0].shape[:-2]  # vmap leaves the point's own batch axis at 1
    like = [jax.ShapeDtypeStruct(batch + x.shape[len(batch) :], x.dtype) for x in outputs]
    results = _spread(bound.outputs, _push(bound, point, _spread(bound.tangents, tangents), like))
    return [None] * n_point + [
        _sum_to(_nonzero(x), given.aval) if ad.is_undefined_primal(given) else None
        for x, given in zip(_chosen(bound.cotangents, results), arrays[n_point:], strict=True)
    ]


def _conjugates(arrays: Arrays) -> Arrays:
    """Convert between JAX's complex cotangents and those that the rules use."""
    return tuple(x if x is None else jnp.conj(x) for x in arrays)


def _sum_to(x: Array, like: Any) -> Array:
    if x is not None:
        axes = tuple(axis for axis, size in enumerate(like.shape) if size == 1 != x.shape[axis])
        x = jnp.sum(x, axis=axes, keepdims=True)
        x = x if jnp.issubdtype(like.dtype, jnp.complexfloating) else x.real
    return _fit(x, like)


# What they share


def _primitive(name: str, evaluate: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    def batch(arrays: Arrays, axes: Sequence[int | None], *, bound: Bound, specs: Arrays) -> Any:
        # Rules broadcast over leading axes, so vmap reaches the kernel as one large batch.
        pairs = list(zip(arrays, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        stacked = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        specs = tuple(jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in specs)
        return primitive.bind(*stacked, bound=bound, specs=specs), [0] * len(specs)

    def shapes(first: Any, *_: Any, bound: Bound, specs: Arrays) -> list[Any]:
        return [
            first.update(x.shape, x.dtype, False, sharding=_whole(first.sharding)) for x in specs
        ]

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(shapes)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate))
    return primitive


forward_p = _primitive("anyeig", _forward)
tangent_p = _primitive("anyeig_tangent", _tangent)
cotangent_p = _primitive("anyeig_cotangent", _cotangent)
mlir.register_lowering(forward_p, mlir.lower_fun(_forward_in_xla))
mlir.register_lowering(forward_p, _lower_on_cpu, platform="cpu")
partial_eval.dce_rules[forward_p] = _drop_unused
ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_jvps[cotangent_p] = _cotangent_jvp
ad.primitive_transposes[tangent_p] = _transpose
ad.primitive_transposes[cotangent_p] = _transpose_back
