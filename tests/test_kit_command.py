"""`python -m anyeig_conformance` and the examples of its docs, run outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import anyeig_conformance

DOCS = Path(__file__).parents[1] / "docs"

NEW_FEATURE = """
import pytest
from anyeig_conformance import checks

def test_measured(target):
    checks.within("miss", 3.0 if target.name == "strict" else 0.5, 2)

def test_absent(target):
    pytest.skip("not on " + target.name)
"""


def snippet(page, language):
    return re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def python(folder, *arguments):
    """Run Python in a folder, which comes first on its path, as a folder of packages would."""
    environment = {key: x for key, x in os.environ.items() if not key.startswith("ANYEIG_")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def kit(folder, *arguments):
    done = python(folder, "-m", "anyeig_conformance", "--json", "report.json", *arguments)
    assert (folder / "report.json").exists(), done.stdout + done.stderr
    return done, json.loads((folder / "report.json").read_text())


def test_a_new_module_becomes_a_row(tmp_path):
    package = tmp_path / "anyeig_conformance"
    shutil.copytree(Path(anyeig_conformance.__file__).parent, package)
    (package / "test_new_feature.py").write_text(NEW_FEATURE)
    (package / "test_new_fault.py").write_text("import a_module_that_is_absent")
    done, report = kit(tmp_path, "numpy", "strict", "--feature", "new")
    assert done.returncode == 1
    assert report["new fault"]["any"]["status"] == "failed"
    assert report["new feature"]["numpy"] == {
        "status": "passed",
        "passed": 1,
        "failed": [],
        "skipped": {"not on numpy": 1},
        "worst_ratio": 0.25,
        "figures": {"miss": {"error": 0.5, "limit": 2}},
    }
    assert report["new feature"]["strict"]["failed"] == ["test_measured[strict]"]
    row = r"\| new feature +\| +\| passed 1 \(0.25\) \[1\] \| failed 1 \(1.5\) \[2\] \|"
    assert re.search(row, done.stdout)
    assert done.stdout.endswith("[2] skipped: not on strict\n")


@pytest.mark.parametrize("arguments", [["nonesuch"], ["--feature", "nonesuch"]])
def test_an_unknown_name(arguments, capsys):
    from anyeig_conformance.__main__ import main

    with pytest.raises(SystemExit):
        main(arguments)
    assert "'nonesuch'" in capsys.readouterr().err


def test_the_adapter_of_the_docs_installs_and_conforms(tmp_path):
    pytest.importorskip("numba")
    (tmp_path / "strict_adapter.py").write_text(snippet("adapters.md", "python"))
    groups = tomllib.loads(snippet("adapters.md", "toml"))["project"]["entry-points"]
    ((name, location),) = groups["anyeig.backends"].items()
    info = tmp_path / "strict_adapter-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: strict-adapter\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[anyeig.backends]\n{name} = {location}\n")

    code = "import anyeig, array_api_strict as xp; print(anyeig.explain(xp.ones((999, 4, 4))))"
    assert python(tmp_path, "-c", code).stdout.startswith("strict-with-kernel, kernel:")
    chosen = "ragged or at_fault and float64 or results and complex128"
    features = [f"--feature={x}" for x in ("padding", "errors", "agreement")]
    done, report = kit(tmp_path, name, *features, "--", "-k", chosen)
    assert done.returncode == 0, done.stdout
    assert [cells[name]["status"] for cells in report.values()] == ["passed"] * 3


def test_the_solver_of_the_docs_passes():
    namespace = {}
    exec(snippet("conformance.md", "python"), namespace)
    assert 0 < namespace["worst"].ratio < 1
