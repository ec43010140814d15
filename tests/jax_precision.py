"""JAX's switch for 64 bits, whose own context manager has moved between releases."""

import contextlib

import pytest


@contextlib.contextmanager
def enable_x64(is_enabled=True):
    config = pytest.importorskip("jax").config
    before = config.jax_enable_x64
    config.update("jax_enable_x64", is_enabled)
    try:
        yield
    finally:
        config.update("jax_enable_x64", before)
