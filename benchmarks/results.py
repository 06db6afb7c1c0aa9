"""A benchmark's results: its options, its JSON file and its Markdown tables."""

import argparse
import json
import math
import platform
import sys
from pathlib import Path

from benchmarks.worker import versions
from mcmcjax.core.machine import count_cores

PACKAGES = ("jax", "jaxlib", "numpyro", "blackjax", "arviz-stats")


def option_parser(description, name, **choices):
    """The options that benchmarks share. Each of `choices` is (all names, the default ones)."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for option, (names, default) in choices.items():
        parser.add_argument(f"--{option}", nargs="+", choices=list(names), default=list(default))
    parser.add_argument("--output", type=Path, default=Path("build", f"{name}.json"))
    parser.add_argument("--report", action="store_true", help="only print what --output holds")
    return parser


class Results:
    """Runs, saved as they come. A file is added to, and a case that is run again is replaced."""

    def __init__(self, path, **other_versions):
        self._path, self._machine = path, _machine() | other_versions
        self.runs = json.loads(path.read_text()) if path.exists() else []

    def add(self, case, result):
        replaced = self.where(**case)
        self.runs = [run for run in self.runs if not any(run is old for old in replaced)]
        finite = {k: None if _is_not_finite(v) else v for k, v in result.items()}
        self.runs.append(case | finite | {"machine": self._machine})
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self.runs, indent=1) + "\n")
        partial.replace(self._path)
        seconds = f"{result['seconds']:.2f} s" if "seconds" in result else ""
        print(*case.values(), result["outcome"], result.get("message", seconds), file=sys.stderr)

    def add_seeds(self, case, seeds, measure):
        """Add `measure(case)` for each seed. If the first three time out, the rest are skipped."""
        outcomes = []
        for seed in seeds:
            seeded = case | {"seed": seed}
            result = {"outcome": "skipped"} if outcomes[:3] == ["timeout"] * 3 else measure(seeded)
            outcomes.append(result["outcome"])
            self.add(seeded, result)

    def where(self, **fields):
        return [run for run in self.runs if all(run.get(k) == v for k, v in fields.items())]

    def table(self, columns):
        """One row for each run. `columns` maps a heading to a field."""
        return markdown(columns, [map(run.get, columns.values()) for run in self.runs])


def markdown(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(cell, line)) + " |" for line in lines)


def cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "–" if value is None else str(value)


def _is_not_finite(value):
    return isinstance(value, float) and not math.isfinite(value)


def _machine():
    return {"python": platform.python_version(), "cores": count_cores(), **versions(PACKAGES)}
