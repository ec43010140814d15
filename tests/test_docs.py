"""Every snippet of the manual, every docstring example and every example program runs."""

import doctest
import math
import re
import runpy
from pathlib import Path

import pytest

import anyeig
import anyeig.sklearn

ROOT = Path(__file__).parents[1]
# A fence with a title, such as "needs a GPU", is not run.
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if SNIPPET.search(page.read_text("utf-8"))
]
MODULES = anyeig, anyeig.online, anyeig.kalman, anyeig.sklearn
PUBLIC = [getattr(m, name) for m in MODULES for name in m.__all__]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.stem)
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": page.stem}
    for snippet in SNIPPET.findall(page.read_text("utf-8")):
        exec(compile(snippet, page.name, "exec"), namespace)


def test_docstring_examples():
    runner = doctest.DocTestRunner()
    for item in filter(callable, PUBLIC):
        for test in doctest.DocTestFinder().find(item, module=False, globs={}):
            runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


def _printed_number(example, pattern, capsys):
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return float(re.search(pattern, capsys.readouterr().out)[1])


def test_molecules(capsys):
    assert _printed_number("molecules.py", r"same eigenvalues to (\S+)", capsys) < 1e-12


def test_tight_binding(capsys):
    assert abs(_printed_number("tight_binding.py", r"fitted U = (\S+);", capsys) - 1.3) < 0.01


def test_graphene(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    level = _printed_number("graphene.py", r"level (\S+) eV, for 2.040000 electrons", capsys)
    cone = 3.0 * (3**0.5 * math.pi * 0.04 / 2) ** 0.5  # |t·f(k)| at the edge of the filled cones
    assert level == pytest.approx(cone / (1 - 0.13 * cone / 3.0), rel=0.02)
    assert (tmp_path / "graphene.png").exists()


def test_spectral_clustering(capsys):
    assert _printed_number("spectral_clustering.py", r"([\d.]+) ?%", capsys) > 99


def test_the_gradient_of_the_sharpness_predicts_its_fall(capsys):
    runpy.run_path(str(ROOT / "examples" / "hessian.py"), run_name="__main__")
    last_line = capsys.readouterr().out.splitlines()[-1]
    before, after, predicted = map(float, re.findall(r"\d+\.\d+", last_line))
    assert before - after == pytest.approx(before - predicted, rel=0.2)


def test_whitening(capsys):
    assert _printed_number("whitening.py", r"group is (\S+) from", capsys) < 1e-3
