"""The function that most users call."""

from collections.abc import Callable
from typing import Any

from mcmcjax.core.arrays import PyTree
from mcmcjax.core.kernel import Kernel, check_kernel
from mcmcjax.core.target import Target
from mcmcjax.sampling.describe import take
from mcmcjax.sampling.fit import Fit, right_or_loud
from mcmcjax.sampling.model import traceable_models, working_precision
from mcmcjax.sampling.progress import progress_bar
from mcmcjax.sampling.run import Run
from mcmcjax.sampling.settings import Settings
from mcmcjax.sampling.starts import Starts

DEFAULT_ESS = 1000


def sample(
    log_density: Callable[..., Any],
    init: PyTree = None,
    *,
    starts: PyTree = None,
    data: PyTree = None,
    constraints: PyTree = None,
    kernel: Kernel | None = None,
    chains: int | None = None,
    ess: float = DEFAULT_ESS,
    draws: int | None = None,
    warmup: int | None = None,
    max_evaluations: int | None = None,
    seed: Any = None,
    thin: int = 1,
    observe: Callable[[PyTree], PyTree] | None = None,
    progress: bool | None = None,
    dtype: Any = None,
) -> Fit:
    """Draw from a density until the chains have converged, or raise `SamplingError`.

    >>> fit = sample(lambda x: -(x - 3) ** 2 / 2, init=0, seed=1)
    >>> round(fit.draws.mean())
    3

    Args:
        log_density: `params -> scalar`, or `(params, data) -> scalar` with `data`, or a `Target`.
        init: one point: a number, an array or a pytree. Chains start within ±2 of it in the
            unconstrained space.
        starts: instead of `init`, one point for each chain along a leading axis, used as given.
        data: any pytree. Its arrays are traced, so new data of the same shape compile nothing.
        constraints: such as `{"sigma": mj.constraints.positive}`. The Jacobian is added for you.
        kernel: None for the automatic sampler.
        chains: None for 16 on a CPU and up to 2,048 on an accelerator.
        ess: run until R-hat < 1.01, with this bulk and tail ESS, for every quantity.
        draws: instead of `ess`, exactly this many draws a chain. Problems are then warnings.
        warmup: transitions of warm-up. None for as many as it takes; 0 runs the kernel as given.
        max_evaluations: the budget of density or gradient evaluations over all chains. None for
            10¹¹/(200 + the count of parameters and data), and at least 100,000 a chain.
        seed: an int or a JAX key. None for fresh entropy, recorded as `fit.seed`.
        thin: keep one draw in this many.
        observe: `params -> pytree`, the quantities to record and judge in place of the parameters.
        progress: whether to show a bar. None shows one in a terminal or a notebook.
        dtype: "float32" or "float64". None is float64 on a CPU; an accelerator starts in float32
            and moves to float64 if round-off matters.
    """
    if draws is not None and ess not in (DEFAULT_ESS, None):
        raise ValueError("Give ess or draws, not both.")
    settings = Settings(ess, draws, warmup, max_evaluations, seed, thin, observe, progress)
    if kernel is not None:
        check_kernel(kernel)
    if not isinstance(log_density, Target):
        target = Target(log_density, data, constraints)
    elif data is None and constraints is None:
        target = log_density
    else:
        raise ValueError("A Target has its own data and constraints; give them to mj.Target.")
    first_points = Starts.of(target, init, starts, chains)

    with progress_bar(progress) as bar:
        for model in traceable_models(target, take(first_points.positions, 0), dtype):
            with working_precision(model.dtype):
                run = Run(model, kernel, first_points, settings)
                run.complete(bar)
            if not (run.has_round_off and model.dtype == "float32"):
                break
    return right_or_loud(run)
