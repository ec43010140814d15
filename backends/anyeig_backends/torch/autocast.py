"""Keep autocast from lowering the precision of products."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

# torch's own test for autocast on any device overlooks MPS.
_DEVICES = "cpu", "cuda", "mps", "xpu"


def disabled() -> contextlib.AbstractContextManager[Any]:
    # Entering autocast costs microseconds, so do it only to turn it off.
    for device in _DEVICES:
        if torch.is_autocast_enabled(device):
            return _disabled_from(device)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _disabled_from(device: str) -> Iterator[None]:
    with torch.autocast(device, enabled=False), disabled():
        yield
