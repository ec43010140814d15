"""A consumer's mypy sees the types, and results keep the array type."""

import subprocess
import sys

CONSUMER = """
from typing import Any, assert_type

import numpy as np

import anyeig


class Tensor:
    shape: tuple[int, ...]


def consume(x: Tensor, a: np.ndarray[Any, Any], op: anyeig.Operator) -> None:
    w, v = anyeig.eigh(x, anyeig.factorize(x))
    assert_type((w, v), tuple[Tensor, Tensor])
    assert_type(anyeig.eighb(x).eigenvectors, Tensor)
    assert_type(anyeig.pack([x, x]), tuple[Tensor, Tensor])
    assert_type(anyeig.density_matrix(x, n_electrons=2).density, Tensor)
    assert_type(anyeig.kalman.fit_noise(x, [[1]], [[1]]).q, Tensor)
    assert_type(anyeig.logm(a), np.ndarray[Any, Any])
    assert_type(anyeig.eigvalsh([[1.0]]), Any)
    assert_type(anyeig.partial_eigh(x, 2).eigenvalues, Tensor)
    assert_type(anyeig.partial_eigh(op, 2).eigenvalues, Any)
    assert_type(anyeig.online.PerturbedLeader(2, 9, like=x).predict(), Tensor)
    assert_type(anyeig.online.StreamingPCA[Tensor](2).partial_fit(x).components_, Tensor)
    assert_type(anyeig.eigh_vjp(x)[1](None, x), tuple[Tensor, Tensor | None])
    anyeig.partial_eigh(x, 2, which="LM")  # type: ignore[arg-type]
    anyeig.eigh(x, scheme="cholesky")  # type: ignore[arg-type]
    anyeig.logm(x, on_error="ignore")  # type: ignore[arg-type]
    anyeig.eigh(x, scheme=1)  # type: ignore[arg-type]
"""


def test_a_consumer_passes_strict_checks(tmp_path):
    (tmp_path / "consumer.py").write_text(CONSUMER)
    # The adapters would bring in the whole of torch and JAX.
    settings = "[mypy]\nstrict = true\n[mypy-anyeig_backends.*]\nfollow_imports = skip\n"
    (tmp_path / "mypy.ini").write_text(settings)
    command = [sys.executable, "-m", "mypy", "consumer.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
