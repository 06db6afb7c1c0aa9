"""Our lead over the best peer on each posterior, with a panel for each measure."""

import statistics

from matplotlib.figure import Figure

from benchmarks import catalogue
from benchmarks.comparison import contest

COLOURS = dict(zip(catalogue.GROUPS, ("tab:blue", "tab:orange"), strict=True))
TICKS = 0.25, 1, 4, 16


def draw_leads(results, measures, path):
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    panels = figure.subplots(1, len(measures), sharex=True, sharey=True)
    for panel, measure in zip(panels, measures, strict=True):
        for group, names in catalogue.GROUPS.items():
            leads = {name: contest(results.where(posterior=name), measure).lead for name in names}
            if leads := {name: lead for name, lead in leads.items() if lead}:
                mean = statistics.geometric_mean(leads.values())
                rows = list(map(catalogue.TIMED.index, leads))
                widths = [lead - 1 for lead in leads.values()]
                panel.barh(
                    rows, widths, left=1, color=COLOURS[group], label=f"{group}: {mean:.1f}×"
                )
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=measure.heading, xscale="log")
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.07), ncols=2, frameon=False)
    panels[0].set_xticks(TICKS, [f"{tick:g}×" for tick in TICKS])
    panels[0].set_yticks(range(len(catalogue.TIMED)), catalogue.TIMED)
    panels[0].minorticks_off()
    panels[0].invert_yaxis()
    figure.suptitle("Lead over the best of NumPyro, nutpie and BlackJAX, with geometric means")
    figure.savefig(path, dpi=110)
