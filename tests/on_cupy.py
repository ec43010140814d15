"""Run the conformance suite and cupy_cases.py on the stand-in for CuPy, which is not a GPU.

python tests/on_cupy.py [pytest's options]
"""

import os
import sys
from pathlib import Path

import cupy_stand_in
import pytest

ROOT = Path(__file__).resolve().parents[1]


class Sample:
    """With `--every N`, keeps every Nth case of the conformance suite."""

    def pytest_addoption(self, parser):
        parser.addoption("--every", type=int, default=1, metavar="N")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        suite = [item for item in items if item.path.name != "cupy_cases.py"]
        ours = [item for item in items if item.path.name == "cupy_cases.py"]
        on_target = [item for item in suite if "target" in item.fixturenames]
        items[:] = on_target[:: config.getoption("every")] + ours


def main(options):
    cupy_stand_in.install()
    os.environ["ANYEIG_TARGETS"] = "cupy"
    paths = [str(ROOT / "conformance"), str(ROOT / "tests" / "cupy_cases.py")]
    return pytest.main([*paths, *options], plugins=[Sample()])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
