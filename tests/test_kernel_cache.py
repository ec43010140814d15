"""The cache of compiled kernels: it survives damage, and is renewed when a source changes."""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

numba = pytest.importorskip("numba")

from anyeig_backends.cpu.kernels import compiler  # noqa: E402

DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "garbage": lambda data: data[::-1],
    "zeros inside": lambda data: data[: len(data) // 2] + bytes(64) + data[len(data) // 2 + 64 :],
}


def fresh_kernel():
    """Return a kernel that, as in a new process, knows only what is on disk."""

    def double(x):
        return 2 * x

    return compiler.kernel(double)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", [".nbi", ".nbc"], ids=["index", "data"])
def test_a_damaged_file_heals(monkeypatch, tmp_path, suffix, damage):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert fresh_kernel()(2) == 4
    (path,) = tmp_path.rglob(f"*{suffix}")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    for is_cached in False, True:
        kernel = fresh_kernel()
        assert kernel(2) == 4
        assert bool(kernel.stats.cache_hits) == is_cached


def test_a_new_index_does_not_serve_the_data_of_another_signature(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    fresh_kernel()(2)
    (data,), (index,) = tmp_path.rglob("*.nbc"), tmp_path.rglob("*.nbi")
    stale = data.read_bytes()
    index.write_bytes(b"")
    fresh_kernel()(0.25)
    data.write_bytes(stale)  # as if the job were killed between the two writes
    assert fresh_kernel()(0.25) == 0.5


def core_imports(path):
    """Yield the modules of the core that a file imports, or takes names from."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = (x.name for x in node.names if x.name.partition(".")[0] == "anyeig")
            yield from map(importlib.import_module, names)
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "anyeig":
            module = importlib.import_module(node.module)
            for x in (getattr(module, alias.name) for alias in node.names):
                yield inspect.getmodule(x) or module


KERNEL_FILES = set(Path(compiler.__file__).parent.rglob("*.py"))


def test_the_fingerprint_covers_all_of_the_core_that_kernels_compile():
    paths = KERNEL_FILES - {Path(compiler.__file__)}
    used = {Path(module.__file__) for path in paths for module in core_imports(path)}
    assert used | KERNEL_FILES == set(compiler.SOURCES)


def test_no_formula_comes_from_a_file_outside_the_fingerprint():
    """A module of the core may have imported the function that a kernel takes from it."""
    for path in KERNEL_FILES:
        parts = path.relative_to(Path(compiler.__file__).parent).with_suffix("").parts
        importlib.import_module(".".join((compiler.__package__, *parts)).removesuffix(".__init__"))
    assert {Path(inspect.getfile(step)) for step in compiler.STEPS} <= set(compiler.SOURCES)
