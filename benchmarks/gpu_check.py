"""Check and time anyeig on a GPU, in under eight minutes, and print one table.

    python benchmarks/gpu_check.py

It uses the checkout that holds it, so anyeig need not be installed. The exit status is 0 only if
every check passed and every timing finished; the table shows whether the speed targets were met.
`--rehearse` tries the script itself on NumPy and torch's CPU, which says nothing about a GPU.
"""

import argparse
import contextlib
import importlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = [str(ROOT / name) for name in ("src", "backends", "conformance", "benchmarks")]
sys.path[:0] = FOLDERS

import numpy as np  # noqa: E402
from timing import repeat  # noqa: E402

import anyeig  # noqa: E402
from anyeig_backends import cuda  # noqa: E402
from anyeig_conformance import checks, families, targets  # noqa: E402

# Seconds from the start at which each stage is stopped. What it has not done counts as failed.
CHECKS_END, TIMINGS_END, GRACE = 290, 450, 10

ROUTES = ("default", "kernel")
# (dtype, n, count). Those above n = 32 lie on both sides of the CuPy adapter's choice of routine.
CASES = [(dtype, n, 16_000) for dtype in ("float32", "float64") for n in (3, 8, 16, 32)]
CASES += [("complex64", 8, 16_000), ("complex128", 32, 16_000)]
CASES += [("float64", n, count) for n, count in [(8, 1), (64, 2), (64, 256), (256, 8), (256, 32)]]
CASES += [("float64", 512, 8), ("float64", 2048, 1)]
CASES += [("float32", 3, 1_000_000)]  # last, because it is past the limits of some peers


def pytest_configure():
    """Switch the kernel on in a pytest process that loads this file with `-p gpu_check`."""
    cuda.use_kernel()


def report(row, column, value):
    """Send one cell to the parent at once, so that a later crash cannot lose it."""
    print("CELL", json.dumps([row, column, value]), flush=True)


def attempt(row, column, function, *arguments):
    try:
        report(row, column, function(*arguments))
    except Exception as error:
        print(f"{row}, {column}: {error!r}", file=sys.stderr, flush=True)
        report(row, column, "FAILED")


def wait(name):
    if name == "cupy":
        sys.modules["cupy"].cuda.Device().synchronize()
    elif name == "torch-cuda":
        sys.modules["torch"].cuda.synchronize()


# Checks that the conformance suite cannot make


def check_stream(target, route, rng):
    """Solve on a busy side stream, which must still be busy when the kernel route returns."""
    xp, is_cupy = target.xp, target.name == "cupy"
    library = sys.modules["cupy" if is_cupy else "torch"]
    stream = library.cuda.Stream(non_blocking=True) if is_cupy else library.cuda.Stream()
    a, b = families.hermitian(rng, (1000, 8)), families.metric(rng, (1000, 8))
    source, metric = target.array(a), target.array(b)
    load = xp.ones((8192, 8192), dtype=xp.float64, device=target.device)
    wait(target.name)
    with stream if is_cupy else library.cuda.stream(stream):
        for factor in (3, 2, 1):  # the first rounds compile and allocate, which may wait
            stream.synchronize()
            for _ in range(10):
                one = (load @ load)[0, 0] / len(load)
            late = source * (factor * one)  # another stream would read it too soon
            standard = anyeig.eigh(late, on_error="nan")
            generalised = anyeig.eigh(late, metric, on_error="nan")
            waited = stream.done if is_cupy else stream.query()
    stream.synchronize()
    checks.check_eigenpairs(a, *map(target.numpy, standard))
    checks.check_eigenpairs(a, *map(target.numpy, generalised), b)
    assert route == "default" or not waited, "the kernel route synchronised"
    return "ok, waits" if waited else "ok"


