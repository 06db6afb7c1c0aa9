"""Pictures of the disks and their pressure. Each returns the matplotlib axes that it drew on."""

import itertools
from typing import Any

import numpy as np

import mcmcjax as mj
from mcmcjax.examples.hard_disks import box, estimators, published
from mcmcjax.examples.hard_disks.observables import Observables
from mcmcjax.examples.hard_disks.protocols import PAPERS_BURN_IN, PAPERS_CYCLES, EquationOfState
from mcmcjax.examples.hard_disks.replicas import CYCLES_PER_MEASUREMENT


def pressure(long: EquationOfState, short: EquationOfState | None = None, ax: Any = None) -> Any:
    """Z − 1 against η, beside the paper's points and the two theories that it compared."""
    ax = mj.plot.new_axes() if ax is None else ax
    grid = np.linspace(0.15, 0.88, 200)
    ax.plot(grid, published.free_volume(grid) - 1, "--", color="grey", label="free volume")
    ax.plot(grid, published.virial_series(grid) - 1, ":", color="grey", label="4-term virial")
    nu, table = zip(*published.TABLE_1953.items(), strict=True)
    ax.plot(published.packing_fraction_at(nu), table, "kx", label="Table I, 1953")

    def points(result: EquationOfState, chosen: Any, label: str, **style: Any) -> None:
        columns = result.packing_fraction, result.compressibility - 1, result.error
        if np.any(chosen):
            ax.errorbar(*(np.ravel(c)[np.ravel(chosen)] for c in columns), label=label, **style)

    if short is not None:
        points(short, short.cycles > 0, "short protocol", fmt="C1s", ms=7, mfc="none")
    points(long, long.equilibrated, "equilibrium", fmt="C0o", ms=4)
    points(long, ~long.equilibrated, "longer run, not equilibrated", fmt="C3^", ms=4)
    ax.set(xlabel="packing fraction η", ylabel="PA/NkT − 1", yscale="log")
    ax.set_yticks(ticks := [0.5, 1, 2, 5, 10, 20, 50], map(str, ticks))
    ax.legend(frameon=False, fontsize="small")
    return ax


def relaxation(measured: Observables, axes: Any = None) -> Any:
    """The pressure and the order of replicas since they left the lattice, on two axes."""
    axes = mj.plot.new_axes(columns=2) if axes is None else axes
    length = measured.order.shape[1]
    edges = np.unique(np.geomspace(1, length + 1, 20).round().astype(int)) - 1
    cycles = CYCLES_PER_MEASUREMENT * (edges[:-1] + edges[1:] + 1) / 2
    series = {"PA/NkT − 1": measured.contact - 1, "order left from the lattice": measured.order}
    for ax, (name, values) in zip(axes, series.items(), strict=True):
        bins = [estimators.mean_of(values[:, a:b]) for a, b in itertools.pairwise(edges)]
        ax.errorbar(cycles, *zip(*bins, strict=True), fmt="o-", ms=4)
        window = PAPERS_BURN_IN, PAPERS_BURN_IN + PAPERS_CYCLES
        ax.axvspan(*window, color="C1", alpha=0.2, lw=0, label="measured in 1953")
        ax.set(xlabel="cycles since the lattice", ylabel=name, xscale="log")
    return axes


def configuration(centres: Any, packing_fraction: float, ax: Any = None) -> Any:
    """The disks, to scale. One that crosses an edge shows again at the opposite one."""
    ax = mj.plot.new_axes() if ax is None else ax
    from matplotlib.collections import EllipseCollection  # after new_axes, which explains its lack

    images = np.concatenate([centres + shift for shift in np.mgrid[-1:2, -1:2].reshape(2, -1).T])
    size = box.diameter_at(packing_fraction)
    ax.add_collection(
        EllipseCollection(size, size, 0, units="xy", offsets=images, offset_transform=ax.transData)
    )
    ax.set(xlim=(0, 1), ylim=(0, 1), xticks=[], yticks=[], aspect="equal")
    ax.set_title(f"η = {packing_fraction:.3g}", fontsize="medium")
    return ax
