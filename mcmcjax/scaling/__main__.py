"""Find how a kernel's cost grows with the dimension. Several kernels are compared.

With no kernel, study the random walk, MALA and HMC beside their limits.
"""

import argparse
import ast
import functools
import math
import os
import pathlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from mcmcjax import plot
from mcmcjax.core.extras import require
from mcmcjax.core.kernel import Kernel
from mcmcjax.kernels.hmc import HMC
from mcmcjax.kernels.mala import MALA
from mcmcjax.kernels.random_walk import RandomWalk
from mcmcjax.scaling import autocorrelation, compare, curve, study, theory, transient
from mcmcjax.scaling.observable import LOG_DENSITY
from mcmcjax.scaling.settings import STEP_SIZE
from mcmcjax.targets import Gaussian

KERNELS = RandomWalk(), MALA(), HMC(trajectory_length=math.pi / 2)
_LARGEST_PICTURED = 1024


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m mcmcjax.scaling", description=__doc__)
    add = parser.add_argument
    add("kernels", nargs="*", help='import paths, as in my_file:MyKernel or "HMC(persistence=0.9)"')
    add("--kernel", nargs="+", action="extend", default=[], help="the same, as an option")
    add("--target", help="Quartic, or the import path of a function from d to a target")
    add("--dims", type=float, nargs="+", help="the dimensions")
    add("--tune", nargs="*", default=[STEP_SIZE], help="up to two fields; default: step_size")
    add("--observable", help=f"{LOG_DENSITY}, or the import path of a function of x")
    add("--transient", action="store_true", help="measure the way from a start at the origin")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--out", default="scaling", help="the output folder; default: %(default)s")
    options = parser.parse_args(arguments)
    try:
        require("matplotlib", "plot")
        run(options, pathlib.Path(options.out).expanduser())
    except (ImportError, OSError, TypeError, ValueError) as error:
        parser.exit(1, f"{error}\n")


def run(options: argparse.Namespace, folder: pathlib.Path) -> None:
    """Print each result and save it as JSON, then draw the pictures."""
    named = {path: _kernel(path) for path in options.kernels + options.kernel}
    target = _imported(options.target, "mcmcjax.targets") if options.target else Gaussian
    observable = options.observable
    if observable not in (None, LOG_DENSITY):
        observable = _imported(observable, "jax.numpy")
    tune = options.tune[0] if len(options.tune) == 1 else options.tune or None
    call = {"tune": tune, "observable": observable, "seed": options.seed, "progress": True}
    folder.mkdir(parents=True, exist_ok=True)
    written: list[str] = []

    def report(result: Any, name: str) -> Any:
        print(result, end="\n\n", flush=True)
        written.append(f"{name}{f'_{len(written)}' * (f'{name}.json' in written)}.json")
        result.save(folder / written[-1])
        return result

    picture = folder / "scaling.png"
    if options.transient:
        each = (transient(k, target, options.dims, **call) for k in named.values() or KERNELS)
        arrivals = [report(found, f"{found.kernel}_transient") for found in each]
        plot.cost(arrivals, labels=list(named) or None, path=picture)
    elif len(named) > 1:
        compared = report(compare(named, target, options.dims, **call), "comparison")
        plot.comparison(compared, path=picture)
    else:
        studied = (study(k, target, options.dims, **call) for k in named.values() or KERNELS)
        studies = [report(found, found.kernel) for found in studied]
        left, right = plot.new_axes(columns=2)
        if all(found.predictions for found in studies) and not (named or options.target):
            _draw_classical(studies, options.seed, left, folder)
            written.append("autocorrelation.png")
        else:
            is_other = (
                len(options.tune) == 1 and tune != STEP_SIZE and studies[0].curves[0].settings
            )
            (plot.setting if is_other else plot.efficiency)(studies, ax=left)
        plot.cost(studies, ax=right, path=picture)
    print(f"Wrote {', '.join(written)} and {picture.name} to {folder}")


def _draw_classical(studies: list[Any], seed: int, ax: Any, folder: pathlib.Path) -> None:
    """Each kernel's whole curve, and the random walk against its diffusion."""
    target = Gaussian(min(studies[0].dims.max(), _LARGEST_PICTURED))
    whole = (curve(kernel, target, efficiency="jump", steps=96, seed=seed) for kernel in KERNELS)
    plot.efficiency(list(whole), ax=ax)
    limit, d = theory.random_walk(), target.dimension
    step_sizes = limit.step_size(limit.ell([0.9, limit.optimal_acceptance, 0.05]), d)
    steps = math.ceil(2 * limit.steps_per_draw(limit.optimal_ell, d))
    walks = [
        autocorrelation(RandomWalk(size), target, steps=steps, chains=64, seed=seed)
        for size in step_sizes
    ]
    plot.autocorrelation(walks, path=folder / "autocorrelation.png")


def _kernel(path: str) -> Any:
    """A kernel, or a function from d to one."""
    found = _imported(path, "mcmcjax")
    return found() if isinstance(found, type) and issubclass(found, Kernel) else found


def _imported(text: str, home: str) -> Any:
    """What an import path names, called with any literal arguments. A bare name is in `home`."""
    path, bracket, arguments = text.partition("(")
    module, colon, name = path.strip().rpartition(":")
    if module.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.abspath(os.path.expanduser(module))))
        module = pathlib.Path(module).stem
    name = name.removeprefix("mj.")
    try:
        found = pkgutil.resolve_name(
            module + colon + name if colon or "." in name else f"{home}:{name}"
        )
    except (AttributeError, ImportError, ValueError) as error:
        raise ImportError(f"Cannot import {path}: {error}. Write it as module:name.") from error
    if not bracket:
        return found
    try:
        call = ast.parse(f"f({arguments}", mode="eval").body
        values = list(map(ast.literal_eval, call.args))  # type: ignore[attr-defined]
        keywords = {each.arg: ast.literal_eval(each.value) for each in call.keywords}  # type: ignore[attr-defined]
    except (AttributeError, SyntaxError, ValueError) as error:
        raise ValueError(f"The arguments in {text} must be plain numbers or strings.") from error
    if isinstance(found, type) and not issubclass(found, Kernel):
        return functools.partial(found, *values, **keywords)
    return found(*values, **keywords)


if __name__ == "__main__":
    main()