def check_huge_batch(target, rng, repeats):
    """Pass cuSOLVER's limits, with one indefinite b."""
    a, b = families.hermitian(rng, (1000, 3)), families.metric(rng, (1000, 3))
    a, b = (np.tile(x, (repeats, 1, 1)) for x in (a, b))
    b[-1] = np.diag([1, -1, 1])
    w, v = map(target.numpy, anyeig.eigh(target.array(a), target.array(b), on_error="nan"))
    assert np.flatnonzero(np.isnan(w).any(axis=-1)).tolist() == [len(w) - 1]
    checks.check_eigenpairs(a[:-1:7], w[:-1:7], v[:-1:7], b[:-1:7])
    return "ok"


def check_repeated_complex64(target, rng):
    """A faulty cuSOLVER loses orthogonality only once its workspace has been used."""
    a = families.hermitian(rng, (512, 40), np.complex64)
    for _ in range(4):
        checks.check_eigenpairs(a, *map(target.numpy, anyeig.eigh(target.array(a))))
    return "ok"


def run_checks(name, route, rehearse):
    target, column, rng = targets.load(name), f"{name} {route}", np.random.default_rng(0)
    cuda.use_kernel(route == "kernel")
    if not rehearse:
        attempt("caller's stream", column, check_stream, target, route, rng)
    attempt("huge batch", column, check_huge_batch, target, rng, 2 if rehearse else 2200)
    attempt("repeated complex64", column, check_repeated_complex64, target, rng)


# Timings


def milliseconds(solve, a, finish):
    """Return the median of up to 25 finished solves, after one that compiles."""
    finish(solve(a))
    times, _ = repeat(lambda: finish(solve(a)), budget=0.25, most=25)
    return 1e3 * statistics.median(times)


def cases(rehearse):
    for dtype, n, count in [("float32", 3, 100), ("float64", 40, 2)] if rehearse else CASES:
        yield f"{dtype} {count}×{n}×{n}, ms", dtype, n, count


def run_timings(names, rehearse):
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)
    assert rehearse or jax.default_backend() == "gpu", "JAX does not see the GPU"
    libraries = {name: importlib.import_module(name.partition("-")[0]) for name in [*names, "jax"]}
    for name, library in libraries.items():
        report("version", name, library.__version__)
    for row, dtype, n, count in cases(rehearse):
        a = families.hermitian(np.random.default_rng(0), (count, n), dtype)
        a = a[0] if count == 1 else a  # CuPy has a faster routine for a lone matrix
        for name in names:
            target = targets.load(name)
            operands = target.array(a), lambda _, name=name: wait(name)
            for route in ROUTES:
                cuda.use_kernel(route == "kernel")
                attempt(row, f"{name} {route}", milliseconds, anyeig.eigh, *operands)
            attempt(row, name, milliseconds, libraries[name].linalg.eigh, *operands)
        solve = jax.jit(jax.numpy.linalg.eigh)
        attempt(row, "jax", milliseconds, solve, jax.numpy.asarray(a), jax.block_until_ready)


# The parent, which never touches the GPU: a fault there ends only one of its children


def start(arguments, log):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([*FOLDERS, *filter(None, [os.getenv("PYTHONPATH")])]),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "OMP_NUM_THREADS": "1",
    }
    with log.open("w") as output:
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def finish_by(deadline, children):
    """Wait, then interrupt, which lets pytest write its report, and then kill."""
    for end, stop in (deadline, signal.SIGINT), (deadline + GRACE, signal.SIGKILL):
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(0, end - time.monotonic()))
        for child in children:
            if child.poll() is None:
                os.killpg(child.pid, stop)


