"""The torch adapter."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from anyeig.extend import Array, Arrays, Rule
from anyeig_backends import cpu
from anyeig_backends.cuda.torch import TorchGpu
from anyeig_backends.generic import GenericBackend
from anyeig_backends.torch import autocast, autograd, facts, steps, threads
from anyeig_backends.torch import namespace as xp


class TorchBackend(GenericBackend):
    def plan(self, function: Callable[..., Any], keywords: list[str], arguments: Arrays) -> Any:
        if torch.compiler.is_compiling():
            return self.call
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise TypeError("torch.jit.trace would record a constant. Use torch.compile.")
        return steps.plan(self, function, keywords, arguments) or self.call

    def apply(self, rule: Rule, *inputs: Array) -> Arrays:
        if torch.compiler.is_compiling():
            # Importing this module imports dynamo, which takes seconds.
            from anyeig_backends.torch import compiled

            return compiled.apply(rule, inputs)
        if self._is_watched(inputs) or not all(map(facts.holds_data, inputs)):
            return autograd.apply(autograd.Bound(self, rule), inputs)
        with self.exact_arithmetic():
            return rule.forward(self, *inputs)

    def detach(self, x: Array) -> Array:
        return None if x is None else x.detach()

    def slope(self, f: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return autograd.slope(f)

    def eigh(self, a: Array, *, vectors: bool) -> tuple[Array, Array | None]:
        if _GPU.takes(a):
            return _GPU.eigh(a, vectors=vectors)
        return self.library_eigh(a, vectors=vectors)

    def convergence_error(self) -> type[Exception]:
        return torch.linalg.LinAlgError  # type: ignore[attr-defined]

    def cholesky(self, b: Array) -> Array:
        lower, info = torch.linalg.cholesky_ex(b)
        return lower.masked_fill((info != 0)[..., None, None], torch.nan)

    def invert_upper(self, u: Array) -> Array:
        eye = torch.eye(u.shape[-1], dtype=u.dtype, device=u.device)
        return torch.linalg.solve_triangular(u, eye, upper=True)

    def accelerate(self, primitive: Callable[..., Any], *arrays: Array, **options: Any) -> Any:
        present = [x for x in arrays if x is not None]
        if all(map(self.is_on_host, present)) and not self._is_watched(arrays):
            return cpu.accelerate(self, primitive, arrays, options)
        if all(map(_GPU.takes, present)):
            return _GPU.accelerate(primitive, *arrays, **options)
        return primitive(self, *arrays, **options)

    def route(self, shape: tuple[int, ...], like: Array) -> tuple[str, str]:
        if like.is_cuda:
            return _GPU.route(shape)
        return cpu.route(shape) if like.is_cpu else super().route(shape, like)

    def exact_arithmetic(self) -> contextlib.AbstractContextManager[Any]:
        return autocast.disabled()

    def asarray(self, x: Array) -> Array:
        if x.layout != torch.strided:
            raise TypeError(f"expected a dense tensor, got {x.layout}. Call .to_dense() first.")
        return x

    def signature(self, x: Array) -> Any:
        # A wrapper or a placeholder may have symbols for sizes.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return None
        if facts.is_plain(x) or (x.layout == torch.strided and facts.holds_data(x)):
            return type(x), x.dtype, x.shape, x.device
        return None

    def is_readable(self, x: Array) -> bool:
        return not torch.compiler.is_compiling() and facts.is_readable(x)

    def is_on_host(self, x: Array) -> bool:
        return x.is_cpu and self.is_readable(x)

    def is_tracked(self, *arrays: Array) -> bool:
        is_compiling = torch.compiler.is_compiling()
        for x in arrays:
            if x is not None and (
                is_compiling
                or (x.requires_grad and torch.is_grad_enabled())
                or is_functorch_wrapped_tensor(x)
                or forward_ad.unpack_dual(x).tangent is not None
            ):
                return True
        return False

    def _is_watched(self, arrays: Arrays) -> bool:
        """Under torch.func, NumPy cannot view even a constant."""
        return self.is_tracked(*arrays) or torch._C._are_functorch_transforms_active()

    def has_room(self, size: int, like: Array) -> bool:
        if like.is_cuda:
            return size <= torch.cuda.get_device_properties(like.device).total_memory
        return super().has_room(size, like)

    def to_numpy(self, x: Array) -> Array:
        return x.numpy(force=True)

    def from_numpy(self, x: Array) -> Array:
        return torch.from_numpy(x)

    def team(self) -> cpu.Team:
        return threads.team()


BACKEND: Any = TorchBackend(xp, "torch")
_GPU = TorchGpu(BACKEND)
