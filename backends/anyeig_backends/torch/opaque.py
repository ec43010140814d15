"""A rule's forward pass as one torch operator, so that a traced graph still reaches the kernels."""

import ast
import importlib
from collections.abc import Sequence
from typing import Any

import torch

from anyeig.extend import Array, Arrays, Rule
from anyeig_backends.torch import BACKEND


def rebuild(module: str, name: str, fields: Sequence[Any]) -> Rule:
    """Make a rule from constants that a graph can hold."""
    return getattr(importlib.import_module(module), name)(*fields)


def _run(rule: str, inputs: Sequence[Array]) -> list[torch.Tensor]:
    # A graph's first run is under a dispatch mode, where kernels would ignore lazy conjugation.
    exclude, key = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with BACKEND.exact_arithmetic(), exclude(key.Conjugate, False), exclude(key.Negative, False):
        outputs = rebuild(*ast.literal_eval(rule)).forward(BACKEND, *inputs)
    # An operator returns no None, and the strides of its results must not depend on the route.
    absent = inputs[0].new_empty((0,), dtype=torch.bool)
    return [
        (absent if x is None else x).clone(memory_format=torch.contiguous_format) for x in outputs
    ]


_operator = torch.library.custom_op(
    "anyeig::forward",
    _run,
    mutates_args=(),
    schema="(str rule, Tensor?[] inputs) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),  # it reads values on the host, which a replay would skip
)
_operator.register_fake(_run)  # the portable route gives the shapes


def forward(rule: Any, inputs: Arrays) -> Arrays:
    """Return `rule.forward(*inputs)`, computed when the graph runs."""
    spelled = repr((type(rule).__module__, type(rule).__name__, tuple(rule)))
    outputs = _operator(spelled, list(inputs))
    return tuple(None if x.dtype == torch.bool else x for x in outputs)
