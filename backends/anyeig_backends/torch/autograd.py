"""The hook that binds a `Rule` to every mode of torch's autodiff."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from anyeig._backend import Array, Arrays, Backend, Rule
from anyeig_backends.torch import facts


class Bound:
    """A rule with its backend. It is no tuple, because torch.func would take that apart."""

    def __init__(self, backend: Backend, rule: Rule) -> None:
        self.backend, self.rule = backend, rule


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


def _is_inexact(x: Array) -> bool:
    return x is not None and (x.is_floating_point() or x.is_complex())


def _primal(x: Array) -> Array:
    return forward_ad.unpack_dual(x).primal if _is_inexact(x) else x


def slope(f: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Differentiate an elementwise function, keeping its own parameters differentiable."""
    return torch.func.grad(lambda x: f(x).sum())
