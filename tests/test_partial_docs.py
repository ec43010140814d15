"""The examples, and the code in the pages on `partial_eigh` and on streams."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def numbers_printed_by(example, capsys):
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    last_line = capsys.readouterr().out.splitlines()[-1]
    return [float(number) for number in re.findall(r"\d+\.\d+", last_line)]


def test_spectral_clustering_recovers_the_groups(capsys):
    (percent,) = numbers_printed_by("spectral_clustering.py", capsys)
    assert percent > 99


def test_the_gradient_of_the_sharpness_predicts_its_fall(capsys):
    pytest.importorskip("torch")
    before, after, predicted = numbers_printed_by("hessian.py", capsys)
    assert before - after == pytest.approx(before - predicted, rel=0.2)


@pytest.mark.parametrize("page", ["partial.md", "streams.md"])
def test_the_code_of_a_page_runs(page):
    pytest.importorskip("dask")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)
    assert blocks
    for code in blocks:
        exec(code, {})
