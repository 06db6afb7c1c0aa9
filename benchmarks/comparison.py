"""Our figure beside the best peer's, case by case."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.results import cell, markdown
from benchmarks.samplers import OURS


class Measure(NamedTuple):
    field: str
    heading: str
    best_of: Callable  # `min` or `max`


class Contest(NamedTuple):
    """Medians over the runs that are right. A `bound` is a figure that was not reached."""

    ours: dict | None
    peer: dict | None
    lead: float | None


def contest(runs, measure, ours=OURS):
    """The best of the samplers whose names start with `ours`, and the best peer."""
    by_sampler = {}
    for run in runs:
        if run["outcome"] == "right" and run.get(measure.field):
            by_sampler.setdefault(run["sampler"], []).append(run)
    sides = {True: [], False: []}
    for sampler, own in by_sampler.items():
        value = statistics.median(run[measure.field] for run in own)
        bound = statistics.median(run.get("bound", False) for run in own) > 0
        if sampler.startswith(ours) or not sampler.startswith(OURS):
            sides[sampler.startswith(OURS)].append(
                {"sampler": sampler, "value": value, "bound": bound}
            )
    ours, peer = (
        measure.best_of(sides[side], key=lambda entry: entry["value"], default=None)
        for side in (True, False)
    )
    if not (ours and peer):
        return Contest(ours, peer, None)
    ratio = ours["value"] / peer["value"]
    return Contest(ours, peer, ratio if measure.best_of is max else 1 / ratio)


def compare(results, key, groups, measures, our_name=OURS):
    """A table for each measure, with a row for each value of `key` and a mean for each group."""
    sections = []
    for measure in measures:
        rows = []
        for group, names in groups.items():
            leads = []
            for name in filter(lambda name: results.where(**{key: name}), names):
                ours, peer, lead = contest(results.where(**{key: name}), measure, our_name)
                leads += [lead] if lead else []
                which = peer and peer["sampler"]
                rows.append([name, _figure(ours), _figure(peer), which, lead and f"{cell(lead)}×"])
            if leads:
                mean, worst = statistics.geometric_mean(leads), min(leads)
                label = f"**{group}**: geometric mean of {len(leads)}, and worst"
                rows.append([label, "", "", "", f"**{cell(mean)}×**, {cell(worst)}×"])
        sections += [
            f"### {measure.heading}",
            markdown(["", OURS, "Best peer", "Which", "Lead"], rows),
        ]
    return "\n\n".join(sections)


def _figure(entry):
    return entry and ("over " if entry["bound"] else "") + cell(float(entry["value"]))
