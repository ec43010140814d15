"""Run the conformance suite, and end with a table of feature by backend."""

import argparse
import json
import os
import sys
from pathlib import Path

import pytest

from anyeig_conformance import targets
from anyeig_conformance.report import Report

PACKAGE = Path(__file__).parent


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m anyeig_conformance",
        description=__doc__,
        epilog="Arguments after -- go to pytest, as in: -- -x -k padding",
    )
    names = ", ".join(targets.NAMES)
    parser.add_argument("backends", nargs="*", metavar="backend", help=f"{names} (default: all)")
    parser.add_argument("--feature", action="append", help="run features that start with this")
    parser.add_argument("--long", action="store_true", help="more sizes and examples")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_intermixed_args(arguments[:cut])

    modules = []
    for feature in options.feature or [""]:
        found = sorted(PACKAGE.glob(f"test_{feature.replace(' ', '_')}*.py"))
        modules += found or parser.error(f"no feature starts with {feature!r}")
    for name in set(options.backends) - set(targets.NAMES):
        parser.error(f"unknown backend {name!r}; choose from {names}")
    if options.backends:
        os.environ["ANYEIG_TARGETS"] = ",".join(options.backends)
    if options.long:
        os.environ["ANYEIG_LONG"] = "1"

    report = Report()
    # The package may be installed where nothing can be written.
    fixed = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    fixed += ["-c", str(PACKAGE / "pytest.ini"), *map(str, modules)]
    status = pytest.main([*fixed, *arguments[cut + 1 :]], plugins=[report])
    if options.json:
        options.json.write_text(json.dumps(report.as_json(), indent=1) + "\n")
    print(f"\n{report.as_markdown()}")
    if status == 0 and not any(cell.passed for cell in report.cells.values()):
        print("Every test was skipped, so nothing is shown to conform.")
        return pytest.ExitCode.NO_TESTS_COLLECTED
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
