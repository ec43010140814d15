"""A read-only install with no writable cache. A mount enforces it, so it holds for root too."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from processes import in_new_process, problem, solve_and_check

import anyeig
import anyeig_backends

pytest.importorskip("numba")

from anyeig_backends.cpu.kernels.single import driver

# In a namespace of its own, make the folder $0 read-only and run the command that follows.
_REMOUNT = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
READ_ONLY = "unshare", "--map-root-user", "--mount", "sh", "-c", _REMOUNT


def solve_where_nothing_is_writable():
    for folder in Path(anyeig_backends.__file__).parent, Path.home():
        with pytest.raises(OSError, match=f"Errno {errno.EROFS}"):
            (folder / "probe").touch()
    from numba.core import event

    for route, was_compiled_ahead in ("kernel", False), ("single", True):
        with event.install_recorder("numba:compile") as compiles:
            solve_and_check(*problem(route))
        assert bool(compiles.buffer) != was_compiled_ahead


def test_kernels_are_read_from_the_install_or_compiled_in_memory(tmp_path):
    prefix = *READ_ONLY, str(tmp_path)
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("this system gives no private mount namespace")
    for package in anyeig, anyeig_backends:
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(package.__path__[0], tmp_path / package.__name__, ignore=skipped)
    solve_and_check(*problem("single"))
    ahead = Path(driver.solve_members._cache.caches[-1].cache_path)
    shutil.copytree(ahead, tmp_path / "anyeig_backends/cpu/kernels/single/__pycache__")
    in_new_process(
        solve_where_nothing_is_writable,
        prefix=prefix,
        PYTHONPATH=os.pathsep.join([str(tmp_path), *filter(None, sys.path)]),
        HOME=tmp_path,
        XDG_CACHE_HOME=None,
        NUMBA_CACHE_DIR=None,
    )
