"""How much the suite does: a quick run by default, or a long one with ANYEIG_LONG=1."""

import os


def is_long() -> bool:
    return os.environ.get("ANYEIG_LONG", "0") != "0"


def examples() -> int:
    """Return the number of examples that each property draws; $ANYEIG_EXAMPLES overrides it."""
    return int(os.environ.get("ANYEIG_EXAMPLES", 1000 if is_long() else 15))


def sampled(names: tuple[str, ...]) -> dict[str, str]:
    """Return the targets that get only a sample of the cases, each with the reason."""
    if is_long():
        return {}
    reasons = {"jax": "left to the long run, because JAX compiles for each shape"}
    if "strict-device1" in names:
        reasons["strict"] = "left to the long run, because strict-device1 runs the same code"
    return reasons
