"""Adapters and kernels: everything in anyeig that knows which array library it has."""
