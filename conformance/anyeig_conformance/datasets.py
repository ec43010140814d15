"""Reference data that is not shipped: tests that need it skip when it is absent."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

_BESIDE_CHECKOUT = Path(__file__).resolve().parents[2].parent / "shared" / "data"


def load(name: str) -> dict[str, np.ndarray]:
    """Read an archive such as "chemistry/xtb.npz" from $ANYEIG_DATA or ../shared/data."""
    path = Path(os.environ.get("ANYEIG_DATA", _BESIDE_CHECKOUT)) / name
    if not path.exists():
        pytest.skip(f"{name} is absent: set ANYEIG_DATA to the folder of reference data")
    return {key: value.copy() for key, value in _read(path).items()}


@functools.cache
def _read(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as archive:
        return dict(archive)


def entries(name: str) -> dict[str, dict[str, np.ndarray]]:
    """Read an archive whose keys are `<entry>/<field>`."""
    grouped: dict[str, dict[str, np.ndarray]] = {}
    for key, value in load(name).items():
        entry, _, field = key.rpartition("/")
        grouped.setdefault(entry, {})[field] = value
    return grouped
