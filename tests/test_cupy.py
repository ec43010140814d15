"""A sample of the suite on the stand-in for CuPy, which needs a process of its own."""

import importlib.util
import re

import on_cupy
import pytest
from processes import in_new_process

from anyeig_conformance import effort


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy, but no GPU")
def test_a_sample_of_the_suite_on_the_stand_in():
    every = 17 if effort.is_long() else 31
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--every={every}"]
    output = in_new_process(on_cupy.main, options)
    summary = output.splitlines()[-1]
    assert not re.search("failed|error", summary), output
    assert int(re.search(r"(\d+) passed", summary)[1]) > 150, output
