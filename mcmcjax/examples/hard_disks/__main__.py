"""Repeat the hard-disk experiment of 1953: by its short protocol, and run to equilibrium."""

import argparse
import pathlib
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import mcmcjax as mj
from mcmcjax.examples.hard_disks import pictures, published
from mcmcjax.examples.hard_disks.protocols import EquationOfState, equation_of_state, short_protocol
from mcmcjax.examples.hard_disks.replicas import Replicas

NU = np.array(list(published.TABLE_1953))
PAPERS_FRACTIONS = published.packing_fraction_at(NU)
MELTING_FRACTION = published.packing_fraction_at(5.5)  # where the paper's runs end in mid-melt


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m mcmcjax.examples.hard_disks", description=__doc__)
    add = parser.add_argument
    add("--out", type=pathlib.Path, default="hard_disks", help="folder; default: %(default)s")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--replicas", type=int, default=64, help="copies of the box; default: %(default)s")
    add("--cycles", type=int, default=2048, help="the first measured run; default: %(default)s")
    add("--max-cycles", type=int, default=32768, help="at each density; default: %(default)s")
    settings = vars(parser.parse_args(arguments))
    folder = settings.pop("out").expanduser()
    try:
        axes = mj.plot.new_axes(columns=2)  # fails now, not a minute on, without matplotlib
        folder.mkdir(parents=True, exist_ok=True)
        run(folder, axes, settings)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


def run(folder: pathlib.Path, axes: Any, settings: dict[str, int]) -> None:
    """Print the tables, then draw the pictures."""
    seed, many = settings["seed"], 4 * settings["replicas"]
    print("Running 224 hard disks at the 8 densities of the paper. This takes about a minute.\n")
    with warnings.catch_warnings(record=True, category=mj.SamplingWarning, action="always") as told:
        long = equation_of_state(PAPERS_FRACTIONS, **settings)
    short = short_protocol(PAPERS_FRACTIONS, seed=seed, replicas=many)
    print(comparison(short, long), "\nThe long runs in full:", long, sep="\n")
    for warning in told:
        print("", textwrap.fill(str(warning.message), 88), sep="\n")

    pictures.pressure(long, short, axes[0])
    shown = np.flatnonzero(PAPERS_FRACTIONS == MELTING_FRACTION)[0]
    pictures.configuration(long.centres[shown], MELTING_FRACTION, axes[1])
    axes[0].figure.savefig(folder / "hard_disks_pressure.png", dpi=90)

    melting = Replicas(MELTING_FRACTION, many, seed=seed, tune=False).run(settings["cycles"])
    left, _ = pictures.relaxation(melting)
    left.axhline(long.compressibility[shown] - 1, color="grey", ls="--", label="long run")
    left.legend(frameon=False, fontsize="small", title=f"η = {MELTING_FRACTION:.3g}")
    left.figure.savefig(folder / "hard_disks_relaxation.png", dpi=90)
    print(
        "\nThe short runs end before the lattice has melted, and ordered disks touch less often.\n"
        f"Wrote hard_disks_pressure.png and hard_disks_relaxation.png to {folder}"
    )


def comparison(short: EquationOfState, long: EquationOfState) -> str:
    """The paper's table of Z − 1, with a column for each protocol."""
    lines = [
        "Z − 1 = PA/NkT − 1",
        "   ν      η  Table I  free volume  virial   short protocol         long run",
    ]
    for i, (nu, eta) in enumerate(zip(NU, PAPERS_FRACTIONS, strict=True)):
        theories = f"{published.free_volume(eta) - 1:12.3f} {published.virial_series(eta) - 1:7.3f}"
        runs = " ".join(
            f"{r.compressibility[i] - 1:8.3f} ± {r.error[i]:.3f}" for r in (short, long)
        )
        note = "" if long.equilibrated[i] else "  not equilibrated"
        lines.append(f"{nu:4g} {eta:.4f} {published.TABLE_1953[nu]:8g} {theories} {runs}{note}")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
