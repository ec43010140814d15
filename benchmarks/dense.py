"""Time the dense solver beside its peers, and write the tables and the plot of the docs.

    python benchmarks/dense.py                 # every table, into docs/performance.md
    python benchmarks/dense.py eighb single    # print some of them

It needs the extra `bench`, and an otherwise idle machine.
"""

import argparse
import re
from pathlib import Path

import costs
import density
import gradients
import one_matrix
import solvers

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
TABLES = {
    measure.__name__: measure
    for measure in (
        *(solvers.batches, solvers.variants, solvers.inputs, solvers.metric),
        *(one_matrix.single, one_matrix.few, one_matrix.contention),
        *(solvers.limits, density.density, density.densities),
        *(gradients.eighb, gradients.functions, gradients.shampoo, costs.startup, costs.memory),
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", metavar="table", help=", ".join(TABLES))
    parser.add_argument("--write", action="store_true", help="write the named tables to the page")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no such table: {', '.join(unknown)}")
    for name in options.tables or TABLES:
        print(f"\n{name}\n")
        text = TABLES[name]()
        if options.write or not options.tables:
            block = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
            page = re.sub(block, f"\n{text}\n\n", PAGE.read_text("utf-8"), count=1, flags=re.DOTALL)
            PAGE.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