def suite_arguments(name, route, xml, options):
    keyword = name.rpartition("-")[2]  # together, "cupy or cuda"
    keyword = f"{keyword} and ({options.k})" if options.k else keyword
    arguments = ["-m", "pytest", "conformance", "-k", keyword, "-q", "--tb=short"]
    arguments += [f"--junitxml={xml}", "-p", "no:cacheprovider"]
    arguments += ["-p", "gpu_check"] if route == "kernel" else []
    workers = min(3, (os.cpu_count() or 1) // 4)  # CuPy compiles each operation on first use
    return arguments + (["-n", str(workers)] if workers > 1 else [])


def suite_result(child, xml):
    if not xml.exists():
        return "FAILED to finish"
    counts = ElementTree.parse(xml).find("testsuite").attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    passed = int(counts["tests"]) - failed - skipped
    if child.returncode == 0 and passed:
        return f"ok {passed}, skipped {skipped}"
    return f"FAILED {failed}, ok {passed}" + ("" if child.returncode in (0, 1) else ", stopped")


def collect(names, options, logs):
    """Run both stages, and return {(row, column): value}."""
    began, suites, children = time.monotonic(), {}, []
    script = [__file__, *(["--rehearse"] if options.rehearse else []), "--child"]
    for name in names:
        for route in ROUTES:
            stem = f"{name}-{route}"
            xml = logs / f"suite-{stem}.xml"
            xml.unlink(missing_ok=True)
            child = start(suite_arguments(name, route, xml, options), xml.with_suffix(".log"))
            suites[f"{name} {route}"] = child, xml
            children += [child, start([*script, name, route], logs / f"cells-{stem}.log")]
    finish_by(began + CHECKS_END, children)
    finish_by(began + TIMINGS_END, [start([*script, "timings"], logs / "cells-timings.log")])

    cells = {("conformance", column): suite_result(*suite) for column, suite in suites.items()}
    stems = [f"{name}-{route}" for name in names for route in ROUTES]
    for stem in [*stems, "timings"]:
        for line in (logs / f"cells-{stem}.log").read_text().splitlines():
            if line.startswith("CELL "):
                row, column, value = json.loads(line.removeprefix("CELL "))
                cells[row, column] = value
    return cells


def verdict(ours, peers, n, count):
    """Compare the slower of our two libraries with the fastest peer that could run the case."""
    peers = [x for x in peers if isinstance(x, float)]
    if not peers or not all(isinstance(x, float) for x in ours):
        return ["", ""]
    speed_up, target = min(peers) / max(ours), 1 if n > 32 or count == 1 else 2 if n > 8 else 5
    return [f"{speed_up:.2f}×", f"{target}× {'met' if speed_up >= target else 'missed'}"]


def tabulate(cells, names, rehearse):
    """Return the table in Markdown, and whether all of anyeig's cells are good."""
    ours, peers = [f"{name} {route}" for route in ROUTES for name in names], [*names, "jax"]
    versions = [f"{name} {cells.get(('version', name), '')}" for name in peers]
    table = [["", *ours, *versions, "kernel speed-up", "target"]]
    rows = ["conformance", "huge batch", "repeated complex64"]
    for row in rows if rehearse else [*rows, "caller's stream"]:
        table.append([row, *(cells.get((row, x), "not run") for x in ours), *[""] * 5])
    for row, _, n, count in cases(rehearse):
        times = [cells.get((row, column), "not run") for column in ours + peers]
        table.append([row, *times, *verdict(times[2:4], times[4:], n, count)])
    passed = all(isinstance(x, float) or x.startswith("ok") for r in table[1:] for x in r[1:5])
    table = [[f"{x:.3f}" if isinstance(x, float) else x for x in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in table), passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--logs", type=Path, help="folder for the logs; a new one by default")
    parser.add_argument("-k", help="run only the conformance tests that match this expression")
    parser.add_argument("--rehearse", action="store_true", help="try the script without a GPU")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = ["numpy", "torch"] if options.rehearse else ["cupy", "torch-cuda"]
    if options.child == ["timings"]:
        return run_timings(names, options.rehearse)
    if options.child:
        return run_checks(*options.child, options.rehearse)

    machine = "A rehearsal on the CPU, in which the CUDA kernel takes no part"
    if not options.rehearse:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        try:
            machine = subprocess.check_output(query, text=True).strip()
        except (OSError, subprocess.CalledProcessError) as error:
            return f"found no GPU: {error}"
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="gpu_check"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    table, passed = tabulate(collect(names, options, logs), names, options.rehearse)
    outcome = ("Passed" if passed else "FAILED") + (f", with -k {options.k!r}" if options.k else "")
    print(f"{machine}\n\n{table}\n\n{outcome}. The logs are in {logs}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
