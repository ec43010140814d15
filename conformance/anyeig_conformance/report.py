"""Gather the outcomes of a run into a table of feature by backend."""

from collections import Counter
from dataclasses import dataclass, field

import pytest

from anyeig_conformance import checks

NO_BACKEND = "any"  # the column of tests that take no target


@dataclass
class Cell:
    """The tests of one feature on one backend."""

    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    figures: dict[str, checks.Figure] = field(default_factory=dict)  # the worst of each name

    @property
    def status(self):
        return "failed" if self.failed else "passed" if self.passed else "skipped"

    @property
    def worst_ratio(self):
        """The largest error over its limit: above 1 fails. None if no error was measured."""
        return max((figure.ratio for figure in self.figures.values()), default=None)

    def add(self, figure):
        if figure.name not in self.figures or figure.ratio > self.figures[figure.name].ratio:
            self.figures[figure.name] = figure

    def as_json(self):
        def number(x):  # JSON has no infinity
            return x if x is None or x < float("inf") else "inf"

        return {
            "status": self.status,
            "passed": self.passed,
            "failed": self.failed,
            "skipped": dict(self.skipped),
            "worst_ratio": number(self.worst_ratio),
            "figures": {
                name: {"error": number(figure.error), "limit": figure.limit}
                for name, figure in self.figures.items()
            },
        }


class Report:
    """A pytest plugin. A feature is a test module, so a new module needs no entry here."""

    def __init__(self):
        self.cells: dict[tuple[str, str], Cell] = {}

    def _cell(self, node):
        feature = node.path.stem.removeprefix("test_").replace("_", " ")
        parameters = node.callspec.params if hasattr(node, "callspec") else {}
        return self.cells.setdefault((feature, parameters.get("target", NO_BACKEND)), Cell())

    def _count(self, node, report):
        if report.failed:
            self._cell(node).failed.append(node.name)
        elif report.skipped:
            reason = getattr(report, "wasxfail", None)
            reason = report.longrepr[2] if reason is None else f"known to fail: {reason}"
            self._cell(node).skipped[reason.removeprefix("Skipped: ")] += 1
        elif report.when == "call":
            self._cell(node).passed += 1
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        return self._count(collector, (yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        return self._count(item, (yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        with checks.recording() as figures:
            try:
                return (yield)
            finally:
                for figure in figures:
                    self._cell(item).add(figure)

    def as_json(self):
        """Return {feature: {backend: cell}}."""
        features = {}
        for (feature, backend), cell in self.cells.items():
            features.setdefault(feature, {})[backend] = cell.as_json()
        return features

    def as_markdown(self):
        """Return the table, with the reasons for skipped tests as notes below it."""
        features, backends = (list(dict.fromkeys(key[i] for key in self.cells)) for i in (0, 1))
        notes = {}

        def describe(cell):
            if cell is None:
                return ""
            marks = sorted(notes.setdefault(reason, len(notes) + 1) for reason in cell.skipped)
            count = f" {len(cell.failed) or cell.passed}" if cell.status != "skipped" else ""
            ratio = "" if cell.worst_ratio is None else f" ({cell.worst_ratio:.2g})"
            return cell.status + count + ratio + (f" {marks}" if marks else "")

        rows = [["feature", *backends]]
        rows += [
            [f, *(describe(self.cells.get((f, b))) for b in backends)] for f in sorted(features)
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
        lines += [
            "",
            "Each cell counts tests. In parentheses is the worst error over its limit.",
            "",
        ]
        return "\n".join(lines + [f"- [{mark}] skipped: {why}" for why, mark in notes.items()])
