"""Adapters and kernels: everything in anyeig that knows which array library it has."""

import os

# Adapters load late, so they cannot tell by themselves whether the process has forked since.
IMPORTING_PROCESS = os.getpid()
