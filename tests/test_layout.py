"""Imports point one way: up through the core's layers, and from adapters to `anyeig.extend`."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

import anyeig
import anyeig_backends
from anyeig import extend
from anyeig_backends import cpu
from anyeig_backends.cuda import gpu

LAYERS = {
    "_base": 0,
    "_dense": 1,
    "_filter": 1,
    "_functions": 2,
    "_krylov": 2,
    "_partial": 3,
    "online": 3,
    "kalman": 4,
    "sklearn": 4,
}
# What a module of the core may import, besides the core and the standard library.
FOREIGN = {
    "anyeig": {"anyeig_backends"},  # the table of adapters
    "anyeig._base.backend": {"typing_extensions"},  # for type checkers alone
    "anyeig._base.errors": {"numpy"},  # the base class of LinAlgError
    "anyeig._base.random": {"numpy"},  # seeds
    "anyeig.sklearn": {"numpy", "sklearn"},
}

TREES = {
    ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_text("utf-8"))
    for root in (Path(package.__file__).parent for package in (anyeig, anyeig_backends))
    for path in root.rglob("*.py")
}


def imports_of(tree):
    """Yield each module that a file imports, at its top or inside a function."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in TREES else node.module


IMPORTS = {name: set(imports_of(tree)) for name, tree in TREES.items()}
CORE = sorted(name for name in TREES if name.split(".")[0] == "anyeig")


def test_the_top_of_the_core_holds_only_the_layers():
    assert {name.split(".")[1] for name in CORE[1:]} == {*LAYERS, "extend"}


def test_a_layer_imports_only_those_below_it():
    for name in set(CORE) - {"anyeig", "anyeig.extend"}:
        own = name.split(".")[1]
        for other in IMPORTS[name] & set(CORE):
            layer = other.partition(".")[2].partition(".")[0]
            assert layer == own or LAYERS.get(layer, 99) < LAYERS[own], (name, other)


def test_the_core_reaches_array_libraries_only_through_the_table():
    packages = {name: {other.split(".")[0] for other in IMPORTS[name]} for name in CORE}
    found = {name: x - sys.stdlib_module_names - {"anyeig"} for name, x in packages.items()}
    assert {name: x for name, x in found.items() if x} == FOREIGN
    assert [name for name in TREES if "anyeig_backends.table" in IMPORTS[name]] == ["anyeig"]


def test_adapters_import_only_extend():
    used = {other for name in set(TREES) - set(CORE) for other in IMPORTS[name]}
    assert used & set(CORE) == {"anyeig.extend"}


def test_extend_is_small_and_documented():
    page = (Path(__file__).parents[1] / "docs" / "adapters.md").read_text("utf-8")
    assert sorted(extend.__all__) == sorted(name for name in vars(extend) if name[0] != "_")
    assert [name for name in extend.__all__ if f"`{name}`" not in page] == []
    assert len(extend.__all__) <= 40


def test_no_import_circle_has_more_than_four_files():
    names = list(TREES)
    _, circles = connected_components(
        np.array([[y in IMPORTS[x] for y in names] for x in names]), connection="strong"
    )
    assert np.bincount(circles).max() <= 4


@pytest.mark.parametrize("table", [cpu.KERNELS, gpu.KERNELS], ids=["cpu", "cuda"])
def test_each_primitive_has_an_entry_in_each_table_of_kernels(table):
    primitives = {
        ast.unparse(node.args[0]).rpartition(".")[2]
        for name in CORE
        for node in ast.walk(TREES[name])
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "accelerate"
    }
    assert {primitive.__name__ for primitive in table} == primitives
