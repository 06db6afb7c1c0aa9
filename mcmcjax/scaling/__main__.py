"""Study the random walk, MALA and HMC on the standard normal, beside their limits."""

import argparse
import math
import pathlib
from collections.abc import Sequence

from mcmcjax import plot
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.mala import MALA
from mcmcjax.kernels.random_walk import RandomWalk
from mcmcjax.scaling import autocorrelation, curve, study, theory
from mcmcjax.scaling.studies import DIMENSIONS, checked_dimensions
from mcmcjax.targets import Gaussian

KERNELS = RandomWalk(), MALA(), HMC(trajectory_length=math.pi / 2)
_LARGEST_PICTURED = 1024


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m mcmcjax.scaling", description=__doc__)
    parser.add_argument("--dims", type=float, nargs="+", default=DIMENSIONS, help="the dimensions")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--out", default="scaling", help="the output folder; default: %(default)s")
    options = parser.parse_args(arguments)
    folder = pathlib.Path(options.out).expanduser()
    try:
        dims = checked_dimensions(options.dims)
        folder.mkdir(parents=True, exist_ok=True)
        run(dims, options.seed, folder)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


def run(dims: list[int], seed: int, folder: pathlib.Path) -> None:
    """Print each study and save it as JSON, then draw the pictures."""
    studies = []
    for kernel in KERNELS:
        studies.append(study(kernel, Gaussian, dims, seed=seed, progress=True))
        print(studies[-1], end="\n\n", flush=True)
        studies[-1].save(folder / f"{studies[-1].kernel}.json")

    left, right = plot.new_axes(columns=2)
    target = Gaussian(min(max(dims), _LARGEST_PICTURED))
    plot.efficiency([curve(kernel, target, steps=96, seed=seed) for kernel in KERNELS], ax=left)
    plot.cost(studies, ax=right, path=folder / "scaling.png")

    limit, d = theory.random_walk(), target.dimension
    step_sizes = limit.step_size(limit.ell([0.9, limit.optimal_acceptance, 0.05]), d)
    steps = math.ceil(2 * limit.steps_per_draw(limit.optimal_ell, d))
    walks = [
        autocorrelation(RandomWalk(size), target, steps=steps, chains=64, seed=seed)
        for size in step_sizes
    ]
    plot.autocorrelation(walks, path=folder / "autocorrelation.png")
    print(f"Wrote the tables as JSON, scaling.png and autocorrelation.png to {folder}")


if __name__ == "__main__":
    main()
