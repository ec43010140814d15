"""Run the conformance suite and cupy_cases.py on the stand-in for CuPy, which is not a GPU.

python tests/on_cupy.py [--every=N] [--kernel] [pytest's options]
"""

import os
import sys
from pathlib import Path

import cuda_host
import cupy_stand_in
import pytest
from cupy_stand_in import tally

from anyeig_backends import cuda

ROOT = Path(__file__).resolve().parents[1]


def _launch_on_the_host(variant, job, ordinal, stream):
    tally.launch("eigh.cu")
    cuda_host.run(variant, job)


class Options:
    def pytest_addoption(self, parser):
        parser.addoption("--every", type=int, default=1, help="run every Nth case of the suite")
        parser.addoption("--kernel", action="store_true", help="switch the CUDA kernel on")

    def pytest_configure(self, config):
        from anyeig_backends.cuda import driver  # it needs cuda-bindings

        driver.launch = _launch_on_the_host
        cuda.use_kernel(config.getoption("kernel"))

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
    return pytest.main([*paths, *options], plugins=[Options()])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
