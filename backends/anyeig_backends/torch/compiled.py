"""The hook under torch.compile. Dynamo cannot trace a custom jvp, so it must not look inside."""

from typing import Any

import torch

from anyeig.extend import Array, Arrays
from anyeig_backends.torch import BACKEND, autograd, opaque


@torch.compiler.allow_in_graph
def _apply(module: str, name: str, fields: tuple[Any, ...], *inputs: Array) -> Arrays:
    bound = autograd.Bound(BACKEND, opaque.rebuild(module, name, fields))
    return autograd.RuleFunction.apply(bound.given(inputs), *inputs)


def apply(rule: Any, inputs: Arrays) -> Arrays:
    return _apply(type(rule).__module__, type(rule).__name__, tuple(rule), *inputs)
