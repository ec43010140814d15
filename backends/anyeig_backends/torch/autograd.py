"""The hook that binds a `Rule` to every mode of torch's autodiff."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from anyeig.extend import Array, Arrays, Backend, Rule, unrecorded
from anyeig_backends.torch import facts


class Bound:
    """A rule with its backend. It is no tuple, because torch.func would take that apart."""

    def __init__(self, backend: Backend, rule: Rule) -> None:
        self.backend, self.rule = backend, rule

    def given(self, inputs: Arrays) -> "Bound":
        """Drop what the rule does for the sake of derivatives, under plain vmap or compile."""
        if any(map(facts.is_differentiated, inputs)):
            return self
        return Bound(self.backend, unrecorded(self.rule))


class RuleFunction(torch.autograd.Function):
    @staticmethod
    def forward(bound: Bound, *inputs: Array) -> Arrays:
        if not all(map(facts.holds_data, inputs)) and isinstance(bound.rule, tuple):
            from anyeig_backends.torch import opaque

            return opaque.forward(bound.rule, inputs)
        with bound.backend.exact_arithmetic():
            outputs = bound.rule.forward(bound.backend, *inputs)
        # Autograd forbids changing in place an output that is a view.
        return tuple(None if x is None else x.detach() for x in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Arrays) -> None:
        ctx.bound, *arrays = inputs
        ctx.n_inputs = len(arrays)
        ctx.save_for_backward(*arrays, *output)
        ctx.save_for_forward(*arrays, *output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Arrays:
        backend, rule, saved = ctx.bound.backend, ctx.bound.rule, ctx.saved_tensors
        inputs, outputs = saved[: ctx.n_inputs], saved[ctx.n_inputs :]
        with backend.exact_arithmetic():
            return None, *rule.vjp(backend, inputs, outputs, cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Array) -> Arrays:
        backend, rule = ctx.bound.backend, ctx.bound.rule
        # torch turns forward mode off here, which would hide the rule from an outer jvp. With it
        # on, this level's own tangents must be stripped.
        with forward_ad._set_fwd_grad_enabled(True), backend.exact_arithmetic():
            saved = tuple(_primal(x) for x in ctx.saved_tensors)
            inputs, outputs = saved[: ctx.n_inputs], saved[ctx.n_inputs :]
            results = rule.jvp(backend, inputs, outputs, tangents)
            return tuple(
                torch.zeros_like(x) if tangent is None and _is_inexact(x) else tangent
                for x, tangent in zip(outputs, results, strict=True)
            )

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], bound: Bound, *inputs: Array) -> Any:
        batched = [
            None if x is None else x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(inputs, in_dims[1:], strict=True)
        ]
        outputs = RuleFunction.apply(bound, *batched)
        outputs = [None if x is None else x.expand(info.batch_size, *x.shape[1:]) for x in outputs]
        return tuple(outputs), tuple(None if x is None else 0 for x in outputs)


# torch inspects this signature at every call, which costs more than a small solve.
RuleFunction.forward.__signature__ = inspect.signature(RuleFunction.forward)  # type: ignore[attr-defined]


def apply(bound: Bound, inputs: Arrays) -> Arrays:
    """Apply a rule, also inside the older vmap of `jacobian(vectorize=True)`.

    That vmap ignores `RuleFunction.vmap`, and would drop the graph of a custom function.
    """
    bound = bound.given(inputs)
    if not any(x is not None and is_legacy_batchedtensor(x) for x in inputs):
        return RuleFunction.apply(bound, *inputs)
    levels = range(1, torch._C._vmapmode_increment_nesting())
    torch._C._vmapmode_decrement_nesting()
    for level in reversed(levels):
        inputs = tuple(x if x is None else torch._remove_batch_dim(x, level, 1, 0) for x in inputs)
    present = (x.shape[: len(levels)] for x in inputs if x is not None)
    sizes = [max(axis) for axis in zip(*present, strict=True)]
    outputs = RuleFunction.apply(bound, *inputs)
    outputs = [x if x is None else x.expand(*sizes, *x.shape[len(sizes) :]) for x in outputs]
    for level in levels:
        outputs = [x if x is None else torch._add_batch_dim(x, 0, level) for x in outputs]
    return tuple(outputs)


def _is_inexact(x: Array) -> bool:
    return x is not None and (x.is_floating_point() or x.is_complex())


def _primal(x: Array) -> Array:
    return forward_ad.unpack_dual(x).primal if _is_inexact(x) else x


def slope(f: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Differentiate an elementwise function, keeping its own parameters differentiable."""

    def derivative(x: Array) -> Array:
        value, pullback, *_ = torch.func.vjp(f, x)
        (real,) = pullback(torch.ones_like(value))
        if not value.is_complex():
            return real
        return torch.complex(real, pullback(torch.full_like(value, 1j))[0])

    return derivative
